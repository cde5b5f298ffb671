"""The optimizer that the options name."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.comm import GroupLike
from thinwire.optim import FusedLion, Lion, LocalSGD, Muon
from thinwire.train.options import TrainOptions


def build_optimizer(options: TrainOptions, model: nn.Module, voters: GroupLike) -> Optimizer:
    """The model may be sharded. `voters` hold the same part of it, and None is the default process group."""
    named = list(model.named_parameters())
    # Muon tells embeddings by their names. The others' checkpoints have none.
    items = named if options.optimizer == "muon" else [param for _, param in named]
    groups = [
        {
            "params": [
                item for item, (_, param) in zip(items, named, strict=True) if (param.dim() >= 2) == decays
            ]
        }
        for decays in (True, False)
    ]
    if options.optimizer in ("adamw", "local"):
        adamw = torch.optim.AdamW(groups, fused=True)
        return adamw if options.optimizer == "adamw" else _local_sgd(adamw, options, voters)
    kernel = None if options.kernel == "auto" else options.kernel
    shared: dict[str, Any] = {"kernel": kernel, "momentum_bits": options.momentum_bits}
    if options.optimizer == "lion":
        return FusedLion(groups, **shared)
    shared |= {"group": voters, "rounds": options.vote_rounds}
    if options.optimizer == "muon":
        return Muon(groups, **shared)
    return Lion(groups, aggregate="vote" if options.optimizer == "vote" else "average", **shared)


def _local_sgd(inner: Optimizer, options: TrainOptions, voters: GroupLike) -> LocalSGD:
    compress: Any = None if options.compress == "none" else options.compress
    return LocalSGD(
        inner,
        sync_interval=options.sync_interval,
        outer_optim_class=torch.optim.SGD,
        outer_optim_kwargs=_outer_settings(options),
        compress=compress,
        fragments=options.fragments,
        delay=options.delay,
        group=voters,
    )


def _outer_settings(options: TrainOptions) -> dict[str, Any]:
    return {
        "lr": options.outer_lr,
        "momentum": options.outer_momentum,
        "nesterov": options.outer_momentum > 0,
    }


def set_hyperparameters(optimizer: Optimizer, options: TrainOptions) -> None:
    """Before each step, so that the command's options win over those in a checkpoint."""
    for group, decay in zip(optimizer.param_groups, (options.weight_decay, 0.0), strict=True):
        group.update(betas=options.betas, weight_decay=decay)
    for group in optimizer.outer.param_groups if isinstance(optimizer, LocalSGD) else ():
        group.update(_outer_settings(options))
