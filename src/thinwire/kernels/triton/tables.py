"""The tables through which one launch reaches many tensors. Each is checked before its pointer crosses."""

import functools
import operator
import struct
from array import array
from collections import OrderedDict
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinwire.kernels.types import Coefficients, Slot, address_of, words_for

KEPT_TABLES = 256
_dtype_of = operator.attrgetter("dtype")


class Field(IntEnum):
    """The int64 values in a tensor's row."""

    FIRST_BLOCK = 0  # the first program that works on it
    SIZE = 1
    WORD = 2
    SETTING = 3  # its row in the table of coefficients
    PARAM = 4
    GRAD = 5
    EXP_AVG = 6
    RESIDUAL = 7
    SCALES = 8
    DRAW = 9  # less the first slot's, since all of them change at every step


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    param: torch.dtype
    grad: torch.dtype | None
    compensated: bool
    coded: bool  # has 8-bit momentum


class Table(NamedTuple):
    """The slots of one kind that are not empty. It keeps none of their tensors alive."""

    kind: Kind
    members: list[int]  # their places among the slots
    rows: Tensor
    blocks: int
    words: range  # the span of their bits in a bucket


class Tables:
    """One device's recent tables, found by the addresses in them.

    So buckets, several optimizers, and gradients that alternate between addresses all find theirs again.
    A table serves only the stream that it was made on, so whatever reuses its memory is queued behind
    the kernels that read it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: OrderedDict[tuple[Any, ...], list[Table]] = OrderedDict()

    def find(self, slots: list[Slot], block: int, stream: int) -> tuple[list[Table], list[Coefficients]]:
        """Takes contiguous slots, at least one. Returns their tables, and the settings that rows refer to."""
        facts: list[Any] = [block, stream]
        settings: list[Coefficients] = []
        places, last, draw = [], None, slots[0].draw
        # The hot loop of a step. An address also tells the device, so only a new one needs more checks.
        for slot in slots:
            if slot.coefficients is not last:  # a parameter group's slots share one object
                settings.append(last := slot.coefficients)
            places.append(len(settings) - 1)
            facts += (slot.word, slot.draw - draw, slot.grad is None, slot.residual is None)
            for tensor in (slot.param, slot.grad, slot.exp_avg, slot.residual, slot.scales):
                if tensor is not None:
                    facts += (tensor.data_ptr(), tensor.nbytes, tensor.dtype)
        key = (*facts, *places)
        if (tables := self._recent.get(key)) is None:
            tables = self._recent[key] = self._build(slots, places, block)
            if len(self._recent) > KEPT_TABLES:
                self._recent.popitem(last=False)
        return tables, settings

    def _build(self, slots: list[Slot], places: list[int], block: int) -> list[Table]:
        kinds: dict[tuple[torch.dtype, torch.dtype | None, bool, bool], list[int]] = {}
        for index, slot in enumerate(slots):
            if slot.param.numel():
                grad = None if slot.grad is None else slot.grad.dtype
                kind = (slot.param.dtype, grad, slot.residual is not None, slot.scales is not None)
                kinds.setdefault(kind, []).append(index)
        return [self._table(Kind(*kind), members, slots, places, block) for kind, members in kinds.items()]

    def _table(
        self, kind: Kind, members: list[int], every: list[Slot], places: list[int], block: int
    ) -> Table:
        slots = [every[index] for index in members]
        sizes, words = [slot.param.numel() for slot in slots], [slot.word for slot in slots]
        spans = list(map(words_for, sizes))
        *first_blocks, blocks = accumulate([-(-size // block) for size in sizes], initial=0)
        columns = {
            Field.FIRST_BLOCK: first_blocks,
            Field.SIZE: sizes,
            Field.WORD: words,
            Field.SETTING: [places[index] for index in members],
            Field.DRAW: [slot.draw - every[0].draw for slot in slots],
        }
        for field, dtype, lengths in (
            (Field.PARAM, kind.param, sizes),
            (Field.GRAD, kind.grad, sizes),
            (Field.EXP_AVG, torch.int8 if kind.coded else torch.float32, sizes),
            (Field.RESIDUAL, torch.int16 if kind.compensated else None, sizes),
            (Field.SCALES, torch.float32 if kind.coded else None, spans),
        ):
            if dtype is not None:
                tensors = list(map(operator.attrgetter(field.name.lower()), slots))
                columns[field] = _addresses(tensors, lengths, dtype, self._device)
        values = [0] * (len(Field) * len(slots))
        for field, column in columns.items():
            values[field :: len(Field)] = column
        rows = _upload(struct.pack(f"{len(values)}q", *values), torch.int64, self._device)
        return Table(kind, members, rows, blocks, range(min(words), max(map(operator.add, words, spans))))


def coefficients(settings: list[Coefficients], top_level: int, device: torch.device, stream: int) -> Tensor:
    """A table of its own, so that a schedule's new lr leaves the addresses alone."""
    values = array("f")
    for setting in settings:
        values.extend(setting if top_level == 1 else setting._replace(lr=setting.lr / top_level))
    return _upload_coefficients(values.tobytes(), device, stream)


@functools.lru_cache(maxsize=32)
def _upload_coefficients(content: bytes, device: torch.device, stream: int) -> Tensor:
    return _upload(content, torch.float32, device)


def _upload(content: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Never waits, and overwrites nothing: torch keeps pinned memory until its copy has run."""
    table = torch.frombuffer(bytearray(content), dtype=dtype)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def _addresses(
    tensors: list[Tensor], sizes: list[int], dtype: torch.dtype, device: torch.device
) -> list[int]:
    """Checks all at once, in loops that run in C, and one by one only to name the culprit."""
    found = list(map(Tensor.data_ptr, tensors))
    if not (
        list(map(Tensor.numel, tensors)) == sizes
        and set(map(_dtype_of, tensors)) == {dtype}
        and set(map(Tensor.get_device, tensors)) == {-1 if device.index is None else device.index}
        and all(map(Tensor.is_contiguous, tensors))
        and all(found)
    ):
        for tensor, size in zip(tensors, sizes, strict=True):
            address_of(tensor, size, dtype, device)
    return found
