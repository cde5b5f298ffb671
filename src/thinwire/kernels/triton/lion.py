"""Lion's kernels. Each operation has its twin in ../reference.py, in the same order.

They must be compiled with enable_fp_fusion=False. Whatever changes between steps is an argument that
Triton may not specialise on, or an entry of a table, so nothing is compiled twice.
"""

import triton
import triton.language as tl

from thinwire.kernels.triton.blocks import (
    DRAW,
    EXP_AVG,
    GRAD,
    PARAM,
    RESIDUAL,
    SCALES,
    SETTING,
    WORD,
    elements_in,
    find_block,
    is_finite,
    narrow,
    pointers,
    residual_of,
    widen,
    with_residual,
)
from thinwire.kernels.triton.codes import decode, encode
from thinwire.kernels.triton.coins import hash_words, noise
from thinwire.kernels.types import Coefficients

COEFFICIENTS = tl.constexpr(len(Coefficients._fields))
BETA1, GAIN1, BETA2, GAIN2, DECAY, LR, RADIUS = (
    tl.constexpr(Coefficients._fields.index(name))
    for name in ("beta1", "gain1", "beta2", "gain2", "decay", "lr", "radius")
)


@triton.jit
def _gradient(
    row: tl.tensor, start: tl.tensor, inside: tl.tensor, TYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    if TYPE is None:
        grad = tl.full(inside.shape, 0.0, tl.float32)
    else:
        grad = widen(tl.load(pointers(row + GRAD, start, TYPE, inside.shape[0], WHOLE), inside, other=0))
    return grad


@triton.jit
def _voted_direction(
    levels: tl.tensor, count: tl.tensor, top_level: tl.tensor, PLANES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Reads the words of a block in halves, since a GPU's integers have 32 bits."""
    half = tl.arange(0, BLOCK // 32)
    halves = levels.to(tl.pointer_type(tl.int32)) + (half >> 1) * (2 * PLANES) + (half & 1)
    level = tl.full([BLOCK // 32, 32], 0, tl.int32)
    for plane in tl.static_range(PLANES - 1, -1, -1):
        bits = tl.load(halves + 2 * plane, half * 32 < count, other=0)
        level = level * 2 + ((bits[:, None] >> tl.arange(0, 32)[None, :]) & 1)
    return tl.reshape(level * 2 - top_level, [BLOCK]).to(tl.float32)


@triton.jit
def _momentum(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    CODED: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    momenta = pointers(row + EXP_AVG, start, tl.int8 if CODED else tl.float32, BLOCK, WHOLE)
    momentum = tl.load(momenta, tl.arange(0, BLOCK) < count, other=0)
    if CODED:
        scales = pointers(row + SCALES, start >> 6, tl.float32, BLOCK // 64, False)
        momentum = decode(momentum, tl.load(scales, tl.arange(0, BLOCK // 64) * 64 < count, other=0))
    return momentum


@triton.jit
def _lower_flag(finite: tl.tensor, failed: tl.tensor) -> None:
    """Threads that race all write the same value, so this needs no atomics."""
    zeros = tl.full(failed.shape, 0, tl.int8)
    tl.store(finite.to(tl.pointer_type(tl.int8)) + zeros, zeros, failed)


@triton.jit(
    do_not_specialize=["rows", "top_level", "draw"], do_not_specialize_on_alignment=["levels", "gate"]
)
def update(
    table: tl.tensor,
    rows: tl.int32,
    settings: tl.tensor,
    levels: tl.tensor,
    gate: tl.tensor,
    top_level: tl.int32,
    draw: tl.int64,
    PARAM_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    COMPENSATED: tl.constexpr,
    CODED: tl.constexpr,
    GATED: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`apply`, or with no planes `local_step`. If GATED, only if `gate` points to a true bool."""
    row, start, is_whole = find_block(table, rows, BLOCK)
    if GATED:  # noqa: SIM102 (only this condition is known to the compiler)
        if tl.load(gate.to(tl.pointer_type(tl.int8))) == 0:
            return
    setting = settings + tl.load(row + SETTING) * COEFFICIENTS
    for WHOLE in tl.static_range(2):
        if is_whole == WHOLE:
            count = elements_in(row, start, BLOCK, WHOLE)
            inside = tl.arange(0, BLOCK) < count
            params = pointers(row + PARAM, start, PARAM_TYPE, BLOCK, WHOLE)
            momenta = pointers(row + EXP_AVG, start, tl.int8 if CODED else tl.float32, BLOCK, WHOLE)
            grad = _gradient(row, start, inside, GRAD_TYPE, WHOLE)
            weight = widen(tl.load(params, inside, other=0))
            if COMPENSATED:
                residuals = pointers(row + RESIDUAL, start, tl.int16, BLOCK, WHOLE)
                weight = with_residual(weight, tl.load(residuals, inside, other=0), PARAM_TYPE)
            momentum = _momentum(row, start, count, CODED, BLOCK, WHOLE)

            if PLANES == 0:
                c = momentum * tl.load(setting + BETA1) + grad * tl.load(setting + GAIN1)
                direction = tl.where(c > 0, 1.0, tl.where(c < 0, -1.0, 0.0)) + (c - c)
            else:
                word = tl.load(row + WORD) + (start >> 6)
                direction = _voted_direction(levels + word * PLANES, count, top_level, PLANES, BLOCK)
            weight = weight * tl.load(setting + DECAY) - direction * tl.load(setting + LR)
            momentum = momentum * tl.load(setting + BETA2) + grad * tl.load(setting + GAIN2)

            if CODED:
                scales = pointers(row + SCALES, start >> 6, tl.float32, BLOCK // 64, False)
                first_draw = tl.load(row + DRAW) + draw + (start >> 6)
                momentum, scale = encode(tl.where(inside, momentum, 0.0), first_draw, BLOCK // 64)
                tl.debug_barrier()  # several warps may read the scale that one of them replaces
                tl.store(scales, scale, tl.arange(0, BLOCK // 64) * 64 < count)
            tl.store(momenta, momentum, inside)
            stored = narrow(weight, PARAM_TYPE)
            tl.store(params, stored, inside)
            if COMPENSATED:
                tl.store(residuals, residual_of(weight, widen(stored), PARAM_TYPE), inside)


@triton.jit(do_not_specialize=["rows"])
def check_finite(
    table: tl.tensor, rows: tl.int32, finite: tl.tensor, GRAD_TYPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, start, is_whole = find_block(table, rows, BLOCK)
    for WHOLE in tl.static_range(2):
        if is_whole == WHOLE:
            inside = tl.arange(0, BLOCK) < elements_in(row, start, BLOCK, WHOLE)
            failed = tl.where(is_finite(_gradient(row, start, inside, GRAD_TYPE, WHOLE)), 0, 1)
            _lower_flag(finite, tl.max(failed) != 0)


@triton.jit(
    do_not_specialize=["rows", "position", "key", "flip", "noise_key"],
    do_not_specialize_on_alignment=["ballots"],
)
def propose(
    table: tl.tensor,
    rows: tl.int32,
    settings: tl.tensor,
    ballots: tl.tensor,
    finite: tl.tensor,
    position: tl.int64,
    key: tl.int64,
    flip: tl.int64,
    noise_key: tl.int64,
    GRAD_TYPE: tl.constexpr,
    CODED: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start, is_whole = find_block(table, rows, BLOCK)
    setting = settings + tl.load(row + SETTING) * COEFFICIENTS
    word = tl.load(row + WORD) + (start >> 6)
    for WHOLE in tl.static_range(2):
        if is_whole == WHOLE:
            count = elements_in(row, start, BLOCK, WHOLE)
            inside = tl.arange(0, BLOCK) < count
            grad = _gradient(row, start, inside, GRAD_TYPE, WHOLE)
            momentum = _momentum(row, start, count, CODED, BLOCK, WHOLE)
            c = momentum * tl.load(setting + BETA1) + grad * tl.load(setting + GAIN1)
            threshold = 0.0
            if STOCHASTIC:
                draws = noise(noise_key, word + position + tl.arange(0, BLOCK // 64))
                threshold = tl.reshape(draws, [BLOCK]) * tl.load(setting + RADIUS)

            # One sum packs three bytes for each 8 elements: which vote up, abstain, and are not finite.
            flags = tl.where(c == 0, 1 << 8, tl.where(c > threshold, 1, 0)) | tl.where(
                is_finite(c), 0, 1 << 16
            )
            eights = tl.reshape(tl.where(inside, flags, 0), [BLOCK // 8, 8])
            packed = tl.sum(eights << tl.arange(0, 8)[None, :], axis=1)
            byte = tl.arange(0, BLOCK // 8)
            coins = hash_words(key, word + position + (byte >> 3)).to(tl.int64) ^ flip
            ballot = packed | ((packed >> 8) & (coins >> ((byte & 7) * 8)).to(tl.int32))
            places = (ballots + word).to(tl.pointer_type(tl.int8)) + byte
            tl.store(places, ballot.to(tl.int8), (byte >> 3) * 64 < count)
            _lower_flag(finite, packed >> 16 != 0)
