"""Shares a flight's bytes out among unequal links, so that neither of its hops waits for one of them.

In units of the fragment, a member of N whose slice is a share s sends 1 - s in the first hop, and
(N - 1) * s in the second. No owner can begin the second until all have ended the first, so a flight takes as
long as the slowest of each. Shares in proportion to the speeds make the second as short as it can be. A
member that would hold up the first has no slice, and sends only every k-th chunk.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

_MOST_STRIDE = 16
_WORTHWHILE = 1.3  # a flight's time before a change, over that after it. Measured speeds are noisy
_WORTH_CORRECTING = 1.15  # likewise, for slices that have moved. The first speeds are the least sure
_NOISE = 1.2  # speeds within this factor of the median count as equal
_TOO_SLOW = 0.5  # of the median speed. So at least half of the members send everything
_FILLED = 0.8  # of the first hop, by a slow link. Heartbeats and acknowledgements take much of such a link


@dataclass(frozen=True)
class Division:
    """By rank. Both are empty if all are alike."""

    shares: list[float] = field(default_factory=list)
    strides: list[int] = field(default_factory=list)


def divide(speeds: Sequence[float], nbytes: float, before: Division, *, idle_seconds: float) -> Division:
    """For uplinks of `speeds` bytes a second, of which 0 is unknown, and a fragment of `nbytes`.

    Args:
        idle_seconds: a flight that takes less is not worth changing.
    """
    count, known = len(speeds), [speed for speed in speeds if speed]
    before = before if len(before.shares) == count else Division()
    if count < 2 or 2 * len(known) < count:
        return before
    speeds = [speed or statistics.median_high(known) for speed in speeds]
    best = _with_strides(_shares(speeds), speeds)
    kept = _with_strides(before.shares, speeds) if before.shares else before  # new strides cost nothing
    equal, now, least = (nbytes * _seconds(each, speeds) for each in (Division(), kept, best))
    if equal <= max(idle_seconds, _WORTHWHILE * least) / (1.15 if before.shares else 1):
        return Division()
    return best if now > _WORTH_CORRECTING * least or not before.shares else kept


def _keep_up(speeds: Sequence[float]) -> list[bool]:
    least = _TOO_SLOW * statistics.median_high(speeds)
    return [speed >= least for speed in speeds]


def _shares(speeds: Sequence[float]) -> list[float]:
    if len(speeds) == 2:  # a pair has no slices
        return [0.5, 0.5]
    median = statistics.median_high(speeds)
    steady = [median if 1 / _NOISE < speed / median < _NOISE else speed for speed in speeds]
    usable = [speed * keeps_up for speed, keeps_up in zip(steady, _keep_up(speeds), strict=True)]
    total = math.fsum(usable)
    return [round(speed / total, 4) for speed in usable]


def _with_strides(shares: list[float], speeds: Sequence[float]) -> Division:
    times = [(1 - share) / speed for share, speed in zip(shares, speeds, strict=True)]
    keep_up = _keep_up(speeds)
    room = _FILLED * max(itertools.compress(times, keep_up))
    strides = [
        1 if keeps_up else max(1, min(math.ceil(time / room), _MOST_STRIDE))
        for time, keeps_up in zip(times, keep_up, strict=True)
    ]
    return Division(shares, strides)


def _seconds(division: Division, speeds: Sequence[float]) -> float:
    """Of a flight, for each byte of the fragment."""
    count = len(speeds)
    parts = list(
        zip(division.shares or [1 / count] * count, division.strides or [1] * count, speeds, strict=True)
    )
    if count == 2:
        return max(1 / stride / speed for _, stride, speed in parts)
    first = max((1 - share) / stride / speed for share, stride, speed in parts)
    return first + (count - 1) * max(share / speed for share, _, speed in parts)
