"""Keeps the workers' models equal without DDP: at the start, before they are read, and at the end."""

from typing import Any

from transformers import TrainerCallback, TrainerControl

from thinwire._utils.optimizers import parameters_of, unwrap_optimizer
from thinwire.comm import sync_model
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError
from thinwire.exchange import Activity
from thinwire.optim import ReplicatedOptimizer


def elastic_group_in(arguments: dict[str, Any]) -> ElasticGroup | None:
    """Finds the group of the optimizer among the arguments of a trainer's constructor."""
    _, keywords = arguments.get("optimizer_cls_and_kwargs") or (None, {})
    optimizer = unwrap_optimizer(arguments.get("optimizers", [None])[0])
    group = optimizer.group_argument if isinstance(optimizer, ReplicatedOptimizer) else keywords.get("group")
    return group if isinstance(group, ElasticGroup) else None


class Replicas(TrainerCallback):
    """Every worker must make the same calls."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def is_member(self) -> bool:
        return self._trainer.group is None or self._trainer.group.is_member

    @property
    def _optimizer(self) -> Any:
        return unwrap_optimizer(self._trainer.optimizer)

    def check_model(self) -> None:
        if not any(param.requires_grad for param in self._trainer.model.parameters()):
            raise InputError(
                "the model has no trainable parameter: all are frozen. Set requires_grad=True on some, or "
                "load an adapter with is_trainable=True"
            )

    def check_optimizer(self) -> None:
        trainer, optimizer = self._trainer, self._optimizer
        name, kind = type(trainer).__name__, type(optimizer).__name__
        if not isinstance(optimizer, ReplicatedOptimizer):
            raise InputError(
                f"{name} sends no gradients, so with {kind} the workers would never meet. "
                "Pass a thinwire.Lion, Muon, VotingOptimizer or LocalSGD, or no optimizer."
            )
        if elastic_group_in({"optimizers": [optimizer]}) is not trainer.group:
            raise InputError(f"{name} and its {kind} have different groups: give both the same group=")
        if trainer.group is None and (members := optimizer.stats.members) != trainer.args.world_size:
            raise InputError(f"{kind}'s group has {members} of the {trainer.args.world_size} workers")
        held = set(parameters_of(optimizer))
        missed = [key for key, p in trainer.model.named_parameters() if p.requires_grad and p not in held]
        if missed:
            raise InputError(
                f"the optimizer misses {len(missed)} trainable parameters, such as {missed[0]}. If it was "
                f"built before the adapters were added, pass no optimizer and {name} builds it."
            )

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        for module in (self._trainer.model, getattr(self._trainer, "ref_model", None)):
            if module is not None:
                sync_model(module, self._trainer.group)

    def sync_buffers(self) -> None:
        """DDP sends the first worker's buffers before every forward pass. They matter only when read."""
        if self._trainer.args.ddp_broadcast_buffers is not False:
            sync_model(self._trainer.model, self._trainer.group, buffers_only=True)

    def sync_if_due(self, control: TrainerControl) -> None:
        """Ends a round of local SGD, so that the final model, or a best one, is the same on all workers."""
        may_be_best = control.should_evaluate and self._trainer.args.metric_for_best_model
        if (control.should_training_stop or may_be_best) and self.is_member:
            self._optimizer.sync()

    def finish(self) -> None:
        """A worker whose data ended early is named at once, where the others would wait for its vote."""
        self._optimizer.meet(Activity.FINISH)
        if self.is_member:
            self._optimizer.sync()
