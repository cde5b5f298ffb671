"""Moves micro-batches from slow workers to fast ones, so that all reach a vote at about the same time."""

import heapq
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire.comm import GroupLike, resolve_group

_RECENT_STEPS, _LEAST_STEPS = 7, 3  # whose median counts, so that an evaluation between two does not
_LEAST_GAIN = 0.05  # of a step's time. For less, the counts stay


class Load(NamedTuple):
    """Of a worker, or of workers that must take equally many micro-batches."""

    seconds: float  # for one micro-batch
    samples: int  # in one micro-batch
    usual: int  # micro-batches a step, without balancing
    present: int  # and with it


class AccumulationBalancer:
    """Moves micro-batches from slow workers to fast ones, so that all reach a vote at about the same time.

    A step keeps its total of samples, or gets up to one micro-batch more. Each worker takes at least one, and
    its vote counts the same however many it took. Every worker must make the same calls.

    The counts follow the measured time between steps, so such a run does not repeat bit for bit.

    Args:
        accumulation: the number of micro-batches that this worker would take without balancing.
        batch_size: the samples in one of them. It matters only if it differs between workers.
        group: the optimizer's group. The workers of one machine of an elastic run get the same count.
        shards: the number of consecutive ranks that hold one sharded replica, and so get the same count. An
            `ElasticGroup` knows that itself.

    Attributes:
        count: the number of micro-batches for this worker's next step. It changes only in `after_step`.
        counts: the counts of all workers, by `group.numbers`, for a loader that shares out data by them.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer, balancer = thinwire.Lion(model.parameters()), AccumulationBalancer(8)
        >>> for _ in range(balancer.count):
        ...     (model(torch.ones(4)) / balancer.count).backward()
        >>> balancer.before_step()
        >>> optimizer.step()
        >>> balancer.after_step()
    """

    def __init__(
        self, accumulation: int, *, batch_size: int = 1, group: GroupLike = None, shards: int = 1
    ) -> None:
        for name, value in (("accumulation", accumulation), ("batch_size", batch_size), ("shards", shards)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
        self._group = resolve_group(group)
        self._shards = self._group.shards or shards
        if self._group.size % self._shards:
            raise ValueError(f"{self._group.size} workers cannot form replicas of {shards} shards")
        self.count, self.batch_size, self._accumulation = accumulation, batch_size, accumulation
        self.counts: dict[int, int] = {}
        self._seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._began: float | None = None  # the first step is not timed: it allocates, and chooses kernels
        self._pending: Callable[[], Tensor | None] | None = None

    def start_clock(self) -> None:
        """Optional. Leaves the time since the last step, such as an evaluation's, out of the next one's."""
        if self._began is not None:
            self._began = time.perf_counter()

    def before_step(self, passes: int | None = None) -> None:
        """Call it just before `optimizer.step()`. Give the step's `passes` if they were not `count`."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if self._began is not None:
            self._seconds.append((time.perf_counter() - self._began) / (passes or self.count))
        seconds = statistics.median(self._seconds) if len(self._seconds) >= _LEAST_STEPS else 0.0
        own = Load(seconds, self.batch_size, self._accumulation, self.count)
        self._pending = self._group.gather_with_step(torch.tensor(own, dtype=torch.float64, device="cpu"))

    def after_step(self) -> None:
        """Call it just after `optimizer.step()`."""
        if self._pending is None:
            raise RuntimeError("call before_step() before the optimizer's step, and after_step() after it")
        rows, self._pending = self._pending(), None
        if rows is not None:
            self._plan([Load(row[0], *map(int, row[1:])) for row in rows.tolist()])
        self._began = time.perf_counter()

    def _plan(self, loads: list[Load]) -> None:
        """All work out the same plan from the same numbers. A worker that is not timed yet is left out."""
        numbers = self._group.numbers  # which the workers of a machine share
        firsts = [numbers[rank - rank % self._shards] for rank in range(len(loads))]
        teams: dict[int, list[Load]] = {}
        for first, load in zip(firsts, loads, strict=True):
            teams.setdefault(first, []).append(load)
        timed = {
            first: team[0]._replace(
                seconds=max(load.seconds for load in team), samples=sum(load.samples for load in team)
            )
            for first, team in teams.items()
            if all(load.seconds for load in team)
        }
        counts = dict(zip(timed, balanced_counts(list(timed.values())), strict=True))
        planned = [counts.get(first, load.present) for first, load in zip(firsts, loads, strict=True)]
        self.count, self.counts = planned[self._group.rank], dict(zip(numbers, planned, strict=True))


def balanced_counts(loads: Sequence[Load]) -> list[int]:
    """Each further micro-batch goes to whoever would finish it first, until the step has its samples."""
    wanted = sum(load.usual * load.samples for load in loads)
    counts, samples = [1] * len(loads), sum(load.samples for load in loads)
    finishes = sorted((2 * load.seconds, index) for index, load in enumerate(loads))
    while samples < wanted:
        index = finishes[0][1]
        counts[index] += 1
        samples += loads[index].samples
        heapq.heapreplace(finishes, ((counts[index] + 1) * loads[index].seconds, index))

    def longest(counts: Sequence[int]) -> float:
        return max((count * load.seconds for count, load in zip(counts, loads, strict=True)), default=0.0)

    present = [load.present for load in loads]
    excess = sum(load.present * load.samples for load in loads) - wanted  # as after a change of members
    fits = 0 <= excess < max((load.samples for load in loads), default=0)
    return present if fits and longest(counts) > (1 - _LEAST_GAIN) * longest(present) else counts
