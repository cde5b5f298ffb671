"""What a trainer does when an elastic group's members change: a joiner's state, and a new first member."""

import json
from typing import Any

from transformers import ProgressCallback, TrainerCallback, TrainingArguments, set_seed
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_callback import ExportableState

from thinwire._utils.hashing import hash_json
from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.comm import require_equal
from thinwire.hf.metrics import LocalMetrics
from thinwire.hf.private_api import LOOP_COUNTERS, reset_reporter, trl_metrics
from thinwire.optim import VotingOptimizer

_TOPIC = "Trainer's start"
_OWN_STATE = ("is_world_process_zero", "is_local_process_zero", "train_batch_size")
# Whatever decides a worker's data, its rate, or when it calls on the others.
_EQUAL_ON_ALL = (
    *("max_steps", "num_train_epochs"),
    *("seed", "data_seed", "train_sampling_strategy", "lr_scheduler_type", "lr_scheduler_kwargs"),
    *("warmup_steps", "logging_strategy", "logging_steps", "logging_first_step", "eval_strategy"),
    *("eval_steps", "eval_delay", "save_strategy", "save_steps", "save_only_model", "save_total_limit"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better", "ddp_broadcast_buffers"),
    *("include_num_input_tokens_seen", "max_grad_norm"),
)


class MembershipCallback(TrainerCallback):
    """The group tracks it, so a joiner gets the `TrainerState` and the state of the other callbacks."""

    _is_training = _has_joined = _skipped_evaluation = False

    def __init__(self, trainer: Any, metrics: LocalMetrics) -> None:
        self._trainer, self._local_metrics = trainer, metrics

    def on_train_begin(self, args: TrainingArguments, *_: Any, train_dataloader: Any, **kwargs: Any) -> None:
        group = self._trainer.group
        facts = json.loads(json.dumps({name: getattr(args, name) for name in _EQUAL_ON_ALL}, default=str))
        stateful = [[type(each).__name__, each.state()["args"]] for each in self._callbacks(ExportableState)]
        facts["the callbacks that have state"] = json.dumps(stateful, default=str)
        facts |= {"own_data": self._trainer.own_data, "balance": self._trainer.balance}
        if isinstance(unwrap_optimizer(self._trainer.optimizer), VotingOptimizer):
            facts["fp16, whose loss scale voters share"] = args.fp16
        if not self._trainer.own_data:
            facts["the length of the training data"] = train_dataloader.length
        group.track(trainer=self)
        group.require(facts)
        group.together(_TOPIC, lambda members: require_equal(members, _TOPIC, facts))
        self._seed_randomness()
        self._is_training = False  # an earlier run may have raised
        self.follow_first_member()
        self._is_training = True
        if args.eval_on_start and not group.is_member:  # the run is past its start
            args.eval_on_start, self._skipped_evaluation = False, True

    def on_epoch_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        if self._skipped_evaluation:
            args.eval_on_start, self._skipped_evaluation = True, False

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._has_joined:
            self._has_joined = False
            self._seed_randomness()
        self.follow_first_member()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.follow_first_member()
        self._is_training = False

    def follow_first_member(self) -> None:
        """Callbacks that report look at these flags, and have set nothing up where they were False."""
        trainer, state = self._trainer, self._trainer.state
        is_first, was_first = trainer.is_world_process_zero(), state.is_world_process_zero
        state.is_world_process_zero = state.is_local_process_zero = is_first
        if is_first and not was_first:
            for callback in self._callbacks(ProgressCallback, *INTEGRATION_TO_CALLBACK.values()):
                reset_reporter(callback)
                if self._is_training:
                    callback.on_train_begin(trainer.args, state, trainer.control, model=trainer.model)

    def state_dict(self) -> dict[str, Any]:
        """Taken inside a step, whose batches have been drawn and which `global_step` does not count yet."""
        trainer, noted = self._trainer, self._local_metrics.noted
        state = {name: value for name, value in vars(trainer.state).items() if name not in _OWN_STATE}
        return {
            "state": json.dumps(state),  # as one string, since the log's history grows long
            "counters": {name: getattr(trainer, name) for name in LOOP_COUNTERS},
            "tokens": self._local_metrics.merged_tokens,
            "noted": noted and noted.state_dict(),
            "callbacks": [callback.state()["attributes"] for callback in self._callbacks(ExportableState)],
        }

    def load_state_dict(self, theirs: dict[str, Any]) -> None:
        vars(self._trainer.state).update(json.loads(theirs["state"]))
        vars(self._trainer).update(theirs["counters"])
        # What this worker has measured so far belongs to other weights.
        self._local_metrics.start_from(theirs["tokens"])
        if (noted := self._local_metrics.noted) is not None:
            noted.load_state_dict(theirs["noted"])
        trl_metrics(self._trainer, "train").clear()
        for callback, attributes in zip(self._callbacks(ExportableState), theirs["callbacks"], strict=True):
            for name, value in attributes.items():
                setattr(callback, name, value)
        self._has_joined = True

    def _seed_randomness(self) -> None:
        """With one seed, all workers would drop out the same units. No two machines share a number."""
        trainer, group = self._trainer, self._trainer.group
        number = group.numbers[group.rank] if group.is_member else None
        on_machine = [group.machine.rank] if group.machine.rank else []
        set_seed(hash_json([trainer.args.seed, number, trainer.state.global_step, *on_machine]) % 2**32)

    def _callbacks(self, *kinds: type) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kinds)]
