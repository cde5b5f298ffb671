"""Counts a run's steps and tokens, whatever the workers' batches and speeds, and says what is due."""

import math
import statistics
from collections import deque
from typing import Any

from thinwire.train.job import Job
from thinwire.train.stopping import PollResult

_RECENT_STEPS = 9  # whose median is a worker's speed
_LOSS, _WEIGHT = 0, -1  # in the numbers of a poll


def mean_loss(poll: PollResult) -> float:
    """Over the workers that took part, by their weights."""
    losses, weights = poll.numbers[poll.took_part][:, [_LOSS, _WEIGHT]].T
    return float((losses * (weights / weights.mean())).mean())


class Progress:
    """For workers that all take the same steps. Their counts are equal after each.

    The first of a worker's numbers in the poll must be its loss, and the last its `weight`.

    Args:
        has_own_weights: whether the workers' models differ, so that most steps tell nothing of the others.
    """

    def __init__(self, job: Job, *, has_own_weights: bool) -> None:
        self._job, self._group, self._has_own_weights = job, job.group, has_own_weights
        self._weights: dict[int, float] = {}  # by a member's number, that of each of its workers

    def begin(self) -> None:
        """All workers call it before their first step."""
        group = self._group
        weights = group.share("the batches", self.weight)
        self._weights = dict(zip(group.numbers, weights, strict=True)) if group.is_member else {}
        group.track(progress=self)

    def state_dict(self) -> dict[str, Any]:
        """For joiners, which have missed the earlier polls."""
        return {"weights": list(self._weights.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weights = dict(state["weights"])

    @property
    def weight(self) -> float:
        """How much this worker adds to the run: the tokens of its step."""
        return self._job.tokens_a_step

    def before_update(self) -> None:
        pass

    def count(self, poll: PollResult | None, loss: float, seconds: float, waited: float) -> dict[str, float]:
        """Adds a step to the job's totals, and returns the run's loss and speed in it."""
        totals, joiners = self._job.totals, set[int]()
        if poll is not None:
            rows = zip(poll.members, poll.numbers[:, _WEIGHT].tolist(), poll.took_part.tolist(), strict=True)
            for member, weight, took_part in (row for row in rows if row[1]):
                self._weights[member] = weight
                joiners |= set() if took_part else {member}
            if not self._has_own_weights:
                loss = mean_loss(poll)
        tokens = round(sum(self._weights.get(n, 0) for n in self._group.numbers if n not in joiners))
        totals.step, totals.tokens = totals.step + 1, totals.tokens + tokens
        totals.skipped_steps = totals.step - getattr(self._job.optimizer, "steps", totals.step)  # not torch's
        return {"loss": loss, "tokens_per_second": tokens / seconds}

    def is_due(self, every: int) -> bool:
        """Whether the last step has brought the run to a multiple. Ask after each."""
        return self._job.totals.step % every == 0

    def is_done(self) -> bool:
        return self._job.totals.step == self._job.steps


class SampleProgress(Progress):
    """For members that each step at their own speed. A step of the run is then a fixed number of samples.

    So one step of a worker may advance the run by none or by many. Its weight is its tokens a second.
    """

    def __init__(self, job: Job, optimizer: Any) -> None:
        super().__init__(job, has_own_weights=True)
        self._optimizer = optimizer
        self._seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._losses: dict[int, float] = {}

    def begin(self) -> None:
        """The optimizer's count may jump over any step that it has not been asked about."""
        self.is_due(self._job.eval_every), self.is_due(self._job.save_every), self.is_done()

    @property
    def weight(self) -> float:
        return self._job.speed or 0.0

    def before_update(self) -> None:
        self._optimizer.batch_size = self._job.samples_a_step or 1

    def count(self, poll: PollResult | None, loss: float, seconds: float, waited: float) -> dict[str, float]:
        job, optimizer = self._job, self._optimizer
        if (advance := optimizer.steps - job.totals.step) > 0:
            samples = advance * optimizer.global_batch_size
            job.totals.step += advance
            job.totals.tokens += samples * job.tokens_a_step // (job.samples_a_step or 1)
        self._seconds.append(max(seconds - waited, 1e-9))
        job.speed = job.tokens_a_step / statistics.median(self._seconds)
        told = [] if poll is None else zip(poll.members, poll.numbers.tolist(), strict=True)
        for member, row in told:
            if row[_WEIGHT] and math.isfinite(row[_LOSS]):
                self._losses[member], self._weights[member] = row[_LOSS], row[_WEIGHT]
        own = job.worker.number
        self._losses[own], self._weights[own] = loss, job.speed
        heard = [number for number in self._group.numbers if number in self._weights] or [own]
        speed = sum(self._weights[number] for number in heard)
        loss = sum(self._losses[number] * self._weights[number] for number in heard) / speed
        return {"loss": loss, "tokens_per_second": speed}

    def is_due(self, every: int) -> bool:
        return bool(self._optimizer.every(every))

    def is_done(self) -> bool:
        return bool(self._optimizer.reached(self._job.steps))
