"""A checkpoint on disk. Each save makes a new snapshot folder, which counts once it has a manifest."""

import json
import re
import shutil
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from thinwire.checkpoint.durable import Checksum, flush, write_atomically

FORMAT = "thinwire checkpoint"
FORMAT_VERSION = 2  # 1 has no lineage and no sharded tensors
MANIFEST = "manifest.json"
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
    workers: list[Checksum]  # by rank, wherever they were written
    written_here: list[int]  # the ranks that shared this folder
    lineage: dict[str, Any] | None = None  # of an elastic group
    sharded: Sharded | None = None

    def write(self, snapshot: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **asdict(self)}, indent=1)
        write_atomically(snapshot / MANIFEST, lambda path: path.write_text(text))
        flush(snapshot.parent)

    @classmethod
    def read(cls, snapshot: Path) -> "Manifest":
        path = snapshot / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            is_ours, version = fields.pop("format") == FORMAT, fields.pop("version")
            if is_ours and version in range(1, FORMAT_VERSION + 1):
                return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            is_ours = False
        if not is_ours:
            raise ValueError(f"{path} is damaged, or is not the manifest of a thinwire checkpoint")
        raise ValueError(f"{path} has format version {version}, above {FORMAT_VERSION}: upgrade thinwire")


def worker_file(rank: int) -> str:
    return f"worker-{rank:05d}.safetensors"


def blocks_file(rank: int) -> str:
    return f"blocks-{rank:05d}.safetensors"


def snapshots(folder: Path) -> list[Path]:
    """Oldest first, complete or not."""
    found = [path for path in folder.glob("snapshot-*") if _SNAPSHOT.fullmatch(path.name)]
    return sorted(found, key=lambda path: (serial_of(path), path.name))


def serial_of(snapshot: Path) -> int:
    return int(snapshot.name.split("-")[1])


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


def remove(snapshot: Path) -> None:
    (snapshot / MANIFEST).unlink(missing_ok=True)  # first, so that half a removal is not a checkpoint
    shutil.rmtree(snapshot, ignore_errors=True)
