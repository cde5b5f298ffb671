"""Loading. Every worker reads and checks its part before any of them changes anything."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from thinwire._utils.hashing import hash_json
from thinwire._utils.shards import box_of, is_sharded
from thinwire._utils.tree import decode, entries
from thinwire.checkpoint import state
from thinwire.checkpoint.format import blocks, folder
from thinwire.checkpoint.format.reader import SnapshotReader
from thinwire.checkpoint.format.verification import PendingChecksums
from thinwire.checkpoint.loading.choosing import ChosenSnapshot, choose_snapshot
from thinwire.checkpoint.loading.optimizer_state import read_optimizer_state
from thinwire.checkpoint.loading.sending import send_state
from thinwire.checkpoint.machine import OTHERS, machine_of, restore_others
from thinwire.checkpoint.participants import Participants, run_together
from thinwire.comm import Group, GroupLike, describe_workers
from thinwire.errors import warn
from thinwire.exchange import Activity


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None, *, group: GroupLike = None
) -> Any:
    """Restores the newest snapshot that is complete on all workers. Every worker must call it.

    With the workers and the sharding that saved it, each gets back its own state, and training goes on
    bit for bit. Otherwise shards are split anew, each worker takes the mean of the replicas' momenta in
    its folder, and a warning says so. After an elastic run, a worker that lacks the newest snapshot is sent
    another's state.

    Tensors are read one at a time, and checked against their hashes. An optimizer that has already stepped
    holds its old state until the new one is whole. An optimizer or module with loading code or a load
    pre-hook of its own is given all its saved tensors at once, on the host.

    Args:
        path: the folder given to `save`, or one snapshot inside it.
        model: bare, sharded, or wrapped by DDP or torch.compile.
        optimizer: built as the saved one was. None loads only the model.
        group: who loads together. None is the optimizer's group, or else the default one.

    Returns:
        The `extra` that this worker saved.

    Raises:
        FileNotFoundError: no worker has a checkpoint there, nor a part of a copy of one.
        ThinwireError: a file is missing or damaged, or does not fit the model. Nothing was changed.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> saved = thinwire.save(folder, model, None, extra={"epoch": 3})
        >>> load(folder, model, None)
        {'epoch': 3}
    """
    machine = machine_of(optimizer, group)
    saved: dict[str, Any] = {}

    def shard_id() -> int:
        return hash_json({name: box_of(value, name).spans for name, value in _sharded_weights(model).items()})

    def attempt(whole: Group, participants: Participants) -> bool:
        chosen = choose_snapshot(Path(path), participants, shard_id, is_elastic=whole.is_elastic)
        loading = _Load(chosen, model, optimizer, participants, machine.size)
        saved.clear()
        # A joiner's state is about to be replaced by the run's, so it needs no warning.
        saved.update(loading.run(warns=whole.is_member))
        return loading.has_same_workers

    with machine.in_step():
        is_own = machine.lead(
            Activity.LOAD, lambda: run_together(Activity.LOAD, model, optimizer, group, attempt)
        )
        return restore_others(machine, saved, is_own, model, optimizer)


class _Load:
    """One attempt, by members that do not change."""

    def __init__(
        self,
        chosen: ChosenSnapshot,
        model: nn.Module,
        optimizer: Optimizer | None,
        participants: Participants,
        workers_on_machine: int,
    ) -> None:
        self._snapshot, self._donors = chosen
        self._model, self._optimizer, self._participants = model, optimizer, participants
        self._rank, self._size = participants.group.rank, participants.group.size
        self._is_on_disk = self._rank not in self._donors
        self._checksums = PendingChecksums()
        self._saved: dict[str, Any] = {}  # of a sharded tensor, only this worker's block
        self._warning: str | None = None
        self._is_own = False  # whether this worker gets back just what it saved
        self._workers_on_machine, self.has_same_workers = workers_on_machine, False

    def run(self, *, warns: bool) -> dict[str, Any]:
        participants, model, optimizer, saved = self._participants, self._model, self._optimizer, self._saved
        is_resharded = not all(participants.run(self._has_saved_sharding))
        self._checksums.run_after(participants, partial(self._open, is_resharded))
        self._checksums.run_after(participants, self._read)
        if self._donors:
            send_state(participants.group, self._donors, saved, optimizer)
            participants.run(self._check_received)
        # With the others, since a filter may turn the warning into an error.
        participants.run(lambda: warn(self._warning) if warns and self._warning else None)
        participants.run(lambda: state.restore(saved, model, optimizer))
        if optimizer is not None and self._is_own:
            state.restore_random(saved["random"], state.device_of(model, optimizer))
        return saved

    def _has_saved_sharding(self) -> bool:
        if not self._is_on_disk:
            return True
        self._manifest = folder.Manifest.read(self._snapshot)
        self._index = blocks.read_index(self._snapshot, self._manifest)
        return blocks.is_cut_as_saved(self._index, self._rank, state.weights_of(self._model))

    def _open(self, is_resharded: bool) -> None:
        """Decides whose files this worker reads."""
        if not self._is_on_disk:
            return
        manifest, present = self._manifest, self._manifest.ranks_in(self._snapshot)
        # In an elastic run ranks move between hosts, so nobody could give each host its old ones.
        has_moved = manifest.lineage is not None and self._rank not in present
        self._is_own = len(manifest.workers) == self._size and not is_resharded and not has_moved
        ranks = [self._rank] if self._is_own else present if self._optimizer else present[:1]
        self._reader = SnapshotReader(
            self._snapshot, manifest, self._index, ranks, self._checksums, is_own=self._is_own
        )
        self._reader.require_files()
        if self._optimizer is not None and not self._is_own:
            self._warning = self._describe_merge(ranks, is_resharded)

    def _describe_merge(self, ranks: list[int], is_resharded: bool) -> str:
        momentum = f"momentum is {'the mean of ' if len(ranks) > 1 else ''}that of {describe_workers(ranks)}"
        if self._index:
            momentum = "momentum that differed between replicas is the mean of those in this folder"
        if state.has_own_weights(self._optimizer):
            momentum += ", as are the weights and the error feedback of a round in progress"
        return (
            f"{self._snapshot} was saved by {len(self._manifest.workers)} workers and is loaded by "
            f"{self._size}{', with its shards split anew' if is_resharded else ''}: {momentum}, buffers and "
            f"extra are those of worker {ranks[0]}, and random state is not restored"
        )

    def _read(self) -> None:
        if not self._is_on_disk:
            return
        reader, model, optimizer, saved = self._reader, self._model, self._optimizer, self._saved
        tree = reader.tree()
        for part in tree.keys() - {"model", "optimizer"}:
            saved[part] = decode(tree[part], lambda name: reader.read(name).clone())
        state.check_fits({**saved, "model": decode(tree["model"], reader.outline)}, model, optimizer)
        # Once for tied weights. The model makes its own copies.
        now_or_later, copied = (cache(reader.read), cache(reader.read_later)), state.copied_on_load(model)
        nodes, saved["model"] = entries(tree["model"]), {}
        averaged = state.replicated_parameters(model) if state.has_own_weights(optimizer) else {}
        for name, live in state.weights_of(model).items():
            box = box_of(live, name) if is_sharded(live) else None
            read = now_or_later[name in copied]
            saved["model"][name] = decode(nodes[name], partial(read, box=box, mean=name in averaged))
        if optimizer is not None:
            saved["optimizer"] = read_optimizer_state(reader, optimizer)
        before, now = 1 + len(saved.get(OTHERS, ())), self._workers_on_machine
        self.has_same_workers = self._is_own and before == now
        if optimizer is not None and self._is_own and before != now:
            self._warning = (
                f"{self._snapshot} was saved by {before} workers on this machine and is loaded by {now}: "
                "weights and momentum are exact, all take the buffers and extra of the first, and only its "
                "random state is restored"
            )

    def _check_received(self) -> None:
        """The bounds of the blocks were compared when the donor was chosen."""
        if not self._is_on_disk:
            weights = {**self._saved["model"], **_sharded_weights(self._model)}
            state.check_fits({**self._saved, "model": weights}, self._model, self._optimizer)


def _sharded_weights(model: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in state.weights_of(model).items() if is_sharded(value)}
