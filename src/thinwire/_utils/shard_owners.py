"""Work that needs a sharded tensor whole: one worker, its owner, is sent the parts and returns the results.

Parts travel along one axis of the mesh at a time, so no new process group is needed. None travel along an
axis on which the tensor is replicated, since that may be a slow link.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire._utils.shards import Box, box_at, box_of, is_sharded

Place = tuple[int, ...]  # a worker's coordinates on the axes that cut a tensor
Piece = tuple[int, Place]  # a tensor's number, and who holds this part of it
Parts = list[tuple[Box, Tensor]]  # all of one tensor's, flat, with where each lies in the whole
_NAME = "a sharded matrix"


def cutting_axes(tensor: Any) -> tuple[int, ...]:
    """The axes of its mesh along which workers hold different parts."""
    placements = enumerate(tensor.placements if is_sharded(tensor) else ())
    return tuple(axis for axis, p in placements if not p.is_replicate() and tensor.device_mesh.size(axis) > 1)


def shard_groups(tensors: Iterable[Any]) -> list["ShardGroup"]:
    """Those that are cut, by the workers that hold them."""
    alike = defaultdict(list)
    for tensor in tensors:
        if axes := cutting_axes(tensor):
            alike[tensor.device_mesh, axes, tensor.dtype == torch.float64].append(tensor)
    return [ShardGroup(members, axes) for (_, axes, _), members in alike.items()]


def on_any_shard(flags: Mapping[Tensor, bool]) -> list[Tensor]:
    """The tensors whose flag is set on any worker that holds a part. All of those must call."""
    agreed = dict(flags)
    for group in shard_groups(flags):
        agreed.update(zip(group.tensors, group.any([flags[t] for t in group.tensors]), strict=True))
    return [tensor for tensor, flag in agreed.items() if flag]


class ShardGroup:
    """Tensors that the same workers hold between them. All of those must make the same calls."""

    def __init__(self, tensors: list[Any], axes: tuple[int, ...]) -> None:
        self.tensors, self._axes, self._mesh = tensors, axes, tensors[0].device_mesh
        self._places = list(itertools.product(*(range(self._mesh.size(axis)) for axis in axes)))
        self._own = tuple(self._mesh.get_local_rank(axis) for axis in axes)
        self._boxes: dict[Any, dict[Place, Box]] = {}

    def any(self, flags: list[bool]) -> list[bool]:
        values = torch.tensor(flags, dtype=torch.uint8, device=self._mesh.device_type)
        for axis in self._axes:
            dist.all_reduce(values, dist.ReduceOp.MAX, self._mesh.get_group(axis))
        return list(map(bool, values.tolist()))

    def rounds(self, cost: Callable[[Tensor], int], most_values: int) -> Iterator[dict[Tensor, Place]]:
        """Each tensor's owner. The costliest go first, each to whoever has had the least work.

        In a round, an owner gets at most so many values, or else one tensor.
        """
        work, held = dict.fromkeys(self._places, 0), dict.fromkeys(self._places, 0)
        owners: dict[Tensor, Place] = {}
        for tensor in sorted(self.tensors, key=cost, reverse=True):
            owner = min(work, key=work.__getitem__)
            if held[owner] and held[owner] + tensor.numel() > most_values:
                yield owners
                owners, held = {}, dict.fromkeys(self._places, 0)
            owners[tensor] = owner
            work[owner] += cost(tensor)
            held[owner] += tensor.numel()
        yield owners

    def on_owners(
        self,
        owners: Mapping[Tensor, Place],
        parts: list[Tensor],
        work: Callable[[dict[Tensor, Parts]], None],
    ) -> None:
        """Overwrites `parts`, this worker's, with what `work` makes of them. It takes two hops an axis."""
        tensors, places = list(owners), list(owners.values())
        boxes = list(map(self._boxes_of, tensors))
        sizes = {(n, place): box.numel for n, each in enumerate(boxes) for place, box in each.items()}
        nothing = parts[0].new_empty(0, device=self._mesh.device_type)  # offloaded parts are on the host
        held = {(n, self._own): part.view(-1).to(nothing.device) for n, part in enumerate(parts)}

        def hop(index: int, sent: list[list[Piece]], received: list[list[Piece]]) -> None:
            lengths_out = [sum(sizes[piece] for piece in row) for row in sent]
            lengths_in = [sum(sizes[piece] for piece in row) for row in received]
            outgoing = torch.cat([nothing, *(held.pop(piece) for row in sent for piece in row)])
            incoming = nothing.new_empty(sum(lengths_in))
            group = self._mesh.get_group(self._axes[index])
            dist.all_to_all_single(incoming, outgoing, lengths_in, lengths_out, group)
            if pieces := [piece for row in received for piece in row]:
                held.update(zip(pieces, incoming.split([sizes[piece] for piece in pieces]), strict=True))

        routes = [self._route(index, places) for index in range(len(self._axes))]
        for index, (sent, received) in enumerate(routes):
            hop(index, sent, received)
        ours = [n for n, owner in enumerate(places) if owner == self._own]
        work({tensors[n]: [(box, held[n, place]) for place, box in boxes[n].items()] for n in ours})
        for index, (sent, received) in reversed(list(enumerate(routes))):
            hop(index, received, sent)
        for number, part in enumerate(parts):
            part.view(-1).copy_(held[number, self._own])

    def _route(self, index: int, owners: list[Place]) -> tuple[list[list[Piece]], list[list[Piece]]]:
        """What this worker sends to each along one axis, and receives, on the way to the owners.

        Before that hop, a piece is level with its owner on the earlier axes and with its holder on the rest.
        """
        own, peers = self._own, range(self._mesh.size(self._axes[index]))
        sent: list[list[Piece]] = [[] for _ in peers]
        received: list[list[Piece]] = [[] for _ in peers]
        holders = [place for place in self._places if place[index + 1 :] == own[index + 1 :]]
        for number, owner in enumerate(owners):
            for holder in holders if owner[:index] == own[:index] else ():
                if holder[index] == own[index]:
                    sent[owner[index]].append((number, holder))
                if owner[index] == own[index]:
                    received[holder[index]].append((number, holder))
        return sent, received

    def _boxes_of(self, tensor: Any) -> dict[Place, Box]:
        if (key := (tensor.shape, tensor.placements)) not in self._boxes:
            box_of(tensor, _NAME)  # it refuses a part of another size than the others expect
            coordinate, self._boxes[key] = [0] * self._mesh.ndim, {}
            for place in self._places:
                for axis, position in zip(self._axes, place, strict=True):
                    coordinate[axis] = position
                self._boxes[key][place] = box_at(tensor, coordinate, _NAME)
        return self._boxes[key]
