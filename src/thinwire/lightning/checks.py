"""Refuses the set-ups in which replicas would drift apart, or which Lightning cannot run."""

import os
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from thinwire._utils.optimizers import parameters_of
from thinwire.comm import resolve_group
from thinwire.comm.agreement import kept_local
from thinwire.elastic import ElasticGroup
from thinwire.elastic.settings import MACHINE_VARIABLE
from thinwire.errors import InputError
from thinwire.optim import ReplicatedOptimizer

_FIXED_WORKERS = (
    "Lightning deals data to a fixed set of workers, and waits for all of them outside the optimizer's step. "
    "Leave out group=, and start the script with torchrun or Lightning's own launcher. To lose and add "
    "workers, use a plain loop with thinwire.ElasticSampler, or the trainers in thinwire.hf"
)


def check_launcher() -> None:
    if os.environ.get(MACHINE_VARIABLE):
        raise InputError(f"this script cannot be started with `thinwire run`: {_FIXED_WORKERS}")


def check_optimizer(optimizer: Optimizer, models: Iterable[nn.Module]) -> None:
    """One that does not communicate may train only what `keep_local` has marked in `models`."""
    kind = type(optimizer).__name__
    if not isinstance(optimizer, ReplicatedOptimizer):
        own, params = set[int]().union(*map(kept_local, models)), parameters_of(optimizer)
        if not params or any(id(param) not in own for param in params):
            raise drift_error(optimizer)
    elif isinstance(optimizer.group_argument, ElasticGroup):
        raise InputError(f"this {kind} cannot have an ElasticGroup: {_FIXED_WORKERS}")
    elif (size := resolve_group(optimizer.group_argument).size) != (workers := resolve_group(None).size):
        raise InputError(
            f"the group of this {kind} has {size} of Lightning's {workers} workers, so the replicas would "
            "drift apart: leave out group="
        )


def drift_error(optimizer: Optimizer) -> InputError:
    return InputError(
        f"{type(optimizer).__name__} would step on each worker's own gradients, which this strategy does not "
        "average, so the replicas would drift apart. Use thinwire's Lion, Muon or StreamingMuon, or wrap it "
        "in thinwire.LocalSGD. If each worker is meant to have its own weights there, say so with "
        "thinwire.keep_local(module)"
    )
