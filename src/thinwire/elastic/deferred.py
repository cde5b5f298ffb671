"""Small all-gathers, as of a loss, that travel with the next step and so cost no round of their own."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from thinwire.comm.groups import Group


@dataclass(eq=False)
class DeferredGather:
    own: Tensor
    rows: Tensor | None = None  # every member's, once a round has carried it


def start_gathers(gathers: list[DeferredGather], everyone: Group) -> Callable[[], list[Tensor]]:
    pending = [everyone.all_gather(gather.own) for gather in gathers]
    return lambda: [finish() for finish in pending]


def deliver(gathers: list[DeferredGather], results: list[Tensor]) -> None:
    """Only once the round is complete, since its results may come from another member."""
    for gather, rows in zip(gathers, results, strict=True):
        gather.rows = rows
