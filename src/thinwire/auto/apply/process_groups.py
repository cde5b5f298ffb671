"""The process groups and the device mesh that a strategy's layout calls for."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.shards import REPLICA, SHARD, TENSOR
from thinwire.auto.settings import INEXACT
from thinwire.auto.strategy import Strategy
from thinwire.comm.job import WITH_NCCL, backend_on, break_off, timeout_of_job

_AXES = {"data": REPLICA, "zero": SHARD, "tensor": TENSOR}


class ProcessGroups:
    """Every rank makes them together.

    With a `timeout` they are all new, and can be aborted and closed with no harm to the default group.
    """

    def __init__(self, strategy: Strategy, device: torch.device, timeout: timedelta | None = None) -> None:
        self._device, self._own, layout = device, [], strategy.layout
        sizes, strides = zip(*((getattr(layout, name), layout.stride(name)) for name in _AXES), strict=True)
        self._ranks = torch.arange(layout.world_size, device="cpu").as_strided(sizes, strides).contiguous()
        self.by_dimension: dict[str, dist.ProcessGroup] = {}
        offloads = "offload" in strategy
        needs_mesh = layout.tensor > 1 or (offloads and layout.world_size > 1)
        for axis, (name, size) in enumerate(zip(_AXES, sizes, strict=True)):
            if size == 1 and not (name == "zero" and needs_mesh):  # a mesh needs its shard axis
                continue
            # Votes and rounds would take a CPU backend, so they get NCCL alone if that is what is measured.
            is_inexact = name == "data" and strategy.one_of(INEXACT)
            backend = "nccl" if is_inexact and self._backend_of(dist.group.WORLD) == "nccl" else None
            if offloads:  # the optimizer then has CPU tensors to send
                backend = None if backend_on(dist.group.WORLD, "cpu") else WITH_NCCL
            if size == layout.world_size and timeout is None and backend is None:
                assert dist.group.WORLD is not None
                self.by_dimension[name] = dist.group.WORLD
            else:
                lines = self._ranks.movedim(axis, -1).reshape(-1, size).tolist()
                group, _ = dist.new_subgroups_by_enumeration(lines, timeout or timeout_of_job(), backend)
                self.by_dimension[name] = group
                self._own.append(group)

    def connect(self) -> None:
        """NCCL connects at a group's first collective, and nothing can abort a wait for a rank there."""
        for group in self._own:
            if self._backend_of(group) == "nccl":
                dist.all_reduce(torch.zeros(1, device=self._device), group=group)

    def mesh(self) -> DeviceMesh:
        sizes = [group.size() for group in self.by_dimension.values()]
        return DeviceMesh.from_group(
            list(self.by_dimension.values()) if len(sizes) > 1 else self.by_dimension["zero"],
            self._device.type,
            self._ranks.view(sizes).int(),
            mesh_dim_names=tuple(_AXES[name] for name in self.by_dimension),
        )

    def abort(self) -> None:
        """Makes every collective on them fail at once, also those that other ranks are waiting in."""
        break_off(self._own, self._device)

    def close(self, *, is_broken: bool = False) -> None:
        """To destroy a group waits for its NCCL collectives, so one that has failed is only aborted."""
        end = dist.distributed_c10d._abort_process_group if is_broken else dist.destroy_process_group
        while self._own:
            end(self._own.pop())
        if "zero" in self.by_dimension:
            from torch.distributed.tensor.debug import _clear_sharding_prop_cache

            # Meshes over the same ranks are equal, so the cache would hand these groups to a later one.
            _clear_sharding_prop_cache()

    def _backend_of(self, group: dist.ProcessGroup | None) -> str | None:
        return backend_on(group, self._device.type)
