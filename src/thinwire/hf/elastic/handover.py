"""What a joiner's Trainer takes over from a member's, and a new first member from the old."""

import json
from typing import Any

from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, set_seed
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_callback import ExportableState

from thinwire._utils.hashing import hash_json

_OWN_STATE = ("is_world_process_zero", "is_local_process_zero")
_COUNTERS = (
    "_globalstep_last_logged",
    "_total_loss_scalar",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)


class Handover(TrainerCallback):
    """The first of the callbacks, so that the others see the run's progress. The group tracks it too."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_training = self._has_joined = False

    def seed_randomness(self) -> None:
        """With one seed, all workers would drop out the same units. No two members share a number."""
        trainer, group = self._trainer, self._trainer.group
        number = group.members[group.rank].number if group.is_member else None
        set_seed(hash_json([trainer.args.seed, number, trainer.state.global_step]) % 2**32)

    def follow_first_member(self) -> None:
        """Callbacks that report look at these flags, and have set nothing up where they were False."""
        trainer, state = self._trainer, self._trainer.state
        is_first, was_first = trainer.is_world_process_zero(), state.is_world_process_zero
        state.is_world_process_zero = state.is_local_process_zero = is_first
        if is_first and not was_first:
            for callback in self._callbacks(ProgressCallback, *INTEGRATION_TO_CALLBACK.values()):
                if hasattr(callback, "_initialized"):
                    callback._initialized = False
                if self._is_training:
                    callback.on_train_begin(trainer.args, state, trainer.control, model=trainer.model)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.follow_first_member()
        self._is_training = True

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._has_joined:
            self._has_joined = False
            self.seed_randomness()
        self.follow_first_member()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._trainer._plan.end_step(state, control)
        for callback in self._callbacks(ProgressCallback):
            if callback.training_bar is not None:
                callback.training_bar.total = state.max_steps

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.follow_first_member()
        self._is_training = False
        self._trainer._plan.dealer.close()

    def facts(self) -> dict[str, Any]:
        callbacks = [[type(each).__name__, each.state()["args"]] for each in self._callbacks(ExportableState)]
        return {"the callbacks that have state": json.dumps(callbacks, default=str)}

    def state_dict(self) -> dict[str, Any]:
        """Taken inside a step, whose batches have been drawn and which `global_step` does not count yet."""
        trainer = self._trainer
        state = {name: value for name, value in vars(trainer.state).items() if name not in _OWN_STATE}
        return {
            "state": json.dumps(state),  # as one string, since the log's history grows long
            "plan": trainer._plan.state_dict(),
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "tokens": trainer._merged_tokens(),
            "callbacks": [callback.state()["attributes"] for callback in self._callbacks(ExportableState)],
        }

    def load_state_dict(self, theirs: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(json.loads(theirs["state"]))
        vars(trainer).update(theirs["counters"])
        trainer._plan.load_state_dict(theirs["plan"])
        trainer._count_from(theirs["tokens"])
        for callback, attributes in zip(self._callbacks(ExportableState), theirs["callbacks"], strict=True):
            for name, value in attributes.items():
                setattr(callback, name, value)
        self._has_joined = True

    def _callbacks(self, *kinds: type) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kinds)]
