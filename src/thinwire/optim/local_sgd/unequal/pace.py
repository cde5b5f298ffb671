"""The shared state of members that step at their own pace. All work it out alike from the flights' riders."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from thinwire.exchange.levels import Levels
from thinwire.optim.local_sgd.streaming.pace import Pace
from thinwire.optim.local_sgd.streaming.riders import Rider
from thinwire.optim.local_sgd.unequal.links import Division, divide

_TELLING_BYTES = 2**15
_STEPS_OF_GRACE, _LEAST_GRACE, _FIRST_GRACE = 1.5, 0.02, 1.0  # the last two are seconds


@dataclass
class UnequalPace(Pace):
    """The fastest member sets the pace of the flights.

    Attributes:
        samples: all that flights have told of.
        run_steps: the largest of the members' estimates.
        grace: the seconds for which a flight waits for the end of a member's step.
        numbers: of the members that the `division` is for.
        divided_at: the flight that last changed its shares.
    """

    samples: int = 0
    run_steps: int = 0
    grace: float = _FIRST_GRACE
    numbers: list[int] = field(default_factory=list)
    division: Division = field(default_factory=Division)
    divided_at: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.division, dict):
            self.division = Division(**self.division)

    def stride_of(self, number: int, nbytes: int) -> int:
        """For a fragment of `nbytes`. Now and then a member sends enough to see its link recover."""
        stride = dict(zip(self.numbers, self.division.strides, strict=False)).get(number, 1)
        return max(1, min(stride, nbytes // _TELLING_BYTES)) if self.is_probe else stride

    def follow(self, sizes: Sequence[int], riders: Sequence[Rider], *, has_moved: bool) -> None:
        timings, reports = [rider.timing for rider in riders], [rider.report for rider in riders]
        self.samples += round(sum(report.fresh for report in reports))
        self.run_steps = max(self.run_steps, *(int(report.run_steps) for report in reports))
        if (numbers := [rider.number for rider in riders]) != self.numbers:
            self.members, self.numbers, self.division = len(numbers), numbers, Division()
        if not has_moved:
            return
        count = min(self.fragments, len(sizes))
        self.pass_turn(count)
        self.flight_steps = max(1, *(int(timing.step) for timing in timings))
        if working := [rider.timing.step_seconds for rider in riders if rider.report.rate]:
            self.grace = max(_STEPS_OF_GRACE * min(working), _LEAST_GRACE)
            nbytes, before = Levels(self.width).bytes_for(sum(sizes)) / count, self.division
            self.division = divide(
                [report.uplink for report in reports], nbytes, before, idle_seconds=self.grace
            )
            if self.division.shares != before.shares:
                self.divided_at = self.flights
            if self.flights > self.divided_at + 1:  # a flight tells how long the one before it took
                self._fit_to_link(sizes, timings, max(each for each in working if each <= self.grace))
