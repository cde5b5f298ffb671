"""Launches the Triton kernels: once for each mix of dtypes, on the current stream, with no wait."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from thinwire.kernels import reference
from thinwire.kernels.coins import Voter, as_int64, tie_break
from thinwire.kernels.columns import Batch, Checked, bits_address
from thinwire.kernels.levels import addresses_of
from thinwire.kernels.triton import levels as encoding
from thinwire.kernels.triton import lion, tally
from thinwire.kernels.triton.tables import Tables, coefficients
from thinwire.kernels.types import Slot, TallyRule, address_of

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, None: None}


class Shape(NamedTuple):
    block: int  # the elements of one program, or in a tally its words
    warps: int


# From a sweep on an H200. They are fixed, since autotuning would run each kernel over live weights.
UPDATE, CHECK, PROPOSE, TALLY = Shape(512, 2), Shape(4096, 4), Shape(1024, 2), Shape(256, 4)
LEVELS = Shape(8, 4)  # in chunks. It has not been tuned


class TritonBackend:
    """The kernels for one device, which is the CPU under Triton's interpreter. A call takes a slot or more.

    Args:
        on_failure: hears why a kernel could not be built. The reference then does that kernel's work,
            so that no step is left half applied.
    """

    def __init__(self, device: torch.device, on_failure: Callable[[Exception], None]) -> None:
        self.device, self._on_failure = device, on_failure
        self._index = device.index if device.type == "cuda" else -1
        self._tables = Tables(device)
        self._built: dict[tuple[Any, ...], Any] = {}

    def local_step(self, slots: Sequence[Slot]) -> None:
        self._update(slots, None, 1)

    def local_step_if(self, slots: Sequence[Slot], flag: Tensor) -> None:
        """The kernel reads `flag`, a 0-dim bool, and writes nothing if it is false."""
        self._update(slots, None, 1, flag.to(self.device))

    def gradients_finite(self, slots: Sequence[Slot]) -> Tensor:
        finite, stream = self._raised_flag(), self._stream()
        for batch in Checked.of(slots).batches(self.device):
            if (grad := _TYPES[batch.kind.grad]) is None:
                continue
            table = self._tables.find(batch, CHECK.block, stream)
            arguments = (table.rows, len(batch.sizes), finite)
            if not self._launch(lion.check_finite, table.blocks, CHECK, stream, arguments, (grad,)):
                finite &= reference.gradients_finite(_members(batch, slots))
        return finite

    def propose(self, slots: Sequence[Slot], ballots: Tensor, position: int, voter: Voter) -> Tensor:
        finite, stream, checked = self._raised_flag(), self._stream(), Checked.of(slots)
        batches, settings = checked.batches(self.device), checked.columns.settings
        bits_address(ballots, 1, batches, self.device)
        keys = map(as_int64, (*voter.abstention, voter.noise_key))
        shared = (coefficients(settings, 1, self.device, stream), ballots, finite, position, *keys)
        is_stochastic = any(setting.radius for setting in settings)
        for batch in batches:
            table = self._tables.find(batch, PROPOSE.block, stream)
            arguments = (table.rows, len(batch.sizes), *shared)
            constants = (_TYPES[batch.kind.grad], batch.kind.scales is not None, is_stochastic)
            if not self._launch(lion.propose, table.blocks, PROPOSE, stream, arguments, constants):
                finite &= reference.propose(_members(batch, slots), ballots, position, voter)
        return finite

    def encode_levels(self, values: Tensor, bits: int, data: Tensor) -> None:
        """The fp32 tensors of this and the next must start at a multiple of 16 bytes."""
        addresses_of(values, data, None, bits, self.device)
        blocks, arguments = -(-len(data) // LEVELS.block), (values, data, len(data))
        if blocks and not self._launch(encoding.encode, blocks, LEVELS, self._stream(), arguments, (bits,)):
            reference.encode_levels(values, bits, data)

    def decode_levels(
        self, data: Tensor, bits: int, factor: float, onto: Tensor | None, values: Tensor
    ) -> None:
        addresses_of(values, data, onto, bits, self.device)
        blocks, constants = -(-len(data) // LEVELS.block), (bits, onto is not None)
        arguments = (data, values if onto is None else onto, values, float(factor), len(data))
        if blocks and not self._launch(encoding.decode, blocks, LEVELS, self._stream(), arguments, constants):
            reference.decode_levels(data, bits, factor, onto, values)

    def tally(self, ballots: Tensor, position: int, step: int, rule: TallyRule) -> Tensor:
        voters, words = ballots.shape
        if not voters:
            raise ValueError("a tally needs at least one ballot")
        address_of(ballots[0], words, torch.int64, self.device)
        levels = ballots.new_empty(words, rule.planes(voters))
        coin = map(as_int64, tie_break(step))
        arguments = (ballots, levels, voters, ballots.stride(0), words, position, *coin)
        blocks, constants = -(-words // TALLY.block), (rule.value, voters.bit_length())
        if words and not self._launch(tally.tally, blocks, TALLY, self._stream(), arguments, constants):
            return reference.tally(ballots, position, step, rule)
        return levels

    def apply(self, slots: Sequence[Slot], levels: Tensor, top_level: int) -> None:
        self._update(slots, levels, top_level)

    def _update(
        self, slots: Sequence[Slot], levels: Tensor | None, top_level: int, gate: Tensor | None = None
    ) -> None:
        stream, checked = self._stream(), Checked.of(slots)
        batches, planes = checked.batches(self.device), 0 if levels is None else top_level.bit_length()
        if levels is not None:
            bits_address(levels, planes, batches, self.device)
        shared = (coefficients(checked.columns.settings, top_level, self.device, stream), levels, gate)
        # All tables first, so that running out of memory for one leaves no step half applied.
        for batch, table in [(batch, self._tables.find(batch, UPDATE.block, stream)) for batch in batches]:
            kind, arguments = batch.kind, (table.rows, len(batch.sizes), *shared, top_level, batch.draws[0])
            is_there = (kind.residual is not None, kind.scales is not None, gate is not None)
            constants = (_TYPES[kind.param], _TYPES[kind.grad], *is_there, planes)
            if self._launch(lion.update, table.blocks, UPDATE, stream, arguments, constants):
                continue
            if levels is not None:
                reference.apply(_members(batch, slots), levels, top_level)
            elif gate is None or gate:
                reference.local_step(_members(batch, slots))

    def _launch(
        self,
        kernel: Any,
        blocks: int,
        shape: Shape,
        stream: int,
        arguments: tuple[Any, ...],
        constants: tuple[Any, ...],
    ) -> bool:
        """Returns False if the kernel could not be built, in which case nothing ran."""
        variant, grid = (kernel.fn, shape, constants), (blocks, 1, 1)
        with torch.cuda.device(self._index):
            # No argument is specialised on, so the constants name the build, sooner than Triton finds it.
            if (built := self._built.get(variant)) is not None:
                built[grid](*arguments, *constants, shape.block, stream=stream)
                return True
            try:
                self._built[variant] = kernel[grid](
                    *arguments, *constants, shape.block, num_warps=shape.warps, enable_fp_fusion=False
                )
            except Exception as error:  # of Triton, ptxas, the C compiler or the driver: no common class
                self._on_failure(error)
                return False
        return True

    def _raised_flag(self) -> Tensor:
        return torch.ones((), dtype=torch.bool, device=self.device)

    def _stream(self) -> int:
        """As Triton and Inductor ask for it. The public function builds an object, and takes far longer."""
        return 0 if self._index < 0 else torch._C._cuda_getCurrentRawStream(self._index)


def _members(batch: Batch, slots: Sequence[Slot]) -> list[Slot]:
    return [slots[index] for index in batch.members]
