"""Muon's orthogonalisation, for the vote and for the full-precision step.

Each of five iterations is `X = (a + b R + c R^2) X`, with the Gram matrix `R = X X^T`. For a wide X, most of
the work is in the two products with X. So several iterations run on R alone, and X is multiplied once by the
product of their factors. R and all polynomials in it are symmetric, so only a triangle of blocks is computed.
"""

import math

import torch
from torch import Tensor

_A, _B, _C = 3.4445, -4.7750, 2.0315
CPU_HAS_BF16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # any other is slower in it

# The iterations from one restart to the next. Each multiplies R's rounding error by a^2. In bf16, three in a
# row diverge on a gradient that lies mostly in a few rows.
_RUNS_IF_SQUARE, _RUNS_IN_BF16, _RUNS_IN_FP32 = (1, 1, 1, 1, 1), (2, 2, 1), (3, 2)
_WIDE = 1.5  # columns for each row, above which iterating on R saves arithmetic

# A batch should stay in a CPU's cache, and should keep a GPU busy for longer than its launches take.
_BATCH_VALUES_ON_CPU, _BATCH_VALUES_ON_GPU = 2**19, 2**24
_BLOCK_ROWS_ON_CPU, _BLOCK_ROWS_ON_GPU = 256, 1024  # a smaller block loses more than it saves
_MOST_BLOCKS, _BLOCK_ALIGNMENT = 4, 32


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz on [count, rows, columns]: the singular vectors stay, and the values come near 1."""
    return orthogonalize_(matrices.clone(memory_format=torch.contiguous_format))


def orthogonalize_(matrices: Tensor) -> Tensor:
    """The same in place, and a batch at a time."""
    size = batch_size(math.prod(matrices.shape[1:]), matrices.device)
    with torch.autocast(matrices.device.type, enabled=False):
        # On a CPU, batched products copy their transposed operands, and plain ones do not.
        for batch in matrices.split(size) if size > 1 else matrices:
            x = _normalize_(batch)
            batch.copy_(_iterate(x.bfloat16() if x.is_cuda or CPU_HAS_BF16 else x))
    return matrices


def batch_size(values: int, device: torch.device) -> int:
    """How many tensors of so many values to work on at once."""
    most = _BATCH_VALUES_ON_CPU if device.type == "cpu" else _BATCH_VALUES_ON_GPU
    return max(1, most // max(1, values))


def matrix_shape(shape: torch.Size, count: int) -> tuple[int, int]:
    """Of each of the `count` matrices that a tensor holds one after another."""
    rows = shape[1] if count > 1 and len(shape) == 3 else shape[0] // count
    return rows, shape.numel() // (count * rows)


def cost(rows: int, columns: int) -> int:
    """Roughly in proportion to the arithmetic."""
    short, long = sorted((rows, columns))
    return short**2 * (2 * long + 3 * short)


def _normalize_(x: Tensor) -> Tensor:
    dims = (-2, -1)
    largest = torch.maximum(x.amax(dims, keepdim=True), -x.amin(dims, keepdim=True))
    x.div_(largest.clamp_(min=torch.finfo(x.dtype).tiny))  # or squares overflow
    return x.div_(torch.linalg.vector_norm(x, dim=dims, keepdim=True).clamp_(min=1))


def _iterate(x: Tensor) -> Tensor:
    is_tall = x.shape[-2] > x.shape[-1]
    x = x.mT if is_tall else x
    is_wide = x.shape[-1] > _WIDE * x.shape[-2]
    *runs, last = _RUNS_IF_SQUARE if not is_wide else _RUNS_IN_BF16 if x.itemsize == 2 else _RUNS_IN_FP32
    for iterations in runs:
        x = _product(_factors(x, iterations), x, alpha=_A**iterations)
    factors = _factors(x, last)
    # The result gets the input's layout here, where that is free.
    return _product(x.mT, factors, alpha=_A**last) if is_tall else _product(factors, x, alpha=_A**last)


def _factors(x: Tensor, iterations: int) -> Tensor:
    """The product of so many iterations' factors."""
    gram = _symmetric_product(x, x.mT)
    total = factor = _factor(gram)
    for _ in range(iterations - 1):
        gram = _symmetric_product(_symmetric_product(gram, factor), factor, alpha=_A**2)
        factor = _factor(gram)
        total = _symmetric_product(total, factor)
    return total


def _factor(gram: Tensor) -> Tensor:
    """An iteration's polynomial over `a`, since bf16 holds 1 exactly and would round `a` down."""
    factor = _symmetric_product(gram, gram, beta=_B / _A, alpha=_C / _A)
    factor.diagonal(dim1=-2, dim2=-1).add_(1)
    return factor


def _symmetric_product(left: Tensor, right: Tensor, *, beta: float = 0, alpha: float = 1) -> Tensor:
    """`beta * left + alpha * left @ right`, which must be symmetric. Blocks above the diagonal are copies."""
    size = left.shape[-2]
    blocks = min(size // (_BLOCK_ROWS_ON_CPU if left.is_cpu else _BLOCK_ROWS_ON_GPU), _MOST_BLOCKS)
    if blocks < 2:
        return _product(left, right, added=left if beta else None, beta=beta, alpha=alpha)
    result = left.new_empty(*left.shape[:-1], size)
    width = math.ceil(size / blocks / _BLOCK_ALIGNMENT) * _BLOCK_ALIGNMENT
    for start in range(0, size, width):
        rows, columns = left[..., start:, :], slice(start, min(start + width, size))
        added, panel = rows[..., columns] if beta else None, result[..., start:, columns]
        _product(rows, right[..., columns], added=added, beta=beta, alpha=alpha, out=panel)
        result[..., columns, columns.stop :] = panel[..., width:, :].mT
    return result


def _product(
    left: Tensor,
    right: Tensor,
    *,
    added: Tensor | None = None,
    beta: float = 0,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * added + alpha * left @ right`, rounded once."""
    out = left.new_empty(*left.shape[:-1], right.shape[-1]) if out is None else out
    multiply = torch.addmm if left.dim() == 2 else torch.baddbmm
    # With a beta of 0, whatever stands in for `added` is not read.
    return multiply(out if added is None else added, left, right, beta=beta, alpha=alpha, out=out)
