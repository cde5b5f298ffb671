"""A checkpoint on disk. Each save makes a new snapshot folder, which counts once it has a manifest.

While a snapshot is being written or removed, it holds a file named "unfinished". One rename turns that file
into the manifest, or back. So a snapshot with neither is not of our making: it is an unfinished copy.
"""

import contextlib
import json
import logging
import re
import shutil
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from thinwire._utils import system
from thinwire.checkpoint import durable
from thinwire.checkpoint.durable import Checksum
from thinwire.errors import warn

logger = logging.getLogger(__name__)

FORMAT = "thinwire checkpoint"
FORMAT_VERSION = 2  # 1 has no lineage and no sharded tensors
MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
SHARED_FILE = "shared.safetensors"
INDEX_FILE = "blocks.json"
_SNAPSHOT = re.compile(r"snapshot-(\d{6,})-[0-9a-f]{8}")


class Sharded(TypedDict):
    index: Checksum
    bytes: list[int]  # of each rank's file of blocks, whose checksums are in the index


@dataclass(frozen=True)
class Manifest:
    step: int | None
    shared: dict[str, Checksum]  # by file name
    workers: list[Checksum | None]  # by rank, wherever they were written. None if its disk failed
    written_here: list[int]  # the ranks that shared this folder
    lineage: dict[str, Any] | None = None  # of an elastic group
    sharded: Sharded | None = None

    def write(self, snapshot: Path) -> None:
        """It counts only after `commit`."""
        text = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **asdict(self)}, indent=1)
        (snapshot / UNFINISHED).write_text(text)
        durable.flush(snapshot / UNFINISHED)
        durable.write_checksums(snapshot, {MANIFEST: durable.checksum(snapshot / UNFINISHED)})

    @classmethod
    def read(cls, snapshot: Path) -> "Manifest":
        path = snapshot / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            is_ours, version = fields.pop("format") == FORMAT, fields.pop("version")
            if is_ours and version in range(1, FORMAT_VERSION + 1):
                manifest = cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            is_ours = False
        if not is_ours:
            raise ValueError(f"{path} is damaged, or is not the manifest of a thinwire checkpoint")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"{path} has format version {version}, above {FORMAT_VERSION}: upgrade thinwire")
        durable.verify_checksums(snapshot)
        return manifest

    def ranks_in(self, snapshot: Path) -> list[int]:
        """Those whose files belong in this folder, and any whose files were copied in."""
        return [
            rank
            for rank, checksum in enumerate(self.workers)
            if checksum and (rank in self.written_here or (snapshot / worker_file(rank)).exists())
        ]


def worker_file(rank: int) -> str:
    return f"worker-{rank:05d}.safetensors"


def blocks_file(rank: int) -> str:
    return f"blocks-{rank:05d}.safetensors"


def snapshots(folder: Path) -> list[Path]:
    """Oldest first, complete or not."""
    paths = folder.iterdir() if folder.is_dir() else ()  # glob() would take an unreadable one for empty
    found = [path for path in paths if _SNAPSHOT.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=lambda path: (serial_of(path), path.name))


def serial_of(snapshot: Path) -> int:
    """0 for one that was copied out under another name."""
    return int(found[1]) if (found := _SNAPSHOT.fullmatch(snapshot.name)) else 0


def next_serial(folder: Path) -> int:
    return max(map(serial_of, snapshots(folder)), default=0) + 1


def new_snapshot_name(serial: int) -> str:
    """The random part keeps two runs' folders on two hosts from passing as one checkpoint."""
    return f"snapshot-{serial:06d}-{uuid.uuid4().hex[:8]}"


def is_snapshot(path: Path) -> bool:
    """By its content, since a user may have copied one out under another name."""
    return is_complete(path) and any(path.glob("worker-*.safetensors"))


def is_complete(snapshot: Path) -> bool:
    return (snapshot / MANIFEST).is_file()


def was_killed(snapshot: Path) -> bool:
    """For one with no manifest. Before there was a file to mark it, a save left its temporary files."""
    try:
        paths = list(snapshot.iterdir())
    except FileNotFoundError:  # another worker has just removed it
        return True
    return not paths or any(path.name == UNFINISHED or durable.is_temporary(path) for path in paths)


def debris(folder: Path) -> list[Path]:
    """The snapshots in which a save or a removal was killed."""
    return [snapshot for snapshot in snapshots(folder) if not is_complete(snapshot) and was_killed(snapshot)]


def unfinished_copies(path: Path) -> list[Path]:
    """The other snapshots with no manifest, which are never removed. `path` itself may be one."""
    is_one = (path / SHARED_FILE).exists() or any(path.glob("worker-[0-9]*.safetensors"))
    harmless = debris(path)
    return [s for s in ([path] if is_one else snapshots(path)) if not is_complete(s) and s not in harmless]


def has_saved_state(path: Path) -> bool:
    """Whether `load` would find anything there, whole or not."""
    return is_snapshot(path) or any(map(is_complete, snapshots(path))) or bool(unfinished_copies(path))


def begin(snapshot: Path) -> None:
    snapshot.mkdir(parents=True, exist_ok=True)
    (snapshot / UNFINISHED).open("a").close()


def commit(snapshot: Path) -> None:
    system.despite_readers((snapshot / UNFINISHED).replace, snapshot / MANIFEST)
    durable.flush(snapshot)
    durable.flush(snapshot.parent)


def remove(snapshot: Path) -> None:
    """Half a removal is debris. Several workers may be at it at once."""
    if snapshot.is_symlink():
        snapshot.unlink(missing_ok=True)
        return
    with contextlib.suppress(FileNotFoundError):
        (snapshot / MANIFEST).replace(snapshot / UNFINISHED)
    with contextlib.suppress(FileNotFoundError):
        # Whatever shows it to be debris goes last.
        for path in sorted(snapshot.iterdir(), key=lambda p: p.name == UNFINISHED or durable.is_temporary(p)):
            if not path.is_dir():
                path.unlink(missing_ok=True)
    shutil.rmtree(snapshot, ignore_errors=True)


def prune(newest: Path, keep: int) -> None:
    """Removes debris, and the complete snapshots before the last `keep`."""

    def old(paths: list[Path]) -> list[Path]:
        """A worker that was frozen here for long must spare what the others have begun since."""
        return [path for path in paths if serial_of(path) <= serial_of(newest)]

    try:
        complete = list(filter(is_complete, old(snapshots(newest.parent))))
        for snapshot in (*old(debris(newest.parent)), *complete[:-keep]):
            remove(snapshot)
        for copy in old(unfinished_copies(newest.parent)):
            logger.warning("%s has no %s, and is left for you to finish or remove", copy, MANIFEST)
    except OSError as error:
        warn(f"the checkpoint was saved, but an old one could not be removed: {error}")
