"""Which format a file has, and so which reader opens it."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from thinwire.data.files import CHUNK, Location, NoTextError, Notify, peek
from thinwire.data.formats import compression
from thinwire.data.formats.csv import read_csv, share_of_table_rows
from thinwire.data.formats.decoding import open_text
from thinwire.data.formats.json import read_json
from thinwire.data.formats.parquet import read_parquet
from thinwire.data.tables.records import TableRecord, column_key
from thinwire.data.tables.shapes import Shapes

ENCODING_SCAN = 2**26  # bytes: reading a whole corpus first would stall a stream, and delay a refusal
_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
}
_JSON_START, _JSON_KEY = re.compile(r'\s*(\[\s*)?\{\s*"'), re.compile(r'"([^"]{1,100})"\s*:')


def table_format(path: Location) -> str | None:
    name = Path(path.name.lower())
    return _FORMATS.get(Path(name.stem).suffix if name.suffix in compression.SUFFIXES else name.suffix)


@contextlib.contextmanager
def open_content(
    path: Location, shapes: Shapes, notify: Notify, plain_scan: int | None
) -> Iterator[Iterator[TableRecord] | io.TextIOWrapper]:
    """A table's records, or else the plain text."""
    with compression.open_bytes(path) as file:
        form = "parquet" if file.read(5) == b"PAR1\x15" else table_format(path)
        file.seek(0)
        if form == "parquet":
            yield read_parquet(path, file, shapes)
        elif path.name.lower().endswith(".bin"):  # 16-bit tokens would pass for UTF-16
            raise NoTextError(f"{path} is a binary file, not text: if it is text, name it .txt")
        elif form == "xlsx":
            from thinwire.data.formats.xlsx import read_xlsx  # openpyxl is slow to import

            yield read_xlsx(path, file, shapes, notify)
        else:
            scan = ENCODING_SCAN if form else plain_scan
            # What is scanned of a file on the hub crosses the network twice.
            with open_text(path, file, notify, CHUNK if path.name.startswith("hf://") else scan) as text:
                form = form or _format_of_content(path, text, shapes, notify)
                if form == "json":
                    yield read_json(path, text, shapes)
                else:
                    yield read_csv(path, text, shapes, notify) if form == "csv" else text


def _format_of_content(path: Location, text: TextIO, shapes: Shapes, notify: Notify) -> str | None:
    """Tables are saved as .txt too: Excel's "Unicode Text" is TSV."""
    needs_table = bool(shapes.named) or shapes.task == "preference"
    start = peek(text)
    if _JSON_START.match(start):
        keys = {column_key(key) for key in _JSON_KEY.findall("".join(start.split("\n", 20)[:20]))}
        return "json" if needs_table or shapes.find(keys) else None
    if needs_table:
        return "csv"
    share, first_line = share_of_table_rows(text, shapes), start.partition("\n")[0]
    is_heading = ", " in first_line or "; " in first_line  # programs put no space there
    if share > (0.5 if "\t" in first_line else 0.75) and not is_heading:
        return "csv"
    if share > 0.75 or (share > 0.5 and not is_heading):
        notify(f"{path} is read as plain text: if {first_line[:60]!r} is a table's header, name it .csv")
    return None
