"""An elastic group's way through the data, while the rows in a step change with the members."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from transformers import ProgressCallback, TrainerControl, TrainerState, TrainingArguments

from thinwire.elastic import ElasticGroup
from thinwire.elastic.dealing.board import adopt
from thinwire.elastic.dealing.dealer import Dealer, Portion
from thinwire.errors import InputError
from thinwire.hf.checkpoints.loading import CheckpointLoader
from thinwire.hf.data.balanced import BalancedDealer
from thinwire.hf.data.elastic_loader import ElasticLoader
from thinwire.hf.data.position import Position, pack_rows
from thinwire.hf.data.progress import DataProgress
from thinwire.hf.data.stream_parts import Deal, choose_deal

_TOPIC = "Trainer's place in the data"
_ENDLESS = 2**40  # steps in an epoch, for a Trainer whose epochs a callback ends


class ElasticProgress(DataProgress):
    """`max_steps` counts steps, whoever takes them. `num_train_epochs` counts passes over the data.

    The group tracks this object, so a joiner gets the position.
    """

    _loader: ElasticLoader
    is_replanned = True
    _was_finished = False

    def __init__(self, trainer: Any, loader: Any, checkpoints: CheckpointLoader) -> None:
        if not isinstance(loader, ElasticLoader):
            raise InputError("an ElasticGroup deals the batches, so it cannot use your get_train_dataloader")
        super().__init__(trainer, loader, checkpoints)
        self._group: ElasticGroup = trainer.group
        self.length, args = None if trainer.own_data else loader.length, self._args
        own = loader.fingerprint() if trainer.own_data else None
        is_own = own is not None and adopt(self._group, "training data", own) != own
        portion = Portion(args.train_batch_size, args.gradient_accumulation_steps, is_own)
        if trainer.balancer is None:
            self._dealer = loader.dealer = Dealer(self._group, "trainer", portion)
        else:
            self._dealer = loader.dealer = BalancedDealer(self._group, "trainer", portion, trainer.balancer)
        if self._args.max_steps <= 0 and not self._args.num_train_epochs > 0:
            raise InputError(f"num_train_epochs must be above 0, not {self._args.num_train_epochs}")
        self.pace = (self.length, self._in_a_step) if self.length else None
        self._group.track(trainer_position=self)

    @property
    def _in_a_step(self) -> int:
        return sum(portion.samples for portion in self._dealer.portions)

    def _rows_at(self, step: int) -> int:
        """That the run has trained on, where `step` is the Trainer's present one."""
        return self._loader.rows

    def _epoch_at(self, state: TrainerState) -> float:
        rows = self._rows_at(state.global_step)
        return float(rows / self.length if self.length else state.global_step / state.max_steps)

    def _max_steps(self, steps_taken: int) -> int:
        """Of the whole run, if it keeps these members."""
        if self._args.max_steps > 0:
            return int(self._args.max_steps)
        left: int = math.ceil(self._args.num_train_epochs * self.length) - self._rows_at(steps_taken)
        return steps_taken + max(math.ceil(left / self._in_a_step), 0)

    def plan(self, stock: Callable[[], Sequence[int]]) -> Sequence[int]:
        steps, batches = self._max_steps(0), _ENDLESS * self._args.gradient_accumulation_steps
        rows = steps * self._in_a_step
        return sys.maxsize, _ENDLESS, self.length or rows, rows, self._in_a_step, batches, steps

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state)
        if args.max_steps <= 0:
            state.num_train_epochs = math.ceil(args.num_train_epochs)
        loader, record = self._loader, self._record_to_go_on_from()
        if self._group.is_member and loader.length is None and not self._trainer.own_data:
            loader.deal = choose_deal(loader.dataset, args, self._group, record, is_elastic=True)
        if self._group.is_member and (loader.deal or loader.draws_from_lane):
            self._dealer.begin(loader.deal.drawn if loader.deal else loader.tell().rows)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """It reads only what all members share, so they end each epoch, and the run, at the same step."""
        rows = self._rows_at(state.global_step)
        if args.max_steps <= 0:
            state.max_steps = self._max_steps(state.global_step)
        state.epoch = self._epoch_at(state)
        if self.length and rows // self.length > self.epoch:
            self.epoch, control.should_epoch_stop = rows // self.length, True
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.total = state.max_steps

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._loader.close()
        self._dealer.close()

    def prepare_record(self) -> None:
        """A resumed run goes on beyond all that any member has drawn from its lane."""
        if (loader := self._loader).deal or loader.draws_from_lane:
            place = max(self._group.share(_TOPIC, self._dealer.bookmark["beyond_own"]))
            if loader.deal:
                loader.deal, place = replace(loader.deal, drawn=place), self._rows_in_run()
            loader.skip_to(place)

    def state_dict(self) -> dict[str, Any]:
        position, deal = replace(self._loader.tell(), pace=self.pace), self._loader.deal
        bookmark = self._dealer.bookmark if self._dealer.has_begun else None
        return {
            "position": vars(position),
            "epoch": self.epoch,
            "deal": deal and vars(deal),
            "bookmark": bookmark,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seek(Position(**state["position"]), state["epoch"])
        self._loader.deal = state["deal"] and Deal(**state["deal"])
        if state["bookmark"]:
            self._dealer.join(state["bookmark"])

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

    def _seek_saved(self, state: TrainerState) -> None:
        saved = self._saved_position()
        self._seek(saved, saved.epoch)

    def _resume(self, state: TrainerState) -> None:
        self._seek_saved(state)
        state.max_steps = self._max_steps(state.global_step)
        self._was_finished = super()._is_finished()

    def _options_of_pass(self, *, is_first: bool) -> dict[str, Any]:
        return {"steps_trained_in_current_epoch": 0}

    def _is_finished(self) -> bool:
        return self._was_finished  # at the resume: later the members decide together, in `on_step_end`
