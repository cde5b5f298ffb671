"""Large tensors on the host that are cheap to make.

The first write to each page of 4 kB costs several times as much as the arithmetic on it. NumPy asks the
system for huge pages, and torch does not.
"""

import numpy as np
import torch
from torch import Tensor

from thinwire._utils.shards import local

_LARGE_BYTES = 2**22  # from which NumPy asks


def zeros(length: int, device: torch.device) -> Tensor:
    """In fp32. Parts that are never written take no memory."""
    if device.type == "cpu" and 4 * length >= _LARGE_BYTES:
        return torch.from_numpy(np.zeros(length, np.float32))
    return torch.zeros(length, dtype=torch.float32, device=device)


def empty(length: int, device: torch.device) -> Tensor:
    """In fp32."""
    if device.type == "cpu" and 4 * length >= _LARGE_BYTES:
        return torch.from_numpy(np.empty(length, np.float32))
    return torch.empty(length, dtype=torch.float32, device=device)


def empty_like(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    """As torch's, with the same strides and shards."""
    result = torch.empty_like(tensor, dtype=dtype, device=device)
    if type(part := local(result)) is Tensor and part.is_cpu and part.nbytes >= _LARGE_BYTES:
        storage = torch.from_numpy(np.empty(part.nbytes, np.uint8)).untyped_storage()
        part.set_(storage, 0, part.shape, part.stride())
    return result


def copy_like(
    param: Tensor, values: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    """A copy of this worker's `values`, with the strides and shards of `param`, and by default its device."""
    result = empty_like(param, dtype or values.dtype, device)
    local(result).copy_(local(values.detach()))
    return result
