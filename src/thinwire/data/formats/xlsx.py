"""Excel workbooks, a row at a time, through openpyxl."""

import datetime
import decimal
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from thinwire.data.files import Location, NoTextError, Notify
from thinwire.data.formats import grids
from thinwire.data.tables.records import TableRecord
from thinwire.data.tables.shapes import Shapes
from thinwire.errors import InputError

MAX_WORKBOOK = 2**29  # bytes, unpacked. Its texts are one table, which has to be in memory.
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")  # number formats such as 000, 0.00 and 0%
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError)


def read_xlsx(path: Location, file: IO[bytes], shapes: Shapes, notify: Notify) -> Iterator[TableRecord]:
    try:
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK:
            raise InputError(f"{path} unpacks to over the limit of {MAX_WORKBOOK >> 20} MiB: save it as CSV")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles that saving would lose
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        yield from _the_table(path, book.worksheets, shapes, notify)
    except InputError:
        raise
    except _DAMAGE as error:
        raise NoTextError(f"{path} is not an .xlsx workbook, or has a password ({error})") from error


def _the_table(path: Location, sheets: list[Any], shapes: Shapes, notify: Notify) -> Iterator[TableRecord]:
    found, mismatches = {}, {}
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs state a wrong size, and rows past it would be lost
        place, rows = f"{path}, sheet {sheet.title!r}", (list(map(_shown, row)) for row in sheet.rows)
        head = list(itertools.islice(rows, grids.MAX_HEADER_LINE))
        if not any(map(grids.width, head)):
            continue
        try:
            header = grids.find_header(place, "row", head, shapes, notify)
        except NoTextError as error:
            mismatches[sheet.title] = error
        else:
            body = enumerate(itertools.chain(head[header + 1 :], rows), header + 2)
            found[sheet.title] = place, head[header], body
    if not found:
        raise next(iter(mismatches.values()), NoTextError(f"{path} is empty"))
    if len(found) > 1:
        first, second, *_ = found
        raise InputError(
            f"{path}: the sheets {first!r} and {second!r} both hold records: save each as a file of its own"
        )
    if mismatches:
        notify(f"{path}: passed over sheets without usable columns: {', '.join(map(repr, mismatches))}")
    [(place, names, body)] = found.values()
    return grids.records(names, ((f"{place}, row {number}", row) for number, row in body))


def _shown(cell: Any) -> str:
    """Excel stores 007 and 1.10 as numbers, whose zeros are in the cell's format."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    text = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel's precision
    if not (digits := _FIXED_DIGITS.fullmatch(cell.number_format)):
        return text
    whole, places, percent = digits.groups("")
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        text = format(decimal.Decimal(text), f".{len(places)}{percent or 'f'}")
    return text.zfill(len(text) - len(re.split(r"[.%]", text.lstrip("-"))[0]) + len(whole))
