"""The index of a snapshot's sharded tensors: their blocks, who held each, and whose file has it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.hashing import hash_tensors
from thinwire._utils.shards import Box, box_of, is_sharded, local
from thinwire._utils.tree import Encoder
from thinwire.checkpoint import durable
from thinwire.checkpoint.format import folder
from thinwire.comm import describe_workers


@dataclass
class StoredBlock:
    box: Box
    xxh3: str
    held_by: list[int] = field(default_factory=list)  # the ranks that had exactly these bits
    stored_by: list[int] = field(default_factory=list)  # the first of them on each disk


@dataclass
class ShardedTensor:
    """Blocks with the same box are from replicas that differ. Empty ones are left out."""

    shape: list[int]
    dtype: str
    blocks: list[StoredBlock]

    def outline(self) -> Tensor:
        return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="meta")

    def differs_between_replicas(self) -> bool:
        return len({block.box for block in self.blocks}) < len(self.blocks)


Index = dict[str, ShardedTensor]


def hash_block(block: Tensor) -> str:
    return f"{hash_tensors([block]):016x}"


def report(name: str, tensor: Tensor) -> list[Any]:
    """What the others need to know of this worker's block, as JSON."""
    box, dtype = box_of(tensor, name), str(tensor.dtype).removeprefix("torch.")
    return [tensor.shape, dtype, box.start, box.stop, hash_block(local(tensor))]


def build_index(reports: list[dict[str, list[Any]]]) -> Index:
    """From each worker's `report` of each of its sharded tensors. Raises unless they add up to wholes."""
    index: Index = {}
    known: dict[tuple[str, Box, str], StoredBlock] = {}
    for rank, theirs in enumerate(reports):
        for name, (shape, dtype, start, stop, xxh3) in theirs.items():
            entry = index.setdefault(name, ShardedTensor(shape, dtype, []))
            if (entry.shape, entry.dtype) != (shape, dtype):
                raise ValueError(
                    f"{name} is {dtype} of shape {tuple(shape)} on worker {rank}, and {entry.dtype} of "
                    f"shape {tuple(entry.shape)} on another"
                )
            if (box := Box(tuple(start), tuple(stop))).numel:
                block = known.setdefault((name, box, xxh3), StoredBlock(box, xxh3))
                if not block.held_by:
                    entry.blocks.append(block)
                block.held_by.append(rank)
    for name, entry in index.items():
        if not Box.whole(entry.shape).is_covered_by(block.box for block in entry.blocks):
            raise ValueError(
                f"the checkpoint would be incomplete: {name} is sharded, and only a part of it is on "
                f"{describe_workers(list(range(len(reports))))} of the group that saves. That group must "
                "include the holders of all shards."
            )
    return index


def held_by(index: Index, rank: int) -> dict[str, StoredBlock]:
    return {name: block for name, entry in index.items() for block in entry.blocks if rank in block.held_by}


def write_index(snapshot: Path, index: Index) -> durable.Checksum:
    def fields(block: StoredBlock) -> dict[str, Any]:
        return {**vars(block.box), "xxh3": block.xxh3, "held_by": block.held_by, "stored_by": block.stored_by}

    entries = {name: {**vars(e), "blocks": list(map(fields, e.blocks))} for name, e in index.items()}
    text = json.dumps(entries, separators=(",", ":"))
    durable.write_atomically(snapshot / folder.INDEX_FILE, lambda path: path.write_text(text))
    return durable.checksum(snapshot / folder.INDEX_FILE)


def read_index(snapshot: Path, manifest: folder.Manifest) -> Index:
    def block(start: list[int], stop: list[int], **fields: Any) -> StoredBlock:
        return StoredBlock(Box(tuple(start), tuple(stop)), **fields)

    if manifest.sharded is None:
        return {}
    durable.verify(snapshot / folder.INDEX_FILE, manifest.sharded["index"])
    return {
        name: ShardedTensor(entry["shape"], entry["dtype"], [block(**fields) for fields in entry["blocks"]])
        for name, entry in json.loads((snapshot / folder.INDEX_FILE).read_bytes()).items()
    }


def is_cut_as_saved(index: Index, rank: int, weights: Mapping[str, Any]) -> bool:
    """Whether this worker holds the same parts of the model as the worker of its rank did."""
    encoder = Encoder(sharded_under=("model/",))  # it names tied tensors as they were named then
    encoder.encode({name: value for name, value in weights.items() if is_sharded(value)}, "model")
    now = {name: (box_of(tensor, name), tensor.numel()) for name, tensor in encoder.tensors.items()}
    held = held_by(index, rank)
    then = {
        name: (held[name].box if name in held else None, Box.whole(entry.shape).numel)
        for name, entry in index.items()
        if name.startswith("model/")
    }
    return _cuts(now) == _cuts(then)


def _cuts(boxes: Mapping[str, tuple[Box | None, int]]) -> dict[str, Box | None]:
    """A block that is the whole is as good as a plain tensor, and all empty blocks are alike."""
    held = {name: (box, box.numel if box else 0, numel) for name, (box, numel) in boxes.items()}
    return {name: box if count else None for name, (box, count, numel) in held.items() if count < numel}
