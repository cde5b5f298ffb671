"""The shared state of members that step at their own pace. All work it out alike from the flights' riders."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from thinwire.exchange.levels import Levels
from thinwire.optim.local_sgd.streaming.pace import Pace
from thinwire.optim.local_sgd.streaming.riders import Rider, Timing
from thinwire.optim.local_sgd.unequal.links import Division, divide

_TELLING_BYTES = 2**15
_RISING = 1.15  # a link's measured speed, over that at the last flight
_STEPS_OF_GRACE, _LEAST_GRACE, _FIRST_GRACE = 1.5, 0.02, 1.0  # the last two are seconds


@dataclass
class UnequalPace(Pace):
    """The fastest member sets the pace of the flights.

    Attributes:
        samples: all that flights have told of.
        run_steps: the largest of the members' estimates.
        grace: the seconds for which a flight waits for the end of a member's step.
        numbers: of the members that the `division` is for.
        uplinks: the speeds that it follows from.
        divided_at: the flight that last changed its shares.
    """

    samples: int = 0
    run_steps: int = 0
    grace: float = _FIRST_GRACE
    numbers: list[int] = field(default_factory=list)
    uplinks: list[float] = field(default_factory=list)
    division: Division = field(default_factory=Division)
    divided_at: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.division, dict):
            self.division = Division(**self.division)

    def plan_flight(self, interval: int, *, is_timed: bool) -> dict[str, Any]:
        """A latency from before the slices moved was a slow link's queue, and would make flights long."""
        plan = super().plan_flight(interval, is_timed=is_timed)
        plan["measures_latency"] |= is_timed and self.flights == self.divided_at
        return plan

    def stride_of(self, number: int, uplink: float, nbytes: int) -> int:
        """For a fragment of `nbytes`. Strides need no agreement, so a member goes by its newest `uplink`.

        A short message makes a link look slower than it is. So a member sends twice as much now and then, and
        again for as long as that makes its link look faster.
        """
        last = dict(zip(self.numbers, self.uplinks, strict=False))
        if number not in last:
            return 1
        uplinks = list((last | {number: uplink}).values())
        strides = divide(uplinks, nbytes, self.division, idle_seconds=self.grace).strides
        stride = strides[self.numbers.index(number)] if strides else 1
        if self.is_probe or uplink > _RISING * last[number] > 0:
            return max(1, min(stride // 2, nbytes // _TELLING_BYTES))
        return stride

    def follow(self, sizes: Sequence[int], riders: Sequence[Rider], *, has_moved: bool) -> None:
        timings, reports = [rider.timing for rider in riders], [rider.report for rider in riders]
        self.samples += round(sum(report.fresh for report in reports))
        self.run_steps = max(self.run_steps, *(int(report.run_steps) for report in reports))
        if (numbers := [rider.number for rider in riders]) != self.numbers:
            self.members, self.numbers, self.uplinks, self.division = len(numbers), numbers, [], Division()
        if not has_moved:
            return
        count = min(self.fragments, len(sizes))
        self.pass_turn(count)
        self.flight_steps = max(1, *(int(timing.step) for timing in timings))
        if working := [rider.timing.step_seconds for rider in riders if rider.report.rate]:
            self.grace = max(_STEPS_OF_GRACE * min(working), _LEAST_GRACE)
            nbytes, before = Levels(self.width).bytes_for(sum(sizes)) / count, self.division
            self.uplinks = [report.uplink for report in reports]
            self.division = divide(self.uplinks, nbytes, before, idle_seconds=self.grace)
            if self.division.shares != before.shares:
                self.divided_at = self.flights
            if self.flights > self.divided_at + 1:  # a flight tells how long the one before it took
                step_seconds = max(each for each in working if each <= self.grace)
                self._fit_to_link(sizes, _of_whole_flights(riders), step_seconds)


def _of_whole_flights(riders: Sequence[Rider]) -> list[Timing]:
    """A member on a slow link has the result long before it has sent its own reply."""
    least = max(rider.report.uplink for rider in riders) / 2
    return [rider.timing for rider in riders if not 0 < rider.report.uplink < least]
