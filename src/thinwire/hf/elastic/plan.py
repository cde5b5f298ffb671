"""How far a run has come and when it ends, while the examples in a step come and go with the workers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError
from thinwire.hf.elastic.dealer import Dealer
from thinwire.hf.position import Position, pack_rows
from thinwire.hf.schedules import clock_at


class Plan:
    """`max_steps` counts steps, whoever takes them. `num_train_epochs` counts passes over the data."""

    is_replanned = True  # at every change of members

    def __init__(self, dealer: Dealer, args: TrainingArguments, group: ElasticGroup) -> None:
        self.dealer, self._args, self._group = dealer, args, group
        self.counts_epochs = args.max_steps <= 0
        if self.counts_epochs and not args.num_train_epochs > 0:
            raise InputError(f"num_train_epochs must be above 0, not {args.num_train_epochs}")
        self.length, self._epochs_ended = dealer.length, 0
        self._pace: Sequence[int] | None = None
        if self.length:
            self._pace = (self.length, self.examples_in_a_step(group.size))

    def examples_in_a_step(self, workers: int) -> int:
        return int(workers * self.dealer.batch_size * self._args.gradient_accumulation_steps)

    @property
    def steps(self) -> int:
        """Of the whole run, if it begins now and keeps these workers."""
        return self._steps_from(0, self._group.size) if self.counts_epochs else int(self._args.max_steps)

    @property
    def has_dealt_all(self) -> bool:
        return self._steps_from(self.dealer.position, self._group.size) == 0

    def _steps_from(self, position: int, workers: int) -> int:
        assert self.dealer.length is not None
        left = math.ceil(self._args.num_train_epochs * self.dealer.length) - position
        return max(math.ceil(left / self.examples_in_a_step(workers)), 0)

    def clock(self) -> tuple[float, int]:
        assert self.length and self._pace
        return clock_at(self._pace, self.dealer.position, self.length, self._args.num_train_epochs)

    def end_step(self, state: TrainerState, control: TrainerControl) -> None:
        """It reads only what all members share, so they end each epoch, and the run, at the same step."""
        position, length = self.dealer.position, self.dealer.length
        if length is None:
            state.epoch = state.global_step / state.max_steps
            return
        state.epoch = position / length
        if position // length > self._epochs_ended:
            self._epochs_ended, control.should_epoch_stop = position // length, True
        if self.counts_epochs:
            state.max_steps = state.global_step + self._steps_from(position, self._group.size)

    def position(self) -> Position:
        dealer = self.dealer
        if not self.length:
            return replace(dealer.start, rows=dealer.position)
        epoch, rows = divmod(dealer.position, self.length)
        return Position(epoch, rows, self.length, pack_rows(dealer.order(epoch), rows), pace=self._pace)

    def resume(self, position: Position, state: TrainerState) -> None:
        dealt = position.epoch * (self.length or 0) + position.rows
        pace = position.pace or self._pace
        self.load_state_dict(
            {"start": vars(position), "dealt": dealt, "pace": pace, "epochs": position.epoch}
        )
        if self.counts_epochs:
            state.max_steps = state.global_step + self._steps_from(dealt, self._group.size)

    def state_dict(self) -> dict[str, Any]:
        """For a joiner."""
        start, dealt = vars(self.dealer.start), self.dealer.position
        return {"start": start, "dealt": dealt, "pace": self._pace, "epochs": self._epochs_ended}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (start := Position(**state["start"])) != self.dealer.start:
            self.dealer.close()  # what it has read ahead was in another order
        self.dealer.start, self.dealer.position = start, state["dealt"]
        self._pace, self._epochs_ended = state["pace"], state["epochs"]
