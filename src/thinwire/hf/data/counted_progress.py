"""The Trainer's steps when members train at their own speeds, and the optimizer counts their samples.

A step of this worker may bring the run no step further, or several. `global_step` goes through each of the
run's steps all the same, and `on_step_end` comes once for each. So whatever a callback decides by the step,
it decides alike on all members.
"""

import math
from collections.abc import Callable
from typing import Any, cast

from transformers import TrainerControl, TrainerState, TrainingArguments

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.hf.checkpoints.loading import CheckpointLoader
from thinwire.hf.data.elastic_progress import ElasticProgress
from thinwire.hf.private_api import overriding


class CountedProgress(ElasticProgress):
    """A step of the run is `global_batch_size` rows, whoever trains on them."""

    _first_step = 0  # the optimizer's count at the Trainer's step 0
    _extra_rows = 0  # by which steps of another size, before a resume, differ from so many of this size
    _has_stepped = False

    def __init__(self, trainer: Any, loader: Any, checkpoints: CheckpointLoader) -> None:
        self._optimizer = cast(Any, unwrap_optimizer(trainer.optimizer))
        super().__init__(trainer, loader, checkpoints)
        self._optimizer.batch_size, loader.draws_from_lane = self._dealer.portion.samples, True

    @property
    def _in_a_step(self) -> int:
        return int(self._optimizer.global_batch_size or self._dealer.planned)

    @property
    def _step(self) -> int:
        """The run's, to which `global_step` has yet to catch up."""
        return int(self._optimizer.steps - self._first_step)

    def _rows_at(self, step: int) -> int:
        return self._extra_rows + step * self._in_a_step

    def _step_at(self, rows: int) -> int:
        return math.ceil((rows - self._extra_rows) / self._in_a_step)

    def _rows_in_run(self) -> int:
        return self._rows_at(self._step)

    def _has_own_clock(self) -> bool:
        return True

    def _clock(self) -> tuple[float, int]:
        steps = self._args.max_steps
        return (min(self._step, steps), steps) if steps > 0 else super()._clock()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._first_step = self._optimizer.steps - state.global_step
        super().on_train_begin(args, state)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        """Keeps the optimizer's count from running past the next step at which the members meet."""
        step, marks = self._step, [state.max_steps]
        for strategy, interval in (
            (args.eval_strategy, state.eval_steps),
            (args.save_strategy, state.save_steps),
        ):
            marks += [(step // interval + 1) * interval] if strategy == "steps" and interval > 0 else []
        if self.length:
            marks.append(self._step_at((self._rows_at(step) // self.length + 1) * self.length))
        self._optimizer.reached(self._first_step + min(marks))

    def run_pass(self, run: Callable[..., None], options: dict[str, Any]) -> None:
        handler = self._trainer.callback_handler
        self._end_run_step = handler.on_step_end
        with overriding(handler, on_step_end=self._end_own_step):
            super().run_pass(run, options)

    def _end_own_step(self, args: Any, state: TrainerState, control: TrainerControl) -> TrainerControl:
        state.global_step, self._has_stepped = state.global_step - 1, True
        state.epoch = self._epoch_at(state)
        return control

    def follow_step(self, act: Callable[[], None]) -> None:
        """Callbacks that have an `on_own_step_end` get it last, and may ask for a checkpoint in it."""
        trainer, args, state = self._trainer, self._args, self._trainer.state
        has_stepped, self._has_stepped = self._has_stepped, False
        act()
        if not has_stepped:  # the end of an epoch
            return
        while state.global_step < self._step and self._group.is_member:
            if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                break
            state.global_step += 1
            trainer.control = self._end_run_step(args, state, trainer.control)
            act()
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, "on_own_step_end"):
                callback.on_own_step_end(args, state, trainer.control)
        if trainer.control.should_save:
            act()

    def record(self) -> dict[str, Any]:
        return super().record() | {"rows_trained": self._rows_at(self._trainer.state.global_step)}

    def _seek_saved(self, state: TrainerState) -> None:
        super()._seek_saved(state)
        trained = self._saved_record().get("rows_trained", self._loader.rows)
        self._extra_rows = trained - state.global_step * self._in_a_step
        self.epoch = trained // self.length if self.length else self.epoch

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"counts": [self._first_step, self._extra_rows]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._first_step, self._extra_rows = state["counts"]
