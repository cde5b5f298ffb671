"""Orthogonalises a model's hidden matrices for both Muons: in batches by shape, and a sharded one once."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinwire._utils import memory
from thinwire._utils.shard_owners import Parts, cutting_axes, shard_groups
from thinwire._utils.shards import Box, is_sharded, local
from thinwire.optim.newton_schulz import batch_size, cost, matrix_shape, orthogonalize_

Batch = dict[Tensor, Tensor]
"""For each of some parameters, a contiguous tensor in fp32 or wider with the shape of this worker's part."""

_ROUND_VALUES = 2**24  # that an owner is sent at once


def orthogonalized(counts: Mapping[Tensor, int], fill: Callable[[Batch], None]) -> Iterator[Batch]:
    """Yields batches that `fill` has written, orthogonalised. Drop each one before taking the next.

    `counts` says how many matrices each parameter holds. All shards of a replica must give the same
    parameters in the same order, and take all batches.
    """
    needs_owner = {param: _is_cut_across(param, count) for param, count in counts.items()}
    shapes = {param: local(param).shape for param in counts if not needs_owner[param]}
    yield from _in_batches(shapes, counts, fill, lambda param: local(param).device)
    for group in shard_groups(filter(needs_owner.__getitem__, counts)):
        for owners in group.rounds(
            lambda p: counts[p] * cost(*matrix_shape(p.shape, counts[p])), _ROUND_VALUES
        ):
            batch = {param: _empty(param, local(param).shape, local(param).device) for param in owners}
            fill(batch)
            group.on_owners(owners, list(batch.values()), partial(_as_owner, counts))
            yield batch


def _as_owner(counts: Mapping[Tensor, int], parts: dict[Tensor, Parts]) -> None:
    def blocks(batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        for param, whole in batch.items():
            for box, part in parts[param]:
                yield whole[box.within(Box.whole(whole.shape))], part.view(box.shape)

    def fill(batch: Batch) -> None:
        for block, part in blocks(batch):
            block.copy_(part)

    for batch in _in_batches({param: param.shape for param in parts}, counts, fill, _working_device):
        for block, part in blocks(batch):
            part.copy_(block)


def _in_batches(
    shapes: Mapping[Tensor, torch.Size],
    counts: Mapping[Tensor, int],
    fill: Callable[[Batch], None],
    device_of: Callable[[Tensor], torch.device],
) -> Iterator[Batch]:
    """For tensors of these shapes, which hold whole matrices."""
    alike = defaultdict(list)
    for param, shape in shapes.items():
        devices = device_of(param), _working_device(param)
        alike[shape, matrix_shape(param.shape, counts[param]), devices, param.dtype].append(param)
    for (shape, matrix, (device, working_device), _), params in alike.items():
        size = batch_size(shape.numel(), working_device)
        size = math.ceil(len(params) / math.ceil(len(params) / size))  # so that the last is no small rest
        for start in range(0, len(params), size):
            members = params[start : start + size]
            stack = _empty(members[0], (len(members), *shape), device)
            fill(batch := dict(zip(members, stack, strict=True)))
            result = orthogonalize_(stack.to(working_device).view(-1, *matrix))
            if device != working_device:
                stack.copy_(result.view_as(stack))
            yield batch


def _is_cut_across(param: Any, count: int) -> bool:
    """Whether any matrix lies on several workers. Sharding a stack of experts leaves each one whole."""
    if not (axes := cutting_axes(param)):
        return False
    if count == 1 or any(param.placements[axis].dim % param.dim() for axis in axes):
        return True
    return param.dim() != 3 and count % math.prod(map(param.device_mesh.size, axes)) != 0


def _working_device(param: Any) -> torch.device:
    """A part that is offloaded visits its mesh's device, since the host would take minutes."""
    device = local(param).device
    is_offloaded = is_sharded(param) and param.device_mesh.device_type != device.type
    return torch.device(param.device_mesh.device_type) if is_offloaded else device


def _empty(param: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if param.dtype == torch.float64:
        return torch.empty(shape, dtype=param.dtype, device=device)
    return memory.empty(math.prod(shape), device).view(shape)
