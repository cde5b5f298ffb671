"""Tells in one call whether many tensors are still of the same form, by the guard of torch.compile.

Asking each tensor for its dtype, device, shape and strides takes Python five times as long.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)  # private, so torch may drop it

Guard = Callable[..., bool]


def guard_of(tensors: Sequence[Tensor]) -> Guard | None:
    """Takes as many tensors, and is true only if each has the class, dtype, device, shape and strides of its
    counterpart here. It keeps none alive.

    False proves nothing: `requires_grad` or autocast may have changed. None if these cannot be guarded.
    """
    if _TensorGuards is None or any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return None
    guard: Guard = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return guard if guard(*tensors) else None  # it refuses a tensor that comes twice
