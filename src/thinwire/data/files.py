"""Finding data files."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Literal, NamedTuple, Protocol, TextIO

from thinwire.errors import InputError, warn

CHUNK = 2**20

Notify = Callable[[str], None]


class NoTextError(InputError):
    """The file is empty, binary, or without usable columns. In a folder, it is passed over with a notice."""


class Location(Protocol):
    """A file on disk, in a zip archive or on the hub. Messages call it by its `str`."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...


class DataFile(NamedTuple):
    path: Location
    named: bool  # by the user, and not merely found in a folder


def peek(text: TextIO) -> str:
    """The first `CHUNK` characters of a file, which is left unread."""
    start = text.read(CHUNK)
    text.seek(0)
    return start


def expand_user(name: str) -> Path:
    """Path.expanduser raises for a name such as "~notes.txt", which may be an ordinary file."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def find_files(patterns: Sequence[str], exclude: Path | None = None) -> list[DataFile]:
    """Expands folders and globs, in a fixed order. Hidden files in folders are not data."""
    files: dict[Path, DataFile] = {}
    for pattern in patterns:
        path = expand_user(pattern)
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not pattern or not matches:
            raise InputError(f"{pattern!r}: no such file or folder")
        if exclude and exclude.resolve() == (path if path.exists() else path.parent).resolve():
            raise InputError(f"{pattern} covers the folder for results, which would then become data")
        if exclude and not path.resolve().is_relative_to(exclude.resolve()):
            matches = [match for match in matches if not match.resolve().is_relative_to(exclude.resolve())]
        for match in matches:
            if match.is_dir():
                for found in _walk(match, exclude):
                    files.setdefault(found.resolve(), DataFile(found, named=False))
            elif match.is_file():
                files.setdefault(match.resolve(), DataFile(match, named=True))
            else:
                raise InputError(f"{match} is not a regular file: save its output to one first")
    if not files:
        raise InputError(f"there are no files in {', '.join(patterns)}")
    return list(files.values())


def _walk(folder: Path, exclude: Path | None) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (exclude and path.resolve() == exclude.resolve()):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path, exclude)
        else:
            warn(f"passed over {path}: it is a link to a folder, or not a regular file")
