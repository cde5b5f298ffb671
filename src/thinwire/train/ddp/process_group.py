"""Joins an elastic run, and gives torch a default process group that stays inside this machine."""

import os
from typing import Any

import torch.distributed as dist

from thinwire._utils.processes import under_thinwire_run
from thinwire.elastic import ElasticGroup
from thinwire.elastic.settings import MACHINE_VARIABLE
from thinwire.errors import InputError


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
    return group
