"""Where a worker stands in the job: its device, its process group, and the mesh of replicas by shards."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from thinwire.comm import FixedGroup, Group, SoloGroup, require_equal, resolve_group
from thinwire.comm.job import backends_for, job_scope, start_default_group, take_gpu
from thinwire.comm.shards import REPLICA, SHARD
from thinwire.errors import ExchangeError, InputError, ThinwireError, first_line
from thinwire.train.options import TrainOptions


def choose_device(options: TrainOptions, local_rank: int) -> torch.device:
    return take_gpu(local_rank) if options.uses_cuda else torch.device("cpu")


def check_shards(options: TrainOptions, workers: int, local_workers: int) -> None:
    if spare := workers % options.shard:
        counts = " or ".join(str(n) for n in (workers - spare, workers - spare + options.shard) if n)
        raise InputError(
            f"--shard {options.shard} makes each replica of {options.shard} workers, so their number must "
            f"be a multiple of that, and it is {workers}: start {counts}"
        )
    needed = min(options.shard, local_workers)
    if options.uses_cuda and needed > torch.cuda.device_count():
        raise InputError(
            f"--shard {options.shard} needs {needed} GPUs here, and there are {torch.cuda.device_count()}: "
            "lower it, or use --device cpu"
        )


@contextlib.contextmanager
def process_group(options: TrainOptions, device: torch.device, store: dist.Store | None) -> Iterator[None]:
    """Of the workers that were started together. Without a `store`, they meet at MASTER_ADDR."""
    with job_scope():
        start_default_group(options.backend, options.timeout, store, device_id=device)
        yield


@contextlib.contextmanager
def naming_lost_workers() -> Iterator[None]:
    """For the collectives that DDP and FSDP run themselves, which fail with torch's own errors."""
    try:
        yield
    except RuntimeError as error:
        is_of_backend = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if isinstance(error, ThinwireError) or not is_of_backend:
            raise
        raise ExchangeError(f"a worker was lost: {first_line(error)}") from error


@naming_lost_workers()
def form_mesh(options: TrainOptions, device: torch.device) -> DeviceMesh | None:
    """Each run of `--shard` ranks is one replica. None if nothing is sharded."""
    require_equal(resolve_group(None), "forming the mesh", {"--shard": options.shard})
    if options.shard == 1:
        return None
    ranks = torch.arange(dist.get_world_size()).view(-1, options.shard)
    # Not init_device_mesh, whose groups would all have one backend, and torch's timeout in place of ours.
    groups = [
        dist.new_subgroups_by_enumeration(rows.tolist(), timedelta(seconds=options.timeout), backend)[0]
        for rows, backend in ((ranks.T, options.backend), (ranks, backends_for(device, ranks.tolist())))
    ]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=(REPLICA, SHARD))


def replica_in(mesh: DeviceMesh | None) -> Group:
    """The workers that hold this one's model between them."""
    return SoloGroup() if mesh is None else FixedGroup(mesh.get_group(SHARD))
