"""Reads any box of a saved tensor, however it was cut when it was saved."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from thinwire._utils.deferred import deferred
from thinwire._utils.shards import Box
from thinwire._utils.tree import decode
from thinwire.checkpoint import durable
from thinwire.checkpoint.format import folder
from thinwire.checkpoint.format.blocks import Index, StoredBlock, hash_block
from thinwire.checkpoint.format.tensor_files import TensorFile
from thinwire.checkpoint.format.verification import PendingChecksums


class _StoredPart(NamedTuple):
    box: Box
    values: Tensor
    workers: int  # its weight in a mean
    get_briefly: Callable[[], Tensor]  # the same values


class SnapshotReader:
    """A snapshot as one worker sees it. Whatever it reads is added to `checks`.

    Args:
        ranks: the saved workers to read. The first gives whatever is not averaged.
        is_own: whether `ranks` is just this worker, with the layout that it had.
    """

    def __init__(
        self,
        snapshot: Path,
        manifest: folder.Manifest,
        index: Index,
        ranks: list[int],
        checks: PendingChecksums,
        *,
        is_own: bool,
    ) -> None:
        self._snapshot, self._manifest, self._index = snapshot, manifest, index
        self.ranks, self._checks, self.is_own = ranks, checks, is_own
        self._files: dict[str, TensorFile] = {}
        self.has_shards = bool(index)

    def require_files(self) -> None:
        """Comes first: the files of whole tensors are checked before they are opened."""
        workers = {folder.worker_file(rank): self._manifest.workers[rank] for rank in self.ranks}
        for rank in self.ranks:
            path = self._snapshot / folder.worker_file(rank)
            if rank not in self._manifest.written_here and not path.exists():
                raise _on_another_host(path)
        for name, checksum in {**self._manifest.shared, **workers}.items():
            assert checksum is not None
            path = self._snapshot / name
            durable.verify_size(path, checksum["bytes"])
            verify = partial(durable.verify, path, checksum)
            self._checks.add(path, checksum["xxh3"], checksum["bytes"], verify)

    def among(self, ranks: list[int]) -> "SnapshotReader":
        """The same snapshot, in which plain tensors are those of just these workers."""
        narrower = copy.copy(self)
        narrower.ranks = ranks
        return narrower

    def tree(self) -> Any:
        """The first worker's encoded state."""
        return self._open(folder.worker_file(self.ranks[0])).tree()

    def holders_of(self, name: str) -> dict[Box | None, list[int]]:
        """Those of `ranks` that held each part of a sharded tensor. None stands for an empty part."""
        held = {rank: block.box for block in self._index[name].blocks for rank in block.held_by}
        holders: dict[Box | None, list[int]] = {}
        for rank in self.ranks:
            holders.setdefault(held.get(rank), []).append(rank)
        return holders

    def was_sharded(self, name: str) -> bool:
        return name in self._index and name not in self._open(folder.worker_file(self.ranks[0])).names

    def outline(self, name: str) -> Tensor:
        """A tensor with the right shape and dtype, at no cost."""
        return self._index[name].outline() if self.was_sharded(name) else self._wholes(name)[0].values

    def read(self, name: str, box: Box | None = None, *, mean: bool = False) -> Tensor:
        """The result may be mapped from a file. With `mean`, floating-point replicas are averaged."""
        pieces, assemble = self._locate(name, box, mean)
        return assemble(pieces)

    def read_later(self, name: str, box: Box | None = None, *, mean: bool = False) -> Tensor:
        """A deferred copy of what `read` gives. Whatever is missing or does not fit raises now."""
        (pieces, assemble), outline = self._locate(name, box, mean), self.outline(name)

        def make() -> Tensor:
            values = assemble([piece._replace(values=piece.get_briefly()) for piece in pieces])
            return values.clone() if len(pieces) == 1 else values

        shape = outline.shape if box is None else box.shape
        return deferred(torch.empty(shape, dtype=outline.dtype, device="meta"), make, device="cpu")

    def _locate(
        self, name: str, box: Box | None, mean: bool
    ) -> tuple[list[_StoredPart], Callable[[list[_StoredPart]], Tensor]]:
        outline = self.outline(name)
        box, mean = box or Box.whole(outline.shape), mean and outline.is_floating_point()
        if not box.numel:
            pieces = []
        elif self.was_sharded(name):
            pieces = self._blocks(name, box, every_replica=mean)
        else:
            pieces = self._wholes(name)[: None if mean else 1]
            if len({piece.box for piece in pieces}) > 1:
                raise ValueError(f"{name} has no mean, since its shape differed between the saved workers")
        return pieces, partial(_assemble, box, outline.dtype, mean)

    def _wholes(self, name: str) -> list[_StoredPart]:
        files = map(self._open, [*map(folder.worker_file, self.ranks), *self._manifest.shared])
        found = [(file.get(name), partial(file.get_briefly, name)) for file in files if name in file.names]
        return [_StoredPart(Box.whole(values.shape), values, 1, again) for values, again in found]

    def _blocks(self, name: str, box: Box, *, every_replica: bool) -> list[_StoredPart]:
        """The blocks on this disk that make up `box`, lowest rank first."""
        pieces: list[_StoredPart] = []
        elsewhere: list[StoredBlock] = []
        for block in self._index[name].blocks:
            if not box.overlap(block.box).numel or (self.is_own and self.ranks[0] not in block.held_by):
                continue
            if not every_replica and any(piece.box == block.box for piece in pieces):
                continue
            if (rank := self._whose_file_has(block)) is None:
                elsewhere.append(block)
            else:
                pieces.append(self._read_block(name, block, rank))
        found = [piece.box for piece in pieces]
        for block in elsewhere:
            if not box.overlap(block.box).is_covered_by(found):
                raise _on_another_host(self._snapshot / folder.blocks_file(block.stored_by[0]))
        if not box.is_covered_by(found):
            raise ValueError(f"{name} was not saved with the placements of its parameter")
        return pieces

    def _whose_file_has(self, block: StoredBlock) -> int | None:
        """A file that belongs in this folder counts even if it is lost, so that the loss is reported."""
        here = [rank for rank in block.stored_by if rank in self._manifest.written_here]
        present = [r for r in (*here, *block.stored_by) if (self._snapshot / folder.blocks_file(r)).exists()]
        return next(iter(present or here), None)

    def _read_block(self, name: str, block: StoredBlock, rank: int) -> _StoredPart:
        assert self._manifest.sharded is not None
        path = self._snapshot / folder.blocks_file(rank)
        if path.name not in self._files:
            durable.verify_size(path, self._manifest.sharded["bytes"][rank])
        try:
            values = (file := self._open(path.name)).get(name)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {name} cannot be read from it") from error
        if (values.shape, values.dtype) != (block.box.shape, self._index[name].outline().dtype):
            raise ValueError(f"{path} is damaged: the shape or dtype of {name} has changed")

        def verify() -> None:
            if hash_block(file.get_briefly(name)) != block.xxh3:
                raise ValueError(f"{path} is damaged: the checksum of {name} has changed since it was saved")

        self._checks.add(path, f"{name} {block.xxh3}", values.nbytes, verify)
        return _StoredPart(block.box, values, len(block.held_by), partial(file.get_briefly, name))

    def _open(self, name: str) -> TensorFile:
        if name not in self._files:
            self._files[name] = TensorFile(self._snapshot / name)
        return self._files[name]


def _assemble(box: Box, dtype: torch.dtype, mean: bool, pieces: list[_StoredPart]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0].values[box.within(pieces[0].box)]
    parts = [(box.overlap(piece.box), piece) for piece in pieces]
    if mean and sum(part.numel for part, _ in parts) > box.numel:
        total = torch.zeros(box.shape, dtype=torch.float64, device="cpu")
        count = torch.zeros_like(total, dtype=torch.float32)
        for part, piece in parts:
            values = piece.values[part.within(piece.box)].double()  # torch promotes no 8-bit float
            total[part.within(box)].add_(values, alpha=piece.workers)
            count[part.within(box)].add_(piece.workers)
        return total.div_(count).to(dtype)
    result = torch.empty(box.shape, dtype=dtype, device="cpu")
    for part, piece in reversed(parts):
        result[part.within(box)] = piece.values[part.within(piece.box)]
    return result


def peek(path: Path) -> dict[str, Any] | None:
    """One worker's `extra`, `optimizer` and so on in the newest snapshot, with all tensors empty.

    It needs no model and verifies nothing. None if there is no snapshot, or one whose fault `load` will name.
    """
    try:
        snapshot = [*filter(folder.is_snapshot, [*folder.snapshots(path), path])][-1]
        tree = TensorFile(min(snapshot.glob("worker-*.safetensors"))).tree()
        return {part: decode(node, lambda _: torch.empty(0, device="cpu")) for part, node in tree.items()}
    except (OSError, ValueError, LookupError, TypeError, SafetensorError):
        return None


def _on_another_host(path: Path) -> ValueError:
    return ValueError(f"{path} is missing: another host wrote it. Give each host its old ranks, or copy it")
