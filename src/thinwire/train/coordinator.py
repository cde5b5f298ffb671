"""Chooses the workers that write and print, and gathers all workers' figures at each step."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from thinwire.elastic import ElasticGroup, Event
from thinwire.errors import ExchangeError, ThinwireError, warn
from thinwire.train.job import Totals
from thinwire.train.launcher import Worker
from thinwire.train.stopping import StopPoll


@dataclass(frozen=True)
class StepReport:
    """What the workers told each other at one step."""

    loss: float
    batches: int  # that went into the step
    own_batch_counts: bool = True  # not on a worker that joined inside the step
    run_stops: bool = False
    worker_leaves: bool = False
    leaders_totals: tuple[float, ...] | None = None  # its seconds, bytes and seconds waited before the step

    def follow_leader(self, totals: Totals) -> None:
        """Takes the leader's counts, so that the metrics go on from them if this worker comes to lead."""
        if self.leaders_totals is not None:
            seconds, sent, totals.seconds_waited = self.leaders_totals
            totals.seconds, totals.bytes_sent = max(totals.seconds, seconds), round(sent)


class Coordinator:
    """The first member leads, and the first of each launcher prints. Elastic members are ranked by age."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._group = worker, worker.group
        self._elastic = worker.group if isinstance(worker.group, ElasticGroup) else None
        self._poll = StopPoll(worker.group, worker.stop, worker.launcher_id)
        self._neighbours: set[int] = set()  # the numbers of the members that share this worker's terminal
        self._events: list[Event] = []
        self._writer = 0  # the rank that has written the results

    @property
    def number(self) -> int:
        """A worker that joins again gets a new one."""
        return self._group.numbers[self._group.rank] if self._group.is_member else -1

    @property
    def leads(self) -> bool:
        return self._group.rank == 0 and self._group.is_member

    @property
    def speaks(self) -> bool:
        if not self._neighbours:  # before the first step
            return self._worker.local_rank == 0
        first = next((number for number in self._group.numbers if number in self._neighbours), None)
        return self._worker.may_speak and first == self.number

    def on_leader(self, action: Callable[[], None], error_type: type[Exception] = ThinwireError) -> None:
        """The leader acts, or the next member if the leader is lost meanwhile. If that fails, all raise."""
        if problem := self._act(action, 0, 1):
            raise error_type(problem)

    def write_results(self, write: Callable[[], None], workers: int) -> None:
        """The first `workers` write. In an elastic run the next ones try if that fails."""
        first = 0
        while problem := self._act(write, first, workers):
            first += workers
            if self._elastic is None or first >= self._group.size:
                raise ThinwireError(problem)
            warn(f"{problem}. The next worker tries")
        self._writer = min(first, len(self._group.numbers) - workers)

    def place_of_results(self, out: Path, flag: str) -> str:
        if self._group.rank == self._writer:
            return str(out)
        return f"the {flag} of {self._elastic.members[self._writer] if self._elastic else 'the first worker'}"

    def _act(self, action: Callable[[], None], first: int, workers: int) -> str | None:
        """Returns what went wrong on the `workers` from rank `first` on.

        They act outside the group's own calls, so `action` may run collectives among them.
        """
        group = self._group
        reports: list[str | None] = []
        while group.is_member and all(report is None for report in reports):
            report = None
            if 0 <= group.rank - min(first, group.size - workers) < workers:
                try:
                    action()
                    report = ""
                except ExchangeError:  # it has lost one of its shards, and with that the lead
                    raise
                except Exception as error:
                    report = str(error) or type(error).__name__
            reports = group.share("the leader's work", report)
        return next(filter(None, reports), None)

    def start_report(
        self, loss: float, totals: Totals, step_seconds: float, local_steps: int
    ) -> Callable[[], StepReport]:
        """Call it before the optimizer's step, and its result after. The arguments are `StopPoll.start`'s.

        Under local SGD most steps go without a poll, so the loss is always this worker's own.
        """
        numbers = [loss, totals.seconds, totals.bytes_sent, totals.seconds_waited or 0.0]
        read_poll = self._poll.start(step_seconds, local_steps, numbers)

        def finish() -> StepReport:
            if (poll := read_poll()) is None:
                return StepReport(loss, self._group.size)
            self._neighbours = poll.neighbours
            losses = poll.numbers[poll.took_part, 0]  # a joiner's is from weights that it has replaced
            return StepReport(
                loss if local_steps else losses.mean().item(),
                len(losses),
                bool(poll.took_part[self._group.rank]),
                poll.run_stops,
                poll.worker_leaves,
                tuple(poll.numbers[0, 1:].tolist()),
            )

        return finish

    def membership(self) -> dict[str, Any]:
        """The members and their changes, for the row of the step that has just ended."""
        settled = []
        if self._elastic is not None:
            # A departure waits for the first step without that member, so that all put it into the same row.
            events, members = [*self._events, *self._elastic.take_events()], self._elastic.members
            self._events = [event for event in events if event.kind != "joined" and event.member in members]
            settled = [asdict(event) for event in events if event not in self._events]
        return {"members": len(self._group.numbers), **({"events": settled} if settled else {})}
