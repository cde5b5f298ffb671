"""Saving, as a two-phase commit: no worker removes an old snapshot until all have the new one."""

import contextlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire._utils.optimizers import unwrap_optimizer
from thinwire._utils.shards import is_sharded, local
from thinwire._utils.tree import Encoder
from thinwire.checkpoint import durable, state
from thinwire.checkpoint.format import blocks, folder
from thinwire.checkpoint.format.tensor_files import save_file
from thinwire.checkpoint.machine import OTHERS, follow_save, gather_others, machine_of
from thinwire.checkpoint.participants import Participants, run_together
from thinwire.checkpoint.writers import Writers
from thinwire.comm import Group, GroupLike, describe_tensor
from thinwire.errors import CheckpointError, warn
from thinwire.exchange import Activity

logger = logging.getLogger(__name__)


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None,
    *,
    extra: Any = None,
    keep: int = 1,
    group: GroupLike = None,
) -> bool:
    """Adds a snapshot to the checkpoint folder `path`, atomically. Every worker must call it.

    A snapshot holds the model, and each worker's own optimizer state, buffers and random state. Machines
    need not share a disk, since each writes what it needs to resume. Each worker writes only its own part
    of a sharded tensor. Tensors are written one at a time, so there is never a second model in memory.

    In an `ElasticGroup`, a worker whose disk fails warns and keeps its last snapshot, and the others save.
    Where a machine's workers share one vote, the first of them writes for all.

    Args:
        path: a folder, made if need be. Files in it that thinwire did not write are left alone.
        model: bare, sharded, or wrapped by DDP or torch.compile.
        optimizer: any torch optimizer, or None.
        extra: this worker's own tensors, arrays, numbers and strings, nested in lists and dicts.
        keep: how many snapshots stay, this one included.
        group: who saves together, the holders of all shards included. None is the optimizer's group,
            or else the default one.

    Returns:
        Whether this worker's state is in the snapshot. Only in an `ElasticGroup` can it be False.

    Raises:
        ThinwireError: on all workers, if no snapshot was made. The earlier ones are intact. In an elastic
            run it is a `thinwire.checkpoint.DiskError` if no disk could be written: catch that to train on.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = thinwire.Lion(model.parameters())
        >>> save(folder, model, optimizer, extra={"epoch": 3})
        True
        >>> thinwire.load(folder, model, optimizer)
        {'epoch': 3}
    """
    if not isinstance(keep, int) or keep < 1:
        raise ValueError(f"keep must be a whole number from 1 up, not {keep!r}")
    machine = machine_of(optimizer, group)
    if machine.size == 1 and not getattr(unwrap_optimizer(optimizer), "holds_state", True):
        logger.warning("nothing was saved here, since this machine's first worker holds the state")
        return False

    def capture() -> dict[str, Any]:
        if problem := next((theirs for theirs in others if isinstance(theirs, str)), None):
            raise TypeError(problem)
        return state.capture(model, optimizer, extra) | ({OTHERS: others} if others else {})

    def attempt(whole: Group, participants: Participants) -> Writers | None:
        if not whole.is_member:  # its state may be stale, and it would remove the members' snapshots
            return None
        writers = Writers(participants, Path(path), whole.shards if whole.is_elastic else None)
        _Save(writers, model, optimizer, capture).run(keep, whole.lineage)
        return writers

    def save_for_machine() -> bool:
        if (writers := run_together(Activity.SAVE, model, optimizer, group, attempt)) is None:
            logger.warning("nothing was saved here, since this worker is not a member until its next step")
        return writers is not None and writers.conclude()

    with machine.in_step():
        others = gather_others(machine, model, optimizer, extra)
        is_saved = machine.lead(Activity.SAVE, save_for_machine)
        follow_save(machine, optimizer)
    return is_saved


class _Save:
    """One attempt, by members that do not change."""

    def __init__(
        self,
        writers: Writers,
        model: nn.Module,
        optimizer: Optimizer | None,
        capture: Callable[[], dict[str, Any]],
    ) -> None:
        self._model, self._optimizer, self._capture = model, optimizer, capture
        self._writers, self._root, self._rank = writers, writers.root, writers.rank
        self._everyone = range(writers.participants.group.size)
        self._encoder = Encoder(sharded_under=("model/", "optimizer/state/"))
        self._tree: dict[str, Any] = {}
        self._debris: list[Path] = []
        self._written: dict[str, list[str]] = {}  # the tensors in each file, which a second round may reuse

    def run(self, keep: int, lineage: dict[str, Any] | None) -> None:
        writers, tensors = self._writers, self._encoder.tensors
        reports = writers.run(self._prepare)
        index = self._index_of(reports)
        snapshot = self._root / max(reports.values(), key=lambda report: report["serial"])["name"]
        hashes = [report["hashes"] for report in reports.values()]
        plain = [name for name, tensor in tensors.items() if not is_sharded(tensor)]
        own = {name: tensors[name] for name in plain if len({theirs.get(name) for theirs in hashes}) > 1}
        shared = {name: tensors[name] for name in plain if name not in own}
        try:
            checksums = writers.run(lambda: self._write_own(snapshot, own))
            while True:  # what a worker that drops out was to write for its disk falls to another
                count = len(writers.ranks)
                disks = self._write_common(snapshot, reports, shared, checksums, lineage)
                if len(writers.ranks) == count:
                    break
            writers.run(lambda: folder.commit(snapshot) if self._rank in disks else None)
            for first in [first for first in disks if first in writers.problems]:
                for rank in disks[first]:
                    writers.drop(rank, writers.problems[first])
        except CheckpointError:
            # All workers know of this failure. After a lost peer, others may hold only the new snapshot.
            with contextlib.suppress(OSError):
                folder.remove(snapshot)
            raise
        writers.participants.run(lambda: self._tidy(snapshot, disks, keep))
        differing = {*own, *(name for name, entry in index.items() if entry.differs_between_replicas())}
        params = state.replicated_parameters(self._model)
        drifted = [
            name for name, param in params.items() if param.requires_grad and f"model/{name}" in differing
        ]
        if drifted and not state.has_own_weights(self._optimizer):
            warn(f"workers hold different weights, such as {drifted[0]}: each one's own were saved")

    def _prepare(self) -> dict[str, Any]:
        root, captured = self._root, self._capture()
        self._tree = {part: self._encoder.encode(value, part) for part, value in captured.items()}
        if root.is_file():
            raise NotADirectoryError(f"{root} is a file, and a checkpoint is a folder")
        if folder.is_snapshot(root):
            raise ValueError(f"{root} is one snapshot, which never changes: save to {root.parent}")
        # Listed before all have met, so a worker that freezes cannot remove what the others begin later.
        self._debris, serial = folder.debris(root), folder.next_serial(root)
        hashes, held = {}, {}
        for name, tensor in self._encoder.tensors.items():
            if is_sharded(tensor):
                held[name] = blocks.report(name, tensor)
            else:
                hashes[name] = hash_json([describe_tensor(tensor), hash_tensors([tensor])])
        return {"serial": serial, "name": folder.new_snapshot_name(serial), "hashes": hashes, "blocks": held}

    def _index_of(self, reports: dict[int, Any]) -> blocks.Index:
        ranks = self._writers.ranks
        try:
            return blocks.build_index(
                [reports[rank]["blocks"] if rank in ranks else {} for rank in self._everyone]
            )
        except ValueError as error:  # on all workers, since they have the same reports
            raise CheckpointError(str(error)) from None

    def _write_own(self, snapshot: Path, own: dict[str, Tensor]) -> durable.Checksum:
        for stale in self._debris:  # first, since the disk may have room for only one of the two
            with contextlib.suppress(OSError):
                folder.remove(stale)
        folder.begin(snapshot)
        path = snapshot / folder.worker_file(self._rank)
        write_tensors(path, own, {"tree": json.dumps(self._tree)})
        return durable.checksum(path)

    def _write_common(
        self,
        snapshot: Path,
        reports: dict[int, Any],
        shared: dict[str, Tensor],
        checksums: dict[int, durable.Checksum],
        lineage: dict[str, Any] | None,
    ) -> dict[int, list[int]]:
        """Writes all that is stored once on each disk. Returns each disk's workers, by the first of them."""
        ranks, index = list(self._writers.ranks), self._index_of(reports)

        def neighbours() -> list[int]:
            """Whoever's files I can see shares my disk, and the first of us writes what we have in common."""
            return [r for r in ranks if r == self._rank or (snapshot / folder.worker_file(r)).exists()]

        def write_blocks() -> tuple[list[str], int]:
            earlier = {other for other in neighbours() if other < self._rank}
            held = blocks.held_by(index, self._rank)
            names = [name for name, block in held.items() if earlier.isdisjoint(block.held_by)]
            if not names:
                return [], 0
            path = snapshot / folder.blocks_file(self._rank)
            self._write_once(path, {name: local(self._encoder.tensors[name]) for name in names})
            return names, path.stat().st_size

        written = self._writers.run(write_blocks) if index else {}
        if self._writers.ranks != ranks:
            return {}
        stored = {rank: set(names) for rank, (names, _) in written.items()}
        for name, entry in index.items():
            for block in entry.blocks:
                block.stored_by = [holder for holder in block.held_by if name in stored[holder]]

        def write_shared() -> list[int] | None:
            if (here := neighbours())[0] != self._rank:
                return None
            self._write_once(snapshot / folder.SHARED_FILE, shared)
            files = {folder.SHARED_FILE: durable.checksum(snapshot / folder.SHARED_FILE)}
            sizes = [written[rank][1] if rank in written else 0 for rank in self._everyone]
            sharded = (
                folder.Sharded(index=blocks.write_index(snapshot, index), bytes=sizes) if index else None
            )
            step = getattr(unwrap_optimizer(self._optimizer), "steps", None)
            workers = [checksums[rank] if rank in ranks else None for rank in self._everyone]
            step = step if isinstance(step, int) else None
            folder.Manifest(step, files, workers, here, lineage, sharded).write(snapshot)
            return here

        return {first: here for first, here in self._writers.run(write_shared).items() if here}

    def _write_once(self, path: Path, tensors: dict[str, Tensor]) -> None:
        if self._written.get(path.name) != list(tensors):
            write_tensors(path, tensors)
            self._written[path.name] = list(tensors)

    def _tidy(self, snapshot: Path, disks: dict[int, list[int]], keep: int) -> None:
        writers = self._writers
        if self._rank in disks and writers.problems.keys().isdisjoint(disks[self._rank]):
            folder.prune(snapshot, keep)
        elif self._rank in writers.problems:
            with contextlib.suppress(OSError):
                if not folder.is_complete(snapshot):
                    folder.remove(snapshot)
                elif not any(self._rank in here for here in disks.values()):
                    for name in (folder.worker_file(self._rank), folder.blocks_file(self._rank)):
                        (snapshot / name).unlink(missing_ok=True)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    durable.write_atomically(path, lambda temporary: save_file(tensors, temporary, metadata))
