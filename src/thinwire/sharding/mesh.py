"""Which mesh a model is sharded on, and making its ranks start from the same weights."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.hashing import hash_json
from thinwire._utils.shards import REPLICA, SHARD, TENSOR, is_sharded, local
from thinwire.comm import FixedGroup, equalize
from thinwire.comm.job import (
    backend_on,
    backends_for,
    lone_store,
    on_loopback,
    own_device,
    start_default_group,
    timeout_of_job,
)
from thinwire.errors import InputError, MismatchError, warn

AXES = (REPLICA, SHARD, TENSOR)


def default_mesh(device: torch.device | None, *, offload: bool = False) -> DeviceMesh:
    """One shard axis over the default group, on `device`, or else where that group's backend works.

    Args:
        offload: it takes a GPU if there is one, and its group also sends CPU tensors.
    """
    if device is None and offload and torch.cuda.is_available():
        device = torch.device("cuda")
    device = _choose_device(device)
    if not dist.is_initialized() and "RANK" not in os.environ:
        if not offload:  # which is of use to a worker alone
            warn("there is no process group, so this process holds the only shard. Start it with torchrun")
        with on_loopback():
            dist.init_process_group("gloo", store=lone_store(), rank=0, world_size=1)
            return default_mesh(device, offload=offload)
    if not dist.is_initialized():
        start_default_group(None, dist.default_pg_timeout.total_seconds(), None, device_id=device)
    return DeviceMesh.from_group(_group_for(device, offload), device.type, mesh_dim_names=(SHARD,))


def _choose_device(device: torch.device | None) -> torch.device:
    """Also makes it the current one, to which FSDP moves everything."""
    if device is not None and device.type == "mps":
        raise InputError("FSDP cannot shard a model on mps: train it whole, or move it to the CPU")
    if device is None and dist.is_initialized():
        has_nccl = backend_on(dist.group.WORLD, "cuda") == "nccl"
        device = getattr(dist.group.WORLD, "bound_device_id", None) or torch.device(
            "cuda" if has_nccl else "cpu"
        )
    elif device is None and "RANK" not in os.environ:
        device = torch.device("cpu")
    if (device is None or device == torch.device("cuda")) and torch.cuda.is_initialized():
        device = torch.device("cuda", torch.cuda.current_device())  # the user may have chosen it
    return own_device(device)


def _group_for(device: torch.device, offload: bool) -> Any:
    """The default group, unless it lacks a backend that is needed, or has Gloo where NCCL can serve."""
    present = backend_on(dist.group.WORLD, device.type)
    if offload and backend_on(dist.group.WORLD, "cpu") is None:
        present = None
    if present is None or (present == "gloo" and device.type == "cuda"):
        wanted = "gloo" if device.type == "cpu" else backends_for(device)
        if wanted != present:
            return _new_group(weakref.ref(dist.group.WORLD), wanted)
    return dist.group.WORLD


@functools.lru_cache(maxsize=1)
def _new_group(world: Any, backend: str) -> Any:
    """Every Zero3Layer asks for a mesh, and all must get the same."""
    return dist.new_group(timeout=timeout_of_job(), backend=backend)


def axes_of(mesh: DeviceMesh) -> tuple[str, ...]:
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(f"mesh must be a DeviceMesh or None, not a {type(mesh).__name__}")
    names = mesh.mesh_dim_names
    if names is None:
        if mesh.ndim > 1:
            raise ValueError(f"a mesh of {mesh.ndim} axes needs mesh_dim_names, chosen from {AXES}")
        return (SHARD,)
    for name in names:
        if name not in AXES:
            raise ValueError(f"the mesh axis {name!r} is unknown: name the axes from {AXES}")
    if SHARD not in names:
        raise ValueError(f"the mesh {names} has no {SHARD!r} axis: add one, of size 1 if need be")
    if list(names) != sorted(names, key=AXES.index):
        raise ValueError(f"the mesh axes {names} must come in the order {AXES}, from slow links to fast ones")
    return tuple(names)


def data_mesh(mesh: DeviceMesh, sync_replicas: bool) -> DeviceMesh:
    """The axes over which FSDP averages gradients. It is a slice, and so remembers the user's mesh."""
    axes = axes_of(mesh)
    kept = (REPLICA, SHARD) if sync_replicas and REPLICA in axes else (SHARD,)
    return mesh if kept == axes else mesh[kept]


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


def all_reduce(tensor: Tensor, mesh: DeviceMesh, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
    for axis in range(mesh.ndim):
        if mesh.size(axis) > 1:
            dist.all_reduce(tensor, op, mesh.get_group(axis))
    return tensor


def differing(numbers: Sequence[int], mesh: DeviceMesh) -> list[bool]:
    """For each of these numbers, from 0 to 2^63 - 1, whether any two ranks hold different ones."""
    both = torch.tensor([numbers, [-number for number in numbers]], device=device_of(mesh))
    highest, negated_lowest = all_reduce(both, mesh, dist.ReduceOp.MAX)
    differs: list[bool] = (highest != -negated_lowest).tolist()
    return differs


@torch.no_grad()
def make_equal(model: nn.Module, mesh: DeviceMesh) -> None:
    """Gives every rank the first one's weights and buffers. Only those that differ are sent."""
    named = [*model.named_parameters(), *model.named_buffers()]
    layout = [(name, tuple(t.shape), t.dtype, t.requires_grad, t.is_meta) for name, t in named]
    if differing([hash_json(repr(layout)) >> 1], mesh)[0]:
        raise MismatchError("ranks built different models: compare names, shapes, dtypes and requires_grad")
    for name in axes_of(mesh):
        line = mesh[name] if mesh.ndim > 1 else mesh
        # Along the tensor axis, a DTensor's parts are meant to differ.
        parts = [local(t) for _, t in named if not t.is_meta and not (name == TENSOR and is_sharded(t))]
        if line.size() > 1 and parts:
            near = torch.empty(0, device=device_of(mesh))
            equalize(FixedGroup(line.get_group(), near), "thinwire.shard()", parts)
