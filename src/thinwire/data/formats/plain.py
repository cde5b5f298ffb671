"""Three ways to cut a plain text file into rows of bounded size."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from thinwire.data.files import Location
from thinwire.data.tables.records import MAX_RECORD, too_large
from thinwire.data.tables.templates import Row

MAX_PIECE = 2**16  # characters
_UP_TO_LAST_GAP = re.compile(r".*\S(?=\s)", re.DOTALL)

Cutter = Callable[[Location, TextIO], Iterator[Row]]


def lines(path: Location, text: TextIO, *, keep_linebreaks: bool = True) -> Iterator[Row]:
    pieces = _pieces(text.readline)
    return _one_document(pieces if keep_linebreaks else (piece.replace("\n", " ") for piece in pieces))


def blocks(path: Location, text: TextIO) -> Iterator[Row]:
    return _one_document(_pieces(text.read))


def paragraphs(path: Location, text: TextIO) -> Iterator[Row]:
    held: list[str] = []
    number = size = 0
    while line := text.readline(MAX_RECORD + 1):
        number += 1
        if line.strip():
            held.append(line)
            size += len(line)
            if size > MAX_RECORD:
                raise too_large(
                    f"{path}, line {number - len(held) + 1}", "put blank lines between paragraphs"
                )
        elif held:
            yield {"text": "".join(held).removesuffix("\n")}
            held, size = [], 0
    if held:
        yield {"text": "".join(held).removesuffix("\n")}


def _pieces(read: Callable[[int], str]) -> Iterator[str]:
    """What does not fit is cut at the end of a word, where tokenizers cut too."""
    rest = ""
    while piece := rest + read(MAX_PIECE - len(rest)):
        is_line = piece.find("\n") == len(piece) - 1
        fitting = _UP_TO_LAST_GAP.match(piece) if len(piece) == MAX_PIECE and not is_line else None
        end = fitting.end() if fitting else len(piece)
        yield piece[:end]
        rest = piece[end:]


def _one_document(pieces: Iterable[str]) -> Iterator[Row]:
    previous = None
    for piece in pieces:
        if previous is not None:
            yield {"text": previous, "ends_document": False}
        previous = piece
    if previous is not None:
        yield {"text": previous, "ends_document": True}
