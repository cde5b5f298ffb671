"""`tensor_parallel`: which layers to split and how, applied with torch's DTensor styles."""

from collections import Counter
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from thinwire.checkpoint import capture_random, restore_random
from thinwire.comm import resolve_group
from thinwire.comm.serialization import Payload

# The layers that read a module's input, and the one that writes its output. Between them, each feature or
# head is treated by itself.
_CONVENTIONS = (
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("gate_proj", "up_proj"), "down_proj"),
    (("c_fc",), "c_proj"),
    (("dense_h_to_4h",), "dense_4h_to_h"),
)
_ELEMENTWISE = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.Identity)


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def features(layer: Any) -> tuple[int, int]:
    """Inputs and outputs. transformers' Conv1D is a Linear with its weight transposed."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)


def find_plan(model: nn.Module, size: int, given: Mapping[str, str] | None = None) -> dict[str, str]:
    """A style for each layer's name: "colwise", "rowwise", or "gathered" for columns with a whole output."""
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    layers = {
        name: module
        for name, module in model.named_modules()
        if is_linear(module) and uses[module.weight] == 1
    }
    if given is not None:
        return _expand(given, layers, size)
    plan = {}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        unit = size * getattr(module, "head_dim", 1)
        for columns, row in _pairs(module):
            styles = {**{prefix + one: "colwise" for one in columns}, prefix + row: "rowwise"}
            if all(key in layers and key not in plan for key in styles):
                widths = [features(layers[prefix + one])[1] for one in columns]
                # A wider first layer holds a gate too, and each rank would cut its own part in two.
                if widths[0] == features(layers[prefix + row])[0] and not any(w % unit for w in widths):
                    plan.update(styles)
    # Always right, at the price of a collective for every layer.
    return plan or {name: "gathered" for name, one in layers.items() if name and features(one)[1] % size == 0}


def _expand(given: Mapping[str, str], layers: Mapping[str, nn.Module], size: int) -> dict[str, str]:
    plan = {}
    for pattern, style in given.items():
        if not (names := [name for name in layers if fnmatchcase(name, pattern)]):
            raise ValueError(f"tensor_parallel: {pattern!r} matches no Linear layer with a weight of its own")
        for name in names:
            if (count := features(layers[name])[style != "rowwise"]) % size:
                raise ValueError(f"tensor_parallel: {name} has {count} features to split among {size} ranks")
            plan[name] = style
    return plan


def _pairs(module: nn.Module) -> Iterator[tuple[tuple[str, ...], str]]:
    if type(module) is nn.Sequential:
        firm = [name for name, child in module._modules.items() if not isinstance(child, _ELEMENTWISE)]
        yield from (((first,), second) for first, second in pairwise(firm))
    holders = {name.partition(".")[0] for name, _ in module.named_parameters()}
    for columns, row in _CONVENTIONS:
        # Attention must tell its heads from the width that it is given, as transformers' shared code does.
        is_ready = row != "o_proj" or hasattr(module, "num_key_value_groups")
        if holders == {*columns, row} and is_ready:
            yield columns, row


def split_layers(model: nn.Module, mesh: DeviceMesh, plan: Mapping[str, str]) -> None:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for name, kind in plan.items():
        layer = model.get_submodule(name)
        style: Any = RowwiseParallel() if kind == "rowwise" else ColwiseParallel()
        if kind == "gathered":
            style = ColwiseParallel(output_layouts=Replicate())
        if isinstance(layer, nn.Linear):
            parallelize_module(layer, mesh, style)
        else:
            _split_transposed(layer, mesh, kind)


def _split_transposed(layer: nn.Module, mesh: DeviceMesh, kind: str) -> None:
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor

    by_rows = kind == "rowwise"
    placements = {"weight": Shard(0 if by_rows else 1), "bias": Replicate() if by_rows else Shard(0)}

    def partition(_: str, module: nn.Module, mesh: DeviceMesh) -> None:
        for name, param in list(module.named_parameters()):
            split = distribute_tensor(param, mesh, [placements[name]])
            module.register_parameter(name, nn.Parameter(split, param.requires_grad))

    def enter(_: nn.Module, inputs: Any, mesh: DeviceMesh) -> Any:
        return DTensor.from_local(inputs[0], mesh, [Shard(-1) if by_rows else Replicate()], run_check=False)

    def leave(_: nn.Module, output: Any, mesh: DeviceMesh) -> Any:
        return output.redistribute(mesh, [Shard(-1) if kind == "colwise" else Replicate()]).to_local()

    distribute_module(layer, mesh, partition, enter, leave)


def share_random_state(group: dist.ProcessGroup, device: torch.device) -> None:
    """Each rank has its own copy of the layers that are not split, and unequal dropout would part them.

    So would unequal batches, which a dataset may draw with Python's or NumPy's generator.
    """
    members = resolve_group(group, near=torch.empty(0, device=device))
    state = Payload.receive(members, 0) if members.rank else Payload.of(capture_random(device))
    if members.rank == 0:
        state.send(members)
    restore_random(state.open(), device)
