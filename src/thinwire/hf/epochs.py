"""A fixed group's way through the data, which a resume takes up with any workers and batch size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import BatchSampler, DataLoader
from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler

from thinwire.hf.position import Position, pack_rows, seen_first, shuffled
from thinwire.hf.schedules import clock_at
from thinwire.hf.streams import Reading, StreamLoader, loader_options, own_share


class _Order:
    """Stands in for a sampler, which may draw at random, and keeps the order that it gave."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.seen = sampler, None
        self.rows: Any = []

    def __len__(self) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def draw(self) -> list[Any]:
        if isinstance(sampler := self.sampler, BatchRebalanceSampler):
            rows = shuffled(sampler.seed + sampler.epoch, len(sampler.lengths)).tolist()
        else:
            rows = list(itertools.islice(sampler, len(sampler)))
        self.rows, self.seen = rows if self.seen is None else seen_first(rows, self.seen).tolist(), None
        return list(self.rows)

    def __iter__(self) -> Iterator[Any]:
        yield from self.draw()


class Epochs(TrainerCallback):
    """Counts rows, where the Trainer counts steps.

    Attributes:
        epoch: the pass in progress.
        is_replanned: the run began with another number of rows in a step.
    """

    def __init__(self, loader: Any, order: _Order | None, args: TrainingArguments) -> None:
        self._loader, self._order, self._args = loader, order, args
        self.length: int | None
        if order is None:
            self.length, self._in_a_batch = loader.length, loader.total_batch_size
        elif isinstance(sampler := order.sampler, BatchRebalanceSampler):
            self.length = len(sampler.lengths)
            self._in_a_batch = sampler.effective_batch_size // sampler.grad_accum
        else:
            self.length, self._in_a_batch = len(order), loader.total_batch_size
        self._in_a_step = self._in_a_batch * args.gradient_accumulation_steps
        self._batches = len(loader) if self.length else 0  # that are left in this pass
        self._steps = max(math.ceil(self._batches / args.gradient_accumulation_steps), 1)  # in a whole pass
        self._pace: Sequence[int] | None = (self._steps, 1) if self.length else None
        self.epoch = self._rows = 0
        self.is_replanned = self._is_resumed = False

    @classmethod
    def of(cls, loader: Any, args: TrainingArguments) -> "Epochs | None":
        """None for a loader that does not deal one order of rows to the workers."""
        if isinstance(loader, StreamLoader):
            return cls(loader, None, args)
        if not isinstance(loader, DataLoaderShard):
            return None
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        if isinstance(batches, BatchRebalanceSampler):
            return cls(loader, _Order(batches), args)
        if type(batches) is not BatchSampler or not hasattr(batches.sampler, "__len__"):
            return None
        batches.sampler = order = _Order(batches.sampler)
        return cls(loader, order, args)

    @property
    def rows(self) -> int:
        if self._order is None:
            return int(self._loader.rows)
        return self._rows if self._batches else self.length or 0

    def count(self, batches: int) -> None:
        self._rows, self._batches = self._rows + batches * self._in_a_batch, self._batches - batches

    def clock(self) -> tuple[float, int]:
        assert self.length and self._pace
        rows = self.epoch * self.length + self.rows
        return clock_at(self._pace, rows, self.length, self._args.num_train_epochs)

    def position(self) -> Position:
        if self._order is None:
            return Position(self.epoch, self.rows, self.length, None, self._loader.reading, self._pace)
        if isinstance(self._order.sampler, BatchRebalanceSampler) and not self._is_resumed:
            self._order.draw()
        seen = pack_rows(self._order.rows, self.rows) if self._batches else None
        return Position(self.epoch, self.rows, self.length, seen, pace=self._pace)

    def resume(self, position: Position, state: TrainerState) -> None:
        """If epochs end the run, it also sets `state.max_steps`."""
        args, self._pace = self._args, position.pace or self._pace
        self.epoch, self._rows, self._is_resumed = position.epoch, position.rows, True
        if self._order is None:
            self._loader.seek(position.epoch, position.rows, Reading(*position.reading))
            self.epoch, self._rows = self._loader.epoch, self._loader.rows
        else:
            self._order.seen = position.seen  # type: ignore[assignment]
        if not self.length or args.ignore_data_skip:
            return
        steps = self.epoch * self._steps + self._rows / self._in_a_step
        self.is_replanned = steps != state.global_step or list(self._pace or ()) != [self._steps, 1]
        left = (self.length - self._rows) / self._in_a_batch
        self._batches = int(left) if args.dataloader_drop_last and self._order else math.ceil(left)
        if self.is_replanned and args.max_steps <= 0:
            epochs = args.num_train_epochs - self.epoch
            in_this = math.ceil((math.ceil(min(epochs, 1) * self.length) - self._rows) / self._in_a_step)
            in_this = min(in_this, math.ceil(self._batches / args.gradient_accumulation_steps))
            state.max_steps = (
                state.global_step + max(in_this, 0) + math.ceil(max(epochs - 1, 0) * self._steps)
            )
        if not self._batches:
            self.end_pass()

    def arguments_of_pass(self) -> dict[str, Any]:
        """For the Trainer's `_run_epoch`."""
        changes: dict[str, Any] = {"epoch": self.epoch, "steps_trained_in_current_epoch": 0}
        if not (self._is_resumed and self._rows and self.length):
            return changes
        if self._order is not None and not self.is_replanned:  # the Trainer's own way is exact
            return {**changes, "steps_trained_in_current_epoch": self._rows // self._in_a_batch}
        steps = math.ceil(self._batches / self._args.gradient_accumulation_steps)
        changes |= {"steps_in_epoch": self._batches, "num_update_steps_per_epoch": steps}
        return changes if self._order is None else {**changes, "train_dataloader": self._rest(self._order)}

    def _rest(self, order: _Order) -> DataLoader[Any]:
        args, loader = self._args, self._loader
        loader.set_epoch(self.epoch)
        order.set_epoch(self.epoch)
        rows, starts = order.draw(), self._rows + self._in_a_batch * np.arange(self._batches)
        batches = [
            own_share(rows[start : start + self._in_a_batch], args.process_index, args.world_size)
            for start in starts
        ]
        options = {**loader_options(args, self.epoch), "worker_init_fn": loader.worker_init_fn}
        return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn, **options)

    def end_pass(self) -> None:
        self.epoch, self._rows, self._is_resumed = self.epoch + 1, 0, False
        self._batches = len(self._loader) if self.length else 0
        if self._order is not None:
            self._order.seen = None

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """The Trainer's own figure counts only the batches since the resume."""
        if self._is_resumed and (self._order is None or self.is_replanned):
            state.epoch = self.epoch + self.rows / (self.length or state.max_steps * self._in_a_step)
