"""Nested values with tensors in them, sent over a group with no pickle and checked by hash."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.hashing import bytes_of, hash_json, hash_tensors
from thinwire._utils.spool import Spool
from thinwire._utils.tree import Encoder, decode
from thinwire.comm.groups import Group
from thinwire.errors import ExchangeError

_CHUNK_BYTES = 2**25  # the link idles for a round trip after each, and the sender holds a copy of one
_DAMAGED = "state arrived damaged: its hash is not the one that was sent"


@dataclass(frozen=True)
class Payload:
    tree: Any
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, value: Any, *, copy: bool = True, spool: Spool | None = None) -> "Payload":
        """With `copy`, or a `spool` for the copies, later writes to the value's tensors do not reach it."""
        encoder = Encoder()
        tree = encoder.encode(value, "state")
        tensors = encoder.tensors
        if spool is not None:
            return cls(tree, {name: spool.keep(tensor) for name, tensor in tensors.items()})
        return cls(tree, {name: t.to("cpu", copy=True) for name, t in tensors.items()} if copy else tensors)

    def open(self) -> Any:
        return decode(self.tree, self.tensors.__getitem__)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def fingerprint(self) -> int:
        return hash_json([self.tree, hash_tensors(self.tensors.values())])

    def send(self, group: Group, on_chunk: Callable[[int], None] = lambda _: None) -> None:
        """To all other members, which call `receive`. `on_chunk` hears each chunk's bytes as it leaves."""
        layout = {name: [str(t.dtype).removeprefix("torch."), t.shape] for name, t in self.tensors.items()}
        label = bytearray(json.dumps([self.tree, layout, self.fingerprint]).encode())
        group.broadcast(bytes_of(torch.tensor([len(label), self.nbytes], device="cpu")), group.rank)
        # Small tensors share a chunk, since each broadcast costs a round trip.
        chunk, room = [], _CHUNK_BYTES
        for tensor in (torch.frombuffer(label, dtype=torch.uint8), *self.tensors.values()):
            data = bytes_of(tensor)
            while len(data):
                chunk.append(data[:room].cpu())
                data, room = data[room:], room - len(chunk[-1])
                if room == 0:
                    on_chunk(_CHUNK_BYTES)
                    group.broadcast(torch.cat(chunk), group.rank)
                    chunk, room = [], _CHUNK_BYTES
        if chunk:
            on_chunk(_CHUNK_BYTES - room)
            group.broadcast(torch.cat(chunk), group.rank)

    @classmethod
    def receive(cls, group: Group, source: int, spool: Spool | None = None) -> "Payload":
        """With a `spool`, each tensor goes there as soon as it is whole."""
        header = torch.empty(16, dtype=torch.uint8, device="cpu")
        sizes = group.broadcast(header, source).view(torch.int64).tolist()
        incoming = _Incoming(group, source, sum(sizes))
        tree, layout, fingerprint = json.loads(incoming.fill(header.new_empty(sizes[0])).numpy().tobytes())
        tensors = {}

        def arrivals() -> Iterator[Tensor]:
            for name, (dtype, shape) in layout.items():
                yield (tensor := incoming.fill(header.new_empty(shape, dtype=getattr(torch, dtype))))
                tensors[name] = tensor if spool is None else spool.keep(tensor)

        if hash_json([tree, hash_tensors(arrivals())]) != fingerprint:
            raise ExchangeError(_DAMAGED)
        return cls(tree, tensors)


class _Incoming:
    """The bytes of a payload, of which one chunk is held at a time."""

    def __init__(self, group: Group, source: int, nbytes: int) -> None:
        self._group, self._source, self._left = group, source, nbytes
        self._buffer = torch.empty(min(nbytes, _CHUNK_BYTES), dtype=torch.uint8, device="cpu")
        self._unread = self._buffer[:0]

    def fill(self, tensor: Tensor) -> Tensor:
        empty = bytes_of(tensor)
        while len(empty):
            if not len(self._unread):
                if not self._left:
                    raise ExchangeError(_DAMAGED)
                # It gives another tensor if the chunk came by a GPU.
                self._unread = self._group.broadcast(self._buffer[: self._left], self._source)
                self._left -= len(self._unread)
            count = min(len(empty), len(self._unread))
            empty[:count].copy_(self._unread[:count])
            empty, self._unread = empty[count:], self._unread[count:]
        return tensor


def hand_over(group: Group, make: Callable[[], Any], source: int = 0) -> Any:
    """Every member gets the value that `make` gives on member `source`."""
    if group.rank != source:
        return Payload.receive(group, source).open()
    Payload.of(value := make(), copy=False).send(group)
    return value
