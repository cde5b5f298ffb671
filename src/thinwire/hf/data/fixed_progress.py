"""A fixed group's way through the data, which a resume takes up with any workers and batch size."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from accelerate.data_loader import DataLoaderShard, SeedableRandomSampler
from torch.utils.data import BatchSampler, DataLoader
from transformers import TrainerState, TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.errors import warn
from thinwire.hf.checkpoints.loading import CheckpointLoader
from thinwire.hf.data.position import Position, Reading, pack_rows, seen_first, shuffled
from thinwire.hf.data.progress import DataProgress
from thinwire.hf.data.reading import loader_options
from thinwire.hf.data.streams import TrainingStreamLoader, own_share


def fixed_progress(trainer: Any, loader: Any, checkpoints: CheckpointLoader) -> DataProgress:
    """Every worker calls it, at the start of a run."""
    if isinstance(loader, TrainingStreamLoader):
        loader.compare_streams()
        return FixedProgress(trainer, loader, checkpoints, None)
    if (sampler := recording_sampler(loader)) is not None:
        return FixedProgress(trainer, loader, checkpoints, sampler)
    return DataProgress(trainer, loader, checkpoints)


def recording_sampler(loader: Any) -> "_RecordingSampler | None":
    """Puts one into the loader. None if its rows cannot be followed."""
    if isinstance(loader, DataLoaderShard):
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        if isinstance(batches, BatchRebalanceSampler):
            return _RecordingSampler(batches)
        if type(batches) is BatchSampler and hasattr(batches.sampler, "__len__"):
            if isinstance(batches.sampler, SeedableRandomSampler) and loader.rng_types == ["generator"]:
                loader.rng_types = None  # it seeds itself, so each epoch would wait for a needless broadcast
            batches.sampler = sampler = _RecordingSampler(batches.sampler)
            return sampler
    return None


class _RecordingSampler:
    """Stands in for a sampler, which may draw at random, and keeps the order that it gave."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.seen: str | None = None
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


class FixedProgress(DataProgress):
    """A fixed group takes the Trainer's own batches, and each epoch ends with a step that may be short.

    `sampler` is None for a stream, whose loader counts the rows itself.
    """

    _rows = 0  # of this pass
    _is_resumed = False  # in this pass

    def __init__(
        self, trainer: Any, loader: Any, checkpoints: CheckpointLoader, sampler: _RecordingSampler | None
    ) -> None:
        super().__init__(trainer, loader, checkpoints)
        self._sampler = sampler
        if sampler is None:
            self.length, self._in_a_batch = loader.length, loader.total_batch_size
        elif isinstance(inner := sampler.sampler, BatchRebalanceSampler):
            self.length, self._in_a_batch = len(inner.lengths), inner.effective_batch_size // inner.grad_accum
        else:
            self.length, self._in_a_batch = len(sampler), loader.total_batch_size
        self._in_a_step = self._in_a_batch * self._args.gradient_accumulation_steps
        self._batches_left = len(loader) if self.length else 0
        self._steps_in_pass = max(self._steps_left, 1)
        self.pace = (self._steps_in_pass, 1) if self.length else None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        if self._sampler is None:
            self._loader.begin_deal(self._record_to_go_on_from())
        super().on_train_begin(args, state)
        in_background = getattr(unwrap_optimizer(self._trainer.optimizer), "in_background", False)
        if in_background and self._sampler is None and self._loader.waits_at_each_batch:
            warn(
                "each batch waits for a round trip, to learn whether the stream has ended: log, evaluate and "
                'save by "steps", not by "epoch"'
            )

    @property
    def _steps_left(self) -> int:
        """In this pass."""
        return math.ceil(self._batches_left / int(self._args.gradient_accumulation_steps))

    @property
    def rows(self) -> int:
        if self._sampler is None:
            return int(self._loader.rows)
        return self._rows if self._batches_left else self.length or 0

    def plan(self, stock: Callable[[], Sequence[int]]) -> Sequence[int]:
        self._passes, *others = stock()
        # After a resume the count of steps does not tell the epoch, so `run_pass` ends the run.
        return sys.maxsize if self._checkpoints.resumed_from else self._passes, *others

    def count(self, batches: int) -> None:
        self._rows, self._batches_left = self._rows + batches * self._in_a_batch, self._batches_left - batches

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        """The Trainer's own figure counts only the batches since the resume."""
        if self._is_resumed and (self._sampler is None or self.is_replanned):
            state.epoch = self.epoch + self.rows / (self.length or state.max_steps * self._in_a_step)

    def prepare_record(self) -> None:
        if self._sampler is None:
            self._loader.update_deal()

    def _rows_in_run(self) -> int:
        return self.epoch * (self.length or 0) + self.rows

    def _position(self) -> Position:
        if self._sampler is None:
            return Position(self.epoch, self.rows, self.length, None, self._loader.reading, self.pace)
        if isinstance(self._sampler.sampler, BatchRebalanceSampler) and not self._is_resumed:
            self._sampler.draw()
        seen = pack_rows(self._sampler.rows, self.rows) if self._batches_left else None
        return Position(self.epoch, self.rows, self.length, seen, pace=self.pace)

    def _resume(self, state: TrainerState) -> None:
        args, saved = self._args, self._saved_position()
        self.epoch, self._rows, self.pace = saved.epoch, saved.rows, saved.pace or self.pace
        self._is_resumed, state.num_train_epochs = True, self._passes
        if self._sampler is None:
            self._loader.seek(saved.epoch, saved.rows, Reading(*saved.reading))
            self.epoch, self._rows = self._loader.epoch, self._loader.rows
        else:
            self._sampler.seen = saved.seen
        if not self.length or args.ignore_data_skip:
            return
        steps = self.epoch * self._steps_in_pass + self._rows / self._in_a_step
        self.is_replanned = steps != state.global_step or list(self.pace or ()) != [self._steps_in_pass, 1]
        left = (self.length - self._rows) / self._in_a_batch
        self._batches_left = int(left) if args.dataloader_drop_last and self._sampler else math.ceil(left)
        if self.is_replanned and args.max_steps <= 0:
            epochs = args.num_train_epochs - self.epoch
            in_this = math.ceil((math.ceil(min(epochs, 1) * self.length) - self._rows) / self._in_a_step)
            in_later = math.ceil(max(epochs - 1, 0) * self._steps_in_pass)
            state.max_steps = state.global_step + max(min(in_this, self._steps_left), 0) + in_later
        if not self._batches_left:
            self._end_pass()

    def _start_of_pass(self, *, is_first: bool) -> dict[str, Any]:
        # The Trainer skips batches and restores the random state in the epoch that `epochs_trained` names.
        epochs = {"epoch": self.epoch, "epochs_trained": self.epoch if is_first else -1}
        return epochs | {"steps_trained_in_current_epoch": 0}

    def _options_of_pass(self, *, is_first: bool) -> dict[str, Any]:
        options = self._start_of_pass(is_first=is_first)
        if not (self._is_resumed and self._rows and self.length):
            return options
        if self._sampler is not None and not self.is_replanned:  # the Trainer's own way is exact
            return options | {"steps_trained_in_current_epoch": self._rows // self._in_a_batch}
        options |= {"steps_in_epoch": self._batches_left, "num_update_steps_per_epoch": self._steps_left}
        if self._sampler is None:
            return options
        rank, workers = self._args.process_index, self._args.world_size
        rest = self._load([own_share(batch, rank, workers) for batch in self._shared_batches()])
        return options | {"train_dataloader": rest}

    def _shared_batches(self) -> list[list[Any]]:
        """The rows that this pass has left, with a batch for every worker in each list."""
        sampler = self._sampler
        assert sampler is not None
        self._loader.set_epoch(self.epoch)
        sampler.set_epoch(self.epoch)
        rows, size = sampler.draw()[self._rows :], self._in_a_batch
        return [rows[number * size : (number + 1) * size] for number in range(self._batches_left)]

    def _load(self, batches: list[list[Any]]) -> DataLoader[Any]:
        args, loader = self._args, self._loader
        options = {**loader_options(args, self.epoch), "worker_init_fn": loader.worker_init_fn}
        return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn, **options)

    def _end_pass(self) -> None:
        self.epoch, self._rows, self._is_resumed = self.epoch + 1, 0, False
        self._batches_left = len(self._loader) if self.length else 0
        if self._sampler is not None:
            self._sampler.seen = None

    def _is_finished(self) -> bool:
        has_done_all_epochs = self._args.max_steps <= 0 and self.epoch >= self._args.num_train_epochs
        return has_done_all_epochs or super()._is_finished()
