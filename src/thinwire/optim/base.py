"""Small things that all the optimizers use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from thinwire._utils.shards import is_sharded


@dataclass(frozen=True)
class Stats:
    """This worker's totals since the optimizer was built."""

    bytes_sent: int = 0
    seconds_waited: float = 0.0
    members: int = 1
    skipped_steps: int = 0


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def check_factor(name: str, value: float) -> None:
    if not 0 <= value <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite in fp32 and at least 0, not {value}")


def place_gradients(params: Iterable[Any]) -> None:
    """Under tensor parallelism a gradient may be a partial sum, which its parameter is not."""
    for param in filter(is_sharded, params):
        if param.grad is not None and param.grad.placements != param.placements:
            param.grad = param.grad.redistribute(placements=param.placements)
