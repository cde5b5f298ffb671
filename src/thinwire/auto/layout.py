"""How the ranks are divided among data, ZeRO and tensor parallelism, and the groups that follow from it."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from thinwire.auto.methods import DIMENSIONS, INEXACT, STAGES, conflict_in
from thinwire.auto.strategy import Strategy
from thinwire.comm.job import backend_on, timeout_of_job
from thinwire.comm.severing import close_gloo_connections
from thinwire.comm.shards import REPLICA, SHARD, TENSOR

_AXES = {"data": REPLICA, "zero": SHARD, "tensor": TENSOR}


@dataclass(frozen=True)
class Layout:
    """The first dimension of `order` has adjacent ranks."""

    data: int = 1
    zero: int = 1
    tensor: int = 1
    order: tuple[str, ...] = DIMENSIONS

    @classmethod
    def of(cls, strategy: Strategy) -> "Layout":
        dims = dict(strategy["parallel_mode"].get("dims", [])) if "parallel_mode" in strategy else {}
        return cls(**dims, order=tuple(dict.fromkeys([*dims, *DIMENSIONS])))

    @property
    def world_size(self) -> int:
        return self.data * self.zero * self.tensor

    @property
    def readers(self) -> int:
        """The ranks that take different batches."""
        return self.data * self.zero

    def dims(self) -> list[list[str | int]]:
        return [[name, getattr(self, name)] for name in self.order if getattr(self, name) > 1]

    def stride(self, dimension: str) -> int:
        return math.prod(getattr(self, name) for name in self.order[: self.order.index(dimension)])

    def reader_of(self, rank: int) -> int:
        return rank // self.stride("data") % self.data * self.zero + rank // self.stride("zero") % self.zero

    def ranks(self) -> torch.Tensor:
        """As [data, zero, tensor]."""
        sizes, strides = zip(*((getattr(self, name), self.stride(name)) for name in _AXES), strict=True)
        return torch.arange(self.world_size, device="cpu").as_strided(sizes, strides).contiguous()


class Groups:
    """A layout's process groups. Every rank makes them together.

    With a `timeout` they are all new, and can be broken and closed with no harm to the default group.
    """

    def __init__(
        self, layout: Layout, timeout: timedelta | None = None, data_backend: str | None = None
    ) -> None:
        self.layout, self._own = layout, []
        self.by_dimension: dict[str, dist.ProcessGroup] = {}
        for axis, name in enumerate(_AXES if layout.world_size > 1 else ()):
            size, backend = getattr(layout, name), data_backend if name == "data" else None
            if size == layout.world_size and timeout is None and backend is None:
                assert dist.group.WORLD is not None
                self.by_dimension[name] = dist.group.WORLD
            elif size > 1 or (name == "zero" and layout.tensor > 1):  # a mesh needs its shard axis
                lines = layout.ranks().movedim(axis, -1).reshape(-1, size).tolist()
                group, _ = dist.new_subgroups_by_enumeration(lines, timeout or timeout_of_job(), backend)
                self.by_dimension[name] = group
                self._own.append(group)

    @classmethod
    def of(cls, strategy: Strategy, device: torch.device, timeout: timedelta | None = None) -> "Groups":
        """Votes and rounds would take a CPU backend, so they get NCCL alone if that is what is measured."""
        layout = Layout.of(strategy)
        is_inexact = layout.data > 1 and any(name in strategy for name in INEXACT)
        return cls(layout, timeout, "nccl" if is_inexact and _has_nccl(dist.group.WORLD, device) else None)

    def connect(self, device: torch.device) -> None:
        """NCCL connects at a group's first collective, and nothing can abort a wait for a rank there."""
        for group in self._own:
            if _has_nccl(group, device):
                dist.all_reduce(torch.zeros(1, device=device), group=group)

    def mesh(self, device: torch.device) -> DeviceMesh:
        sizes = [getattr(self.layout, name) for name in self.by_dimension]
        return DeviceMesh.from_group(
            list(self.by_dimension.values()) if len(sizes) > 1 else self.by_dimension["zero"],
            device.type,
            self.layout.ranks().view(sizes).int(),
            mesh_dim_names=tuple(_AXES[name] for name in self.by_dimension),
        )

    def break_off(self, device: torch.device) -> None:
        """Makes every collective on them fail at once, also those that other ranks are waiting in."""
        for group in self._own:
            close_gloo_connections(group)
        if others := [group for group in self._own if backend_on(group, device.type) != "gloo"]:
            # All at once: NCCL's abort waits for the GPU, on which another group's collective may hang.
            with ThreadPoolExecutor(len(others)) as pool:
                list(pool.map(lambda group: group.abort(), others))

    def close(self, *, is_broken: bool = False) -> None:
        """To destroy a group waits for its NCCL collectives, so one that has failed is only aborted."""
        end = dist.distributed_c10d._abort_process_group if is_broken else dist.destroy_process_group
        while self._own:
            end(self._own.pop())
        if "zero" in self.by_dimension:
            from torch.distributed.tensor.debug import _clear_sharding_prop_cache

            # Meshes over the same ranks are equal, so the cache would hand these groups to a later one.
            _clear_sharding_prop_cache()


def _has_nccl(group: dist.ProcessGroup | None, device: torch.device) -> bool:
    return backend_on(group, device.type) == "nccl"


def fit_layout(strategy: Strategy, world_size: int) -> None:
    """Gives `parallel_mode` sizes for these ranks, and adds or drops the methods that they call for."""
    sharding = next((name for name in STAGES if name in strategy), None)
    is_explicit = "parallel_mode" in strategy and "dims" in strategy["parallel_mode"]
    layout = Layout.of(strategy)
    if not is_explicit:
        if sharding and "tensor_parallel" in strategy and world_size > 1:
            raise ValueError(
                f'{sharding} with tensor_parallel needs parallel_mode sizes for "zero" and "tensor"'
            )
        layout = Layout(tensor=world_size) if "tensor_parallel" in strategy else Layout(data=world_size)
    elif layout.world_size != world_size:
        if strategy.world_size is None:
            raise ValueError(
                f"parallel_mode's sizes multiply to {layout.world_size}, not to {world_size} ranks"
            )
        layout = _resized(layout, world_size)
        strategy.reasons["parallel_mode"] = f"fitted from {strategy.world_size} ranks to {world_size}"
    is_resized = strategy.world_size not in (None, world_size)
    names_zero = is_explicit and "zero" in dict(strategy["parallel_mode"]["dims"])
    if sharding and not names_zero:
        order = tuple({"data": "zero", "zero": "data"}.get(name, name) for name in layout.order)
        layout = Layout(1, layout.data, layout.tensor, order)
    if layout.zero > 1 and not sharding:
        raise ValueError('the "zero" dimension needs a stage: add zero1, zero2 or fsdp')
    if layout.tensor > 1 and "tensor_parallel" not in strategy:
        strategy._set("tensor_parallel", {}, 'parallel_mode has a "tensor" dimension')
    if conflict := conflict_in([name for name, _ in strategy]):
        raise ValueError(conflict)
    for name, dimension in ((sharding, "zero"), ("tensor_parallel", "tensor")):
        if name and name in strategy and getattr(layout, dimension) == 1:
            strategy._drop(name, f'the "{dimension}" dimension has one rank')
    for name in filter(strategy.__contains__, INEXACT):
        if layout.data == 1 and world_size > 1 and not is_resized:
            raise ValueError(
                f"{name} works between replicas, and these ranks hold only one: give parallel_mode a "
                '"data" dimension too, as in ([("zero", 4), ("data", 2)], None)'
            )
    if world_size > 1:
        reason = None if "parallel_mode" in strategy else f"{world_size} ranks train one model"
        strategy._set("parallel_mode", {"dims": layout.dims()}, reason)
    elif "parallel_mode" in strategy:
        strategy._drop("parallel_mode", "there is one rank")
    strategy.world_size = world_size


def _resized(layout: Layout, world_size: int) -> Layout:
    """Shard and tensor groups were sized for a memory and a fast link, so it is the replicas that vary."""
    tensor = math.gcd(layout.tensor, world_size)
    rest = world_size // tensor
    zero = rest if layout.data == 1 < layout.zero else math.gcd(layout.zero, rest)
    return Layout(rest // zero, zero, tensor, layout.order)
