"""Who leads, who speaks, and who wants to stop. All of it is settled by a few numbers beside each vote."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinwire.comm import Group
from thinwire.elastic import ElasticGroup, Event
from thinwire.errors import ExchangeError, InputError, warn

TERMINALS = 2**48  # whole numbers below this are exact in a roll
_SECONDS_BETWEEN_ROLLS = 2.0  # under local SGD. A request to stop may wait this long


class Request(IntEnum):
    NONE = 0
    SIGNAL = 1  # to this worker alone
    LAUNCHER = 2  # to all of its workers, which may see it a step apart


@dataclass
class Post:
    """A worker's place on its machine. Signal handlers set `request`."""

    local_rank: int
    terminal: int = 0  # a random number that the workers of one launcher share
    may_speak: bool = True
    request: Request = Request.NONE


@dataclass(frozen=True)
class Roll:
    """What the workers told each other at one step."""

    loss: float
    batches: int  # that went into the step
    run_stops: bool
    own_batch_counts: bool = True
    worker_leaves: bool = False
    clock: float = 0.0  # the leader's before this step, for the others to catch up with
    traffic: tuple[float, float] = (0, 0.0)  # likewise, its bytes sent and seconds waited
    columns: dict[str, Any] = field(default_factory=dict)  # more for metrics.jsonl


class Crew:
    """Fixed workers: the first leads and speaks, and any of them stops all."""

    def __init__(self, group: Group, post: Post) -> None:
        self.group, self.post = group, post
        self._steps_to_roll = 0
        self._writer = 0  # the rank that has written the results

    @property
    def number(self) -> int:
        """A worker that joins again gets a new one."""
        return self.group.rank

    @property
    def leads(self) -> bool:
        return self.group.rank == 0 and self.group.is_member

    @property
    def speaks(self) -> bool:
        return self.leads

    def place_of_results(self, out: Path) -> str:
        return str(out)

    def on_leader(self, action: Callable[[], None], *, workers: int = 1) -> None:
        """The first `workers` act, or the next if they are lost meanwhile, and all learn of a failure.

        They act outside the group's own calls, so `action` may run collectives among them.
        """
        if problem := self._act(action, 0, workers):
            raise InputError(problem)

    def write_results(self, write: Callable[[], None], *, workers: int) -> None:
        self.on_leader(write, workers=workers)

    def _act(self, action: Callable[[], None], first: int, workers: int) -> str | None:
        """Returns what went wrong on the `workers` from rank `first` on."""
        reports: list[str | None] = []
        while self.group.is_member and all(report is None for report in reports):
            report = None
            if 0 <= self.group.rank - min(first, self.group.size - workers) < workers:
                try:
                    action()
                    report = ""
                except ExchangeError:  # it has lost one of its shards, and with that the lead
                    raise
                except Exception as error:
                    report = str(error) or type(error).__name__
            reports = self.group.share("the leader's work", report)
        return next(filter(None, reports), None)

    def call_roll(
        self,
        loss: float,
        step_seconds: float,
        local_steps: int,
        clock: float = 0.0,
        traffic: tuple[float, float] = (0, 0.0),
    ) -> Callable[[], Roll]:
        """Call it before the step, and its result after. Beside a vote, the numbers cost no round trip.

        Args:
            step_seconds: what this worker's last step took.
            local_steps: local SGD's interval, or 0. Its steps wait for nobody, so most of them go without a
                roll, and the loss is this worker's own.
            clock: the seconds that the run has taken, by this worker's count.
            traffic: likewise, the bytes sent and the seconds waited.
        """
        is_due, self._steps_to_roll = self._steps_to_roll <= 0, self._steps_to_roll - 1
        pending = self._send([step_seconds, clock, *traffic, loss, self.post.request], is_due)

        def finish() -> Roll:
            if (rows := pending()) is None:
                return Roll(
                    loss,
                    self.group.size,
                    run_stops=False,
                    clock=clock,
                    traffic=traffic,
                    columns=self._columns(),
                )
            seconds, clocks, sent, waited, *columns = rows.T
            steps = int(_SECONDS_BETWEEN_ROLLS / max(seconds.max().item(), 1e-6))
            self._steps_to_roll = min(steps, local_steps) - 1
            roll = replace(
                self._read(*columns), clock=clocks[0].item(), traffic=(sent[0].item(), waited[0].item())
            )
            return replace(roll, loss=loss) if local_steps else roll

        return finish

    def _send(self, numbers: list[float], is_due: bool) -> Callable[[], Tensor | None]:
        return self.group.all_gather(torch.tensor(numbers, dtype=torch.float64)) if is_due else lambda: None

    def _read(self, *columns: Tensor) -> Roll:
        losses, requests = columns
        return Roll(_mean(losses), len(losses), bool(requests.any()), columns=self._columns())

    def _columns(self) -> dict[str, Any]:
        return {"members": self.group.size}


class ElasticCrew(Crew):
    """The oldest member leads, and the oldest of each launcher speaks."""

    group: ElasticGroup

    def __init__(self, group: ElasticGroup, post: Post) -> None:
        super().__init__(group, post)
        self._neighbours: set[int] = set()  # the numbers of the members that share our terminal
        self._events: list[Event] = []

    @property
    def number(self) -> int:
        return self.group.members[self.group.rank].number if self.group.is_member else -1

    @property
    def speaks(self) -> bool:
        if not self._neighbours:  # before the first step
            return self.post.local_rank == 0
        numbers = (member.number for member in self.group.members if member.number in self._neighbours)
        return self.post.may_speak and next(numbers, None) == self.number

    def place_of_results(self, out: Path) -> str:
        return (
            str(out)
            if self.group.rank == self._writer
            else f"the --out of {self.group.members[self._writer]}"
        )

    def write_results(self, write: Callable[[], None], *, workers: int) -> None:
        """If the leader's disk fails, the next `workers` try."""
        first = 0
        while problem := self._act(write, first, workers):
            first += workers
            if first >= self.group.size:
                raise InputError(problem)
            warn(f"{problem}. The next worker tries")
        self._writer = min(first, len(self.group.members) - workers)

    def _send(self, numbers: list[float], is_due: bool) -> Callable[[], Tensor | None]:
        """Also when it is not due, since a joiner comes in at an exchange and needs a roll there."""
        finish = self.group.ride(
            torch.tensor([*numbers, self.post.terminal, self.number], dtype=torch.float64)
        )
        return lambda: finish(is_due)

    def _read(self, *columns: Tensor) -> Roll:
        losses, requests, terminals, numbers_before = columns
        numbers, rank = torch.tensor([member.number for member in self.group.members]), self.group.rank
        # Whoever joined inside this step has a new number, and a loss from weights that it has replaced.
        counts = numbers_before == numbers
        self._neighbours = set(numbers[terminals == self.post.terminal].tolist())
        goes = (requests != Request.NONE) | torch.isin(terminals, terminals[requests == Request.LAUNCHER])
        shards = self.group.shards
        goes = goes.view(-1, shards).any(1).repeat_interleave(shards)  # a replica leaves as one
        return Roll(
            _mean(losses[counts]),
            int(counts.sum()),
            run_stops=bool(goes.all()),
            own_batch_counts=bool(counts[rank]),
            worker_leaves=bool(goes[rank]),
            columns=self._columns(),
        )

    def _columns(self) -> dict[str, Any]:
        events = self._settled_events()
        return {"members": len(self.group.members), **({"events": events} if events else {})}

    def _settled_events(self) -> list[dict[str, Any]]:
        """A departure waits for the first step without that member, so all put it into the same row."""
        events, members = [*self._events, *self.group.take_events()], self.group.members
        self._events = [event for event in events if event.kind != "joined" and event.member in members]
        return [asdict(event) for event in events if event not in self._events]


def _mean(losses: Tensor) -> float:
    return losses.contiguous().mean().item()
