"""How a worker takes its device, and enters and leaves torch's default process group."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from thinwire._utils import system
from thinwire.comm.groups import Group, resolve_group
from thinwire.comm.transport import gloo
from thinwire.errors import InputError, ThinwireError, first_line, warn

WITH_NCCL = "cpu:gloo,cuda:nccl"  # small tensors stay on the host
_ABORTED = "this worker has aborted the process group"
# They keep the backends of workers on one machine off the network.
LOOPBACK_VARIABLES = dict.fromkeys(
    (gloo.INTERFACE_VARIABLE, "NCCL_SOCKET_IFNAME"), system.loopback_interface()
)


def take_gpu(local_rank: int) -> torch.device:
    """Makes it the current one. Workers share GPUs if there are too few."""
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def own_device(chosen: torch.device | str | None) -> torch.device:
    """By default this worker's GPU, or the CPU if there is none."""
    device = torch.device(chosen or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and device.index is None:
        return take_gpu(int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    if device.type not in ("cpu", "mps") and device.index is not None:  # a Mac has one GPU, and no such call
        torch.get_device_module(device.type).set_device(device)
    return device


def backends_for(device: torch.device, teams: Sequence[Sequence[int]] | None = None) -> str:
    """For new groups of these `teams` of ranks, by default one of all. Every rank calls it, and all agree."""
    gpus = resolve_group(None, near=torch.empty(0, device=device)).share("choosing backends", _gpu_id(device))
    return _backends([[gpus[rank] for rank in team] for team in teams] if teams else [gpus])


def can_use_nccl(group: Group, device: torch.device) -> bool:
    """Whether each member has a GPU of its own. All call it, and all agree."""
    return _backends([group.share("choosing backends", _gpu_id(device))]) == WITH_NCCL


def backend_on(group: Any, device_type: str) -> str | None:
    """The name of the backend that a torch process group has for such tensors, if any."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(",")).get(device_type)


def timeout_of_job() -> timedelta | None:
    """The default group's, which a new group does not inherit. Of the backends, Gloo and NCCL tell it."""
    world: Any = dist.group.WORLD
    devices = [device for device in world._device_types if backend_on(world, device.type) in ("gloo", "nccl")]
    return world._get_backend(devices[0]).options._timeout if devices else None


def _gpu_id(device: torch.device | None) -> str:
    """Not its index: with CUDA_VISIBLE_DEVICES, two workers' cuda:0 may be one card or two."""
    return str(torch.cuda.get_device_properties(device).uuid) if device and device.type == "cuda" else ""


def _obstacle_to_nccl(teams: Sequence[Sequence[str]]) -> str | None:
    if not all(map(all, teams)):
        return "some workers have no GPU"
    if any(len(set(team)) < len(team) for team in teams):
        return "some workers share a GPU"
    return None if dist.is_nccl_available() else "this build of torch has no NCCL"


def _backends(teams: Sequence[Sequence[str]]) -> str:
    obstacle = _obstacle_to_nccl(teams)
    if obstacle and any(map(any, teams)):
        warn(f"{obstacle}, so GPU tensors travel through Gloo, which is slower than NCCL")
    return "gloo" if obstacle else WITH_NCCL


def join_job(device: torch.device) -> Group:
    """The default group, which is started if there is none and torchrun has started other workers."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        start_default_group(None, dist.default_pg_timeout.total_seconds(), None, device_id=device)
    return resolve_group(None, near=torch.empty(0, device=device))


def start_default_group(
    backend: str | None, seconds: float, store: dist.Store | None, *, device_id: torch.device | None = None
) -> None:
    """For a program's worker, by RANK and WORLD_SIZE. Without a `store`, workers meet at MASTER_ADDR.

    Args:
        backend: None gives GPU tensors to NCCL if every worker has a GPU of its own, and the rest to Gloo.
        device_id: this worker's device.
    """
    timeout = timedelta(seconds=seconds)
    try:
        if store is None:
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        else:
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        keys = [f"thinwire/gpu/{other}" for other in range(size)]
        store.set(keys[rank], _gpu_id(device_id))
        store.wait(keys, timeout)
        gpus = [store.get(key).decode() for key in keys]
        if backend == "nccl" and device_id and (obstacle := _obstacle_to_nccl([gpus])):
            raise InputError(f"the backend nccl cannot be used, because {obstacle}")
        dist.init_process_group(
            backend or _backends([gpus]),
            timeout=timeout,
            store=store,
            rank=rank,
            world_size=size,
            device_id=device_id if backend == "nccl" else None,
        )
    except RuntimeError as error:
        worker = os.environ.get("RANK")
        raise ConnectionError(f"worker {worker} could not join the job: {first_line(error)}") from error


@contextlib.contextmanager
def job_scope() -> Iterator[None]:
    """At its end, leaves the default group if that was started inside it. Catch errors outside of it.

    After an error the groups are aborted. To destroy them would wait for NCCL's collectives, which the
    other workers may never enter, and the interpreter's exit would wait for Gloo's.
    """
    was_joined, has_failed = dist.is_initialized(), True
    try:
        yield
        has_failed = False
    except SystemExit as stop:
        has_failed = bool(stop.code)
        raise
    finally:
        if dist.is_initialized() and not was_joined:
            _abort_groups() if has_failed else dist.destroy_process_group()


def _abort_groups() -> None:
    for group in list(distributed_c10d._world.pg_map):
        gloo.cut(group, _ABORTED)
    distributed_c10d._abort_process_group()


def break_off(groups: Sequence[Any], device: torch.device) -> None:
    """Makes every collective on these torch process groups fail at once, also those that others wait in."""
    for group in groups:
        gloo.cut(group, _ABORTED)
    if others := [group for group in groups if backend_on(group, device.type) != "gloo"]:
        # All at once: NCCL's abort waits for the GPU, on which another group's collective may hang.
        with ThreadPoolExecutor(len(others)) as pool:
            list(pool.map(lambda group: group.abort(), others))


def is_backend_error(error: BaseException) -> bool:
    """Whether it comes from a collective that torch ran itself, as DDP and FSDP do."""
    return isinstance(error, dist.DistError) or (not isinstance(error, ThinwireError) and gloo.raised(error))


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """For making the groups of a lone process, which would listen on the network. The user's choice holds."""
    added = {name: value for name, value in LOOPBACK_VARIABLES.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def start_group_of_one() -> None:
    """A default process group of this worker alone, for a library that would look for torchrun's others."""
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # Accelerate wants one, and nothing calls it
    with on_loopback():
        dist.init_process_group("gloo", store=lone_store(), rank=0, world_size=1)


def lone_store() -> dist.Store:
    """For a process that is alone. torch for Windows has no store in memory. A store removes its file."""
    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.FileStore(str(Path(tempfile.gettempdir(), f"thinwire-{uuid.uuid4().hex}")), 1)


def local_store(scratch: Path) -> dist.Store:
    """Where a launcher's workers meet. It is a file, because a TCPStore would listen on every interface."""
    return dist.FileStore(str(scratch / "store"), -1)
