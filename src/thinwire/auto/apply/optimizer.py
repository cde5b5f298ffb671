"""The optimizer that a strategy calls for: the user's own, one that votes, or either inside local SGD."""

from torch import nn
from torch.optim import Optimizer

from thinwire.auto.settings import Config, wrap_in_local_sgd
from thinwire.auto.strategy import Strategy
from thinwire.comm import GroupLike
from thinwire.optim import ReplicatedOptimizer, SyncedElsewhere, VotingOptimizer
from thinwire.optim.methods import Method, voting_method_of, voting_methods

_REPLACES = "takes the place of"
_LION_GROUP_SETTINGS = ("betas", "compensate", "momentum_bits", "max_grad_norm")


def adapt_optimizer(
    given: Optimizer, model: nn.Module, strategy: Strategy, replicas: GroupLike, *, has_scheduler: bool
) -> tuple[Optimizer, float]:
    """Also returns its rate as a share of the given one's. `replicas` hold the same shards as this rank."""
    if isinstance(given, VotingOptimizer):
        given.group_argument = replicas if "vote" in strategy else SyncedElsewhere()
    elif isinstance(given, ReplicatedOptimizer):
        raise ValueError('optim_func builds a LocalSGD: give the inner optimizer, and the method "local_sgd"')
    if "local_sgd" in strategy:
        return wrap_in_local_sgd(given, strategy["local_sgd"], replicas), 1.0
    if "vote" not in strategy:
        return given, 1.0
    facts = strategy.reasons.get("vote", "").split("; ")  # a saved strategy tells of another run's rate
    strategy.reasons["vote"] = "; ".join(fact for fact in facts if _REPLACES not in fact)
    if isinstance(given, VotingOptimizer) and not strategy["vote"]:
        return given, 1.0
    optimizer, share = _build_voting(given, model, dict(strategy["vote"]), replicas)
    new, old = type(optimizer).__name__, type(given).__name__
    if has_scheduler:
        strategy.add_reason("vote", f"{new} {_REPLACES} {old}, at {share:.3g} times the scheduler's rates")
    else:
        rates = " and ".join(dict.fromkeys(f"{float(group['lr']):.3g}" for group in optimizer.param_groups))
        strategy.add_reason("vote", f"{new} at lr {rates} {_REPLACES} {old}")
    return optimizer, share or 1.0


def _build_voting(
    given: Optimizer, model: nn.Module, config: Config, replicas: GroupLike
) -> tuple[Optimizer, float]:
    """Of the settings of `given`, it keeps those that apply to the new method and are not in `config`."""
    if any(old.get("maximize") for old in given.param_groups):
        raise ValueError("vote cannot maximize: negate the loss instead")
    own, is_lion = _method_of(given), getattr(given, "state_kind", None) == "Lion"
    name = config.pop("optimizer", None)
    method = own if own and not name else voting_methods()[name or "lion"]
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
