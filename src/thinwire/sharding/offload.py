"""Shards that stay in host memory, while the mesh's GPUs compute.

Under FSDP2's `CPUOffloadPolicy` a parameter and its gradient are DTensors whose mesh is on the GPU and whose
part is a pinned CPU tensor. So whatever an optimizer sends between shards is a CPU tensor too.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.introspection import calling_scaler
from thinwire.comm.job import WITH_NCCL, backend_on
from thinwire.errors import ThinwireError, warn
from thinwire.sharding.gradients import ShardedGradScaler


def check_offload(mesh: DeviceMesh) -> None:
    if mesh.device_type == "cpu":
        warn("offload saves no memory here, since the model also computes on the CPU")
    elif any(backend_on(group, "cpu") is None for group in mesh.get_all_groups()):
        raise ValueError(
            "offloaded shards are CPU tensors, which this mesh's process groups cannot send: call "
            f'init_process_group("{WITH_NCCL}") before you make the mesh'
        )


def policy_for(mesh: DeviceMesh, offload: bool) -> Any:
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

    return CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu") if offload else OffloadPolicy()


def wait_for_uploads(device: torch.device) -> None:
    """FSDP copies shards to the GPU in the background, and does not stop the host from overwriting them."""
    torch.accelerator.current_stream(device).synchronize()


def require_safe_scaler() -> None:
    """Call it inside an optimizer's step."""
    if (scaler := calling_scaler()) is not None and not isinstance(scaler, ShardedGradScaler):
        raise ThinwireError(
            "torch's GradScaler reads its scale on the host before the GPU has sent it, and so would corrupt "
            "offloaded gradients: use thinwire.ShardedGradScaler"
        )
