"""The tables through which one launch reaches many tensors."""

import functools
import operator
import struct
from array import array
from collections import OrderedDict
from enum import IntEnum
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinwire.kernels.columns import Batch
from thinwire.kernels.types import Coefficients

KEPT_TABLES = 512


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


class Table(NamedTuple):
    """Of one batch. It keeps none of the tensors alive."""

    rows: Tensor
    blocks: int


class Tables:
    """One device's recent tables, found by the addresses in them.

    So buckets, several optimizers, and gradients that alternate between addresses all find theirs again.
    A table serves only the stream that it was made on, so whatever reuses its memory is queued behind
    the kernels that read it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: OrderedDict[tuple[Any, ...], Table] = OrderedDict()

    def find(self, batch: Batch, block: int, stream: int) -> Table:
        draws = () if batch.kind.scales is None else map(operator.sub, batch.draws, repeat(batch.draws[0]))
        key = (block, stream, batch.sizes, batch.addresses, *map(tuple, (batch.words, batch.places, draws)))
        if (table := self._recent.get(key)) is None:
            table = self._recent[key] = self._build(batch, block)
            if len(self._recent) > KEPT_TABLES:
                self._recent.popitem(last=False)
        return table

    def _build(self, batch: Batch, block: int) -> Table:
        *first_blocks, blocks = accumulate([-(-size // block) for size in batch.sizes], initial=0)
        draws = [draw - batch.draws[0] for draw in batch.draws]
        columns = (first_blocks, batch.sizes, batch.words, batch.places, *batch.addresses, draws)
        values = [0] * (len(Field) * len(batch.sizes))
        for field, column in zip(Field, columns, strict=True):
            if column:
                values[field :: len(Field)] = column
        return Table(_upload(struct.pack(f"{len(values)}q", *values), torch.int64, self._device), blocks)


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
