"""What the reader of every table format yields, and what they all share."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from thinwire.errors import InputError

MAX_RECORD = 2**24  # characters
REPEATED = object()  # the value of a column that occurs twice, which is an error only if it is read

Cells = dict[str, Any]


class TableRecord(NamedTuple):
    place: str  # as messages give it: "data.csv, line 7"
    cells: Cells


@functools.lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """The one spelling of " Response J", "response-j" and "RESPONSE_J"."""
    return re.sub(r"[\s-]+", "_", re.sub("[\ufeff\u200b]", "", name).strip().casefold())


def cells_of(pairs: Iterable[tuple[str, Any]]) -> Cells:
    cells: Cells = {}
    for name, value in pairs:
        key = column_key(name)
        cells[key] = REPEATED if key in cells else value
    return cells


def too_large(place: str, remedy: str = "split it") -> InputError:
    return InputError(f"{place}: a record is longer than the limit of {MAX_RECORD:,} characters: {remedy}")


def missing_extra(purpose: str) -> InputError:
    return InputError(f'{purpose} needs packages that are not installed: pip install ".[hf]"')
