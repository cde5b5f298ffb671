"""Large tensors on the host that are cheap to make.

The first write to fresh memory costs several times as much as the arithmetic on it. So the memory of these
tensors is used again once they are gone. It is NumPy's, which asks the system for huge pages.
"""

import itertools
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinwire._utils.shards import local

_LARGE_BYTES = 2**18
_MOST_IDLE_BYTES = 2**30
# Oldest first. It has no lock, since a finalizer may run anywhere: a block belongs to whoever pops it.
_idle: dict[int, NDArray[np.uint8]] = {}
_keys = itertools.count()


def zeros(length: int, device: torch.device) -> Tensor:
    """In fp32."""
    if device.type == "cpu" and 4 * length >= _LARGE_BYTES:
        return _allocate(4 * length, np.float32, is_zeroed=True)
    return torch.zeros(length, dtype=torch.float32, device=device)


def empty(length: int, device: torch.device) -> Tensor:
    """In fp32."""
    if device.type == "cpu" and 4 * length >= _LARGE_BYTES:
        return _allocate(4 * length, np.float32)
    return torch.empty(length, dtype=torch.float32, device=device)


def empty_like(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    """As torch's, with the same strides and shards."""
    result = torch.empty_like(tensor, dtype=dtype, device=device)
    if type(part := local(result)) is Tensor and part.is_cpu and part.nbytes >= _LARGE_BYTES:
        storage = _allocate(part.nbytes, np.uint8).untyped_storage()
        part.set_(storage, 0, part.shape, part.stride())
    return result


def copy_like(
    param: Tensor, values: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    """A copy of this worker's `values`, with the strides and shards of `param`, and by default its device."""
    result = empty_like(param, dtype or values.dtype, device)
    local(result).copy_(local(values.detach()))
    return result


def _allocate(nbytes: int, dtype: type[np.generic], *, is_zeroed: bool = False) -> Tensor:
    size = nbytes + -nbytes % (1 << max(nbytes.bit_length() - 5, 0))  # so that similar sizes share blocks
    fitting = (key for key, idle in reversed(_idle.copy().items()) if len(idle) == size)
    block = next((taken for key in fitting if (taken := _idle.pop(key, None)) is not None), None)
    if block is None:
        _drop_idle(size)  # so that keeping blocks does not raise the peak
        block = np.zeros(size, np.uint8) if is_zeroed else np.empty(size, np.uint8)
    elif is_zeroed:
        block[:nbytes] = 0
    array = block[:nbytes].view(dtype)  # the storage holds it, and so it dies with the last view
    weakref.finalize(array, _keep_idle, block).atexit = False
    return torch.from_numpy(array)


def _keep_idle(block: NDArray[np.uint8]) -> None:
    if len(block) <= _MOST_IDLE_BYTES:
        _idle[next(_keys)] = block
        _drop_idle(sum(map(len, _idle.copy().values())) - _MOST_IDLE_BYTES)


def _drop_idle(nbytes: int) -> None:
    for key in _idle.copy():
        if nbytes <= 0:
            return
        nbytes -= len(_idle.pop(key, ()))
