"""Clipping and loss scaling where torch's own fall short: fp16 gradients, and more than one mesh."""

from collections import defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import is_sharded, local
from thinwire.sharding.mesh import all_reduce


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales gradients down so that their 2-norm, over all shards, is at most `max_norm`.

    Every rank calls it. It sums in fp32, and takes DTensors on any meshes beside plain tensors, which must
    be equal on all ranks. Replicas that do not average their gradients each have their own norm.
    Use it in place of torch's with tensor parallelism, offload or fp16 gradients.

    Args:
        parameters: those whose gradients are clipped.
        max_norm: the limit. For gradients that are still scaled, multiply it by `scaler.get_scale()`.

    Returns:
        The norm before clipping, as a plain tensor. If that is not finite, the gradients are left as they
            are, for a GradScaler or the optimizer to find.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be positive, not {max_norm}")
    params: list[Any] = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    parts_by_groups: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = defaultdict(list)
    for param in params:
        if param.grad is None:
            continue
        if is_sharded(param.grad) and any(placement.is_partial() for placement in param.grad.placements):
            param.grad = param.grad.redistribute(placements=param.placements)
        parts_by_groups[_splitting_groups(param.grad)].append(local(param.grad))
    if not parts_by_groups:
        return torch.tensor(0.0, device="cpu")

    squares = []
    for groups, parts in parts_by_groups.items():
        norms = [torch.linalg.vector_norm(part, dtype=_at_least_fp32(part)) for part in parts]
        squares.append(torch.stack(norms).square().sum())
        for group in groups:
            dist.all_reduce(squares[-1], group=group)
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    factor = torch.where(norm.isfinite(), (max_norm / (norm + 1e-6)).clamp(max=1.0), 1.0)
    for parts in parts_by_groups.values():
        for part in parts:
            if part.dtype == torch.float16:
                part.copy_(part.float() * factor.to(part.device))  # the factor itself may underflow in fp16
            else:
                part.mul_(factor.to(part.device))
    return norm


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _splitting_groups(tensor: Any) -> tuple[dist.ProcessGroup, ...]:
    if not is_sharded(tensor):
        return ()
    mesh = tensor.device_mesh
    axes = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(mesh.get_group(axis) for axis in axes if mesh.size(axis) > 1)


class ShardedGradScaler(torch.amp.GradScaler):
    """A GradScaler whose overflow decision covers every mesh that the optimizer's parameters are on.

    torch's own asks only the ranks that split the first gradient. That is enough for FSDP alone, but not
    beside tensor parallelism, nor if the first parameter is a scalar. Offload needs this one too.

    It takes the arguments of `torch.amp.GradScaler`. Like that, it refuses to unscale fp16 gradients, which
    would underflow. With fp16 weights use `AdamFP16`, which unscales them in fp32.
    """

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        params: list[Any] = parameters_of(optimizer)
        holders = []
        for param in params:
            if param.grad is not None:
                holders.append(local(param).detach())
                holders[-1].grad = local(param.grad)
        if not inv_scale.is_cpu and any(holder.is_cpu for holder in holders):
            # torch copies these to each gradient's device without waiting, which is safe only from the host.
            inv_scale, found_inf = inv_scale.cpu(), found_inf.cpu()
            self._scale, self._growth_tracker = (t.cpu() for t in self._check_scale_growth_tracker("step"))
        shards: Any = SimpleNamespace(param_groups=[{"params": holders}])
        verdicts = super()._unscale_grads_(shards, inv_scale, found_inf, allow_fp16)
        overflowed = torch.stack([found_inf, *(v.to(found_inf.device) for v in verdicts.values())]).max()
        for mesh, device in {p.device_mesh: local(p).device for p in params if is_sharded(p)}.items():
            overflowed = all_reduce(overflowed.to(device), mesh, dist.ReduceOp.MAX)
        return {found_inf.device: overflowed.to(found_inf.device)}
