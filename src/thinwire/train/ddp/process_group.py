"""Joins an elastic run, and gives torch a default process group that stays inside this machine."""

import functools
import os
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DistributedSampler

from thinwire._utils.introspection import has_instance
from thinwire._utils.processes import under_thinwire_run
from thinwire.elastic import ElasticGroup
from thinwire.elastic.settings import MACHINE_VARIABLE
from thinwire.errors import InputError, warn


def init_process_group(backend: str | None = None, **options: Any) -> ElasticGroup:
    """Replaces `torch.distributed.init_process_group` in a script that `thinwire run` starts.

    It returns the group of the whole run, which you pass to the optimizer and the sampler. It also creates
    torch's default process group, from the workers of this machine only. So DDP, `dist.barrier()` and
    `dist.all_reduce()` keep working, and never wait for another machine. `dist.get_rank()` is 0 on the first
    worker of every machine, so each machine prints a log and saves a model. The returned group's `rank` and
    `size` count the workers of all machines.

    A script that makes no calls to `torch.distributed` needs only `ElasticGroup.from_env()`.

    Args:
        backend: torch's backend for the workers of this machine, such as "nccl" or "gloo".
        **options: more arguments for `torch.distributed.init_process_group`, such as `timeout`.
    """
    # Under torchrun, DDP would span all machines, and deadlock as soon as their numbers of steps differ.
    if not under_thinwire_run():
        raise InputError(
            "thinwire.init_process_group() needs a script that is started with `thinwire run`. With another "
            "launcher, call thinwire.ElasticGroup.from_env() and leave DDP out"
        )
    if name := next((name for name in ("init_method", "store", "rank", "world_size") if name in options), ""):
        raise InputError(f"remove {name}= from thinwire.init_process_group(): `thinwire run` sets it")
    group = ElasticGroup.from_env()
    store = dist.FileStore(f"{os.environ[MACHINE_VARIABLE]}.torch", -1)
    dist.init_process_group(
        backend, store=store, rank=group.machine.rank, world_size=group.machine.size, **options
    )
    check = functools.cache(lambda: _warn_if_half_moved(group))  # a hook cannot remove itself
    register_optimizer_step_pre_hook(lambda *_: check())
    return group


def _warn_if_half_moved(group: ElasticGroup) -> None:
    """At the first step. Either mistake would run, and look like training."""
    if group.work.optimizer() is None:
        warn(
            "no optimizer has the group of thinwire.init_process_group(), so each machine trains alone: use "
            "one of thinwire's, such as thinwire.StreamingMuon(model, group=group)"
        )
    elif group.work.batch_size is None and has_instance(DistributedSampler):
        warn(
            "torch's DistributedSampler sees only this machine's workers, so machines with the same data "
            "train on the same batches: use thinwire.EpochSampler"
        )
