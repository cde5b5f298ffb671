"""What CSV files and worksheets share: a header, perhaps below a title, and rows of text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from thinwire.data.files import Notify
from thinwire.data.tables.records import TableRecord, cells_of, column_key
from thinwire.data.tables.shapes import Shapes

MAX_HEADER_LINE = 50


def width(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def familiar(names: Sequence[str], shapes: Shapes) -> int:
    """How many of the names make up a shape."""
    return len(shapes.find([column_key(name) for name in names if len(name) < 1000]) or ())


def find_header(table: str, unit: str, rows: Sequence[Sequence[str]], shapes: Shapes, notify: Notify) -> int:
    """The index of the first row that names the most columns of a shape. `unit` is "line" or "row"."""
    widths, counts = list(map(width, rows)), [familiar(row, shapes) for row in rows]
    # Below a row as wide as itself, one familiar word is more likely a value than a name.
    headers = [
        index
        for index, count in enumerate(counts)
        if count > 1 or (count and max(widths[:index], default=0) < max(widths[index], 2))
    ]
    if not headers:
        widest = max(range(len(rows))[:5], key=widths.__getitem__, default=0)
        raise shapes.mismatch(f"{table}, {unit} {widest + 1}", rows[widest] if rows else ())
    header = max(headers, key=counts.__getitem__)
    if any(widths[:header]):
        notify(
            f"{table}: the header is on {unit} {header + 1}, and what is above it is passed over as a title"
        )
    return header


def records(names: Sequence[str], rows: Iterable[tuple[str, list[str]]]) -> Iterator[TableRecord]:
    keys = list(map(column_key, names))
    for place, row in rows:
        # Files that were joined repeat their header. In a lone column it could be a real text.
        is_header = len(row) > 1 and max(map(len, row)) < 100 and list(map(column_key, row)) == keys
        if any(map(str.strip, row)) and not is_header:
            yield TableRecord(place, cells_of(itertools.zip_longest(names, row[: len(names)])))
