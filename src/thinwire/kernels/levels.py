"""Streaming's encoding. This file is its definition, which every kernel follows bit for bit.

A chunk of 256 values becomes a distance in bf16, and a code of 1, 2, 4 or 8 bits for each value::

    value = (code - (2^bits - 1) / 2) * distance

The codes are chosen first, and the distance is then their least-squares fit to the values. Its sums are of
integers, so they are the same in any order.
"""

import functools

import torch
from torch import Tensor

from thinwire.kernels.packing import pack, read_bf16, unpack
from thinwire.kernels.types import address_of

CHUNK, DISTANCE_BYTES = 256, 2
SUM_BITS = 23  # for a size and its level together, so that a chunk's sum of their products fits in int32
COARSE_SHIFT = 10  # leaves a size 11 bits, so that a chunk's sum of squares does too
NAN = 0x7FC0
_BLOCK = 2048  # chunks, whose temporaries stay in the cache


def chunk_bytes(bits: int) -> int:
    if bits not in (1, 2, 4, 8):
        raise ValueError(f"a code has 1, 2, 4 or 8 bits, not {bits!r}")
    return DISTANCE_BYTES + CHUNK * bits // 8


def addresses_of(
    values: Tensor, data: Tensor, onto: Tensor | None, bits: int, device: torch.device | None = None
) -> tuple[int, int, int]:
    """Checks the tensors before a kernel gets their pointers."""
    size = len(data) * CHUNK
    return (
        address_of(values, size, torch.float32, device),
        address_of(data, len(data) * chunk_bytes(bits), torch.uint8, device),
        0 if onto is None else address_of(onto, size, torch.float32, device),
    )


def encode_levels(values: Tensor, bits: int, data: Tensor) -> None:
    """From fp32 [chunks, 256] into uint8 [chunks, chunk_bytes]. An inf or NaN makes its chunk NaN."""
    for block, out in zip(values.split(_BLOCK), data.split(_BLOCK), strict=True):
        codes, distance = _fit(block, bits)
        out[:, :1], out[:, 1:DISTANCE_BYTES] = distance & 255, distance >> 8
        out[:, DISTANCE_BYTES:] = pack(codes.to(torch.uint8), bits)


def decode_levels(data: Tensor, bits: int, factor: float, onto: Tensor | None, values: Tensor) -> None:
    """values = onto + factor * decoded, with a rounding after each. `values` may be `onto` itself."""
    levels = _levels_of_each_byte(bits, data.device)
    for first in range(0, len(data), _BLOCK):
        block, out = data[first : first + _BLOCK], values[first : first + _BLOCK]
        decoded = levels.index_select(0, block[:, DISTANCE_BYTES:].flatten().int()).view(-1, CHUNK)
        decoded.mul_(read_bf16(block[:, :DISTANCE_BYTES])).mul_(factor)
        out.copy_(decoded if onto is None else decoded.add_(onto[first : first + _BLOCK]))


def _fit(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes, and the bits of the distances."""
    half, size_bits = 1 << (bits - 1), SUM_BITS - bits
    magnitudes = values.view(torch.int32) & 0x7FFFFFFF  # they have the order of their bits, with NaN last
    exponent = (magnitudes.amax(dim=1, keepdim=True) >> 23).clamp_(min=size_bits)
    is_finite = exponent < 255
    # Sizes are magnitudes in units of a power of two, which gives the largest `size_bits` bits.
    unit = exponent - size_bits + 1
    sizes = ((magnitudes * is_finite).view(torch.float32) * _power_of_two(254 - unit) + 0.5).int()
    if bits == 1:
        rungs = torch.zeros_like(sizes)
    elif bits == 2:  # for a bell curve, four levels are best one deviation apart
        squares = (sizes >> COARSE_SHIFT).square()
        rungs = (squares * CHUNK >= _sum(squares)).int()
    else:  # more levels reach the largest value
        largest = sizes.amax(dim=1, keepdim=True).clamp_(min=1).float()
        # Not half / largest, which torch computes from the reciprocal.
        rungs = (sizes.float() * (torch.full_like(largest, half) / largest)).int().clamp_(max=half - 1)
    levels = 2 * rungs + 1  # in half distances from zero
    fit = _sum(sizes * levels).float() / _sum(levels * levels).float()
    distance = (fit * _power_of_two(unit + 1)).view(torch.int32)
    rounded = (distance + 0x7FFF + ((distance >> 16) & 1)) >> 16
    return torch.where(values < 0, half - 1 - rungs, half + rungs), torch.where(is_finite, rounded, NAN)


def _sum(integers: Tensor) -> Tensor:
    return integers.sum(dim=1, keepdim=True, dtype=torch.int32)


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32)


@functools.cache
def _levels_of_each_byte(bits: int, device: torch.device) -> Tensor:
    every_byte = torch.arange(256, device=device).to(torch.uint8)[:, None]
    return unpack(every_byte, bits).float() - ((1 << bits) - 1) / 2
