"""Reads a few thousand values of a worker's gradients, and sums them up in a report for the other members."""

import math
import struct
import zlib
from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinwire._utils.shards import local, locals_of
from thinwire._utils.tensors import Download, upload
from thinwire.comm import Pending, has_arrived
from thinwire.comm.site import Site

SIGNS = 512
NO_PATTERN = 3.0  # noise stays below this
_TENSORS = 8
_SIDE = 16  # of the grid that is read from each matrix
_GRID = _SIDE * _SIDE
_RECENT = 7  # samples. A figure is their median, so a few odd batches do not show
_STEPS_TO_DIGEST = 3  # two for a sample, and the one in which it is used
_LAG = 16  # steps. From one step to the next, a gradient's change is mostly noise
_DECAY = 0.5 ** (1 / 128)  # of the largest size so far, with each sample
_ERRATIC = 6  # octaves. Sizes that vary so much are no measure for another worker's
_NEARLY = 0.8  # the cosine between two samples
_ROUNDING = 1e-6
_FORMAT = struct.Struct(f"<feeb?BHB{SIGNS // 4}s?Bff")
_shape_of = attrgetter("shape")

Floats = NDArray[np.float64]


class Repeats(IntEnum):
    """Whether a gradient is that of an earlier step, at any scale."""

    NO = 0
    WITH_NOISE = 1
    EXACTLY = 2


class Report(NamedTuple):
    """It rides in each header. All zeros say nothing."""

    size: float = 0.0  # the root mean square of the values, or 0 until there are enough samples
    octaves: float = 0.0  # from there up to its `peak`
    pattern: float = 0.0  # by how many standard deviations their signs differ from independent noise
    change: int = 0  # the same, of their change from one sample to the next
    is_dense: bool = False  # most values are not zero, so a pattern would show
    repeats: int = Repeats.NO
    distinct: int = 0  # how many of the signs are of different values. A small model's repeat
    serial: int = 0  # of the sample
    bits: bytes = b""  # the signs of the values, and then those of their change
    # The rest is of the whole replica, and the same on all its shards.
    is_telling: bool = False  # its gradients are neither noise nor erratic, so it is a measure for others
    fault: int = 0  # what it has found in itself
    usual_move: float = 0.0  # in a mean, the norm of its earlier moves of this fragment
    steps: float = 1.0  # behind this move, if that may differ between members

    @property
    def peak(self) -> float:
        """The size that a sample may well have. Once a model fits its data, a rare batch has nearly all."""
        return float(self.size * 2**self.octaves) if self.octaves < _ERRATIC else math.inf

    def encode(self, site: Site) -> bytes:
        """All shards call it together, and a fault of one is a fault of all."""
        are_telling, faults = zip(*site.gather([int(self.is_telling), int(self.fault)]), strict=True)
        usual_move = min(self.usual_move, torch.finfo(torch.float32).max)
        return _FORMAT.pack(
            *self._replace(is_telling=any(are_telling), fault=max(faults), usual_move=usual_move)
        )

    @classmethod
    def decode(cls, packed: bytes) -> Self:
        return cls(*_FORMAT.unpack(packed.ljust(_FORMAT.size, b"\0")))


class _Places:
    """Where the values are read. That follows from the shapes alone, so it is the same on all replicas.

    Each chosen tensor gives a grid of whole rows and columns, for the pattern, and scattered values, for
    the signs. A grid's signs would be far from independent.
    """

    def __init__(self, shapes: list[torch.Size]) -> None:
        self.shapes, rng = shapes, np.random.RandomState(0)  # whose stream numpy never changes
        filled = [index for index, shape in enumerate(shapes) if shape.numel()]
        matrices = [index for index in filled if len(shapes[index]) > 1]
        self.chosen = _spread(matrices, _TENSORS)
        self.chosen += _spread(sorted({*filled} - {*matrices}), _TENSORS - len(self.chosen))
        self.indices: list[Tensor] = []
        self.grids = np.full((len(self.chosen), _SIDE, _SIDE), -1)  # the sample ends with a zero
        scattered, self.length = [np.zeros(0, int)], 0
        quota = SIGNS // max(1, sum(shapes[index].numel() >= _GRID for index in self.chosen))
        for grid, index in zip(self.grids, self.chosen, strict=True):
            count = (shape := shapes[index]).numel()
            height = shape[0] if len(shape) > 1 else math.isqrt(count)
            rows, columns = _draw(rng, height, _SIDE), _draw(rng, count // height, _SIDE)
            cells, singles = rows[:, None] * (count // height) + columns, _draw(rng, count, quota)
            grid[: len(rows), : len(columns)] = self.length + np.arange(cells.size).reshape(cells.shape)
            scattered.append(self.length + cells.size + np.arange(len(singles)))
            self.indices.append(torch.from_numpy(np.concatenate([cells.ravel(), singles])))
            self.length += len(self.indices[-1])
        self.scattered = rng.permutation(np.concatenate(scattered))[:SIGNS]


class GradientProbe:
    """It never waits for a GPU: a sample from there is used once it has arrived.

    Attributes:
        report: of the newest sample. It is replaced whole, so another thread may read it.
        steps: those that it has observed.
    """

    def __init__(self) -> None:
        self.report = Report()
        self._places = _Places([])
        self._first: Tensor | None = None
        self._on_its_way: Pending | None = None
        self.steps = self._exchanged_at = 0
        self._last: Floats | None = None
        self._earlier: deque[tuple[int, Floats]] = deque()  # the samples whose signs were taken, by step
        self._figures: deque[tuple[float, ...]] = deque(maxlen=_RECENT)
        self._largest = 0.0

    def note_exchange(self) -> None:
        """The next report has the signs of the first sample after this, when all have the same weights.

        By the end of a long round, a flipped worker has climbed to where its gradients oppose nobody's.
        """
        self._exchanged_at = self.steps

    def observe(self, params: Sequence[Tensor], step: int, loss_scale: float) -> None:
        """A sample is the sum of two steps, between which a gradient often swings to and fro.

        It is used a step later, on a CPU too, so that all members report on the same steps.
        """
        self.steps += 1
        if self._on_its_way is not None and has_arrived(self._on_its_way):
            values, self._on_its_way = self._on_its_way(), None
            self._digest(values)
        if (shapes := list(map(_shape_of, locals_of(params)))) != self._places.shapes:
            self._places, self.report = _Places(shapes), Report(serial=self.report.serial)
            self._first = self._on_its_way = self._last = None
            self._earlier.clear()
            self._figures.clear()
            self._largest = 0.0
        if not self._places.chosen:
            return
        values, first, self._first = self._read(params) / loss_scale, self._first, None
        if step % 2 == 0:
            self._first = values
        elif first is not None and self._on_its_way is None:
            values += first.to(values.device)
            self._on_its_way = Download(values) if values.is_cuda else values.cpu

    def _read(self, params: Sequence[Tensor]) -> Tensor:
        places, parts = self._places, []
        device = local(params[places.chosen[0]]).device
        for slot, index in enumerate(places.chosen):
            grad = params[index].grad
            if grad is None or grad.layout != torch.strided or local(grad).shape != places.shapes[index]:
                parts.append(torch.zeros(len(places.indices[slot]), dtype=torch.float32, device=device))
                continue
            places.indices[slot] = upload(places.indices[slot], local(grad).device)
            parts.append(local(grad).detach().take(places.indices[slot]).to(device, torch.float32))
        return torch.cat(parts)

    def _digest(self, sample: Tensor) -> None:
        if not np.isfinite(values := np.append(sample.numpy(), 0.0)).all():
            return
        if not (size := math.sqrt(np.square(values).mean())):
            return
        values /= size  # or a gradient that only shrinks would seem to change against its own direction
        places, last, self._last = self._places, 0 * values if self._last is None else self._last, values
        grids, last_grids = values[places.grids], last[places.grids]
        signs, changes = _centred_signs(grids), _centred_signs(_difference(grids, last_grids))
        pattern = max(_likeness_of_rows(signs), _likeness(signs, _centred_signs(last_grids)))
        change = _likeness_of_rows(changes)
        repeats = Repeats.NO
        if np.allclose(values, last, rtol=_ROUNDING, atol=_ROUNDING):
            repeats = Repeats.EXACTLY
        elif change < NO_PATTERN and (values * last).mean() > _NEARLY:
            repeats = Repeats.WITH_NOISE
        self._figures.append((size, pattern, change, np.count_nonzero(values) / len(values), repeats))
        sizes = [figures[0] for figures in self._figures]
        self._largest = max(self._largest * _DECAY, size)
        peak = max(self._largest, max(sizes) ** 2 / min(sizes))  # after a resume, only their spread tells
        size, pattern, change, density, repeats = (
            sorted(each)[len(each) // 2] for each in zip(*self._figures, strict=True)
        )
        octaves = math.log2(peak / size)
        report = self.report._replace(
            size=size if len(self._figures) == _RECENT else 0.0,
            octaves=octaves,
            pattern=pattern,
            change=int(min(max(change, 0), 127)),
            is_dense=bool(density > 0.5),
            repeats=int(repeats),
            is_telling=pattern > NO_PATTERN and octaves < _ERRATIC,
        )
        if not self._earlier or self._earlier[-1][0] < self._exchanged_at + _STEPS_TO_DIGEST:
            serial = report.serial % 0xFF + 1
            report = report._replace(distinct=len(places.scattered), serial=serial, bits=self._signs(values))
        self.report = report

    def _signs(self, values: Floats) -> bytes:
        earlier = self._earlier
        earlier.append((self.steps, values))
        while len(earlier) > 1 and earlier[1][0] <= self.steps - _LAG:
            earlier.popleft()
        signed = np.stack([values, values - earlier[0][1]])[:, np.resize(self._places.scattered, SIGNS)]
        # A zero gets a coin of this worker's own, so that zeros agree with nothing.
        coins = np.random.default_rng(zlib.crc32(values.tobytes())).random(signed.shape) < 0.5
        return np.packbits(np.where(signed == 0, coins, signed > 0)).tobytes()


def _difference(grids: Floats, earlier: Floats) -> Floats:
    """Without what a change of scale explains, as from clipping."""
    lengths = np.sqrt(np.square([grids, earlier]).sum((2, 3), keepdims=True))
    now, before = np.divide([grids, earlier], lengths, out=np.zeros((2, *grids.shape)), where=lengths > 0)
    return np.asarray(now - before)


def _centred_signs(grids: Floats) -> Floats:
    """Noise need not be centred on zero."""
    is_set = grids != 0
    centres = grids.sum((1, 2), keepdims=True) / np.maximum(is_set.sum((1, 2), keepdims=True), 1)
    return np.asarray(np.sign(grids - centres) * is_set)


def _likeness_of_rows(signs: Floats) -> float:
    """In standard deviations. A real gradient is a sum of outer products, so its rows resemble each other."""
    present, apart = np.abs(signs), 1 - np.eye(_SIDE)
    products, counts = signs @ signs.swapaxes(1, 2), present @ present.swapaxes(1, 2)
    excess, variance = ((products**2 - counts) * apart).sum(), 4 * ((counts**2 - counts) * apart).sum()
    return float(excess / math.sqrt(variance + 1))


def _likeness(signs: Floats, earlier: Floats) -> float:
    """Likewise. That of a large batch may resemble only its own past."""
    lasting = signs * earlier
    return float(abs(lasting.sum()) / math.sqrt(abs(lasting).sum() + 1))


def _spread(items: list[int], count: int) -> list[int]:
    return (
        items
        if len(items) <= count
        else [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]
    )


def _draw(rng: np.random.RandomState, size: int, count: int) -> NDArray[np.int64]:
    """Up to `count` different numbers below `size`, one from each of as many equal stretches."""
    edges = np.arange(min(count, size) + 1, dtype=np.int64) * size // min(count, size)
    return rng.randint(edges[:-1], edges[1:], dtype=np.int64)
