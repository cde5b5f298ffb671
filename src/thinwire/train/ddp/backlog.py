"""Counts the samples that a DataLoader has fetched, and the optimizer has not yet stepped on."""

from thinwire.errors import InputError

_MOST_MISSES = 3  # a loop may skip a bad batch now and then


class Backlog:
    """A sampler sees only what is fetched. So the loader's queue is measured at each epoch's first step.

    Attributes:
        is_growing: whether the sampler is still dealing this epoch's samples.
        is_first_step: whether the next step is the epoch's first.
    """

    def __init__(self) -> None:
        self.samples, self.is_growing = 0, False
        self._queue, self.is_first_step = 0, True
        self._misses: int | None = 0  # None once a step has had the samples that it claims

    def begin_epoch(self) -> None:
        self.samples, self.is_growing, self.is_first_step = 0, True, True
        self._misses = self._misses and 0  # an epoch's last step may be a short one

    def note_step(self, samples: int) -> None:
        if not self.is_growing:
            self.samples = max(self.samples - samples, 0)
            return
        if self.is_first_step:
            self._queue, self.is_first_step = max(self._queue, self.samples - samples), False
        else:
            self._check(self.samples - self._queue, samples)
        self.samples = self._queue  # the loader keeps it full, so a short step leaves no error behind

    def _check(self, taken: int, claimed: int) -> None:
        """Epochs and schedules would be too long or too short by the ratio of the two."""
        if self._misses is None or not taken:
            return
        self._misses = None if taken == claimed else self._misses + 1
        if self._misses == _MOST_MISSES:
            raise InputError(
                f"the loop takes {taken} samples for each step, but thinwire counts {claimed}. Give "
                "EpochSampler the DataLoader's batch_size, and if you accumulate gradients, set "
                f"optimizer.batch_size = {taken} before the first step"
            )
