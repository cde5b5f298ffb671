"""The Trainer's loop, evaluation and logs under an `ElasticGroup`."""

import logging
import math
import sys
from typing import Any

from transformers import Trainer, TrainingArguments

from thinwire.comm import require_equal
from thinwire.errors import InputError
from thinwire.hf.elastic.dealer import Dealer
from thinwire.hf.elastic.handover import Handover
from thinwire.hf.elastic.options import equal_on_all
from thinwire.hf.elastic.plan import Plan
from thinwire.hf.metrics import MetricsMixin
from thinwire.hf.resuming import ResumingMixin

logger = logging.getLogger(__name__)

_TOPIC = "Trainer's evaluation"
_ENDLESS = 2**40  # steps in an epoch, as the Trainer's own counters see it: the `Plan` ends each one


class ElasticLoopMixin(ResumingMixin, MetricsMixin):
    """Every member logs and evaluates the same figures, so that their callbacks decide alike."""

    _handover: Handover | None = None

    def get_train_dataloader(self) -> Any:
        if self.group is None or self.train_dataset is None:
            return super().get_train_dataloader()
        if type(self)._get_train_sampler is not Trainer._get_train_sampler:
            raise InputError("an ElasticGroup deals the batches, so it cannot use your _get_train_sampler")
        return Dealer(*self._without_unused_columns(self.train_dataset, "Training"), self.args, self.group)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        if self.group is None:
            return super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, Dealer):
            raise InputError("an ElasticGroup deals the batches, so it cannot use your get_train_dataloader")
        plan = self._plan = Plan(dataloader, args, self.group)
        in_a_step = plan.examples_in_a_step(self.group.size)
        in_all, batches = plan.steps * in_a_step, _ENDLESS * args.gradient_accumulation_steps
        return sys.maxsize, _ENDLESS, dataloader.length or in_all, in_all, in_a_step, batches, plan.steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        done = super()._init_training_state(*args, **kwargs)
        if self.group is None:
            return done
        if self._plan.counts_epochs:
            self.state.num_train_epochs = math.ceil(self.args.num_train_epochs)
        if self._handover is None:
            self._handover = Handover(self)
            self.callback_handler.callbacks.insert(0, self._handover)
        facts = {**equal_on_all(self.args), **self._handover.facts()}
        facts["the length of the training data"] = self._plan.dealer.length
        self.group.track(trainer=self._handover)
        self.group.require(facts)
        self.group.together("Trainer's start", lambda group: require_equal(group, "Trainer's start", facts))
        self._handover.seed_randomness()
        return 0, 0  # nothing to skip: a checkpoint gives the dealer its position

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.group is None or self.group.is_member:
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if self.group is not None and not self.group.is_member:  # it joins again inside its next step
            control = self.control
            control.should_log = control.should_evaluate = control.should_save = False
            control.should_training_stop = False

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        if skip_scheduler and self.group is not None and not self.group.is_member:
            return {}  # eval_on_start, which the run is past
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Each member evaluates it all, so any may die. Machines round apart, so all take the first's."""
        output = super().evaluation_loop(*args, **kwargs)
        if self.group is not None:
            numbers = {key: value for key, value in output.metrics.items() if isinstance(value, int | float)}
            trl_metrics = getattr(self, "_metrics", {}).get("eval", {})
            numbers, theirs = self.group.share(_TOPIC, [numbers, trl_metrics])[0]
            output.metrics.update(numbers)
            trl_metrics.update(theirs)
            if not self.group.is_member:
                logger.warning("this worker is not a member, so these metrics are not those of the run")
        return output

    def log(self, *args: Any, **kwargs: Any) -> None:
        if self._handover is not None:
            self._handover.follow_first_member()
        super().log(*args, **kwargs)
