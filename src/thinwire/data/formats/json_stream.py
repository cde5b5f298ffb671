"""JSON documents of any size, through ijson."""

import collections
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

import ijson

from thinwire.data.files import Location
from thinwire.data.formats.compression import open_bytes
from thinwire.data.tables.records import MAX_RECORD, too_large
from thinwire.errors import InputError

_MAX_DEPTH = 200
_PIECE = 2**18  # characters
_OUTLINE_ENTRIES = 1000
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_STRING = r'"(?:[^"\\]++|\\.)*+"'
# (?!) never matches. Without it, early releases of Python 3.11, such as Debian 12's, keep a failed last turn.
_WHOLE_TOKENS = re.compile(rf'(?:[^",]*+(?:,|{_STRING})|(?!))*+')
_NOT_A_NUMBER = re.compile(rf"({_STRING})|NaN|-?Infinity")  # Python writes these, and ijson refuses them
_LAST_COMMA = re.compile(r",(?=\s*\]\s*\Z)")

Events = Iterator[tuple[str, Any]]


class Number(str):
    """A number as it is spelled. It may be a cell, but not a whole record."""


class LargeDocument:
    """Each method opens the file anew, so that columns can be read side by side."""

    def __init__(self, path: Location, encoding: str) -> None:
        self._path, self._encoding = path, encoding
        events = self._events(_MAX_DEPTH)
        first = next(events, ("", None))
        self._is_array = first[0] == "start_array"
        outer = _abridged(first, events) if first[0] == "start_map" else None
        # If the file is one object, that object with everything in it cut short.
        self.outline: dict[str, Any] = outer if outer and not next(events, None) else {}

    def values(self) -> Iterator[Any]:
        depth, prefix = (1, "item") if self._is_array else (0, "")
        yield from ijson.items(ijson.parse(self._events(depth)), prefix)

    def entries(self, name: str | None) -> Iterator[tuple[Any, Any]]:
        events = ijson.parse(self._events(1 if name is None else 2))
        if name is not None and isinstance(self.outline[name], list):
            yield from enumerate(ijson.items(events, f"{name}.item"))
        else:
            yield from ijson.kvitems(events, name or "")

    def _events(self, record_depth: int) -> Events:
        with open_bytes(self._path) as file, io.TextIOWrapper(file, self._encoding) as text:
            feed, depth = _Feed(self._path, text), 0
            try:
                for event, value in ijson.basic_parse(feed, multiple_values=True, allow_comments=True):
                    depth += _NESTING.get(event, 0)
                    if depth <= record_depth:
                        feed.record_size = 0
                    if depth > _MAX_DEPTH:
                        raise InputError(f"{feed.place}: the JSON is nested too deeply")
                    yield event, Number(value) if event == "number" else value
            except ijson.JSONError as error:
                cause = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else str(error)
                cause = " ".join(cause.partition("(right here)")[0].split())
                raise InputError(f"{feed.place}: not valid JSON: {cause}") from None


class _Feed:
    """Gives ijson a line at a time, so that a fault has a place, and stops at a record that is too long."""

    def __init__(self, path: Location, text: TextIO) -> None:
        self._path, self._text = path, text
        self._line, self._held, self._ended_line = 0, "", True
        self.record_size = 0

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        if self.record_size > MAX_RECORD:
            raise too_large(self.place)
        most = max(_PIECE, len(self._held))
        piece = self._text.readline(most)
        self.record_size += len(piece)
        if self._ended_line and piece.startswith("```"):  # a Markdown fence
            piece = "\n"
        self._line, self._ended_line = self._line + self._ended_line, piece.endswith("\n")
        text = self._held + piece
        if len(piece) == most and (whole := _WHOLE_TOKENS.match(text)):
            end = whole.end()
        else:
            text = _LAST_COMMA.sub("", text) if "]" in piece[-8:] else text
            end = -2 if piece.endswith(",\n") else len(text)
        text, self._held = text[:end], text[end:]
        if "NaN" in text or "Infinity" in text:
            text = _NOT_A_NUMBER.sub(lambda match: match[1] or "null", text)
        return text.encode() or b" " * bool(piece)  # nothing would mean the end


def _abridged(first: tuple[str, Any], events: Events) -> Any:
    event, value = first
    if _NESTING.get(event, 0) <= 0:
        return "" if event == "string" else value
    inner = itertools.takewhile(lambda pair: _NESTING.get(pair[0], 0) >= 0, events)
    entries = (
        (pair[1], _abridged(next(events), events)) if event == "start_map" else _abridged(pair, events)
        for pair in inner
    )
    kept = list(itertools.islice(entries, _OUTLINE_ENTRIES))
    collections.deque(entries, maxlen=0)
    return dict(kept) if event == "start_map" else kept
