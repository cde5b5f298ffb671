"""LAMB on fp32 tensors in a CPU's memory, in two passes that hold nothing in between.

Both compute the next m and v, and u = m / (sqrt(v) + eps) + weight_decay * p. Only the second writes.
"""

import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from thinwire.kernels.dispatch import warn_of_missing_c
from thinwire.kernels.types import address_of

try:
    from thinwire.kernels import _native

    _IS_BUILT = True
except ImportError:
    _IS_BUILT = False

_PIECE = struct.Struct("<5Qq8f")  # LambPiece of csrc/kernels.h
_ENTRIES_PER_THREAD = 2**18  # fewer do not repay waking one


class LambPiece(NamedTuple):
    """One thread's task, so a large tensor should come as several."""

    tensors: Sequence[Tensor]  # the weight, its gradient, m and v
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_factor: float


def takes(*tensors: Tensor) -> bool:
    if (suits := all(map(_is_dense_fp32, tensors))) and not _IS_BUILT:
        warn_of_missing_c()
    return suits and _IS_BUILT


def _is_dense_fp32(tensor: Tensor) -> bool:
    # Autograd can leave a gradient of zeros that has no memory.
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor._is_zerotensor()
    return is_plain and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


class Passes:
    """Both passes over the same pieces, whose tensors are checked once."""

    def __init__(self, pieces: Sequence[LambPiece]) -> None:
        self.pieces = pieces
        self._sizes = [piece.tensors[0].numel() for piece in pieces]
        self._addresses = [
            [address_of(tensor, size, torch.float32) for tensor in piece.tensors]
            for piece, size in zip(pieces, self._sizes, strict=True)
        ]
        self._threads = min(torch.get_num_threads(), 1 + sum(self._sizes) // _ENTRIES_PER_THREAD)
        spans = ((row[0], row[0] + 4 * size) for row, size in zip(self._addresses, self._sizes, strict=True))
        if self._threads > 1 and any(start < end for (_, end), (start, _) in pairwise(sorted(spans))):
            self._threads = 1  # they would race on parameters that share memory

    def measure(self) -> list[list[float]]:
        """Returns each piece's sum of p^2, and of u^2."""
        count = len(self.pieces)
        squares = torch.empty(count, 2, dtype=torch.float64, device="cpu")
        self._run(range(squares.data_ptr(), squares.data_ptr() + 16 * count, 16), [0.0] * count)
        return squares.tolist()

    def apply(self, step_sizes: Sequence[float]) -> None:
        """Stores m and v, and subtracts step_size * u from each weight."""
        self._run([0] * len(self.pieces), step_sizes)
        # Autograd must hear of writes through pointers, to refuse a backward over stale weights.
        torch.autograd.graph.increment_version([piece.tensors[0] for piece in self.pieces])

    def _run(self, outputs: Sequence[int], step_sizes: Sequence[float]) -> None:
        rows = zip(self.pieces, self._addresses, outputs, self._sizes, step_sizes, strict=True)
        table = [
            _PIECE.pack(*addresses, output, size, beta1, 1 - beta1, beta2, 1 - beta2, *others, step_size)
            for (_, beta1, beta2, *others), addresses, output, size, step_size in rows
        ]
        if table:
            _native.lamb(b"".join(table), self._threads)
