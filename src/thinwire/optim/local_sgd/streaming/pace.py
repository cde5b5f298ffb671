"""What `bits` comes to: the fragments, their encoding, the steps that each is in flight, and the outer step.

All members compute this alike from what they have in common, so it needs no exchange of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from thinwire.exchange.levels import WIDTHS, Levels
from thinwire.optim.local_sgd.state.flat import deal
from thinwire.optim.local_sgd.streaming.riders import Timing

FEW_MEMBERS = 4  # with more, noise cancels so well in their mean that the method changes

_PACKET_SHARE = 1.08  # the headers of TCP, IP and Ethernet, and acknowledgements
_BYTES_FOR_A_PEER = 1800  # in each flight: the header, the transport's own messages, and acknowledgements
_SPARE_STEPS = 0.3  # in each flight, for its round trips and its encoding, while the link carries nothing
_MOST_FRAGMENTS = 32
_DELAY_COST = 1.0  # of a step in flight, beside that of a step more between two turns

# Under "auto".
FIRST_FRAGMENTS, _FIRST_LEAD = 16, 16
_IDLE_STEPS = 0.75  # that the link waits on average, until the last member's step ends
_BUSY_OVER_IDLE = 5.0
_KEPT_WITHIN = (0.8, 1.6)  # of the best length of a flight. New fragments cost what their owners were owed
# Two flights leave before all know that the link has slowed, and at a fifth of its speed they take as long as
# ten.
_AMPLE_FLIGHTS, _LEAST_FLIGHTS, _LEAST_LEAD = 16, 3, 4
LONGEST_LEAD = 256  # the steps that a member takes without a flight
_SECONDS_APART = 12.0  # a stop waits this long for the slowest member, and torchrun kills after 30 s
_FLIGHTS_BETWEEN_PROBES = 16


def outer_settings(workers: int, interval: int, *, is_regular: bool) -> dict[str, Any]:
    """Of the outer SGD, for the mean of so many workers' moves over `interval` steps.

    Noise cancels in a mean, which so falls short of each move, and momentum makes up for it. Over few steps
    it would mostly add to the inner optimizer's lag. A worker alone has nothing to make up for, and `sync()`
    no later steps to look ahead to.
    """
    momentum = 0.0
    if is_regular and workers > 1:
        doublings = max(math.log2(workers / FEW_MEMBERS), 0)
        momentum = min(0.45 + 0.075 * doublings, 0.7) * min((interval + 2) / 9, 1)
        momentum = round(momentum, 4)  # logarithms differ in their last bit between platforms
    return {"lr": 1.0, "momentum": momentum, "nesterov": bool(momentum)}


@dataclass
class Pace:
    """Shared state. It changes when a flight lands, and when the workers agree anew.

    Attributes:
        members: as of the last flight.
        width: the bits of a value.
        turn: the fragment that leaves next.
        flights: the regular ones that have landed.
        flight_steps: under "auto", from the flight before the last one until that left.
    """

    members: int
    fragments: int = 1
    width: int = WIDTHS[0]
    turn: int = 0
    flights: int = 0
    flight_steps: int = 1

    @property
    def is_probe(self) -> bool:
        """Whether the next flight is to measure the link."""
        return self.flights % _FLIGHTS_BETWEEN_PROBES == 0

    def plan_flight(self, interval: int, *, is_timed: bool) -> dict[str, Any]:
        """`interval` is the steps between two turns of its fragment."""
        return {
            "number": self.flights,
            "interval": interval,
            "width": self.width,
            "measures_latency": is_timed and self.is_probe,
        }

    def pass_turn(self, fragments: int) -> None:
        self.turn, self.flights = (self.turn + 1) % fragments, self.flights + 1

    def bytes_for(self, sizes: Sequence[int]) -> float:
        """What a member sends in a flight of parameters of these sizes."""
        return _bytes_for(sum(map(_padded, sizes)), self.members, self.width)

    def steps_for(self, sizes: Sequence[int], budget: float) -> int:
        return _steps_for(self.bytes_for(sizes), budget)

    def fit(self, sizes: Sequence[int], budget: float) -> None:
        """To a fixed `budget` of bytes a step. A move should wait for few steps, and be in flight for few."""
        sizes, plans = list(map(_padded, sizes)), []
        for count in range(1, min(_MOST_FRAGMENTS, len(sizes)) + 1):
            loads = [0] * count
            for size, fragment in zip(sizes, deal(sizes, count), strict=True):
                loads[fragment] += size
            for width in WIDTHS:
                steps = [_steps_for(_bytes_for(load, self.members, width), budget) for load in loads]
                delay = sum(load * each for load, each in zip(loads, steps, strict=True)) / max(sum(loads), 1)
                plans.append(
                    (sum(steps) + _DELAY_COST * delay, -width, count)
                )  # more bits if they cost no step
        _, negative_width, self.fragments = min(plans)
        self.width = -negative_width

    def _fit_to_link(self, sizes: Sequence[int], timings: Sequence[Timing], step_seconds: float) -> None:
        """Flights are as short as they can be while the link is seldom idle between two."""
        # The member that left last has waited for nobody.
        seconds_a_byte = min(filter(None, (timing.seconds_a_byte for timing in timings)), default=0.0)
        if not (seconds_a_byte and step_seconds):
            return
        latency = min(filter(None, (timing.latency for timing in timings)), default=0.0)
        best = _BUSY_OVER_IDLE * (_IDLE_STEPS * step_seconds + latency) / seconds_a_byte
        whole = {width: _bytes_for(sum(map(_padded, sizes)), self.members, width) for width in WIDTHS}
        if not _KEPT_WITHIN[0] <= whole[self.width] / self.fragments / best <= _KEPT_WITHIN[1]:
            self.width = next((w for w in WIDTHS if whole[w] >= _KEPT_WITHIN[0] * best), WIDTHS[-1])
            self.fragments = max(1, min(round(whole[self.width] / best), _MOST_FRAGMENTS, len(sizes)))


@dataclass
class BoundedPace(Pace):
    """Under "auto" in a fixed group, where members take the same steps but not at the same time.

    Attributes:
        bound: no member ends this step before the next flight has landed. So all are then sure to know what
            that flight has told. It falls only while all meet.
        slowest: the step at which the last flight left the member that was furthest behind.
        news: what flights have told, each with the step after which it takes effect.
    """

    bound: int = 0
    slowest: int = 0
    news: list[list[Any]] = field(default_factory=list)

    @classmethod
    def following_the_link(cls, sizes: Sequence[int], members: int, step: int) -> "BoundedPace":
        return cls(members, min(FIRST_FRAGMENTS, len(sizes)), bound=step + _FIRST_LEAD, slowest=step)

    def follow(self, sizes: Sequence[int], timings: Sequence[Timing]) -> None:
        slowest = int(min(timing.step for timing in timings))
        self.flight_steps = max(slowest - self.slowest, 1)
        self.slowest, self.bound = slowest, max(self.bound, slowest + self._lead(timings))
        self._fit_to_link(sizes, timings, max(timing.step_seconds for timing in timings))

    def _lead(self, timings: Sequence[Timing]) -> int:
        """Ample for a link that slows down, unless a fast member would use it up to get far ahead."""
        steps, seconds = [t.step for t in timings], [t.step_seconds for t in timings]
        lead: float = _LEAST_FLIGHTS * self.flight_steps + _LEAST_LEAD
        if min(seconds):
            apart, share = _SECONDS_APART / max(seconds), min(seconds) / max(seconds)
            # The slowest takes `share` of a step for each of the fastest's.
            until_apart = (apart - share * (max(steps) - min(steps))) / max(1 - share, 1e-3)
            lead = max(lead, apart, min(_AMPLE_FLIGHTS * self.flight_steps, until_apart))
        return math.ceil(min(lead, LONGEST_LEAD))


def _steps_for(nbytes: float, budget: float) -> int:
    return math.ceil(nbytes / budget + _SPARE_STEPS)


def _padded(size: int) -> int:
    return size + -size % Levels.chunk


def _bytes_for(values: int, members: int, width: int) -> float:
    """Each other member is sent its slice, and then ours. A member that is alone plans for a pair."""
    members = max(members, 2)
    payload = 2 * Levels(width).bytes_for(-(-values // members))
    return (members - 1) * (payload * _PACKET_SHARE + _BYTES_FOR_A_PEER)
