"""Sharded tensors, as torch's DTensor holds them: this worker's shard, and where it lies in the whole.

DTensor is slow to import, so it is recognised by its attributes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from torch import Tensor

REPLICA, SHARD, TENSOR = "replica", "shard", "tensor"  # the axes of a mesh


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def any_sharded(tensors: Iterable[Any]) -> bool:
    """Its loop runs in C, since every step asks."""
    return any(map(hasattr, tensors, repeat("placements")))


def local(tensor: Tensor) -> Tensor:
    """The part that this worker holds, sharing its memory and outside autograd. A plain tensor is itself."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """`local` for each, in a loop that runs in C."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def replicated(value: Tensor, mesh: Any) -> Tensor:
    """A DTensor around `value`. `from_local` would move an offloaded value to the mesh's device."""
    from torch.distributed.tensor import DTensor

    layout = DTensor.from_local(value.detach().to("meta"), mesh)._spec
    return DTensor(value.detach(), layout, requires_grad=False)


def largest_part(tensor: Any) -> int:
    """The most elements that any worker holds of it."""
    shape = list(tensor.shape)
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        if (dim := getattr(placement, "dim", None)) is not None:
            shape[dim] = -(-shape[dim] // tensor.device_mesh.size(axis))
    return max(math.prod(shape), local(tensor).numel())


@dataclass(frozen=True)
class Box:
    """The elements from `start` up to `stop`, in each dimension."""

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(zip(self.start, self.stop, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.spans)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        return Box(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Selects this box from a tensor that holds `outer`."""
        pairs = zip(self.spans, outer.start, strict=True)
        return tuple(slice(start - origin, stop - origin) for (start, stop), origin in pairs)

    def is_covered_by(self, boxes: Iterable["Box"]) -> bool:
        parts = [part for box in set(boxes) if (part := self.overlap(box)).numel]
        if not self.numel or self in parts:
            return True
        # One cell between each pair of edges, in place of one for each element.
        edges = [
            sorted({edge for box in (self, *parts) for edge in (box.start[dim], box.stop[dim])})
            for dim in range(len(self.start))
        ]
        covered = np.zeros([len(along) - 1 for along in edges], dtype=bool)
        for part in parts:
            spans = zip(edges, part.spans, strict=True)
            covered[tuple(slice(along.index(a), along.index(b)) for along, (a, b) in spans)] = True
        return bool(parts and covered.all())


def box_of(tensor: Tensor, name: str) -> Box:
    """Where `local(tensor)` lies in the whole. `name` is for errors."""
    if not is_sharded(tensor):
        return Box.whole(tensor.shape)
    sharded: Any = tensor
    coordinate = sharded.device_mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"{name} is on a mesh that this worker is not part of")
    if any(placement.is_partial() for placement in sharded.placements):
        raise ValueError(f"{name} is a partial sum, with placements {sharded.placements}: reduce it first")
    box, held = box_at(sharded, coordinate, name), local(tensor)
    if box.shape != held.shape and (box.numel or held.numel()):
        raise ValueError(
            f"{name} has a block of shape {tuple(held.shape)} here, but its placements "
            f"{sharded.placements} imply {box.shape}: cut it as torch.chunk does"
        )
    return box


def box_at(sharded: Any, coordinate: Sequence[int], name: str) -> Box:
    """The part of a DTensor that the worker at this coordinate of its mesh holds."""
    starts, stops = [0] * sharded.ndim, list(sharded.shape)
    for dim in range(sharded.ndim):
        for axis in _axes_in_order_of_cutting(sharded, dim, name):
            length = -((starts[dim] - stops[dim]) // sharded.device_mesh.size(axis))  # as in torch.chunk
            starts[dim] = min(starts[dim] + coordinate[axis] * length, stops[dim])
            stops[dim] = min(starts[dim] + length, stops[dim])
    return Box(tuple(starts), tuple(stops))


def _axes_in_order_of_cutting(sharded: Any, dim: int, name: str) -> list[int]:
    """Left to right, except that a strided shard cuts what later axes have cut into `split_factor` parts."""
    order: list[int] = []
    for axis, placement in reversed(list(enumerate(sharded.placements))):
        if placement.is_replicate() or placement.dim % sharded.ndim != dim:
            continue
        sizes = [sharded.device_mesh.size(later) for later in order]
        parts = [math.prod(sizes[:count]) for count in range(len(sizes) + 1)]
        if (factor := getattr(placement, "split_factor", 1)) not in parts:
            raise ValueError(f"{name} has placements {sharded.placements}, which give no contiguous block")
        order.insert(parts.index(factor), axis)
    return order
