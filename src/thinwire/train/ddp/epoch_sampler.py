"""An `ElasticSampler` in the shape of torch's `DistributedSampler`."""

import math
import weakref
from collections.abc import Iterator, Sized
from typing import Any

from thinwire.elastic import ElasticGroup, ElasticSampler
from thinwire.errors import InputError
from thinwire.optim.replicated import ReplicatedOptimizer
from thinwire.train.ddp.backlog import Backlog
from thinwire.train.ddp.schedule import ScheduleKeeper


class EpochSampler(ElasticSampler):
    """Replaces `DistributedSampler` in an elastic run, so that a loop over epochs can stay as it is.

    Pass it to the DataLoader as `sampler=`. An epoch ends when all machines together have trained on as many
    examples as the data set has, so a fast machine gets more batches than a slow one. Without
    accumulation, `len(loader)` is the number of the run's steps in an epoch. A machine that joins late gets
    one batch in each epoch that is over already, or as many as its loader fetches ahead.

    It also takes care of what such a loop would otherwise get wrong:

    - A scheduler that the loop steps after each batch, or after each epoch, follows the run's progress and
      not this machine's.
    - It calls `optimizer.sync()` when the last epoch ends, so all machines end with the same weights. Under
      `bits="auto"`, batches that the loader has fetched beyond that point are not trained on. A loop that
      stops early must call `sync()` itself.

    Epochs count from 0. If you accumulate gradients, set `optimizer.batch_size` to the samples of a whole
    step. If you compute the learning rate yourself, compute it from `optimizer.steps`.

    Machines do not reach the end of an epoch at the same step. So put calls that all of them must make,
    such as `thinwire.save`, under `if optimizer.every(n)`. `torch.save` works anywhere.

    Args:
        dataset: anything with a length.
        batch_size: the DataLoader's. It may differ between machines.
        group: the optimizer's group.
        epochs: the number of epochs that the loop runs.
        shuffle: whether each pass over the data has an order of its own.
        seed: the seed of those orders.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        >>> data = torch.randn(16, 4)
        >>> with thinwire.ElasticGroup(address, rank=0, world_size=1) as group:
        ...     sampler = EpochSampler(data, 8, group, epochs=3)
        ...     loader = torch.utils.data.DataLoader(data, batch_size=8, sampler=sampler)
        ...     optimizer = thinwire.StreamingMuon(model, group=group)
        ...     for epoch in range(3):
        ...         sampler.set_epoch(epoch)
        ...         for batch in loader:
        ...             optimizer.zero_grad()
        ...             model(batch).square().mean().backward()
        ...             optimizer.step()
        >>> optimizer.steps
        6
    """

    epochs: int

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        group: ElasticGroup,
        *,
        epochs: int,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if not isinstance(epochs, int) or epochs < 1:
            raise ValueError(f"epochs must be a whole number from 1 up, not {epochs!r}")
        self._loop_epoch = self._next_epoch = 0
        self._run_epoch = -1  # of a state that was loaded. The loop catches up with it
        self._stepped_draws = 0  # the run's, while it does so
        self._keeper, self._hooked = ScheduleKeeper(), weakref.WeakSet[ReplicatedOptimizer]()
        self._backlog = Backlog()
        self._has_begun = self._has_just_loaded = self._has_ended = self._has_synced = False
        super().__init__(dataset, batch_size, group, epochs=epochs, shuffle=shuffle, seed=seed)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next iteration is. Without this call, it is the one after the last."""
        self._next_epoch = epoch

    def __len__(self) -> int:
        return self._draws_in_epoch * self.batch_size

    def __iter__(self) -> Iterator[int]:  # type: ignore[override]
        epoch, optimizer, backlog = self._next_epoch, self._optimizer(), self._backlog
        self._begin_epoch(epoch, optimizer)
        for batch in () if self._has_ended else super().__iter__():
            for index in batch:
                backlog.samples += 1
                yield index
            if epoch + 1 < self.epochs and self._epochs_done(optimizer) > epoch:
                self._end_epoch()
                return
        is_empty = not backlog.samples and backlog.is_first_step
        self._end_epoch()
        self._has_ended = True
        if optimizer.counts_samples:
            # A slow machine may find the run over. Its loop may divide by its batches, so it still gets one.
            spare = range(self.batch_size if is_empty else 0)
            self._end_at_own_speed(optimizer, len(spare))
            yield from (place % self._length for place in spare)

    def state_dict(self) -> dict[str, Any]:
        """The run's place in the data, for the `extra` of `thinwire.save`."""
        return {
            **super().state_dict(),
            "epoch": max(self._loop_epoch, self._run_epoch),
            "by_step": self._keeper.follows_steps,
            "fetched": self._backlog.samples // self.batch_size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before the loop, which then goes on in the middle of the saved epoch."""
        super().load_state_dict(state)
        self._has_begun, self._has_just_loaded, self._has_ended, self._has_synced = True, True, False, False
        self._run_epoch, self._keeper.follows_steps = state["epoch"], state["by_step"]
        self._keeper.forget()
        # Workers that step together must end each epoch together, however far each fetches ahead.
        self._stepped_draws = self._draws - state["fetched"]
        self._draws = self._stepped_draws + self._backlog.samples // self.batch_size

    @property
    def _draws_in_epoch(self) -> int:
        return self._steps_in_epoch(self._dealer.planned)

    def _steps_in_epoch(self, samples: int) -> int:
        return math.ceil(self._length / samples)

    def _steps_of(self, samples: int) -> int:
        return self.epochs * self._steps_in_epoch(samples)

    def _epochs_done(self, optimizer: ReplicatedOptimizer) -> int:
        if not self._group.is_member:
            return 0
        if samples := optimizer.global_batch_size:
            return (optimizer.steps - (self._first_step or 0)) // self._steps_in_epoch(samples)
        return self._draws // self._draws_in_epoch

    def _begin_epoch(self, epoch: int, optimizer: ReplicatedOptimizer) -> None:
        if not 0 <= epoch < self.epochs:
            raise InputError(f"the loop has begun epoch {epoch}, but the sampler has epochs={self.epochs}")
        if not self._has_begun:
            self._begin_at(epoch, optimizer)
        self._loop_epoch, self._group.work.calls_past_end = epoch, 0
        self._backlog.begin_epoch()
        if epoch <= self._run_epoch:  # the loop has stepped its schedulers for an epoch that they include
            self._keeper.return_to_epoch(optimizer, self._run_epoch)
            self._draws = self._stepped_draws
        elif not optimizer.counts_samples:  # the loop may have left the last epoch early
            self._draws = max(self._draws, epoch * self._draws_in_epoch)

    def _begin_at(self, epoch: int, optimizer: ReplicatedOptimizer) -> None:
        """A script that resumes by itself begins at a later epoch, with a new sampler."""
        if epoch == 1 and not optimizer.steps:  # or it would be refused only in its last epoch
            raise InputError(
                "the loop begins at epoch 1, and the optimizer has taken no step. If it counts epochs from "
                "1, call sampler.set_epoch(epoch - 1). If it resumes, load the optimizer's state too"
            )
        if not self._group.is_member:
            return
        self._draws, self.position = epoch * self._draws_in_epoch, epoch * self._length
        if epoch:
            steps = self._steps_in_epoch(optimizer.global_batch_size or self._dealer.planned)
            beyond = optimizer.steps - epoch * steps  # an epoch overruns by what the loader has fetched ahead
            self._first_step = 0 if 0 <= beyond < steps else beyond

    def _count_epoch(self) -> None:
        """Not when it begins, since a script may look at one batch before it trains."""
        if self._backlog.is_growing:
            self._has_begun, self._next_epoch = True, max(self._next_epoch, self._loop_epoch + 1)

    def _end_epoch(self) -> None:
        self._count_epoch()
        self._backlog.is_growing = False

    def _end_at_own_speed(self, optimizer: ReplicatedOptimizer, spare: int) -> None:
        """The run is over, so the steps on what is still queued are dropped."""
        if not self._has_synced:
            self._has_synced = True
            optimizer.sync()
        in_a_step = optimizer.batch_size
        accumulates = in_a_step > self.batch_size  # such a loop may add a short step at the epoch's end
        self._group.work.calls_past_end = math.ceil((self._backlog.samples + spare) / in_a_step) + accumulates

    def _end_together(self, optimizer: ReplicatedOptimizer) -> None:
        """Syncs after the last whole step, and after a short one. Those are the same on all workers."""
        undrawn = max(self._steps_of(self._dealer.planned) - self._draws, 0)
        if (left := undrawn * self.batch_size + self._backlog.samples) < optimizer.batch_size:
            self._has_synced = not left
            optimizer.sync()

    def _optimizer(self) -> ReplicatedOptimizer:
        optimizer: ReplicatedOptimizer | None = self._group.work.optimizer()
        if optimizer is None:
            raise InputError(
                "no optimizer has this sampler's group, so each machine would train alone: before the "
                "first batch, build one of thinwire's, such as thinwire.StreamingMuon(model, group=group)"
            )
        if optimizer not in self._hooked:
            self._hooked.add(optimizer)
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)
        return optimizer

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        self._keeper.before_step(optimizer)
        if self._loop_epoch <= self._run_epoch and not (optimizer.counts_samples or self._has_just_loaded):
            # A vote needs the others' rate, and they may begin an epoch while this loop catches up.
            epoch = self._stepped_draws // self._draws_in_epoch
            if self._run_epoch < epoch < self.epochs:
                self._run_epoch = epoch
                self._keeper.return_to_epoch(optimizer, epoch)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._count_epoch()
        self._backlog.note_step(optimizer.batch_size)
        self._stepped_draws += optimizer.batch_size // self.batch_size
        if self._has_just_loaded:
            self._has_just_loaded = False
            self._keeper.hold_epoch(optimizer, self._run_epoch)
        if optimizer.counts_samples:
            self._keeper.follow_steps(optimizer)
        elif optimizer.has_own_weights and not self._has_synced:
            self._end_together(optimizer)
