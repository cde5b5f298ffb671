"""Helpers for any torch optimizer."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def unwrap_optimizer(optimizer: Optimizer | None) -> Optimizer | None:
    """Looks through a wrapper such as Accelerate's."""
    inner = getattr(optimizer, "optimizer", None)
    return optimizer if inner is None else unwrap_optimizer(inner)


def parameters_of(optimizer: Optimizer | None) -> list[Tensor]:
    """Those of all its groups, in order."""
    params: list[Tensor] = []
    for group in [] if optimizer is None else optimizer.param_groups:
        params += group["params"]
    return params


def parameters_by_key(state_dict: dict[str, Any], optimizer: Optimizer) -> dict[Any, Tensor]:
    """The parameter that each key of `state_dict["state"]` stands for. torch checks that the groups fit."""
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    return dict(zip(keys, parameters_of(optimizer), strict=False))
