"""Streaming's encoding, as ../levels.py defines it. A program takes ROWS chunks."""

import triton
import triton.language as tl

from thinwire.kernels import levels

CHUNK, DISTANCE_BYTES = tl.constexpr(levels.CHUNK), tl.constexpr(levels.DISTANCE_BYTES)
SUM_BITS, COARSE_SHIFT = tl.constexpr(levels.SUM_BITS), tl.constexpr(levels.COARSE_SHIFT)
NAN = tl.constexpr(levels.NAN)


@triton.jit
def power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return (biased_exponent << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["chunks"], do_not_specialize_on_alignment=["data"])
def encode(
    values: tl.tensor, data: tl.tensor, chunks: tl.int64, BITS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    HALF: tl.constexpr = 1 << (BITS - 1)
    BYTES: tl.constexpr = CHUNK * BITS // 8
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = row < chunks
    x = tl.load(values + row[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :], mask=inside[:, None], other=0.0)
    magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    exponent = tl.maximum(tl.max(magnitudes, axis=1) >> 23, SUM_BITS - BITS)
    is_finite, unit = exponent < 255, exponent - (SUM_BITS - BITS - 1)
    kept = tl.where(is_finite[:, None], magnitudes, 0).to(tl.float32, bitcast=True)
    sizes = (kept * power_of_two(254 - unit)[:, None] + 0.5).to(tl.int32)
    if BITS == 1:
        rungs = tl.zeros_like(sizes)
    elif BITS == 2:
        squares = (sizes >> COARSE_SHIFT) * (sizes >> COARSE_SHIFT)
        rungs = (squares * CHUNK >= tl.sum(squares, axis=1)[:, None]).to(tl.int32)
    else:
        largest = tl.maximum(tl.max(sizes, axis=1), 1).to(tl.float32)
        per_size = tl.div_rn(tl.full([ROWS], HALF, tl.float32), largest)
        rungs = tl.minimum((sizes.to(tl.float32) * per_size[:, None]).to(tl.int32), HALF - 1)
    odd = 2 * rungs + 1
    fit = tl.div_rn(tl.sum(sizes * odd, axis=1).to(tl.float32), tl.sum(odd * odd, axis=1).to(tl.float32))
    distance = (fit * power_of_two(unit + 1)).to(tl.int32, bitcast=True)
    rounded = tl.where(is_finite, (distance + 0x7FFF + ((distance >> 16) & 1)) >> 16, NAN)
    codes = tl.reshape(tl.where(x < 0, HALF - 1 - rungs, HALF + rungs), [ROWS, BYTES, 8 // BITS])
    packed = tl.sum(codes << (tl.arange(0, 8 // BITS) * BITS)[None, None, :], axis=2)
    first = data + row * (DISTANCE_BYTES + BYTES)
    tl.store(first, (rounded & 255).to(tl.uint8), mask=inside)
    tl.store(first + 1, (rounded >> 8).to(tl.uint8), mask=inside)
    places = first[:, None] + DISTANCE_BYTES + tl.arange(0, BYTES)[None, :]
    tl.store(places, packed.to(tl.uint8), mask=inside[:, None])


@triton.jit(do_not_specialize=["chunks"], do_not_specialize_on_alignment=["data"])
def decode(
    data: tl.tensor,
    onto: tl.tensor,
    values: tl.tensor,
    factor: tl.float32,
    chunks: tl.int64,
    BITS: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    TOP: tl.constexpr = (1 << BITS) - 1
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    inside, column = row < chunks, tl.arange(0, CHUNK)[None, :]
    first = data + row * (DISTANCE_BYTES + CHUNK * BITS // 8)
    low, high = tl.load(first, mask=inside, other=0), tl.load(first + 1, mask=inside, other=0)
    distance = ((low.to(tl.int32) << 16) | (high.to(tl.int32) << 24)).to(tl.float32, bitcast=True)
    packed = tl.load(first + DISTANCE_BYTES + (column * BITS >> 3), mask=inside, other=0).to(tl.int32)
    x = (((packed >> (column * BITS & 7)) & TOP).to(tl.float32) - TOP / 2) * distance * factor
    if ADDS:
        x += tl.load(onto + row * CHUNK + column, mask=inside, other=0.0)
    tl.store(values + row * CHUNK + column, x, mask=inside)
