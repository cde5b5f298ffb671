"""Small integers and bf16 scales as bytes."""

import torch
from torch import Tensor


def pack(codes: Tensor, bits: int) -> Tensor:
    """Fills each byte with uint8 codes of 1, 2, 4 or 8 bits, the first in its lowest bits."""
    first, *others = torch.unflatten(codes, 1, (-1, 8 // bits)).unbind(2)
    for place, code in enumerate(others, 1):
        first = first | (code << place * bits)
    return first


def unpack(data: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return ((data[:, :, None] >> shifts) & ((1 << bits) - 1)).flatten(1)


def read_bf16(data: Tensor) -> Tensor:
    # The clone aligns it.
    return data.flatten().clone().view(torch.bfloat16).view(len(data), data.shape[1] // 2).float()
