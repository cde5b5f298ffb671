"""Keeps every worker's state beside a checkpoint of Lightning, whose file has only one worker's.

    last.ckpt                 Lightning's own file, which is all that inference needs
    last.ckpt.workers/
      entries/                the file's entries that differ between workers, such as buffers
      optimizer-0/            each worker's optimizer state and random state

Each subfolder is a checkpoint of `thinwire.save`, and the file names its snapshots. Old snapshots go only
once every disk has the new file, so a kill never leaves a file without its snapshots.
"""

import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import CheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.types import _PATH
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire._utils.optimizers import parameters_of
from thinwire._utils.tensors import parts_of
from thinwire._utils.tree import Encoder
from thinwire.checkpoint import folder, load, save
from thinwire.comm import resolve_group, run_on_all
from thinwire.comm.agreement import kept_local
from thinwire.errors import CheckpointError, InputError, warn
from thinwire.optim import LocalSGD
from thinwire.optim.ownership import STORED_IN

_KEY, _SUFFIX = "thinwire", ".workers"
_SAVE, _LOAD = "saving Lightning's checkpoint", "loading Lightning's checkpoint"
_Place = tuple[Any, ...]  # a key of the checkpoint, and perhaps a name in the state dict under it


class WorkerCheckpoints:
    """Every worker calls each method, except `remove`. Hosts need not share a disk."""

    def __init__(self) -> None:
        self._is_writer = False  # whether this worker was the first on its disk, at the last save
        self._removed: list[str] = []  # by the first worker, and not yet on the other disks
        self._path = Path()  # of the file that was read last

    def write(
        self,
        io: CheckpointIO,
        path: _PATH,
        checkpoint: dict[Any, Any],
        modules: Mapping[Any, nn.Module],
        optimizers: Sequence[tuple[Optimizer, dict[str, Any]]],
        *,
        storage_options: Any = None,
        keep: int = 1,
    ) -> None:
        """Writes the snapshots, and then the file on each disk.

        Args:
            modules: by the key of their state dicts in `checkpoint`.
            optimizers: each with the empty dict that stands for it in `checkpoint`.
            keep: how many snapshots stay.
        """
        file = _with_first_workers_name(_SAVE, path)
        self.finish_removals(io)
        parts = [_folder_of(file) / "entries"]
        save(parts[0], nn.Module(), None, extra=_own_entries(checkpoint, modules), keep=sys.maxsize)
        for index, (optimizer, _) in enumerate(optimizers):
            parts.append(_folder_of(file) / f"optimizer-{index}")
            save(parts[-1], _own_weights(optimizer), optimizer, keep=sys.maxsize)
        snapshots: list[Path] = []

        def write_file() -> None:
            snapshots.extend(folder.snapshots(part)[-1] for part in parts)
            notes = [checkpoint.setdefault(_KEY, {}), *(note for _, note in optimizers)]
            for note, snapshot in zip(notes, snapshots, strict=True):
                note[STORED_IN] = snapshot.relative_to(file.parent).as_posix()
            self._is_writer = folder.Manifest.read(snapshots[0]).written_here[0] == resolve_group(None).rank
            if self._is_writer:
                io.save_checkpoint(checkpoint, file, storage_options=storage_options)

        _on_all(_SAVE, write_file)
        for snapshot in snapshots if self._is_writer else ():
            folder.prune(snapshot, keep)

    def read(self, io: CheckpointIO, path: _PATH, *, weights_only: bool | None, resumes: bool) -> Any:
        """Returns the file's content, with this worker's own entries. Only a resume needs the snapshots."""
        if not is_local(path):  # so it is another strategy's file, or one that was published alone
            return io.load_checkpoint(path, weights_only=weights_only)
        file, contents = _with_first_workers_name(_LOAD, path), []

        def read_file() -> tuple[str | None, bool]:
            contents.append(io.load_checkpoint(file, weights_only=weights_only))
            self._path = file.resolve()  # last.ckpt may be a link
            name = _snapshot_in(contents[0].get(_KEY)) if isinstance(contents[0], dict) else None
            return name, name is not None and (self._path.parent / name).is_dir()

        if not any(resolve_group(None).share(_LOAD, file.exists())):
            raise FileNotFoundError(f"there is no checkpoint at {file}")
        names, are_there = zip(*_on_all(_LOAD, read_file), strict=True)
        if len(set(names)) > 1:
            raise CheckpointError(
                f"the hosts' copies of {file} are from different saves. If a save was interrupted, copy the "
                "first host's file to the others, and leave their folders as they are"
            )
        [checkpoint] = contents
        if names[0] is None:
            return checkpoint
        del checkpoint[_KEY]
        if not all(are_there):
            problem = f"{self._path.parent / names[0]} is missing on worker {are_there.index(False)}"
            if resumes:
                raise CheckpointError(f"{problem}: to resume, keep the folder *{_SUFFIX} beside {file}")
            warn(f"{problem}, so all workers take the values of the one that wrote {file}")
            return checkpoint
        for (key, *name), value in load(self._path.parent / names[0], nn.Module(), None):
            if name:
                checkpoint[key][name[0]] = value
            else:
                checkpoint[key] = value
        return checkpoint

    def restore(self, optimizer: Optimizer, saved: Any) -> None:
        """`saved` stands for the optimizer in the file that was read last. Load the model first."""
        if (name := _snapshot_in(saved)) is not None:
            load(self._path.parent / name, _own_weights(optimizer), optimizer)
        else:  # another strategy has saved it, and it may be refused on only some workers
            _on_all(_LOAD, lambda: optimizer.load_state_dict(saved))

    def remove(self, io: CheckpointIO, path: _PATH) -> None:
        """For the first worker. The others may rank checkpoints otherwise, so they must not decide."""
        _remove(io, path)
        self._removed.append(str(path))

    def finish_removals(self, io: CheckpointIO) -> None:
        """Removes on the other disks what the first worker has removed on its own."""
        paths, self._removed = resolve_group(None).share(_SAVE, self._removed)[0], []

        def remove_here() -> None:
            for path in paths if self._is_writer else ():
                _remove(io, path)

        if paths:
            _on_all(_SAVE, remove_here)


def is_local(path: _PATH) -> bool:
    return "file" in get_filesystem(path).protocol


def require_local(path: _PATH) -> None:
    if not is_local(path):
        raise InputError(f"each worker saves its state to a disk, so {path} must be a local or mounted path")


def _with_first_workers_name(topic: str, path: _PATH) -> Path:
    """A file's name may have a metric in it, of which each worker has its own value."""
    require_local(path)
    own = Path(get_filesystem(path)._strip_protocol(path))
    return own.with_name(resolve_group(None).share(topic, own.name)[0])


def _on_all(topic: str, action: Callable[[], Any]) -> list[Any]:
    return run_on_all(resolve_group(None), topic, action, CheckpointError)


def _folder_of(file: Path) -> Path:
    return file.with_name(file.name + _SUFFIX)


def _snapshot_in(note: Any) -> str | None:
    return note.get(STORED_IN) if isinstance(note, dict) else None


def _remove(io: CheckpointIO, path: _PATH) -> None:
    io.remove_checkpoint(path)
    shutil.rmtree(_folder_of(Path(path)), ignore_errors=True)


def _own_weights(optimizer: Optimizer) -> nn.Module:
    """Within a round of local SGD each worker has its own. Under `bits` they are in the optimizer's state."""
    has_own = isinstance(optimizer, LocalSGD) and optimizer.bits is None
    return nn.ParameterList(parameters_of(optimizer) if has_own else ())


def _own_entries(checkpoint: dict[Any, Any], modules: Mapping[Any, nn.Module]) -> list[tuple[_Place, Any]]:
    """Those that differ between workers, such as buffers, a loss scale or a place in the data."""
    entries = dict(_entries(checkpoint, modules))
    everyones = resolve_group(None).share(_SAVE, {repr(at): _hash(value) for at, value in entries.items()})
    hashes = {at: {theirs.get(repr(at), "absent") for theirs in everyones} for at in entries}
    return [(at, value) for at, value in entries.items() if len(hashes[at]) > 1 and None not in hashes[at]]


def _entries(checkpoint: dict[Any, Any], modules: Mapping[Any, nn.Module]) -> Iterator[tuple[_Place, Any]]:
    """All but the trained weights, which are the optimizers' concern."""
    for key, value in checkpoint.items():
        if key not in modules:
            yield (key,), value
            continue
        own, named = kept_local(modules[key]), modules[key].named_parameters(remove_duplicate=False)
        trained = {name for name, param in named if param.requires_grad and id(param) not in own}
        yield from (((key, name), entry) for name, entry in value.items() if name not in trained)


def _hash(value: Any) -> int | None:
    """None for what only pickle could store, which stays in the file alone."""
    encoder = Encoder()
    try:
        tree = encoder.encode(value, "")
    except TypeError:
        return None
    tensors: list[Tensor] = [part for tensor in encoder.tensors.values() for part in parts_of(tensor)]
    return hash_json([tree, hash_tensors(tensors)])
