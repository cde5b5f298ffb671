"""Shares a flight's bytes out among unequal links, so that all members have sent theirs at the same time.

In units of the fragment, a member of N whose slice is a share s sends 1 - s in the first hop, and
(N - 1) * s in the second. One that is too slow even with no slice sends only every k-th chunk.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

_MOST_STRIDE = 16
_WORTHWHILE = 1.3  # a flight's time before a change, over that after it. Measured speeds are noisy
_TOO_SLOW = 0.5  # of the time that the others need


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
    best = _best(speeds)
    equal, now, least = (_seconds(each, speeds, nbytes) for each in (Division(), before, best))
    if equal <= max(idle_seconds, _WORTHWHILE * least) / (1.15 if before.shares else 1):
        return Division()
    has_recovered = any(2 * new <= old for new, old in zip(best.strides, before.strides, strict=False))
    return best if has_recovered or now > _WORTHWHILE * least else before


def _best(speeds: Sequence[float]) -> Division:
    count, owners = len(speeds), sorted(speeds, reverse=True)
    while True:  # the time in which the owners send all, until each of them has some left for a slice
        time = (len(owners) + count - 2) / math.fsum(owners)
        if len(owners) == 1 or time * owners[-1] > 1:
            break
        owners.pop()
    # At least half of the members send everything, or one fast link would have the run to itself.
    time = max(time, 1 / statistics.median_high(speeds))
    rooms = [time * speed for speed in speeds]
    strides = [1 if room > _TOO_SLOW else min(math.ceil(1 / room), _MOST_STRIDE) for room in rooms]
    spare = [max(room - 1, 0.0) for room in rooms] if count > 2 else [1.0] * count
    return Division([round(each / math.fsum(spare), 4) for each in spare], strides)


def _seconds(division: Division, speeds: Sequence[float], nbytes: float) -> float:
    count = len(speeds)
    parts = zip(division.shares or [1 / count] * count, division.strides or [1] * count, speeds, strict=True)
    if count == 2:
        return nbytes * max(1 / stride / speed for _, stride, speed in parts)
    return nbytes * max(
        ((1 - share) / stride + (count - 1) * share) / speed for share, stride, speed in parts
    )
