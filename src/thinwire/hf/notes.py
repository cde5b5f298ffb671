"""The workers' totals, carried by the notes of an optimizer that exchanges in the background.

Notes come late, and some never do. So each holds its writer's totals since it began, and the newest counts.
"""

import math
import secrets
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from thinwire.comm import Group
from thinwire.comm.machine import Machine
from thinwire.elastic import ElasticGroup
from thinwire.optim.local_sgd.streaming.riders import NOTE_LENGTH

_TOPIC = "Trainer's logging"


class Totals(NamedTuple):
    """`loss` is a sum over the steps, each times its `weight`. The tokens are the Trainer's and TRL's."""

    loss: float = 0.0
    weight: float = 0.0
    input_tokens: float = 0.0
    trl_tokens: float = 0.0
    flos: float = 0.0

    @classmethod
    def of_all(cls, parts: Iterable[Sequence[float]]) -> Self:
        return cls(*map(math.fsum, zip(*parts, strict=True)))

    def since(self, earlier: Sequence[float]) -> Self:
        return self.of_all([self, [-value for value in earlier]])

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.weight if self.weight > 0 else None


FREE_SLOTS = NOTE_LENGTH - 2 - len(Totals())  # at the front of a note, for callbacks


class NotedTotals:
    """What this worker has counted, and what it has heard of all. A machine's workers count as one.

    Args:
        before: the run's counts before any worker that will be heard began.
        ignored: the `writers` of the last call of `train`, whose notes may still come.
    """

    def __init__(self, optimizer: Any, group: Group, before: Totals, ignored: Iterable[int]) -> None:
        self._ignored = set(ignored)
        self._optimizer, self._group, self._before = optimizer, group, before
        self._machine = group.machine if isinstance(group, ElasticGroup) else Machine()
        self._heard: dict[int, list[float]] = {}  # by writer: how often it had added, and its totals then
        self._logged = Totals()
        self.start_anew()

    def start_anew(self) -> None:
        """Under a new name, so that what was heard of this worker before it was dropped still counts."""
        self._writer, self._count, self._own = secrets.randbits(48), 0, Totals()

    def add(self, new: Totals) -> None:
        """After each step, on every worker of a machine. It also reads that step's notes."""
        own = [self._writer, *new]
        ours = self._machine.share(_TOPIC, own) if self._machine.size > 1 else [own]
        self._writer, self._count = int(ours[0][0]), self._count + 1
        self._own = Totals.of_all([self._own, *(theirs[1:] for theirs in ours)])
        if (notes := self._optimizer.notes) is not None:
            self._hear(row[FREE_SLOTS:] for row in notes.rows)

    def post(self) -> None:
        self._optimizer.note = [*self._optimizer.note[:FREE_SLOTS], self._writer, self._count, *self._own]

    def catch_up(self) -> None:
        """Waits for the others, and hears their totals as they are now."""
        self._hear(self._group.share(_TOPIC, [self._writer, self._count, *self._own]))

    @property
    def writers(self) -> list[int]:
        return list(self._heard)

    @property
    def heard(self) -> Totals:
        """It is the same on all workers after `catch_up`, and always if they step together."""
        return Totals.of_all([self._before, *(totals for _, *totals in self._heard.values())])

    @property
    def newest(self) -> Totals:
        """This worker's part is up to date."""
        others = (totals for writer, (_, *totals) in self._heard.items() if writer != self._writer)
        return Totals.of_all([self._before, self._own, *others])

    def take_mean_loss(self) -> float | None:
        """Of the steps that were heard of since the last call, if any."""
        earlier, self._logged = self._logged, self.heard
        return self._logged.since(earlier).mean_loss

    def state_dict(self) -> dict[str, Any]:
        heard = [[writer, *rest] for writer, rest in self._heard.items()]
        return {"before": list(self._before), "heard": heard, "logged": list(self._logged)}

    def load_state_dict(self, theirs: dict[str, Any]) -> None:
        self._before, self._logged = Totals(*theirs["before"]), Totals(*theirs["logged"])
        self._heard = {writer: rest for writer, *rest in theirs["heard"]}
        self.start_anew()

    def _hear(self, rows: Iterable[Sequence[float]]) -> None:
        for writer, count, *totals in rows:
            if (
                self._heard.get(int(writer), [0])[0] < count and writer not in self._ignored
            ):  # a joiner's is 0
                self._heard[int(writer)] = [count, *totals]
