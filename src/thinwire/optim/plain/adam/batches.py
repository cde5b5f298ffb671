"""Local shards, cut into batches for foreach operations, and the arithmetic that LAMB and Adam share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """Views of the same entries of one parameter, its gradient and its state."""

    row: int
    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    fp32_copy: Tensor  # the weight itself, unless that has 16 bits


@dataclass
class Batch:
    """Pieces of one parameter group, device and dtype, as parallel lists."""

    group: dict[str, Any]
    suits_kernel: bool
    rows: tuple[int, ...]
    weights: tuple[Tensor, ...]
    grads: tuple[Tensor, ...]
    exp_avgs: tuple[Tensor, ...]
    exp_avg_sqs: tuple[Tensor, ...]
    fp32_copies: tuple[Tensor, ...]

    @property
    def is_16_bit(self) -> bool:
        return self.weights[0].dtype != self.exp_avgs[0].dtype

    def gradients(self, factor: float = 1.0) -> list[Tensor]:
        """The gradients times `factor`, widened first, since unscaled fp16 would underflow."""
        dtype = self.exp_avgs[0].dtype
        grads = [grad if grad.dtype == dtype else grad.to(dtype) for grad in self.grads]
        return grads if factor == 1 else list(torch._foreach_mul(grads, factor))

    def next_moments(self, grad_factor: float, *, in_place: bool) -> tuple[list[Tensor], list[Tensor]]:
        """m = beta1 * m + (1 - beta1) * g, and v = beta2 * v + (1 - beta2) * g * g."""
        beta1, beta2 = map(float, self.group["betas"])
        m, v, g = list(self.exp_avgs), list(self.exp_avg_sqs), self.gradients(grad_factor)
        if in_place:
            torch._foreach_lerp_(m, g, 1 - beta1)
            torch._foreach_mul_(v, beta2)
        else:
            m, v = list(torch._foreach_lerp(m, g, 1 - beta1)), list(torch._foreach_mul(v, beta2))
        torch._foreach_addcmul_(v, g, g, 1 - beta2)
        return m, v

    def exact_weights(self) -> list[Tensor]:
        """The weights before rounding. Where a copy no longer rounds to its weight, the weight was loaded
        or edited since, and wins. Comparing also sees edits through `.data`, which version counters miss.
        """
        if not self.is_16_bit:
            return list(self.weights)
        pairs = zip(self.fp32_copies, self.weights, strict=True)
        return [torch.where(copy.to(weight.dtype) == weight, copy, weight) for copy, weight in pairs]

    def store(self, exact_weights: list[Tensor]) -> None:
        """Writes back the result of `exact_weights()`, after it was changed in place."""
        if self.is_16_bit:
            torch._foreach_copy_(self.fp32_copies, exact_weights)
            torch._foreach_copy_(self.weights, exact_weights)

    def usable_eps(self, eps: float) -> float:
        """With eps = 0, an entry that never had a gradient would be 0 / 0."""
        return max(float(eps), torch.finfo(self.exp_avgs[0].dtype).tiny)


def make_batches(
    tensors: Iterable[tuple[dict[str, Any], Piece]], kernel_takes: Callable[[Piece], bool]
) -> list[Batch]:
    """Cuts large tensors and gathers small ones, so that a chain of operations reads memory once."""
    batches: list[tuple[dict[str, Any], bool, list[Piece]]] = []
    unfinished: dict[tuple[int, bool, torch.device, torch.dtype], tuple[list[Piece], int]] = {}
    for group, whole in tensors:
        # Temporaries should fit a CPU's cache, and on a GPU be worth a launch.
        limit = 2**18 if whole.weight.is_cpu else 2**24
        # Each tensor by itself: its copies on other workers must be rounded alike, whatever else those hold.
        suits_kernel = kernel_takes(whole)
        kind = (id(group), suits_kernel, whole.weight.device, whole.weight.dtype)
        for piece in _cut(whole, limit):
            pieces, room = unfinished.get(kind, ([], 0))
            if piece.weight.numel() > room:
                pieces, room = [], limit
                batches.append((group, suits_kernel, pieces))
            pieces.append(piece)
            unfinished[kind] = pieces, room - piece.weight.numel()
    return [Batch(group, suits, *zip(*pieces, strict=True)) for group, suits, pieces in batches]


def _cut(whole: Piece, limit: int) -> list[Piece]:
    """Along the first dimension, which gives views whatever the strides are."""
    size = whole.weight.numel()
    if size <= limit:
        return [whole] if size else []
    parts = (tensor.chunk(-(-size // limit)) for tensor in whole[1:])
    return [Piece(whole.row, *views) for views in zip(*parts, strict=True)]


class SquareSums:
    """Each parameter's sum of squares, over its pieces."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._norms: dict[torch.device, tuple[list[int], list[Tensor]]] = {}

    def add(self, rows: Sequence[int], pieces: list[Tensor]) -> None:
        known_rows, norms = self._norms.setdefault(pieces[0].device, ([], []))
        known_rows += rows
        norms += torch._foreach_norm(pieces)

    def read(self) -> list[float]:
        """Waits once for each device. Pieces are added in float64, so large tensors lose no precision."""
        sums = [0.0] * self._rows
        for rows, norms in self._norms.values():
            for row, norm in zip(rows, torch.stack(norms).tolist(), strict=True):
                sums[row] += norm * norm
        return sums
