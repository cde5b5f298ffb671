"""The mesh of replicas by shards, and a clear error when torch's own collectives lose a worker."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.shards import REPLICA, SHARD
from thinwire.comm import require_equal, resolve_group
from thinwire.comm.job import backends_for, is_backend_error
from thinwire.errors import ExchangeError, first_line
from thinwire.train.launcher.options import LaunchOptions


@contextlib.contextmanager
def naming_lost_workers() -> Iterator[None]:
    """For the collectives that DDP and FSDP run themselves, which fail with torch's own errors."""
    try:
        yield
    except RuntimeError as error:
        if not is_backend_error(error):
            raise
        raise ExchangeError(f"a worker was lost: {first_line(error)}") from error


@naming_lost_workers()
def form_mesh(options: LaunchOptions, device: torch.device) -> DeviceMesh | None:
    """Each run of `--shard` ranks is one replica. None if nothing is sharded."""
    require_equal(
        resolve_group(None), "forming the mesh", {"--shard": options.shard, "--offload": options.offload}
    )
    if not options.has_mesh:
        return None
    ranks = torch.arange(dist.get_world_size()).view(-1, options.shard)
    # Not init_device_mesh, whose groups would all have one backend, and torch's timeout in place of ours.
    groups = [
        dist.new_subgroups_by_enumeration(rows.tolist(), timedelta(seconds=options.timeout), backend)[0]
        for rows, backend in ((ranks.T, options.backend), (ranks, backends_for(device, ranks.tolist())))
    ]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=(REPLICA, SHARD))
