"""One pass over files of any format, giving a task's rows and an account of what was left out."""

import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from thinwire.data.files import DataFile, Location, NoTextError, Notify
from thinwire.data.formats.compression import open_archive
from thinwire.data.formats.detection import ENCODING_SCAN, open_content, table_format
from thinwire.data.formats.plain import Cutter
from thinwire.data.tables.records import MAX_RECORD, TableRecord, too_large
from thinwire.data.tables.shapes import Shape, Shapes
from thinwire.data.tables.templates import CellError, EmptyCellError, Row, make_row
from thinwire.errors import InputError, warn

MAX_SHAPELESS = 100  # records at the start of a file
_DOCUMENTATION = re.compile(
    r"(^|[._-])(readme|licen[cs]e|copying|notice|changelog|citation|authors)([._-]|$)", re.I
)

T = TypeVar("T")


def row_size(row: Row) -> int:
    return sum(
        len(part) if isinstance(part, str) else sum(len(turn["content"]) for turn in part)
        for part in row.values()
        if not isinstance(part, bool)
    )


def batches(rows: Iterable[Row], characters: float, most_rows: float = math.inf) -> Iterator[list[Row]]:
    """Each ends once it holds that many characters or rows."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row_size(row)
        if size >= characters or len(batch) == most_rows:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass
class _Omissions:
    notice: str  # with the other fields in braces
    count: int = 0
    total: int = 0
    first: str = ""

    def __str__(self) -> str:
        return "passed over " + self.notice.format_map(vars(self))


class RowReader:
    """With `streaming`, the first omission is told at once, since the end may never be reached."""

    def __init__(
        self,
        shapes: Shapes,
        cut: Cutter,
        *,
        notify: Notify = warn,
        streaming: bool = False,
        plain_scan: int | None = ENCODING_SCAN,
    ) -> None:
        self.shapes, self._cut, self._notify = shapes, cut, notify
        self._streaming, self._plain_scan = streaming, plain_scan
        self._omitted_files = _Omissions("{count} of {total} files, the first because {first}")
        self._omitted_rows = _Omissions("{count} of the rows for an empty cell, the first at {first}")
        self._first: tuple[str, str] | None = None  # the place and kind of the first row

    def read_files(self, files: Sequence[DataFile], name: str) -> Iterator[Row]:
        yield from self._each(files, self._read_file)
        self._finish(name)

    def read_some(self, files: Sequence[DataFile]) -> Iterator[Row]:
        """A part of a stream, which may have no rows."""
        return self._each(files, self._read_file)

    def records_in(self, tables: Sequence[DataFile]) -> Iterator[TableRecord]:
        """For a caller that picks among them, and passes its choice to `read_records`."""
        return self._each(tables, self._read_table)

    def read_records(self, records: Iterable[TableRecord], name: str) -> Iterator[Row]:
        yield from self.convert(records, name)
        self._finish(name)

    def _each(self, files: Sequence[DataFile], read: Callable[[Location], Iterator[T]]) -> Iterator[T]:
        self._omitted_files.total += len(files)
        for file in self.data_among(files):
            try:
                # An archive that merely lies in a folder is likely to have been unpacked there.
                if file.named and file.path.name.lower().endswith(".zip"):
                    with open_archive(file.path) as members:
                        self._omitted_files.total -= 1
                        yield from self._each(members, read)
                else:
                    yield from read(file.path)
            except NoTextError as error:
                if file.named:
                    raise
                self._omit(self._omitted_files, str(error))
            except OSError as error:
                raise InputError(f"{file.path} cannot be read: {error.strerror or error}") from error

    def data_among(self, files: Sequence[DataFile]) -> list[DataFile]:
        """Leaves out what merely lies beside the tables."""
        others = [file for file in files if not table_format(file.path)]
        if not others or len(others) == len(files):
            return list(files)
        takes_plain = self.shapes.task == "text" and not self.shapes.named
        beside = [
            file
            for file in others
            if _DOCUMENTATION.search(file.path.name) or not (file.named or takes_plain)
        ]
        if beside:
            self._notify(f"passed over {_listed(beside)} beside the tables, as not data")
        left_out = set(beside)
        if found := [file for file in others if not file.named and file not in left_out]:
            self._notify(f"reading {_listed(found)} as plain text, together with the tables")
        return [file for file in files if file not in left_out]

    def _read_file(self, path: Location) -> Iterator[Row]:
        with open_content(path, self.shapes, self._notify, self._plain_scan) as content:
            if isinstance(content, io.TextIOWrapper):
                yield from (self._checked(row, str(path)) for row in self._cut(path, content))
            else:
                yield from self.convert(content, str(path))

    def _read_table(self, path: Location) -> Iterator[TableRecord]:
        with open_content(path, self.shapes, self._notify, self._plain_scan) as content:
            if isinstance(content, io.TextIOWrapper):
                raise NoTextError(f"{path} is not a table")
            yield from content

    def convert(self, records: Iterable[TableRecord], name: str) -> Iterator[Row]:
        shape: Shape | None = None
        shapeless: list[str] = []  # JSON records may lack a key, even the first one
        columns: Collection[str] = ()
        mismatch = NoTextError(f"{name} has no records")
        for place, cells in records:
            if cells.keys() != columns:
                columns, shape = cells.keys(), self.shapes.follow(shape, cells)
            if not shape:
                mismatch = mismatch if shapeless else self.shapes.mismatch(place, cells)
                shapeless.append(place)
                if len(shapeless) == MAX_SHAPELESS:
                    break
                continue
            while shapeless:
                self._omit(self._omitted_rows, f"{shapeless.pop(0)}: a column is missing")
            try:
                row = make_row(cells, shape, self.shapes.task)
            except EmptyCellError as error:
                self._omit(self._omitted_rows, f"{place}: {error}")
            except CellError as error:
                raise InputError(f"{place}: {error}") from error
            else:
                if row_size(row) > MAX_RECORD:
                    raise too_large(place)
                yield self._checked(row, place)
        if not shape:
            raise mismatch

    def _checked(self, row: Row, place: str) -> Row:
        """A data set has one set of columns and types."""
        kind = "/".join(row) + (" as messages" if isinstance(row.get("prompt"), list) else "")
        self._first = self._first or (place, kind)
        if kind != self._first[1]:
            raise InputError(
                f"{place} gives {kind}, but {self._first[0]} gives {self._first[1]}: use one shape throughout"
            )
        return row

    def _omit(self, omissions: _Omissions, reason: str) -> None:
        omissions.count += 1
        omissions.first = omissions.first or reason
        if self._streaming and omissions.count == 1:
            self._notify(f"so far, {omissions}")

    def _finish(self, name: str) -> None:
        if self._first is None:
            reason = str(self._omitted_rows) if self._omitted_rows.count else self._omitted_files.first
            raise InputError(f"there is no text in {name}: {reason}")
        for omissions in (self._omitted_files, self._omitted_rows):
            if omissions.count > (1 if self._streaming else 0):
                self._notify(str(omissions))


def _listed(files: Sequence[DataFile]) -> str:
    more = f" and {len(files) - 3} more" if len(files) > 3 else ""
    return ", ".join(str(file.path) for file in files[:3]) + more
