"""Keeps the workers' models equal without DDP. Every worker must make the same calls."""

from typing import Any

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.comm import sync_model
from thinwire.exchange import Activity


def is_member(trainer: Any) -> bool:
    return trainer.group is None or trainer.group.is_member


def sync_models(trainer: Any) -> None:
    """As DDP does at the start of a run."""
    for module in (trainer.model, getattr(trainer, "ref_model", None)):
        if module is not None:
            sync_model(module, trainer.group)


def sync_buffers(trainer: Any) -> None:
    """DDP sends the first worker's buffers before every forward pass. They matter only when read."""
    if trainer.args.ddp_broadcast_buffers is not False:
        sync_model(trainer.model, trainer.group, buffers_only=True)


def end_round(trainer: Any) -> None:
    """Under local SGD, the workers' weights are equal only between two rounds."""
    optimizer: Any = unwrap_optimizer(trainer.optimizer)
    if is_member(trainer):
        optimizer.sync()


def finish(trainer: Any) -> None:
    """A worker whose data ended early is named at once, where the others would wait for its vote."""
    optimizer: Any = unwrap_optimizer(trainer.optimizer)
    optimizer.meet(Activity.FINISH)
    end_round(trainer)
