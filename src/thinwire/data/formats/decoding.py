"""Bytes to text, in the encoding that chardet names."""

import codecs
import contextlib
import itertools
import re
from collections.abc import Iterator
from io import TextIOWrapper
from typing import IO, cast

import chardet

from thinwire.data.files import CHUNK, Location, NoTextError, Notify, peek
from thinwire.errors import InputError

_BLOCK, _SAMPLE = 2**16, 2**14  # bytes. chardet weighs only the first 16 KiB that it is given.
_LONG_ASCII = re.compile(rb"(?<=[\x01-\x7f]{32})[\x01-\x7f]+(?=[\x01-\x7f]{32})")
_TERMINAL_CODES = bytes.maketrans(b"\b\x1a\x1b", b"   ")  # to chardet, a coloured log would be binary
_FAULT = "\udc80"  # no valid text has it, whereas text from the web often has U+FFFD
# What Windows, spreadsheets and editors save. Rarer candidates would win some short files from these.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("koi8-r", "gb18030", "big5", "cp932", "euc-jp", "cp949"),
)
# A few accents fit several code pages equally well, and then the commonest is the likeliest.
_WEIGHTS: dict[str | None, float] = {"Windows-1252": 1.1}


@contextlib.contextmanager
def open_text(path: Location, file: IO[bytes], notify: Notify, scan: int | None) -> Iterator[TextIOWrapper]:
    """Every line ending reads as "\\n". The sample is from the first `scan` bytes, or with None from all."""
    sample = _sample(file, scan)
    ranking = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=_SAMPLE, include_encodings=_ENCODINGS
    )
    found = max(ranking, key=lambda guess: guess["confidence"] * _WEIGHTS.get(guess["encoding"], 1))
    if not (name := found["encoding"]):
        raise NoTextError(
            f"{path} is a binary file ({found['mime_type']}), not text: unpack it, or save it as text, CSV, "
            "JSON or .xlsx"
        )
    encoding = "utf-8" if _is_mostly_utf8(sample) and not name.lower().startswith("utf") else name.lower()
    if not encoding.startswith("utf"):
        words = [word for word in sample.decode(encoding, "replace").split() if not word.isascii()]
        notify(
            f"{path} is not UTF-8, so it is read as {name}, as in {' '.join(words[:5])[:60]!r}: if that "
            "is garbled, save all of it as UTF-8"
        )
    file.seek(0)
    with TextIOWrapper(file, encoding) as text:
        try:
            start = peek(text)
            if len(start) < CHUNK and not start.strip():
                raise NoTextError(f"{path} is empty")
            yield text
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}, line {_first_undecodable_line(text)}: not valid {encoding} text "
                f"({error.reason}): save all of it as UTF-8"
            ) from error


def _is_mostly_utf8(sample: bytes) -> bool:
    """ASCII is too. A stray byte must be an error at its line, and not garble the rest as a code page."""
    text = sample.decode("utf-8", "replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def _sample(file: IO[bytes], scan: int | None) -> bytes:
    """Leaves out long runs of ASCII, which would fill the sample and outvote the bytes that tell."""
    sample = b""
    for block in itertools.islice(iter(lambda: file.read(_BLOCK), b""), scan and scan // _BLOCK):
        if not (sample and (sample[-1:] + block).isascii()):
            sample += _LONG_ASCII.sub(b"", block).translate(_TERMINAL_CODES)
        if len(sample) > _SAMPLE:
            break
    return sample


def _first_undecodable_line(text: TextIOWrapper) -> int:
    codecs.register_error(__name__, lambda error: (_FAULT, cast(UnicodeDecodeError, error).end))
    text.seek(0)
    text.reconfigure(errors=__name__)
    line, fault = 1, ""
    while not fault and (chunk := text.read(CHUNK)):
        before, fault, _ = chunk.partition(_FAULT)
        line += before.count("\n")
    return line
