"""Keeps a Trainer's place in the data and in its schedule across a resume, and ends a run where it should."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator
from typing import Any

import datasets
from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from thinwire.comm import resolve_group
from thinwire.errors import warn
from thinwire.hf import folders
from thinwire.hf.checkpoints import CheckpointMixin
from thinwire.hf.elastic.plan import Plan
from thinwire.hf.epochs import Epochs
from thinwire.hf.mixin_base import overriding
from thinwire.hf.position import Position, data_seed, of_dealer, of_state, pack_rows, shuffled, workers_of
from thinwire.hf.schedules import following_the_data
from thinwire.hf.streams import EvaluationStreamLoader, TrainingStreamLoader
from thinwire.hf.weights import WeightsMixin


class ResumingMixin(WeightsMixin, CheckpointMixin):
    """All that makes a Trainer save and resume safely, whatever its optimizer.

    The place in the data is kept by `Epochs` in a fixed group, and by the `Plan` in an elastic one.
    """

    _plan: Plan
    _epochs: Epochs | None = None
    _saved_dealer: dict[str, int] | None = None  # of an elastic checkpoint that records no position

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any
    ) -> Any:
        is_training, accelerator = kwargs.get("is_training", False), self.accelerator
        is_ours = isinstance(dataset, IterableDataset) and (is_training or self.args.world_size > 1)
        if not is_ours or accelerator.dispatch_batches or accelerator.parallelism_config:
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)
        loader = TrainingStreamLoader if is_training else EvaluationStreamLoader
        return loader(*self._without_unused_columns(dataset, description), batch_size, self.args)

    def _without_unused_columns(self, dataset: Any, description: str) -> tuple[Any, Any]:
        """The data, and its collator."""
        if isinstance(dataset, datasets.Dataset):
            return self._remove_unused_columns(dataset, description=description), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator, description=description)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        if isinstance(dataloader, TrainingStreamLoader):
            dataloader.compare_streams()
        passes, *others = super().set_initial_training_values(args, dataloader)
        self._epochs = Epochs.of(dataloader, args) if self.group is None else None
        self._passes, self._saved_dealer = passes, None
        # After a resume the count of steps does not tell the epoch, so `_run_epoch` ends the run.
        return sys.maxsize if self._epochs and self._resumed_from else passes, *others

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        done = super()._init_training_state(*args, **kwargs)
        if self._epochs is None:
            return done
        self.state.num_train_epochs = self._passes
        return 0, 0

    def _prepare_for_training(self, max_steps: int, loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(max_steps, loader, *args, **kwargs)
        cursor = self._epochs if self.group is None else self._plan
        if self._resumed_from is not None:
            saved = folders.read_state(self._resumed_from)
            assert saved is not None
            record = (saved.get("stateful_callbacks") or {}).get(folders.RECORD, {})
            in_a_step = self.get_total_train_batch_size(self.args)
            if cursor is not None:
                cursor.resume(self._saved_position(saved, record, loader, cursor.length), self.state)
            elif record.get("rows_in_a_step", in_a_step) != in_a_step and not self.args.ignore_data_skip:
                warn(
                    "your own loader resumes by counting batches of another size: rows may repeat or be lost"
                )
        self._stepped_scheduler = self.lr_scheduler
        if cursor is not None and cursor.is_replanned and self.args.max_steps <= 0:
            self._stepped_scheduler = following_the_data(self, cursor.clock)
        return prepared

    def _saved_position(
        self, saved: dict[str, Any], record: dict[str, Any], loader: Any, length: int | None
    ) -> Position:
        args, checkpoint = self.args, self._resumed_from
        assert checkpoint is not None
        if record.get("position"):
            position = Position(**record["position"])
        elif self._saved_dealer is not None:
            rows = None if isinstance(loader.dataset, IterableDataset) else length
            position = of_dealer(args, self._saved_dealer, saved["train_batch_size"], rows)
        else:
            position = of_state(
                args, saved, workers_of(checkpoint, resolve_group(self.group)), loader.dataset
            )
            if self.group is not None and length and args.train_sampling_strategy == "random":
                order = shuffled(data_seed(args) + position.epoch, length)
                position = dataclasses.replace(position, seen=pack_rows(order, position.rows))
        position = position.fitted_to(length)
        return dataclasses.replace(position, rows=0, seen=None) if args.ignore_data_skip else position

    def _record(self) -> dict[str, Any]:
        cursor = self._epochs if self.group is None else self._plan
        position = cursor and vars(cursor.position())
        return {"position": position, "rows_in_a_step": self.get_total_train_batch_size(self.args)}

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if self._epochs is not None:
            self._epochs.count(len(batches))
        return batches, items

    def _run_epoch(self, **options: Any) -> None:
        # The Trainer looks for the end only after a step, and so a finished run would resume with one more.
        if self._is_finished():
            self.control.should_training_stop = True
            return
        with overriding(self, lr_scheduler=self._stepped_scheduler), self._pass(options) as changes:
            super()._run_epoch(**{**options, **changes})

    @contextlib.contextmanager
    def _pass(self, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if (epochs := self._epochs) is None:
            yield {}
            return
        is_first = options["epoch"] == options["epochs_trained"]
        self.callback_handler.callbacks.insert(0, epochs)
        try:
            yield {**epochs.arguments_of_pass(), "epochs_trained": epochs.epoch if is_first else -1}
        finally:
            self.callback_handler.callbacks.remove(epochs)
        epochs.end_pass()
        self.control.should_training_stop |= self._is_finished()

    def _is_finished(self) -> bool:
        state, counts_epochs = self.state, self.args.max_steps <= 0
        if self.group is not None:  # only on a resume: later the members must decide together
            has_ended = self._plan.has_dealt_all if counts_epochs else state.global_step >= state.max_steps
            return bool(has_ended and 0 < state.global_step == self._initial_global_step)
        if counts_epochs and self._epochs and self._epochs.epoch >= math.ceil(self.args.num_train_epochs):
            return True
        return bool(state.global_step >= state.max_steps)
