"""The plain tensors that hold a weight's values, also where it is quantised or sparse."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from thinwire.comm.shards import local


def parts_of(tensor: Tensor) -> list[Tensor]:
    """Of this worker's shard. There are none if it has no values here, as when it is offloaded."""
    part: Any = local(tensor)
    if is_lazy(part) or part.is_meta:
        return []
    if hasattr(part, "__tensor_flatten__"):  # torchao's weights, and other wrappers
        return [inner for name in part.__tensor_flatten__()[0] for inner in parts_of(getattr(part, name))]
    if part.is_quantized:
        return [part.dequantize()]
    if part.layout != torch.strided:
        entries = part.detach().to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    if part.numel() and not part.untyped_storage().nbytes():
        return []
    return [part, *_scales_of(getattr(part, "quant_state", None))]


def named_parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    return {f"part {n} of {name}" if n else name: part for n, part in enumerate(parts_of(tensor))}


def can_overwrite(tensor: Tensor) -> bool:
    """Whether writing to its parts gives it other values. bitsandbytes' int8 keeps its scales elsewhere."""
    part = local(tensor)
    has_loose_scales = hasattr(part, "SCB") and not part.is_floating_point()
    return part.layout == torch.strided and not (part.is_quantized or has_loose_scales)


def _scales_of(state: Any) -> list[Tensor]:
    """Of bitsandbytes' 4-bit weights. The scales may be quantised in their turn."""
    if state is None:
        return []
    return [*filter(torch.is_tensor, (state.absmax, state.code, state.offset)), *_scales_of(state.state2)]
