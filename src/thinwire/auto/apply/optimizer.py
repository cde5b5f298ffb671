"""The optimizer that a strategy calls for: the user's own, one that votes, or either inside local SGD."""

from torch import nn
from torch.optim import Optimizer

from thinwire._utils.optimizers import parameters_of
from thinwire.auto.settings import Config, wrap_in_local_sgd
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import Task
from thinwire.comm import GroupLike, SoloGroup
from thinwire.optim import ReplicatedOptimizer, SyncedElsewhere, VotingOptimizer
from thinwire.optim.methods import DEFAULT_VOTE, Method, voting_method_of, voting_methods

_LION_GROUP_SETTINGS = ("betas", "compensate", "momentum_bits", "max_grad_norm")


def build_optimizer(
    strategy: Strategy, model: nn.Module, task: Task, replicas: GroupLike
) -> tuple[Optimizer | None, float]:
    """Also returns its rate as a share of `optim_func`'s. `replicas` hold the same shards as this rank."""
    if (given := _call_optim_func(model, task)) is None:
        return None, 1.0
    replicas = replicas or SoloGroup()
    if isinstance(given, VotingOptimizer):
        given.group_argument = replicas if "vote" in strategy else SyncedElsewhere()
    elif isinstance(given, ReplicatedOptimizer):
        raise ValueError('optim_func builds a LocalSGD: give the inner optimizer, and the method "local_sgd"')
    if "local_sgd" in strategy:
        return wrap_in_local_sgd(given, strategy["local_sgd"], replicas), 1.0
    if "vote" not in strategy:
        return given, 1.0
    if isinstance(given, VotingOptimizer) and not strategy["vote"]:
        return given, 1.0
    optimizer, share = _build_voting(given, model, dict(strategy["vote"]), replicas)
    new, old = type(optimizer).__name__, type(given).__name__
    if task.scheduler_func:
        strategy.add_reason(
            "vote", f"{new} takes the place of {old}, at {share:.3g} times the scheduler's rates"
        )
    else:
        rates = " and ".join(dict.fromkeys(f"{float(group['lr']):.3g}" for group in optimizer.param_groups))
        strategy.add_reason("vote", f"{new} at lr {rates} takes the place of {old}")
    return optimizer, share or 1.0


def _call_optim_func(model: nn.Module, task: Task) -> Optimizer | None:
    if task.optim_func is None:
        return None
    params = task.optim_param_func(model) if task.optim_param_func else None
    method = voting_method_of(getattr(task.optim_func, "func", task.optim_func))  # it may be a partial
    if not params and method and method.group_settings:
        named = dict(model.named_parameters())
        params = [{"params": list(named.items()), **method.group_settings(model, list(named))}]
    optimizer = task.optim_func(params or model.parameters(), **task.optim_args)
    own = set(model.parameters())
    if own.isdisjoint(parameters_of(optimizer)):
        raise ValueError(
            "the optimizer has none of the model's parameters. Dry runs and sharding make new ones, so "
            "optim_func and optim_param_func must take them from their argument"
        )
    if task.is_dry_run:  # any others are the user's real ones, such as those of a loss
        for group in optimizer.param_groups:
            kept = [index for index, param in enumerate(group["params"]) if param in own]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [group[key][index] for index in kept]
    return optimizer


def _build_voting(
    given: Optimizer, model: nn.Module, config: Config, replicas: GroupLike
) -> tuple[Optimizer, float]:
    """Of the settings of `given`, it keeps those that apply to the new method and are not in `config`."""
    if any(old.get("maximize") for old in given.param_groups):
        raise ValueError("vote cannot maximize: negate the loss instead")
    own, is_lion = _method_of(given), getattr(given, "state_kind", None) == "Lion"
    name = config.pop("optimizer", None)
    method = own if own and not name else voting_methods()[name or DEFAULT_VOTE]
    if unknown := config.keys() - {"lr", "betas", "weight_decay", *method.options}:
        raise ValueError(f"{min(unknown)} is not a setting of this voting method: its own go in optim_args")
    share = 1.0 if own or is_lion else method.rate_share  # any other's rate is too large for signs
    given_rate, decay = given.defaults["lr"], config.pop("weight_decay", None)
    rate = config.pop("lr", share * given_rate)
    share = rate / given_rate if given_rate else share
    if "betas" in config:
        config["betas"] = tuple(config["betas"])

    names, groups = {param: name for name, param in model.named_parameters()}, []
    for old in given.param_groups:
        inherited = old if method is own else _LION_GROUP_SETTINGS if is_lion else ()
        group = {key: old[key] for key in inherited if key in old and key not in config}
        # What decays in a step is lr times weight_decay, so that product is kept.
        kept = old.get("weight_decay", 0.0) / (share or 1)
        is_exempt = not kept and any(other.get("weight_decay") for other in given.param_groups)
        group["weight_decay"] = kept if decay is None or is_exempt else decay
        group["lr"] = old["lr"] * share if given_rate else old["lr"] * share or rate
        group_names = group.pop("param_names", None) or [names.get(param, "") for param in old["params"]]
        group["params"] = list(zip(group_names, old["params"], strict=True))
        if method is not own and method.group_settings:
            group.update(method.group_settings(model, group_names))
        groups.append(group)
    options = given.options if isinstance(given, VotingOptimizer) else {}
    return method.build(groups, replicas, lr=rate, **{**options, **config}), share


def _method_of(optimizer: Optimizer) -> Method | None:
    """None if it does not vote. A direction of the user's own gets a row that is not in the table."""
    if not isinstance(optimizer, VotingOptimizer):
        return None
    defaults = {**optimizer.defaults, "direction": optimizer.direction}
    return voting_method_of(type(optimizer)) or Method("own", VotingOptimizer, "", defaults=defaults)
