"""CSV and TSV, through `csv`."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from thinwire.data.files import CHUNK, Location, Notify, peek
from thinwire.data.formats import grids
from thinwire.data.tables.records import MAX_RECORD, TableRecord, too_large
from thinwire.data.tables.shapes import Shapes
from thinwire.errors import InputError

_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\x1f"  # a lone column's commas separate nothing, and semicolon locales leave them bare
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)  # Excel's convention
_QUOTE_ADVICE = 'close every quoted cell, and write a quote inside one as ""'


def read_csv(path: Location, text: TextIO, shapes: Shapes, notify: Notify) -> Iterator[TableRecord]:
    head, separators = _read_head(text), _SEPARATORS
    if stated := _SEPARATOR_LINE.fullmatch(head[0]):
        head[0], separators = "", stated[1]
    lines = head[: grids.MAX_HEADER_LINE]
    dialects = [_sniff(line, separators) for line in lines]
    rows = list(map(_split, lines, dialects))
    likeliest = max(range(len(rows)), key=lambda index: grids.familiar(rows[index], shapes))
    if grids.width(rows[likeliest]) > 1 and grids.familiar(rows[likeliest], shapes):
        rows[:likeliest] = [_split(line, dialects[likeliest]) for line in lines[:likeliest]]  # any title
    header = grids.find_header(str(path), "line", rows, shapes, notify)
    names, dialect = rows[header], dialects[header] | _quoting(head[header:], dialects[header])
    for _ in range(header + 1):
        text.readline()
    yield from grids.records(names, _rows(path, text, header + 1, len(names), dialect))


def share_of_table_rows(text: TextIO, shapes: Shapes) -> float:
    """If the first line could be a header, the share of the next rows that have its width. Otherwise 0."""
    head = _read_head(text)
    dialect = _sniff(head[0], _SEPARATORS)
    names = _split(head[0], dialect)
    # Prose may begin "Text, as ...", so it takes two familiar names, or one and a tab.
    if grids.familiar(names, shapes) < (1 if dialect["delimiter"] == "\t" else 2):
        return 0
    rows = csv.reader(head[1:], **dialect, **_quoting(head, dialect))
    fits = [len(row) == len(names) for row in rows if grids.width(row)]
    return sum(fits) / max(len(fits), 1)


def _read_head(text: TextIO) -> list[str]:
    """The lines at the start of the file, which is left unread."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD + 1))
    head = peek(text)
    lines = head.split("\n")
    return lines if len(head) < CHUNK else lines[:-1] or lines


def _sniff(line: str, separators: str) -> dict[str, Any]:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(separators, key=line.count, reverse=True)
    try:
        dialect = sniffer.sniff(line[:1024], separators)
    except csv.Error:
        return {"delimiter": _NO_SEPARATOR}
    return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}


def _split(line: str, dialect: dict[str, Any]) -> list[str]:
    return next(csv.reader([line[: 2**16]], delimiter=dialect["delimiter"], skipinitialspace=True))


def _quoting(lines: list[str], dialect: dict[str, Any]) -> dict[str, Any]:
    """Many programs write TSV with no quoting at all, and then a cell may well begin with a quote."""
    if dialect["delimiter"] == "\t" and len({line.count("\t") for line in lines if line}) == 1:
        try:
            for line in lines:
                list(csv.reader([line], delimiter="\t", strict=True))
        except csv.Error:
            return {"quoting": csv.QUOTE_NONE}
    return {}


def _rows(
    path: Location, text: TextIO, skipped: int, width: int, dialect: dict[str, Any]
) -> Iterator[tuple[str, list[str]]]:
    place, size = f"{path}, line {skipped + 1}", 0

    def lines() -> Iterable[str]:
        nonlocal size
        while line := text.readline(MAX_RECORD + 1 - size):
            size += len(line)
            if size > MAX_RECORD:
                raise too_large(place, "split it, or close its quotes")
            yield line

    reader = csv.reader(lines(), strict=True, **dialect)
    try:
        for row in reader:
            if grids.width(row[width:]):
                raise InputError(
                    f"{place}: {len(row)} cells under a header of {width}: put quotes around a cell that "
                    f"holds {dialect['delimiter']!r}"
                )
            yield place, row
            place, size = f"{path}, line {skipped + reader.line_num + 1}", 0
    except csv.Error as error:
        raise InputError(f"{place}: a quote is unmatched or misplaced: {_QUOTE_ADVICE}") from error
