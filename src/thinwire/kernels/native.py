"""The C kernels. Every tensor is checked here, before its pointer crosses."""

import struct
from typing import Protocol

import torch
from torch import Tensor

from thinwire.kernels.coins import Voter, tie_break
from thinwire.kernels.types import Slot, TallyRule, address_of, words_for

# These mirror the enums and structs of csrc/kernels.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ABSENT = 3
LOCAL_STEP, CHECK_FINITE, PROPOSE, APPLY = range(4)
SLOT = struct.Struct("<4Q2q2i7f4x")
BLOCKS = struct.Struct("<Qq")
PASS = struct.Struct("<Qq3Q3i4x")
TALLY = struct.Struct("<2Q3q2Q3i4x")


class Extension(Protocol):
    def run(
        self, variant: str, packed_pass: bytes, packed_slots: bytes, threads: int, blocks: bytes = ..., /
    ) -> bool: ...

    def tally(self, variant: str, packed_tally: bytes, threads: int, /) -> None: ...


class NativeBackend:
    """One variant of the C kernels, such as "avx2"."""

    def __init__(self, extension: Extension, variant: str) -> None:
        self._extension = extension
        self._variant = variant

    def local_step(self, slots: list[Slot]) -> None:
        self._run(PASS.pack(0, 0, 0, 0, 0, LOCAL_STEP, 0, 1), slots)

    def gradients_finite(self, slots: list[Slot]) -> bool:
        return self._run(PASS.pack(0, 0, 0, 0, 0, CHECK_FINITE, 0, 1), slots)

    def propose(self, slots: list[Slot], ballots: Tensor, position: int, voter: Voter) -> bool:
        address = _bits_address(ballots, slots, planes=1)
        packed = PASS.pack(address, position, *voter.abstention, voter.noise_key, PROPOSE, 1, 1)
        return self._run(packed, slots)

    def tally(self, ballots: Tensor, position: int, step: int, rule: TallyRule) -> Tensor:
        voters, words = ballots.shape
        if not voters:
            raise ValueError("a tally needs at least one ballot")
        address_of(ballots[0], words, torch.int64)
        planes = rule.planes(voters)
        levels = ballots.new_empty(words, planes)
        place = (ballots.data_ptr(), levels.data_ptr(), ballots.stride(0), words, position)
        packed = TALLY.pack(*place, *tie_break(step), voters, planes, rule)
        self._extension.tally(self._variant, packed, torch.get_num_threads())
        return levels

    def apply(self, slots: list[Slot], levels: Tensor, top_level: int) -> None:
        planes = top_level.bit_length()
        packed = PASS.pack(_bits_address(levels, slots, planes), 0, 0, 0, 0, APPLY, planes, top_level)
        self._run(packed, slots, top_level)

    def _run(self, packed_pass: bytes, slots: list[Slot], top_level: int = 1) -> bool:
        table = b"".join([_pack_slot(slot, top_level) for slot in slots])
        arguments = (self._variant, packed_pass, table, torch.get_num_threads())
        if all(slot.scales is None for slot in slots):
            return self._extension.run(*arguments)
        return self._extension.run(*arguments, b"".join(map(_pack_blocks, slots)))


def _pack_slot(slot: Slot, top_level: int) -> bytes:
    param, grad, size = slot.param, slot.grad, slot.param.numel()
    beta1, gain1, beta2, gain2, decay, lr, radius = slot.coefficients
    return SLOT.pack(
        address_of(param, size, param.dtype),
        0 if grad is None else address_of(grad, size, grad.dtype),
        address_of(slot.exp_avg, size, torch.float32 if slot.scales is None else torch.int8),
        0 if slot.residual is None else address_of(slot.residual, size, torch.int16),
        size,
        slot.word,
        DTYPE_CODES[param.dtype],
        ABSENT if grad is None else DTYPE_CODES[grad.dtype],
        *(beta1, gain1, beta2, gain2, decay, lr / top_level, radius),
    )


def _pack_blocks(slot: Slot) -> bytes:
    blocks = words_for(slot.param.numel())
    return BLOCKS.pack(
        0 if slot.scales is None else address_of(slot.scales, blocks, torch.float32), slot.draw
    )


def _bits_address(bits: Tensor, slots: list[Slot], planes: int) -> int:
    words = len(bits)
    if any(slot.word < 0 or slot.word + words_for(slot.param.numel()) > words for slot in slots):
        raise ValueError(f"a parameter's bits lie outside a bucket of {words} words")
    return address_of(bits, words * planes, torch.int64)
