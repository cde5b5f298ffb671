"""The optimizer that a strategy calls for: the user's own, one that votes, or either inside local SGD."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from thinwire.auto.methods import Config, local_sgd_arguments
from thinwire.auto.strategy import Strategy
from thinwire.comm import GroupLike
from thinwire.optim import Lion, LocalSGD, Muon, SyncedElsewhere, VotingOptimizer
from thinwire.optim.voting.hidden import hidden_in_model

# Each one's best learning rate in the race of docs/benchmarks.md, as a share of AdamW's.
RATE_SHARES = {"lion": 0.25, "muon": 0.5}
_REPLACES = "takes the place of"
_LION_OPTIONS = ("aggregate", "ties", "rounds", "check_every", "max_skips")
_LION_GROUP_OPTIONS = ("betas", "compensate", "momentum_bits", "max_grad_norm")


def for_replicas(
    optimizer: Optimizer, model: nn.Module, strategy: Strategy, replicas: GroupLike, *, is_scheduled: bool
) -> tuple[Optimizer, float]:
    """Also returns its rate as a share of the given one's. `replicas` hold the same shards as this rank."""
    if isinstance(optimizer, LocalSGD):
        raise ValueError('optim_func builds a LocalSGD: give the inner optimizer, and the method "local_sgd"')
    if "vote" in strategy:
        return _voting(optimizer, model, strategy, replicas, is_scheduled)
    if isinstance(optimizer, VotingOptimizer):
        optimizer.group_argument = SyncedElsewhere()
    if "local_sgd" in strategy:
        return LocalSGD(optimizer, **local_sgd_arguments(strategy["local_sgd"]), group=replicas), 1.0
    return optimizer, 1.0


def _voting(
    given: Optimizer, model: nn.Module, strategy: Strategy, replicas: GroupLike, is_scheduled: bool
) -> tuple[Optimizer, float]:
    config = dict(strategy["vote"])
    facts = strategy.reasons.get("vote", "").split("; ")  # a saved strategy tells of another run's rate
    strategy.reasons["vote"] = "; ".join(fact for fact in facts if _REPLACES not in fact)
    if isinstance(given, VotingOptimizer) and not config:
        given.group_argument = replicas
        return given, 1.0
    kind = config.pop("optimizer", "muon" if isinstance(given, Muon) else "lion")
    if any(old.get("maximize") for old in given.param_groups):
        raise ValueError("vote cannot maximize: negate the loss instead")
    is_lion = getattr(given, "state_kind", None) == "Lion"
    share = 1.0 if is_lion else RATE_SHARES[kind]  # any other's rate is too large for signs
    inherited = [key for key in _LION_GROUP_OPTIONS if is_lion and key not in config]
    if isinstance(given, VotingOptimizer):
        config = {**{key: getattr(given, key) for key in _LION_OPTIONS}, **config}
    names = {param: name for name, param in model.named_parameters()}
    hidden = (
        given.direction.hidden
        if isinstance(given, Muon)
        else set(map(model.get_parameter, hidden_in_model(model)))
    )
    rate = config.pop("lr", share * given.defaults["lr"])
    share = rate / given.defaults["lr"] if given.defaults["lr"] else share
    decay = config.pop("weight_decay", None)
    groups = []
    for old in given.param_groups:
        # What decays in a step is lr times weight_decay, so that product is kept.
        kept = old.get("weight_decay", 0.0) / (share or 1)
        is_exempt = not kept and any(other.get("weight_decay") for other in given.param_groups)
        group: Config = {"lr": old["lr"] * share if given.defaults["lr"] else old["lr"] * share or rate}
        group.update({key: old[key] for key in inherited if key in old})
        group["weight_decay"] = kept if decay is None or is_exempt else decay
        group["params"] = [(names.get(param, ""), param) for param in old["params"]]
        if kind == "muon":
            group["orthogonalize"] = [name for name, param in group["params"] if param in hidden]
        groups.append(group)
    if "betas" in config:
        config["betas"] = tuple(config["betas"])
    build: Any = Muon if kind == "muon" else Lion
    optimizer: Optimizer = build(groups, lr=rate, **config, group=replicas)
    new, replaced = type(optimizer).__name__, type(given).__name__
    if is_scheduled:
        change = f"{new} {_REPLACES} {replaced}, at {share:.3g} times the scheduler's rates"
    else:
        rates = " and ".join(dict.fromkeys(f"{float(group['lr']):.3g}" for group in groups))
        change = f"{new} at lr {rates} {_REPLACES} {replaced}"
    strategy._add_reason("vote", change)
    return optimizer, share or 1.0
