"""JSON Lines and small documents through `json`, and the records that a document holds."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from thinwire.data.files import CHUNK, Location, peek
from thinwire.data.formats.json_stream import LargeDocument, Number
from thinwire.data.tables.records import MAX_RECORD, TableRecord, cells_of, column_key, too_large
from thinwire.data.tables.shapes import Shapes
from thinwire.errors import InputError

_DECODER = json.JSONDecoder(
    object_pairs_hook=cells_of, parse_int=Number, parse_float=Number, parse_constant=lambda _: None
)
# Comments, Markdown fences and a last item's comma. No string holds a line break, so none is touched.
_PASTED = re.compile(r"^[ \t]*(?://|```).*|,(?=[ \t]*\n\s*[\]}])|,(?= *\] *$)", re.MULTILINE)
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a]+|//.*)*+")

# The keys or indices, and the values, in a member of the outer object. None is that object itself.
Entries = Callable[[str | None], Iterable[tuple[Any, Any]]]


def read_json(path: Location, text: TextIO, shapes: Shapes) -> Iterator[TableRecord]:
    start = peek(text)
    if len(start) < CHUNK:
        yield from _decoded(path, _values(path, start, 1), shapes)
    elif _begins_with_a_whole_value(start):
        yield from _decoded(path, _lines(path, text), shapes)
    else:
        document = LargeDocument(path, text.encoding)
        held = _held_records(path, document.outline, document.entries, shapes) if document.outline else None
        yield from _numbered(str(path), document.values() if held is None else held)


def _begins_with_a_whole_value(start: str) -> bool:
    line, ended, _ = _PASTED.sub("", start).lstrip().partition("\n")
    try:
        return bool(ended and _DECODER.raw_decode(line))
    except (json.JSONDecodeError, RecursionError):
        return False


def _lines(path: Location, text: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise too_large(f"{path}, line {number}")
        yield from _values(path, line, number)


def _values(path: Location, text: str, line: int) -> Iterator[tuple[str, Any]]:
    """Each value in `text`, which begins on `line`, with its place."""
    if not text.startswith("{") or "\n" in text[:-1]:  # spares the lines of a corpus the search
        text = _PASTED.sub("", text)
    start = end = 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += text.count("\n", start, min(error.pos, len(text.rstrip())))
            raise InputError(f"{path}, line {line}: not valid JSON: {_cause(error, start)}") from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: the JSON is nested too deeply") from None
        yield f"{path}, line {line}", value


def _cause(error: json.JSONDecodeError, start: int) -> str:
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    cause = cause.replace("Invalid control character", "a string is unclosed, or holds a bare tab")
    if not error.doc[error.pos :].strip():
        cause = "it ends too early"
    return f"{cause[0].lower()}{cause[1:]}, near {error.doc[max(start, error.pos - 20) : error.pos + 20]!r}"


def _decoded(path: Location, values: Iterator[tuple[str, Any]], shapes: Shapes) -> Iterator[TableRecord]:
    first = list(itertools.islice(values, 1))
    outer = first[0][1] if first else None
    # A plain record is given before the next one is read, whatever is wrong with that.
    if isinstance(outer, dict) and not (shapes.find(outer) and str in map(type, outer.values())):
        first += itertools.islice(values, 1)

        def entries(name: str | None) -> Iterable[tuple[Any, Any]]:
            member = outer if name is None else outer[name]
            return member.items() if isinstance(member, dict) else enumerate(member)

        if len(first) == 1 and (held := _held_records(path, outer, entries, shapes)) is not None:
            yield from _numbered(str(path), held)
            return
    for place, value in itertools.chain(first, values):
        yield from _numbered(place, value) if isinstance(value, list) else [_record(place, value)]


def _held_records(
    path: Location, outer: dict[str, Any], entries: Entries, shapes: Shapes
) -> Iterator[Any] | None:
    """The records in a file's one object, or None if it is itself a record. The names are pandas'."""
    keys = {name: column_key(name) for name in outer}
    arrays = {name: type(value[0]) for name, value in outer.items() if isinstance(value, list) and value}
    if shapes.find(keys.values()):  # "columns" or "list", unless the arrays are a record's chats
        used = [name for name in outer if keys[name] in shapes.columns]
        is_table = all(isinstance(value, dict | list) for value in outer.values())
        return _zipped(path, used, entries) if is_table and dict not in map(arrays.get, used) else None
    if arrays.get("data") is list and "columns" in arrays:  # "split"
        names = [str(name) for _, name in entries("columns")]
        rows = (row for _, row in entries("data"))
        return (cells_of(zip(names, row, strict=False)) if isinstance(row, list) else row for row in rows)
    # "table", or any other wrapper. Beside other members, strings are more likely tags than texts.
    tables = [name for name, kind in arrays.items() if kind is dict or (kind is str and len(outer) == 1)]
    if len(tables) > 1:
        raise InputError(
            f"{path}: both {tables[0]!r} and {tables[1]!r} hold records: save each as a file of its own"
        )
    is_index = all(name.isdigit() for name in outer) or all(
        isinstance(value, dict) and shapes.find(list(map(column_key, value))) for value in outer.values()
    )
    return (value for _, value in entries(tables[0] if tables else None)) if tables or is_index else None


def _zipped(path: Location, names: list[str], entries: Entries) -> Iterator[Any]:
    for row in itertools.zip_longest(*map(entries, names), fillvalue=(None, None)):
        if len({index for index, _ in row}) > 1:
            raise InputError(f"{path}: the columns {', '.join(map(repr, names))} do not list the same rows")
        yield cells_of(zip(names, (value for _, value in row), strict=True))


def _numbered(place: str, values: Iterable[Any]) -> Iterator[TableRecord]:
    for number, value in enumerate(values, 1):
        cells = cells_of(value.items()) if isinstance(value, dict) else value
        yield _record(f"{place}, record {number}", cells)


def _record(place: str, value: Any) -> TableRecord:
    if type(value) is str:
        return TableRecord(place, {"text": value})
    if isinstance(value, dict | None):
        return TableRecord(place, value or {})
    raise InputError(
        f'{place}: a record must be a JSON object, which names its columns as in {{"text": "..."}}, or a '
        "string"
    )
