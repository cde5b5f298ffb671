"""The outer step of local SGD, and the norm of its gradient, with the same bits on every device.

Torch's operations define them. Dense fp32 tensors in a CPU's memory take one pass in C instead.
"""

import contextlib
import struct
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire._utils.memory import empty, empty_like
from thinwire._utils.shards import local
from thinwire.kernels.lamb import takes
from thinwire.kernels.types import address_of

with contextlib.suppress(ImportError):  # `takes` then warns, and takes nothing
    from thinwire.kernels import _native

FACTORS = ("lr", "momentum", "dampening", "weight_decay")
# These mirror the structs of csrc/streaming.h.
_STEP, _PART = struct.Struct("<5Qq4f2i"), struct.Struct("<Q2q")


def sgd_step(
    settings: Mapping[str, Any], weight: Tensor, step: Tensor, before: Tensor | None, *, out: Tensor
) -> Tensor | None:
    """torch's SGD, with a rounding after each product and each sum. Its own fuses them on some CPUs.

    `step` is the gradient, and may be overwritten. `out` gets the new weight, and may be `weight` itself.
    It returns the velocity that follows `before`, or None if there is no momentum.
    """
    lr, momentum, dampening, decay = (float(np.float32(float(settings[name]))) for name in FACTORS)
    before = None if before is None else local(before)
    velocity = empty_like(weight) if momentum else None
    tensors = weight, step, before, out, velocity
    if takes(*(tensor for tensor in tensors if tensor is not None)):
        size, flags = weight.numel(), (bool(settings["nesterov"]), bool(settings["maximize"]))
        addresses = [0 if tensor is None else address_of(tensor, size, torch.float32) for tensor in tensors]
        packed = _STEP.pack(*addresses, size, lr, momentum, 1 - dampening, decay, *flags)
        _native.outer_step(packed, torch.get_num_threads())
        torch.autograd.graph.increment_version(out)  # by which a machine's first worker knows what to pass on
        return velocity
    if settings["maximize"]:
        step.neg_()
    if decay:
        step.add_(weight * decay)
    if velocity is not None:
        if before is None:
            velocity.copy_(step)
        else:
            torch.mul(before, momentum, out=velocity).add_(step * (1 - dampening) if dampening else step)
        if settings["nesterov"]:
            step.add_(torch.mul(velocity, momentum, out=empty_like(velocity)))
        else:
            step.copy_(velocity)
    torch.sub(weight, step if lr == 1 else step.mul_(lr), out=out)
    return velocity


def sum_of_squares(parts: list[Tensor]) -> float:
    """Of flat fp32 tensors. The order of torch's own sum depends on the device, so this folds in halves."""
    sizes = list(map(len, parts))
    if takes(*parts):
        rows = zip(parts, sizes, accumulate(sizes), strict=True)
        table = [
            _PART.pack(address_of(part, size, torch.float32), end - size, end) for part, size, end in rows
        ]
        return _native.sum_of_squares(b"".join(table))
    values = torch.cat(parts, out=empty(sum(sizes), parts[0].device))
    values.mul_(values)
    while (length := len(values)) > 1:
        half = length // 2
        values[:half] += values[length - half :]
        values = values[: length - half]
    return float(values.sum())
