"""What a voting optimizer brings to a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from thinwire.exchange import Flag
from thinwire.kernels import Slot, TallyRule
from thinwire.optim.voting.overlap import Backward
from thinwire.sync.model.untrained import Remainder


@dataclass(frozen=True)
class Proposal:
    step: int
    params: list[Tensor]
    slot_of: Callable[[Tensor], Slot]  # allocates state, so it is not called for frozen parameters
    ballot_of: Callable[[Tensor, Slot], Slot]  # the slot whose signs stand for this one in the vote
    settings: dict[str, Any]  # must be equal on all members
    rule: TallyRule
    rounds: int
    overflowed: bool  # known already, whatever the gradients now hold
    check: int | None  # its number, if the weights are compared at this step
    remainder: Remainder
    on_applied: Callable[[], None]
    backward: Backward | None  # if it ran inside `overlap()`
    is_current: Callable[[], Flag]  # whether the gradients are still those that it left
