"""Compressed files and zip archives, and the limit on how far they may expand."""

import bz2
import contextlib
import gzip
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any

from thinwire.data.files import CHUNK, DataFile, Location
from thinwire.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
# Text shrinks 3 to 10 times. A file is refused if it passes both of these.
MAX_RATIO, MAX_EXPANDED = 200, 2**29
# By signature, since browsers unpack a download and keep its name.
_FORMATS: dict[bytes, tuple[str, Callable[[IO[bytes]], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"BZh": ("bzip2", bz2.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
    b"\x28\xb5\x2f\xfd": ("Zstandard", zstd.open),
}
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)


@contextlib.contextmanager
def open_bytes(path: Location) -> Iterator[IO[bytes]]:
    """The file's content, unpacked as it is read."""
    with path.open("rb") as packed:
        start = packed.read(6)
        packed.seek(0)
        signature = next(filter(start.startswith, _FORMATS), None)
        if signature is None:
            yield packed
            return
        name, unpack = _FORMATS[signature]
        try:
            with unpack(packed) as file:
                _refuse_bomb(path, packed, file)
                yield file
        except (*_DAMAGE, OSError) as error:
            if not isinstance(error, _DAMAGE) and (type(error) is not OSError or error.errno):
                raise  # the disk or the network: bz2 reports damage as a bare OSError
            raise InputError(f"{path} is a damaged {name} file: {error}") from error


def _refuse_bomb(path: Location, packed: IO[bytes], file: IO[bytes]) -> None:
    """Reads on only while the ratio is past the limit, so an ordinary file costs one chunk of its bytes."""
    with contextlib.suppress(*_DAMAGE):  # the reader reports it, unless it meets another fault first
        while packed.tell() < CHUNK + file.tell() / MAX_RATIO and file.read(CHUNK):
            _check_expansion(path, packed.tell(), file.tell())
    file.seek(0)


def _check_expansion(path: Location, packed: int, expanded: int) -> None:
    if expanded > max(MAX_EXPANDED, packed * MAX_RATIO):
        raise InputError(
            f"{path} expands to over {MAX_EXPANDED // 2**20} MiB and {MAX_RATIO} times its size, which is "
            "the limit: if it is really text, unpack it first"
        )


@contextlib.contextmanager
def open_archive(path: Location) -> Iterator[list[DataFile]]:
    """The files of a zip archive, as those of a folder."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            archive.filename = str(path)  # the members' names in messages begin with it
            members = sorted(filter(_is_visible, archive.infolist()), key=lambda member: member.filename)
            _check_expansion(path, sum(m.compress_size for m in members), sum(m.file_size for m in members))
            if any(member.flag_bits & 1 for member in members):
                raise InputError(f"{path} is protected by a password: unpack it first")
            if not members:
                raise InputError(f"there are no files in {path}")
            yield [DataFile(zipfile.Path(archive, member.filename), named=False) for member in members]
    except (zipfile.BadZipFile, NotImplementedError, *_DAMAGE) as error:
        raise InputError(f"{path} cannot be read as a zip archive: {error}") from error


def _is_visible(member: zipfile.ZipInfo) -> bool:
    parts = PurePosixPath(member.filename).parts
    return not member.is_dir() and not any(part.startswith((".", "__MACOSX")) for part in parts)
