"""How far a run has come through its data, where it resumes and when it ends.

The Trainer counts steps, which mean another number of rows as soon as the workers or the batch size change.
These callbacks count rows, and store them as a `Position` that any of them can resume from.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from thinwire.errors import warn
from thinwire.hf.checkpoints import folders
from thinwire.hf.checkpoints.loading import CheckpointLoader
from thinwire.hf.data.position import Position, inferred_position
from thinwire.hf.data.schedules import following_the_data
from thinwire.hf.private_api import overriding


class DataProgress(TrainerCallback):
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

    def __init__(self, trainer: Any, loader: Any, checkpoints: CheckpointLoader) -> None:
        self._trainer, self._loader, self._checkpoints = trainer, loader, checkpoints
        self._args: TrainingArguments = trainer.args

    def plan(self, stock: Callable[[], Sequence[int]]) -> Sequence[int]:
        """Returns what `Trainer.set_initial_training_values` does. `stock` is that method."""
        return stock()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        if self._checkpoints.resumed_from is not None:
            self._resume(state)
        self._scheduler = self._trainer.lr_scheduler
        if self._has_own_clock():
            is_given = self.scheduler_is_given
            self._scheduler = following_the_data(self._scheduler, args, self._clock, is_given=is_given)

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

    def follow_step(self, act: Callable[[], None]) -> None:
        """Comes after each step and each pass. `act` logs, evaluates and saves, if callbacks ask for it."""
        act()

    def prepare_record(self) -> None:
        """Every worker calls it before a checkpoint."""

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        here, in_a_step = self._position(), self._trainer.get_total_train_batch_size(self._args)
        deal = getattr(self._loader, "deal", None)
        return {"position": here and vars(here), "rows_in_a_step": in_a_step, "deal": deal and vars(deal)}

    def _record_to_go_on_from(self) -> dict[str, Any] | None:
        """None if the run starts at the beginning of its data."""
        is_resumed = self._checkpoints.resumed_from is not None and not self._args.ignore_data_skip
        return self._saved_record() if is_resumed else None

    def _saved_record(self) -> dict[str, Any]:
        return dict((self._checkpoints.resumed_state.get("stateful_callbacks") or {}).get(folders.RECORD, {}))

    def _saved_position(self) -> Position:
        checkpoint, counts = self._checkpoints.resumed_from, self._checkpoints.resumed_extra.get("data")
        assert checkpoint is not None
        if recorded := self._saved_record().get("position"):
            saved = Position(**recorded)
        else:
            data, group = self._loader.dataset, self._trainer.group
            saved = inferred_position(self._args, checkpoint, counts, data, group)
        saved = saved.fitted_to(self.length)
        return replace(saved, rows=0, seen=None) if self._args.ignore_data_skip else saved

    def _has_own_clock(self) -> bool:
        """Whether the schedule must go by `_clock`, and not by this worker's steps."""
        return self.is_replanned and self._args.max_steps <= 0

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
