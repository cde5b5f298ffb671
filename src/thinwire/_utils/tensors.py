"""Gets at a tensor's values: inside a quantised or sparse weight, or between a GPU and the host."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from thinwire._utils.shards import local

K = TypeVar("K")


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


def in_batches(tensors: Mapping[K, Tensor], most_bytes: int) -> list[dict[K, Tensor]]:
    """In order. A tensor that is larger than `most_bytes` is a batch by itself."""
    batches: list[dict[K, Tensor]] = []
    filled = 0
    for key, tensor in tensors.items():
        if not batches or filled + tensor.nbytes > most_bytes:
            batches.append({})
            filled = 0
        batches[-1][key] = tensor
        filled += tensor.nbytes
    return batches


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


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, without making the host wait. The original may be overwritten at once."""
    if tensor.is_cpu and device.type == "cuda":
        # torch's cache of pinned memory reuses a block only once its copy has ended.
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


class Download:
    """A GPU tensor on its way to the host, behind the work that is queued on its stream."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event()

    def is_done(self) -> bool:
        return bool(self._event.query())

    def __call__(self) -> Tensor:
        if not self.is_done():
            self._event.synchronize()
        return self._copy
