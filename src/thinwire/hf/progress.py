"""How far a run has come through its data, where it resumes and when it ends.

The Trainer counts steps, which mean another number of rows as soon as the workers or the batch size change.
These callbacks count rows, and store them as a `Position` that any of them can resume from.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import BatchSampler, DataLoader
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler

from thinwire.errors import InputError, warn
from thinwire.hf import folders
from thinwire.hf.checkpoints import Checkpoints
from thinwire.hf.elastic_loader import ElasticLoader
from thinwire.hf.position import Position, Reading, inferred_position, pack_rows, seen_first, shuffled
from thinwire.hf.private_api import overriding
from thinwire.hf.schedules import following_the_data
from thinwire.hf.streams import TrainingStreamLoader, loader_options, own_share

_ENDLESS = 2**40  # steps in an epoch, for a Trainer whose epochs a callback ends


def progress_for(trainer: Any, loader: Any, checkpoints: Checkpoints) -> "Progress":
    """Every worker calls it, at the start of a run."""
    if isinstance(loader, ElasticLoader):
        return ElasticProgress(trainer, loader, checkpoints)
    if trainer.group is not None:
        raise InputError("an ElasticGroup deals the batches, so it cannot use your get_train_dataloader")
    if isinstance(loader, TrainingStreamLoader):
        loader.compare_streams()
        return FixedProgress(trainer, loader, checkpoints, None)
    if isinstance(loader, DataLoaderShard):
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        if isinstance(batches, BatchRebalanceSampler):
            return FixedProgress(trainer, loader, checkpoints, _RecordingSampler(batches))
        if type(batches) is BatchSampler and hasattr(batches.sampler, "__len__"):
            batches.sampler = sampler = _RecordingSampler(batches.sampler)
            return FixedProgress(trainer, loader, checkpoints, sampler)
    return Progress(trainer, loader, checkpoints)


class Progress(TrainerCallback):
    """The resume, the schedule and the end of a run. Its subclasses say where the loader is, and move it.

    By itself it serves a loader whose rows it cannot follow, and leaves the counting to the Trainer.

    Attributes:
        epoch: the pass in progress.
        length: the rows of a pass, where that is known.
        pace: the steps in an epoch when the run began, as a fraction.
        is_replanned: the run began with another number of rows in a step, so the schedule follows the data.
        scheduler_is_given: the Trainer did not build it from its arguments.
    """

    epoch = 0
    length: int | None = None
    pace: Sequence[int] | None = None
    is_replanned = False
    scheduler_is_given = True

    def __init__(self, trainer: Any, loader: Any, checkpoints: Checkpoints) -> None:
        self._trainer, self._args, self._loader, self._checkpoints = (
            trainer,
            trainer.args,
            loader,
            checkpoints,
        )

    def plan(self, stock: Callable[[], Sequence[int]]) -> Sequence[int]:
        """Returns what `Trainer.set_initial_training_values` does. `stock` is that method."""
        return stock()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        if self._checkpoints.resumed_from is not None:
            self._resume(state)
        self._scheduler = scheduler = self._trainer.lr_scheduler
        if self.is_replanned and args.max_steps <= 0:
            self._scheduler = following_the_data(
                scheduler, args, self._clock, is_given=self.scheduler_is_given
            )

    def run_pass(self, run: Callable[..., None], options: dict[str, Any]) -> None:
        """Calls the Trainer's loop over one epoch, which `run` is and `options` are for."""
        # The Trainer looks for the end only after a step, and so a finished run would resume with one more.
        if not self._is_finished():
            with overriding(self._trainer, lr_scheduler=self._scheduler):
                run(**options | self._options_of_pass(is_first=options["epoch"] == options["epochs_trained"]))
            self._end_pass()
        self._trainer.control.should_training_stop |= self._is_finished()

    def count(self, batches: int) -> None:
        """The Trainer has taken so many more from the loader."""

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        here, in_a_step = self._position(), self._trainer.get_total_train_batch_size(self._args)
        return {"position": here and vars(here), "rows_in_a_step": in_a_step}

    def _saved_record(self) -> dict[str, Any]:
        return dict((self._checkpoints.resumed_state.get("stateful_callbacks") or {}).get(folders.RECORD, {}))

    def _saved_position(self) -> Position:
        checkpoint, counts = self._checkpoints.resumed_from, self._checkpoints.resumed_extra.get("data")
        assert checkpoint is not None
        if recorded := self._saved_record().get("position"):
            saved = Position(**recorded)
        else:
            saved = inferred_position(
                self._args, checkpoint, counts, self._loader.dataset, self._trainer.group
            )
        saved = saved.fitted_to(self.length)
        return replace(saved, rows=0, seen=None) if self._args.ignore_data_skip else saved

    def _clock(self) -> tuple[float, int]:
        assert self.length and self.pace
        steps = math.ceil(math.ceil(self._args.num_train_epochs * self.pace[0]) / self.pace[1])
        return min(self._rows_in_run() * self.pace[0] / (self.length * self.pace[1]), steps), steps

    def _rows_in_run(self) -> int:
        raise NotImplementedError

    def _position(self) -> Position | None:
        return None

    def _resume(self, state: TrainerState) -> None:
        in_a_step = self.record()["rows_in_a_step"]
        has_changed = self._saved_record().get("rows_in_a_step", in_a_step) != in_a_step
        if has_changed and not self._args.ignore_data_skip:
            warn("your own loader resumes by counting batches of another size: rows may repeat or be lost")

    def _options_of_pass(self, *, is_first: bool) -> dict[str, Any]:
        return {}

    def _end_pass(self) -> None:
        pass

    def _is_finished(self) -> bool:
        return bool(self._trainer.state.global_step >= self._trainer.state.max_steps)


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


class FixedProgress(Progress):
    """A fixed group takes the Trainer's own batches, and each epoch ends with a step that may be short.

    `sampler` is None for a stream, whose loader counts the rows itself.
    """

    _rows = 0  # of this pass
    _is_resumed = False  # in this pass

    def __init__(
        self, trainer: Any, loader: Any, checkpoints: Checkpoints, sampler: _RecordingSampler | None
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

    @property
    def _steps_left(self) -> int:
        """In this pass."""
        steps: int = math.ceil(self._batches_left / self._args.gradient_accumulation_steps)
        return steps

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

    def _options_of_pass(self, *, is_first: bool) -> dict[str, Any]:
        # The Trainer skips batches and restores the random state in the epoch that `epochs_trained` names.
        options: dict[str, Any] = {"epoch": self.epoch, "epochs_trained": self.epoch if is_first else -1}
        options["steps_trained_in_current_epoch"] = 0
        if not (self._is_resumed and self._rows and self.length):
            return options
        if self._sampler is not None and not self.is_replanned:  # the Trainer's own way is exact
            return options | {"steps_trained_in_current_epoch": self._rows // self._in_a_batch}
        options |= {"steps_in_epoch": self._batches_left, "num_update_steps_per_epoch": self._steps_left}
        return options if self._sampler is None else options | {"train_dataloader": self._rest(self._sampler)}

    def _rest(self, sampler: _RecordingSampler) -> DataLoader[Any]:
        """A loader of the rows that this pass has left."""
        args, loader = self._args, self._loader
        loader.set_epoch(self.epoch)
        sampler.set_epoch(self.epoch)
        rows, starts = sampler.draw(), self._rows + self._in_a_batch * np.arange(self._batches_left)
        batches = [
            own_share(rows[start : start + self._in_a_batch], args.process_index, args.world_size)
            for start in starts
        ]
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


class ElasticProgress(Progress):
    """An elastic group takes full batches without end, and the rows in a step change with the members.

    `max_steps` counts steps, whoever takes them. `num_train_epochs` counts passes over the data. The group
    tracks this object, so a joiner gets the position.
    """

    _loader: ElasticLoader
    is_replanned = True
    _was_finished = False

    def __init__(self, trainer: Any, loader: ElasticLoader, checkpoints: Checkpoints) -> None:
        super().__init__(trainer, loader, checkpoints)
        self.length = loader.length
        if self._args.max_steps <= 0 and not self._args.num_train_epochs > 0:
            raise InputError(f"num_train_epochs must be above 0, not {self._args.num_train_epochs}")
        self.pace = (self.length, self._in_a_step) if self.length else None
        trainer.group.track(trainer_position=self)

    @property
    def _in_a_step(self) -> int:
        return int(
            self._trainer.group.size * self._loader.batch_size * self._args.gradient_accumulation_steps
        )

    def _max_steps(self, steps_taken: int) -> int:
        """Of the whole run, if it keeps these members."""
        if self._args.max_steps > 0:
            return int(self._args.max_steps)
        left: int = math.ceil(self._args.num_train_epochs * self.length) - self._loader.rows
        return steps_taken + max(math.ceil(left / self._in_a_step), 0)

    def plan(self, stock: Callable[[], Sequence[int]]) -> Sequence[int]:
        steps, batches = self._max_steps(0), _ENDLESS * self._args.gradient_accumulation_steps
        rows = steps * self._in_a_step
        return sys.maxsize, _ENDLESS, self.length or rows, rows, self._in_a_step, batches, steps

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state)
        if args.max_steps <= 0:
            state.num_train_epochs = math.ceil(args.num_train_epochs)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """It reads only what all members share, so they end each epoch, and the run, at the same step."""
        rows = self._loader.rows
        if args.max_steps <= 0:
            state.max_steps = self._max_steps(state.global_step)
        state.epoch = rows / self.length if self.length else state.global_step / state.max_steps
        if self.length and rows // self.length > self.epoch:
            self.epoch, control.should_epoch_stop = rows // self.length, True
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.total = state.max_steps

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._loader.close()

    def state_dict(self) -> dict[str, Any]:
        return {"position": vars(replace(self._loader.tell(), pace=self.pace)), "epoch": self.epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seek(Position(**state["position"]), state["epoch"])

    def _seek(self, place: Position, epoch: int) -> None:
        self._loader.seek(place)
        self.epoch, self.pace = epoch, place.pace or self.pace

    def _rows_in_run(self) -> int:
        return self._loader.rows

    def _position(self) -> Position:
        if not self.length:
            return self._loader.tell()
        epoch, rows = divmod(self._loader.rows, self.length)
        return Position(epoch, rows, self.length, pack_rows(self._loader.order(epoch), rows), pace=self.pace)

    def _resume(self, state: TrainerState) -> None:
        saved = self._saved_position()
        self._seek(saved, saved.epoch)
        state.max_steps = self._max_steps(state.global_step)
        self._was_finished = super()._is_finished()

    def _options_of_pass(self, *, is_first: bool) -> dict[str, Any]:
        return {"steps_trained_in_current_epoch": 0}

    def _is_finished(self) -> bool:
        return self._was_finished  # at the resume: later the members decide together, in `on_step_end`
