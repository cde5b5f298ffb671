"""Launches the Triton kernels: once for each mix of dtypes, on the current stream, with no wait."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from thinwire.kernels import reference
from thinwire.kernels.coins import Voter, as_int64, tie_break
from thinwire.kernels.triton import lion, tally
from thinwire.kernels.triton.tables import Table, Tables, coefficients
from thinwire.kernels.types import Coefficients, Repeat, Slot, TallyRule, address_of

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, None: None}


class Shape(NamedTuple):
    block: int  # the elements of one program, or in a tally its words
    warps: int


# From a sweep on an H200. They are fixed, since autotuning would run each kernel over live weights.
UPDATE, CHECK, PROPOSE, TALLY = Shape(512, 2), Shape(4096, 4), Shape(1024, 2), Shape(256, 4)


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

    def local_step(self, slots: list[Slot]) -> None:
        self._update(slots, None, 1)

    def repeater(self, slots: list[Slot], given: list[Coefficients]) -> Repeat | None:
        """For slots that have just taken a local step. It keeps none of their tensors alive."""
        stream, draw = self._stream(), slots[0].draw
        tables, settings = self._tables.find(slots, UPDATE.block, stream)
        is_built = all((lion.update.fn, UPDATE, _constants(table, 0)) in self._built for table in tables)
        if not is_built or len({(slot.scales is None, slot.draw - draw) for slot in slots}) > 1:
            return None
        places = {id(setting): place for place, setting in enumerate(given)}
        order = [places[id(setting)] for setting in settings]

        def repeat(fresh: list[Coefficients], draw: int) -> bool:
            if self._stream() != stream or (self._index >= 0 and torch.cuda.is_current_stream_capturing()):
                return False
            shared = (coefficients([fresh[place] for place in order], 1, self.device, stream), None, 1, draw)
            for table in tables:
                arguments = (table.rows, len(table.members), *shared)
                self._launch(lion.update, table.blocks, UPDATE, stream, arguments, _constants(table, 0))
            return True

        return repeat

    def gradients_finite(self, slots: list[Slot]) -> Tensor:
        finite, stream = self._raised_flag(), self._stream()
        for table in self._tables.find(slots, CHECK.block, stream)[0]:
            arguments, grad = (table.rows, len(table.members), finite), _TYPES[table.kind.grad]
            if grad is not None and not self._launch(
                lion.check_finite, table.blocks, CHECK, stream, arguments, (grad,)
            ):
                finite &= reference.gradients_finite(_members(table, slots))
        return finite

    def propose(self, slots: list[Slot], ballots: Tensor, position: int, voter: Voter) -> Tensor:
        finite, stream = self._raised_flag(), self._stream()
        tables, settings = self._tables.find(slots, PROPOSE.block, stream)
        self._check_bits(ballots, 1, tables)
        keys = map(as_int64, (*voter.abstention, voter.noise_key))
        shared = (coefficients(settings, 1, self.device, stream), ballots, finite, position, *keys)
        is_stochastic = any(setting.radius for setting in settings)
        for table in tables:
            arguments = (table.rows, len(table.members), *shared)
            constants = (_TYPES[table.kind.grad], table.kind.coded, is_stochastic)
            if not self._launch(lion.propose, table.blocks, PROPOSE, stream, arguments, constants):
                finite &= reference.propose(_members(table, slots), ballots, position, voter)
        return finite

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

    def apply(self, slots: list[Slot], levels: Tensor, top_level: int) -> None:
        self._update(slots, levels, top_level)

    def _update(self, slots: list[Slot], levels: Tensor | None, top_level: int) -> None:
        stream, planes = self._stream(), 0 if levels is None else top_level.bit_length()
        tables, settings = self._tables.find(slots, UPDATE.block, stream)
        if levels is not None:
            self._check_bits(levels, planes, tables)
        shared = (coefficients(settings, top_level, self.device, stream), levels, top_level, slots[0].draw)
        for table in tables:
            arguments, constants = (table.rows, len(table.members), *shared), _constants(table, planes)
            if self._launch(lion.update, table.blocks, UPDATE, stream, arguments, constants):
                continue
            if levels is None:
                reference.local_step(_members(table, slots))
            else:
                reference.apply(_members(table, slots), levels, top_level)

    def _check_bits(self, bits: Tensor, planes: int, tables: list[Table]) -> None:
        words = bits.shape[0]
        address_of(bits, words * planes, torch.int64, self.device)
        if any(table.words.start < 0 or table.words.stop > words for table in tables):
            raise ValueError(f"a parameter's bits lie outside a bucket of {words} words")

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


def _constants(table: Table, planes: int) -> tuple[Any, ...]:
    """Of an update."""
    kind = table.kind
    return _TYPES[kind.param], _TYPES[kind.grad], kind.compensated, kind.coded, planes


def _members(table: Table, slots: list[Slot]) -> list[Slot]:
    return [slots[index] for index in table.members]
