"""The kernels in plain torch, on any device. This file is their definition.

Each line rounds once: `lerp`, `addcmul` and `alpha=` may fuse a multiply with an add on one device
and not on another, and replicas would drift. The C kernels give the same bits.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from thinwire.kernels import codes
from thinwire.kernels.coins import Voter, tie_break
from thinwire.kernels.levels import decode_levels as decode_levels
from thinwire.kernels.levels import encode_levels as encode_levels
from thinwire.kernels.types import WORD_BITS, Slot, TallyRule, momentum_dtype, words_for


def _interpolate(slot: Slot, m: Tensor) -> Tensor:
    """c = beta1 * m + (1 - beta1) * g, whose sign is Lion's direction."""
    return m * slot.coefficients.beta1 + _gradient(slot) * slot.coefficients.gain1


def _update(slot: Slot, m: Tensor, direction: Tensor, lr: float) -> None:
    """p = p * (1 - lr * wd) - lr * direction, then m = beta2 * m + (1 - beta2) * g."""
    _store_weight(slot, _load_weight(slot) * slot.coefficients.decay - direction * lr)
    _store_momentum(slot, m.mul_(slot.coefficients.beta2).add_(_gradient(slot) * slot.coefficients.gain2))


def local_step(slots: Sequence[Slot]) -> None:
    """Plain Lion, with sign(0) = 0. An inf or NaN reaches the weight, where it will be noticed."""
    for piece in _pieces(slots):
        m = _load_momentum(piece)
        c = _interpolate(piece, m)
        _update(piece, m, c.sign() + (c - c), piece.coefficients.lr)


def gradients_finite(slots: Sequence[Slot]) -> bool:
    return _all([piece.grad.isfinite().all() for piece in _pieces(slots) if piece.grad is not None])


def propose(slots: Sequence[Slot], ballots: Tensor, position: int, voter: Voter) -> bool:
    """Writes the sign of each c into `ballots`, and returns whether all were finite. Changes no state.

    `position` is the place of `ballots[0]` among the words of the whole model.
    """
    finite = []
    for piece in _pieces(slots):
        c = _interpolate(piece, _load_momentum(piece))
        words = words_for(len(c))
        place = (position + piece.word, words, c.device)
        radius = piece.coefficients.radius
        threshold = voter.noise(*place)[: len(c)].to(c.dtype) * radius if radius else 0.0
        zero = pack(c == 0)
        ballot = (pack(c > threshold) & ~zero) | (voter.abstention.toss(*place) & zero)
        ballots[piece.word : piece.word + words].copy_(ballot)
        finite.append(c.isfinite().all())
    return _all(finite)


def tally(ballots: Tensor, position: int, step: int, rule: TallyRule) -> Tensor:
    """Turns ballots [voters, words] into levels [words, planes]. Plane k holds bit k of each level."""
    voters, words = ballots.shape
    levels = ballots.new_empty(words, rule.planes(voters))
    stride = max(1, _piece_size(ballots.device) // WORD_BITS // voters)
    for start in range(0, words, stride):
        part = ballots[:, start : start + stride]
        level = unpack(part).sum(dim=0, dtype=torch.int32)
        margin = 2 * level - voters
        if rule is TallyRule.MAJORITY_OR_ZERO:
            level = margin.sign() + 1
        elif rule is TallyRule.MAJORITY:
            coins = unpack(tie_break(step).toss(position + start, part.shape[1], part.device))
            level = torch.where(margin == 0, coins, margin > 0)
        for plane in range(levels.shape[1]):
            levels[start : start + stride, plane] = pack((level >> plane) & 1)
    return levels


def apply(slots: Sequence[Slot], levels: Tensor, top_level: int) -> None:
    """Moves weights by the result of `tally`, and momentum by the local gradient."""
    for piece in _pieces(slots):
        size = len(piece.param)
        planes = levels[piece.word : piece.word + words_for(size)].to(piece.param.device).T
        m = _load_momentum(piece)
        level = torch.zeros_like(m)
        for plane in reversed(unpack(planes)):
            level = level * 2 + plane[:size]
        _update(piece, m, level * 2 - top_level, piece.coefficients.lr / top_level)


def pack(bits: Tensor) -> Tensor:
    """Element i becomes bit i % 64 of word i // 64. The last word is padded with zeros."""
    padded = torch.nn.functional.pad(bits.to(torch.uint8), (0, -len(bits) % WORD_BITS))
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (padded.view(-1, 8) << shifts).sum(dim=1, dtype=torch.uint8).view(torch.int64)


def unpack(words: Tensor) -> Tensor:
    """The inverse of `pack`, along the last dimension."""
    shifts = torch.arange(8, dtype=torch.uint8, device=words.device)
    as_bytes = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return ((as_bytes[..., None] >> shifts) & 1).flatten(-2)


def _gradient(slot: Slot) -> Tensor:
    dtype = momentum_dtype(slot.param.dtype)
    return slot.param.new_zeros((), dtype=dtype) if slot.grad is None else slot.grad.to(dtype)


def _load_momentum(slot: Slot) -> Tensor:
    if slot.scales is None:
        return slot.exp_avg
    return codes.decode(slot.exp_avg, slot.scales).to(momentum_dtype(slot.param.dtype))


def _store_momentum(slot: Slot, m: Tensor) -> None:
    """Takes the result of `_load_momentum`, changed in place."""
    if slot.scales is not None:
        new_codes, new_scales = codes.encode(m, codes.chances(slot.draw, len(slot.scales), m.device))
        slot.exp_avg.copy_(new_codes)
        slot.scales.copy_(new_scales)


def _residual_unit(weight: Tensor) -> Tensor:
    """2^-16 of the weight's last place. A residual that a user's edit left stale is then harmless."""
    # The bf16 floor keeps the unit a normal fp32 number; the fp16 one is where subnormals begin.
    mantissa_bits, least_exponent = (7, -100) if weight.dtype == torch.bfloat16 else (10, -14)
    binade = (weight.float().view(torch.int32) & 0x7F800000).clamp(min=(127 + least_exponent) << 23)
    return (binade - ((16 + mantissa_bits) << 23)).view(torch.float32)


def _load_weight(slot: Slot) -> Tensor:
    weight = slot.param.to(momentum_dtype(slot.param.dtype))
    return weight if slot.residual is None else weight + slot.residual * _residual_unit(slot.param)


def _store_weight(slot: Slot, weight: Tensor) -> None:
    slot.param.copy_(weight)
    if slot.residual is not None:
        lost = (weight - slot.param) / _residual_unit(slot.param)
        slot.residual.copy_(lost.nan_to_num(0.0, 0.0, 0.0).clamp(max=32767))


def _piece_size(device: torch.device) -> int:
    """Temporaries should fit a CPU's cache, and on a GPU be worth a launch."""
    return 2**17 if device.type == "cpu" else 2**22


def _pieces(slots: Sequence[Slot]) -> Iterator[Slot]:
    """Cuts slots into flat views, so that no temporary is as large as a tensor."""
    for slot in slots:
        size = _piece_size(slot.param.device)
        for start in range(0, slot.param.numel(), size):
            part, word = slice(start, start + size), start // WORD_BITS
            yield Slot(
                slot.param.detach().view(-1)[part],
                None if slot.grad is None else slot.grad.detach().view(-1)[part],
                slot.exp_avg.view(-1)[part],
                None if slot.residual is None else slot.residual.view(-1)[part],
                slot.coefficients,
                slot.word + word,
                None if slot.scales is None else slot.scales[word : word + size // WORD_BITS],
                slot.draw + word,
            )


def _all(flags: list[Tensor]) -> bool:
    """Reads many flags with one wait for the device."""
    return not flags or bool(torch.stack([flag.to(flags[0].device) for flag in flags]).all())
