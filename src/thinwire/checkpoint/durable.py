"""Files that are whole after a kill or a power cut, and checksums that show when they are not."""

import contextlib
import errno
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypedDict

from filelock import FileLock

from thinwire._utils import system
from thinwire._utils.hashing import hash_file

CHECKSUMS = "checksums.json"
_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{8}")
_DRAFT = re.compile(r"(\.export-[0-9a-z_]{8})(\.lock)?")
_REPLACED = re.compile(r"\.(.+)\.replaced")
# How network, FUSE and FAT file systems say that they lack a call. A failed write is EIO or ENOSPC.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_REFUSED = {*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EBADF, errno.EISDIR}
_NO_LOCK = (OSError, NotImplementedError)


class Checksum(TypedDict):
    bytes: int
    xxh3: str


def flush(path: Path) -> None:
    """Returns when a file's bytes, or a folder's list of names, are on the disk."""
    with _ignoring(_REFUSED if path.is_dir() else _UNSUPPORTED):
        system.flush_to_disk(path)


def flush_tree(folder: Path) -> None:
    """Flushes all that is in `folder`, and its own name."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        flush(path)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """After a crash or a power cut, `path` is either as it was or whole."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        temporary.touch()
        mode = temporary.stat().st_mode
        write(temporary)
        with _ignoring(_REFUSED):
            temporary.chmod(mode)  # safetensors ignores the umask
        flush(temporary)
        system.despite_readers(temporary.replace, path)
    finally:
        with contextlib.suppress(OSError):  # it would hide the cause
            temporary.unlink()
    flush(path.parent)


def is_temporary(path: Path) -> bool:
    """Whether `write_atomically` has made it, and not finished."""
    return _TEMPORARY.fullmatch(path.name) is not None


@contextlib.contextmanager
def draft_in(parent: Path) -> Iterator[Path]:
    """An empty hidden folder that goes when the block ends. Those of killed processes go first."""
    parent.mkdir(parents=True, exist_ok=True)
    for name in {found[1] for path in parent.iterdir() if (found := _DRAFT.fullmatch(path.name))}:
        with contextlib.suppress(*_NO_LOCK), FileLock(parent / f"{name}.lock", timeout=0):  # its owner died
            _remove_draft(parent / name)
    draft = parent / f".export-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*_NO_LOCK):  # where there are no locks, nobody removes a draft
            stack.enter_context(FileLock(f"{draft}.lock", timeout=1))
        stack.callback(_remove_draft, draft)
        draft.mkdir()
        yield draft


def _remove_draft(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(f"{draft}.lock").unlink()


def replace_folder(draft: Path, target: Path) -> None:
    """Flushes `draft` and renames it. An old `target` is removed only afterwards.

    A rename cannot replace a folder, so the old one steps aside first. Whoever reads the parent calls
    `restore_folders`, in case a kill came between the two renames.
    """
    flush_tree(draft)
    aside = target.with_name(f".{target.name}.replaced")
    if target.exists():
        shutil.rmtree(aside, ignore_errors=True)
        system.despite_readers(target.rename, aside)
    system.despite_readers(draft.rename, target)
    flush(target.parent)
    with contextlib.suppress(FileNotFoundError):
        system.despite_readers(aside.rename, draft)  # so that half a removal is never restored
    shutil.rmtree(draft, ignore_errors=True)


def restore_folders(parent: Path) -> None:
    """Puts back any folder that a killed `replace_folder` had moved aside."""
    for aside in parent.glob(".*.replaced"):
        if (found := _REPLACED.fullmatch(aside.name)) and not (parent / found[1]).exists():
            with contextlib.suppress(FileNotFoundError):  # another worker on this disk was first
                aside.rename(parent / found[1])


def checksum(path: Path) -> Checksum:
    return Checksum(bytes=path.stat().st_size, xxh3=hash_file(path))


def verify_size(path: Path, expected: int) -> None:
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    if (size := path.stat().st_size) != expected:
        what = "cut short" if size < expected else "too long"
        raise ValueError(f"{path} is {what}: it has {size} bytes, and was saved with {expected}")


def verify(path: Path, expected: Checksum) -> None:
    verify_size(path, expected["bytes"])
    if hash_file(path) != expected["xxh3"]:
        raise ValueError(f"{path} is damaged: its checksum has changed since it was saved")


def checksums_of(folder: Path, *, skip: Iterable[str] = ()) -> dict[str, Checksum]:
    """Of every file under `folder` by its relative path, but for the files and folders named in `skip`."""
    skipped = {CHECKSUMS, *skip}
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {name.as_posix(): checksum(folder / name) for name in names if name.parts[0] not in skipped}


def write_checksums(folder: Path, checksums: Mapping[str, Checksum]) -> None:
    text = json.dumps(checksums, indent=1)
    write_atomically(folder / CHECKSUMS, lambda path: path.write_text(text))


def verify_checksums(folder: Path) -> bool:
    """Raises ValueError, naming a file that has changed. Returns False if `folder` has no checksums."""
    try:
        fields = json.loads((folder / CHECKSUMS).read_bytes())
        expected = {name: Checksum(bytes=int(c["bytes"]), xxh3=c["xxh3"]) for name, c in fields.items()}
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{folder / CHECKSUMS} is damaged") from None
    for name, saved in expected.items():
        verify(folder / name, saved)
    return True


@contextlib.contextmanager
def _ignoring(codes: set[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise
