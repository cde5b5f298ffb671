"""What the training thread and the `Courier` hand each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from thinwire.elastic import Parties
from thinwire.exchange import Activity, Standing
from thinwire.optim.local_sgd.streaming.riders import Reason
from thinwire.sync import Outcome


class Count(NamedTuple):
    """Of this member's own work so far."""

    steps: int = 0
    samples: int = 0


@dataclass
class Post:
    """What the training thread has last told the courier."""

    count: Count = field(default_factory=Count)
    run_steps: int = 0
    stepped_at: float = 0.0
    reasons: Reason = Reason.NONE
    entry: Sequence[float] = ()  # its number and its note
    check: tuple[int, int] = (-1, 0)  # the turn and the hash of a check of the tensors that are not trained
    waits_in: Activity | None = None
    is_feeding: bool = False  # a joiner, who could not catch up with flights that went on meanwhile


class Landed(NamedTuple):
    """A flight, without its tensors."""

    name: str
    outcome: Outcome
    parties: Parties
    standing: Standing
    params: list[int]


@dataclass
class Arrears:
    """What has landed since the training thread last collected. `changes` are by index."""

    count: int = 0
    flights: list[Landed] = field(default_factory=list)  # of those in which nobody had a move, the last
    changes: dict[int, Tensor] = field(default_factory=dict)  # to be taken from the weights
    records: list[Any] | None = field(default_factory=list)  # for joiners, or None if there were too many


class Shared(NamedTuple):
    """Of one parameter. None of these tensors ever changes."""

    anchor: Tensor
    velocity: Tensor | None
    error: Tensor | None
