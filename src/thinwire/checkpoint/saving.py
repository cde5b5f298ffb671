"""Saving, as a two-phase commit: no worker removes an old snapshot until all have the new one."""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.checkpoint import blocks, durable, folder, state
from thinwire.checkpoint.tensors import write_tensors
from thinwire.checkpoint.together import Together, carry_out, meet
from thinwire.comm import GroupLike, describe_tensor
from thinwire.comm.elastic import ElasticGroup
from thinwire.comm.shards import is_sharded, local
from thinwire.errors import CheckpointError, warn
from thinwire.exchange import Intent
from thinwire.hashing import hash_json, hash_tensors
from thinwire.tree import Encoder

logger = logging.getLogger(__name__)


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None,
    *,
    extra: Any = None,
    keep: int = 1,
    group: GroupLike = None,
) -> None:
    """Adds a snapshot to the checkpoint folder `path`, atomically. Every worker must call it.

    It holds the model, and each worker's own optimizer state, buffers and random state. Hosts need
    not share a disk: each then writes what it needs to resume. Of a sharded tensor, each worker
    writes only its own block.

    Args:
        path: a folder, made if need be. Files in it that thinwire did not write are left alone.
        model: bare, sharded, or wrapped by DDP or torch.compile.
        optimizer: any torch optimizer, or None.
        extra: this worker's own tensors, arrays, numbers and strings, nested in lists and dicts.
        keep: how many snapshots stay, this one included.
        group: who saves together, the holders of all shards included. None is the optimizer's group,
            or else the default one.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = thinwire.Lion(model.parameters())
        >>> save(folder, model, optimizer, extra={"epoch": 3})
        >>> thinwire.load(folder, model, optimizer)
        {'epoch': 3}
    """
    if not isinstance(keep, int) or keep < 1:
        raise ValueError(f"keep must be a whole number from 1 up, not {keep!r}")
    members = meet(model, optimizer, group, Intent.SAVE)

    def write(together: Together) -> None:
        if members.is_member:
            lineage = members.lineage if isinstance(members, ElasticGroup) else None
            _save(Path(path), model, optimizer, extra, keep, lineage, together)
        else:  # its state may be stale, and it would remove the members' snapshots
            logger.warning("nothing was saved here, since this worker is not a member until its next step")

    carry_out(members, Intent.SAVE, write)


def _save(
    root: Path,
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Any,
    keep: int,
    lineage: dict[str, Any] | None,
    together: Together,
) -> None:
    rank, size = together.group.rank, together.group.size
    encoder, tree = Encoder(sharded_under=("model/", "optimizer/state/")), {}

    def prepare() -> dict[str, Any]:
        captured = state.capture(model, optimizer, extra)
        tree.update({part: encoder.encode(value, part) for part, value in captured.items()})
        if root.is_file():
            raise ValueError(f"{root} is a file, and a checkpoint is a folder")
        if folder.is_snapshot(root):
            raise ValueError(f"{root} is one snapshot, which never changes: save to {root.parent}")
        serial = folder.next_serial(root)
        hashes, held = {}, {}
        for name, tensor in encoder.tensors.items():
            if is_sharded(tensor):
                held[name] = blocks.report(name, tensor)
            else:
                hashes[name] = hash_json([describe_tensor(tensor), hash_tensors([tensor])])
        return {"serial": serial, "name": folder.new_snapshot_name(serial), "hashes": hashes, "blocks": held}

    reports = together.run(prepare)
    try:
        index = blocks.build_index([report["blocks"] for report in reports])
    except ValueError as error:  # on all workers, since they have the same reports
        raise CheckpointError(str(error)) from None
    snapshot = root / max(reports, key=lambda report: report["serial"])["name"]
    shared: dict[str, Tensor] = {}
    own: dict[str, Tensor] = {}
    for name in reports[rank]["hashes"]:
        is_shared = len({report["hashes"].get(name) for report in reports}) == 1
        (shared if is_shared else own)[name] = encoder.tensors[name]

    def write_own() -> durable.Checksum:
        snapshot.mkdir(parents=True, exist_ok=True)
        write_tensors(snapshot / folder.worker_file(rank), own, {"tree": json.dumps(tree)})
        return durable.checksum(snapshot / folder.worker_file(rank))

    def commit(checksums: list[durable.Checksum], block_bytes: list[int]) -> bool:
        neighbours = _neighbours(snapshot, size)
        if rank != neighbours[0]:
            return False
        write_tensors(snapshot / folder.SHARED_FILE, shared)
        files = {folder.SHARED_FILE: durable.checksum(snapshot / folder.SHARED_FILE)}
        sharded = (
            folder.Sharded(index=blocks.write_index(snapshot, index), bytes=block_bytes) if index else None
        )
        step = getattr(state.unwrap_optimizer(optimizer), "steps", None)
        step = step if isinstance(step, int) else None
        folder.Manifest(step, files, checksums, neighbours, lineage, sharded).write(snapshot)
        return True

    try:
        checksums = together.run(write_own)
        block_bytes = _write_blocks(snapshot, index, encoder.tensors, together) if index else []
        wrote_manifest = together.run(lambda: commit(checksums, block_bytes))[rank]
    except CheckpointError:
        # All workers know of this failure. After a lost peer, others may hold only the new snapshot.
        with contextlib.suppress(OSError):
            folder.remove(snapshot)
        raise
    together.run(lambda: _prune(snapshot, keep) if wrote_manifest else None)
    differing = {*own, *(name for name, entry in index.items() if entry.differs_between_replicas())}
    drifted = [name for name in state.trained_names(model) if f"model/{name}" in differing]
    if drifted and not state.has_own_weights(optimizer):
        warn(f"workers hold different weights, such as {drifted[0]}: each one's own were saved")


def _neighbours(snapshot: Path, size: int) -> list[int]:
    """Whoever's files I can see shares my disk, and the first of us writes what we have in common."""
    return [rank for rank in range(size) if (snapshot / folder.worker_file(rank)).exists()]


def _write_blocks(
    snapshot: Path, index: blocks.Index, tensors: dict[str, Tensor], together: Together
) -> list[int]:
    """Notes in `index` who stored what, and returns the size of each worker's file, or 0 for none."""
    rank, size = together.group.rank, together.group.size

    def write() -> tuple[list[str], int]:
        earlier = {other for other in _neighbours(snapshot, size) if other < rank}
        names = [name for name, b in blocks.held_by(index, rank).items() if earlier.isdisjoint(b.held_by)]
        if not names:
            return [], 0
        path = snapshot / folder.blocks_file(rank)
        write_tensors(path, {name: local(tensors[name]) for name in names})
        return names, path.stat().st_size

    written = together.run(write)
    stored = [set(names) for names, _ in written]
    for name, entry in index.items():
        for block in entry.blocks:
            block.stored_by = [holder for holder in block.held_by if name in stored[holder]]
    return [nbytes for _, nbytes in written]


def _prune(newest: Path, keep: int) -> None:
    # A worker that was frozen here for long must spare what the others have begun since.
    snapshots = [
        s for s in folder.snapshots(newest.parent) if folder.serial_of(s) <= folder.serial_of(newest)
    ]
    kept = [snapshot for snapshot in snapshots if folder.is_complete(snapshot)][-keep:]
    for snapshot in snapshots:
        if snapshot not in kept:
            try:
                folder.remove(snapshot)
            except OSError as error:
                warn(f"the checkpoint was saved, but an old one could not be removed: {error}")
