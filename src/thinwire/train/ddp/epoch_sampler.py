"""An `ElasticSampler` in the shape of torch's `DistributedSampler`."""

import math
import weakref
from collections.abc import Iterator, Sized
from typing import Any

from thinwire.elastic import ElasticGroup, ElasticSampler
from thinwire.errors import InputError
from thinwire.optim.replicated import ReplicatedOptimizer
from thinwire.train.ddp.schedule import ScheduleKeeper


class EpochSampler(ElasticSampler):
    """Replaces `DistributedSampler` in an elastic run, so that a loop over epochs can stay as it is.

    Pass it to the DataLoader as `sampler=`. An epoch ends when all machines together have trained on as many
    examples as the data set has, so a fast machine gets more batches than a slow one. `len(loader)` is the
    number of the run's steps in an epoch. A machine that joins late gets one batch in each epoch that is
    over already.

    It also takes care of what such a loop would otherwise get wrong:

    - A scheduler that the loop steps after each batch, or after each epoch, follows the run's progress and
      not this machine's.
    - Under `bits="auto"`, it calls `optimizer.sync()` when the last epoch ends, so all machines end with the
      same weights. Batches that the loader has fetched beyond that point are not trained on.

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
        self._joined_in = -1  # the epoch of the loop that this worker took its state from
        self._keeper, self._hooked = ScheduleKeeper(), weakref.WeakSet[ReplicatedOptimizer]()
        self._has_just_joined = self._has_ended = False
        self._unstepped = 0  # samples that the loader has taken, and the optimizer has not
        super().__init__(dataset, batch_size, group, epochs=epochs, shuffle=shuffle, seed=seed)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next iteration is. Without this call, it is the one after the last."""
        self._next_epoch = epoch

    def __len__(self) -> int:
        return self._steps_in_epoch(self._dealer.planned) * self.batch_size

    def __iter__(self) -> Iterator[int]:  # type: ignore[override]
        epoch, optimizer = self._next_epoch, self._optimizer()
        if not 0 <= epoch < self.epochs:
            raise InputError(f"the loop has begun epoch {epoch}, but the sampler has epochs={self.epochs}")
        self._loop_epoch, self._next_epoch = epoch, epoch + 1
        if self._first_step is None and self._group.is_member:
            self._begin_at(epoch, optimizer)
        if epoch <= self._joined_in:  # the loop has stepped its schedulers for an epoch that they include
            self._keeper.restore(optimizer)
        batch = None
        for batch in () if self._has_ended else super().__iter__():
            self._unstepped += self.batch_size
            yield from batch
            if epoch + 1 < self.epochs and self._epochs_done(optimizer) > epoch:
                return
        had_ended, self._has_ended = self._has_ended, True
        if not optimizer.counts_samples:
            return
        if not had_ended:
            optimizer.sync()
        # A slow machine may find the run over. Its loop may divide by its batches, so it still gets one.
        spare = range(self.batch_size if batch is None else 0)
        self._unstepped = max(self._unstepped, 0) + len(spare)
        self._group.work.calls_past_end = math.ceil(self._unstepped / optimizer.batch_size)
        yield from (place % self._length for place in spare)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "epoch": self._loop_epoch, "by_step": self._keeper.follows_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_just_joined, self._has_ended = self._dealer.is_joining, False
        super().load_state_dict(state)
        self._keeper.follows_steps = state["by_step"]
        self._keeper.forget()
        if self._has_just_joined:
            self._joined_in = state["epoch"]

    def _steps_in_epoch(self, samples: int) -> int:
        return math.ceil(self._length / samples)

    def _steps_of(self, samples: int) -> int:
        return self.epochs * self._steps_in_epoch(samples)

    def _epochs_done(self, optimizer: ReplicatedOptimizer) -> int:
        if not self._group.is_member:
            return 0
        if samples := optimizer.global_batch_size:
            return (optimizer.steps - (self._first_step or 0)) // self._steps_in_epoch(samples)
        return self._draws // self._steps_in_epoch(self._dealer.planned)

    def _begin_at(self, epoch: int, optimizer: ReplicatedOptimizer) -> None:
        """A script that resumes by itself begins at a later epoch, with a new sampler."""
        if epoch:
            planned = self._dealer.planned
            self._draws, self.position = epoch * self._steps_in_epoch(planned), epoch * self._length
            done = epoch * self._steps_in_epoch(optimizer.global_batch_size or planned)
            self._first_step = optimizer.steps - done

    def _optimizer(self) -> ReplicatedOptimizer:
        optimizer: ReplicatedOptimizer | None = self._group.work.optimizer()
        if optimizer is None:
            raise InputError(
                "no optimizer has this sampler's group, so each machine would train alone: use one of "
                "thinwire's, such as thinwire.StreamingMuon(model, group=group)"
            )
        if optimizer not in self._hooked:
            self._hooked.add(optimizer)
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)
        return optimizer

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        self._keeper.before_step(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._unstepped -= optimizer.batch_size
        if self._has_just_joined:
            self._has_just_joined = False
            if not self._keeper.follows_steps and self._keeper.are_at(self._joined_in):
                self._keeper.save(optimizer)
            else:
                self._joined_in = -1
        if optimizer.counts_samples:
            self._keeper.follow_steps(optimizer)
