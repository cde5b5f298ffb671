"""Lets `zero_grad` reach the gradients that `accumulating` holds back.

They lie inside FSDP, and `zero_grad` has no hook: it only clears each parameter's `grad`. So while any are
held back, every shard has a `grad` whose bits are not all zero. Where it would be zero it is -0.0, which
changes no sum, and which clipping and scaling leave as it is.
"""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.shards import local
from thinwire.sharding.mesh import device_of


class GradientMarks:
    """Tells whose gradients were cleared since it was made."""

    @torch.no_grad()
    def __init__(self, params: Iterable[nn.Parameter], mesh: DeviceMesh) -> None:
        self._params, self._mesh = [param for param in params if param.requires_grad], mesh
        self._stand_ins = {param for param in self._params if param.grad is None}
        for param in self._params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            first = _first(param.grad)
            first.masked_fill_(first == 0, -0.0)

    @torch.no_grad()
    def take_cleared(self) -> set[nn.Parameter]:
        """Every rank calls it. It also removes the gradients that were only there to be marked."""
        filled = {p: local(p.grad) for p in self._params if p.grad is not None and local(p.grad).numel()}
        firsts = [_first(gradient).float() for gradient in filled.values()]
        bits = torch.cat(firsts).view(torch.int32).tolist() if firsts else []  # a GPU is waited for once
        zeroed = {p for p, bit in zip(filled, bits, strict=True) if not bit and not filled[p].any()}
        if short := list(filter(_may_have_empty_shards, self._params)):  # with no value to mark
            flags = torch.tensor(
                [p in zeroed for p in short], dtype=torch.int32, device=device_of(self._mesh)
            )
            dist.all_reduce(flags, group=self._mesh.get_group(self._mesh.ndim - 1))
            zeroed.update(compress(short, flags.tolist()))
        cleared = zeroed.union(param for param in self._params if param.grad is None)
        for param in self._stand_ins:
            param.grad = None
        return cleared


def _may_have_empty_shards(param: Any) -> bool:
    return bool(param.ndim and len(param) <= (param.device_mesh.size() - 1) ** 2)


def _first(gradient: Tensor) -> Tensor:
    part = local(gradient)
    return part.as_strided((min(1, part.numel()),), (1,))
