"""The C kernels. Every tensor is checked, by `columns`, before its pointer crosses."""

import struct
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from thinwire.kernels.coins import Voter, tie_break
from thinwire.kernels.columns import Batch, Checked, bits_address
from thinwire.kernels.levels import addresses_of
from thinwire.kernels.types import Slot, TallyRule, address_of

# These mirror the enums and structs of csrc/kernels.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ABSENT = 3
LOCAL_STEP, CHECK_FINITE, PROPOSE, APPLY = range(4)
_SETTING = struct.Struct("<7f4x")  # the end of a slot, which is packed once for each parameter group
SLOT = struct.Struct(f"<4Q2q2i{_SETTING.size}s")
BLOCKS = struct.Struct("<Qq")
PASS = struct.Struct("<Qq3Q3i4x")
TALLY = struct.Struct("<2Q3q2Q3i4x")
_LEVELS = struct.Struct("<3Qq2if4x")  # of csrc/streaming.h


class Extension(Protocol):
    def fill_rows(self, blank: bytes, stride: int, columns: tuple[Sequence[int], ...], /) -> bytes: ...

    def run(
        self, variant: str, packed_pass: bytes, packed_slots: bytes, threads: int, blocks: bytes = ..., /
    ) -> bool: ...

    def tally(self, variant: str, packed_tally: bytes, threads: int, /) -> None: ...

    def levels(self, packed_levels: bytes, threads: int, /) -> None: ...


class NativeBackend:
    """One variant of the C kernels, such as "avx2"."""

    def __init__(self, extension: Extension, variant: str) -> None:
        self._extension = extension
        self._variant = variant

    def local_step(self, slots: Sequence[Slot]) -> None:
        self._run(LOCAL_STEP, slots)

    def gradients_finite(self, slots: Sequence[Slot]) -> bool:
        return self._run(CHECK_FINITE, slots)

    def propose(self, slots: Sequence[Slot], ballots: Tensor, position: int, voter: Voter) -> bool:
        return self._run(PROPOSE, slots, ballots, coins=(position, *voter.abstention, voter.noise_key))

    def encode_levels(self, values: Tensor, bits: int, data: Tensor) -> None:
        packed = _LEVELS.pack(*addresses_of(values, data, None, bits), len(data), bits, True, 1.0)
        self._extension.levels(packed, torch.get_num_threads())

    def decode_levels(
        self, data: Tensor, bits: int, factor: float, onto: Tensor | None, values: Tensor
    ) -> None:
        packed = _LEVELS.pack(*addresses_of(values, data, onto, bits), len(data), bits, False, factor)
        self._extension.levels(packed, torch.get_num_threads())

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

    def apply(self, slots: Sequence[Slot], levels: Tensor, top_level: int) -> None:
        self._run(APPLY, slots, levels, top_level)

    def _run(
        self,
        operation: int,
        slots: Sequence[Slot],
        bits: Tensor | None = None,
        top_level: int = 1,
        coins: tuple[int, ...] = (0, 0, 0, 0),
    ) -> bool:
        checked = Checked.of(slots)
        batches, planes = checked.batches(), 0 if bits is None else top_level.bit_length()
        address = 0 if bits is None else bits_address(bits, planes, batches)
        if (table := checked.tables.get(top_level)) is None:
            settings = [
                _SETTING.pack(beta1, gain1, beta2, gain2, decay, lr / top_level, radius)
                for beta1, gain1, beta2, gain2, decay, lr, radius in checked.columns.settings
            ]
            table = b"".join([self._pack_slots(batch, settings) for batch in batches])
            checked.tables[top_level] = table
        packed_pass = PASS.pack(address, *coins, operation, planes, top_level)
        arguments = (self._variant, packed_pass, table, torch.get_num_threads())
        if all(batch.kind.scales is None for batch in batches):
            return self._extension.run(*arguments)
        return self._extension.run(*arguments, b"".join(map(self._pack_blocks, batches)))

    def _pack_slots(self, batch: Batch, settings: list[bytes]) -> bytes:
        kind, columns = batch.kind, (*batch.addresses[:4], batch.sizes, batch.words)
        dtypes = DTYPE_CODES[kind.param], ABSENT if kind.grad is None else DTYPE_CODES[kind.grad]
        blanks = [SLOT.pack(*[0] * len(columns), *dtypes, setting) for setting in settings]
        return self._extension.fill_rows(b"".join(map(blanks.__getitem__, batch.places)), SLOT.size, columns)

    def _pack_blocks(self, batch: Batch) -> bytes:
        blank = bytes(len(batch.sizes) * BLOCKS.size)
        return self._extension.fill_rows(blank, BLOCKS.size, (batch.addresses[4], batch.draws))
