"""labml's Zero3Layer and Zero3Sequential, on the same units as `shard`."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from thinwire._utils.shards import is_sharded
from thinwire.sharding.api import check_model
from thinwire.sharding.casts import cast_weights
from thinwire.sharding.mesh import default_mesh, device_of, make_equal
from thinwire.sharding.offload import check_offload
from thinwire.sharding.scalars import replicate_scalars
from thinwire.sharding.schedule import GatherSchedule
from thinwire.sharding.unit import Unit


class Zero3Layer(nn.Module):
    """Shards one module at once, and gathers it only for its own forward and backward.

    It takes labml's arguments. Trainable and frozen weights are both sharded, and gradients are averaged.
    A weight that is tied to one in an earlier Zero3Layer stays tied.

    Args:
        module: the layer, which becomes the attribute `module`.
        rank: this process's rank in the default process group.
        world_size: the size of that group.
        device: where the layer runs.
        dtype: the weights are cast to it. Position tables, such as rotary angles, keep their precision.
        offload: keep the shards and their gradients in host memory, as `shard` does.
    """

    def __init__(
        self,
        module: nn.Module,
        rank: int,
        world_size: int,
        device: torch.device | str,
        dtype: torch.dtype,
        *,
        offload: bool = False,
    ) -> None:
        super().__init__()
        check_model(module, may_be_empty=False)
        if any(map(is_sharded, module.parameters())):
            raise ValueError("this module already holds DTensors: give each layer its own, or use shard()")
        device = torch.device(device)
        mesh = default_mesh(device, offload=offload)
        if (rank, world_size) != (mesh.get_rank(), mesh.size()):
            raise ValueError(
                f"got rank {rank} of {world_size}, but this process is {mesh.get_rank()} of {mesh.size()}"
            )
        if offload:
            check_offload(mesh)
        cast_weights(module, dtype)
        self.module = module.to(device)
        make_equal(module, mesh)

        originals = dict(module.named_parameters(remove_duplicate=False))
        self._borrowed = {name: vars(p)["_shard"] for name, p in originals.items() if "_shard" in vars(p)}
        for name, param in self._borrowed.items():
            holder, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(holder), leaf, param)
        ignored = set(self._borrowed.values())
        scalars = replicate_scalars(module, mesh, ignored, offload=offload)
        ignored.update(scalar.param for scalar in scalars)
        unit = Unit(self, mesh, None, free_after_forward=True, ignored=ignored, offload=offload)
        for name, original in originals.items():
            vars(original)["_shard"] = module.get_parameter(name)  # for a later layer that holds it too
        self._shard_schedule = GatherSchedule(unit, [], scalars, mesh, stage=3)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._borrowed:
            return self.module(*args, **kwargs)
        whole = {name: _gather(param) for name, param in self._borrowed.items()}
        return torch.func.functional_call(self.module, whole, args, kwargs, tie_weights=False)

    def get_trainable_chunk(self) -> list[nn.Parameter]:
        """This rank's shards of the trainable weights, for the optimizer. A tied one is its first layer's."""
        schedule = self._shard_schedule
        params = schedule.root.parameters() + [scalar.param for scalar in schedule.scalars]
        return [param for param in params if param.requires_grad]


def _gather(param: Any) -> Tensor:
    from torch.distributed.tensor import Partial

    whole: Tensor = param.to(device_of(param.device_mesh)).full_tensor(grad_placements=[Partial()])
    if whole.requires_grad:
        whole.register_hook(lambda grad: grad / param.device_mesh.size())
    return whole


class Zero3Sequential(nn.Module):
    """Runs Zero3Layers in order. While one runs, the weights of the next one to run are gathered.

    Args:
        modules: the layers. Each takes the output of the one before it.
    """

    def __init__(self, modules: Iterable[Zero3Layer]) -> None:
        super().__init__()
        self._layers = list(modules)
        if not self._layers:
            raise ValueError("Zero3Sequential needs at least one Zero3Layer")
        for index, layer in enumerate(self._layers):
            if not isinstance(layer, Zero3Layer):
                raise ValueError(f"module {index} is a {type(layer).__name__}: wrap it in a Zero3Layer")
        self.module_list = nn.ModuleList(self._layers)
        inner = [layer._shard_schedule for layer in dict.fromkeys(self._layers)]
        for schedule in inner:
            schedule.detach()
        units, mesh = [schedule.root for schedule in inner], inner[0].mesh
        for unit, following in pairwise(units):
            unit.module.set_modules_to_forward_prefetch([following.module])  # backward does so by default
        root = Unit(self, mesh, None, free_after_forward=False, ignored=(), offload=False, is_root=True)
        scalars = [scalar for schedule in inner for scalar in schedule.scalars]
        self._shard_schedule = GatherSchedule(root, units, scalars, mesh, stage=3)

    def forward(self, x: Any) -> Any:
        for layer in self._layers:
            x = layer(x)
        return x

    def get_trainable_chunk(self) -> list[nn.Parameter]:
        """This rank's shards of every layer's trainable weights, for the optimizer."""
        return [param for layer in dict.fromkeys(self._layers) for param in layer.get_trainable_chunk()]
