"""Writes metrics.jsonl, under a leader that may change and on a disk that may fill up."""

import contextlib
import json
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from thinwire.checkpoint.durable import write_atomically
from thinwire.errors import warn
from thinwire.train.folder import RunFolder, naming_file, without_nan
from thinwire.train.run_record import RunRecord

_RECENT_ROWS = 16  # each leader that dies in turn can leave one unwritten
_SECONDS_BETWEEN_TRIES = 10.0  # each copies the whole file
_TOTALS = ("seconds", "bytes_sent", "seconds_waited")


class MetricsLog:
    """Every worker adds its rows to `recent`, so that a new leader can write those that the old one did not.

    Args:
        record: gives the run's record, which each new leader writes too.
    """

    def __init__(self, folder: RunFolder, record: Callable[[], RunRecord]) -> None:
        self._folder, self._record = folder, record
        self.recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_ROWS)
        self._term: int | None = None
        self._file: TextIO | None = None
        self._last_row: dict[str, Any] = {}
        self._refused: dict[int, dict[str, Any]] = {}  # by the disk, so far
        self._next_try = 0.0

    def write_up_to(self, step: int, term: int) -> None:
        """For the leader. `term` must differ if another may have led since its last call."""
        is_new_term, self._term = term != self._term, None  # after a failure, too, the file is written anew
        try:
            if is_new_term:
                self._folder.write_record(self._record())
            with naming_file(self._folder.metrics):
                if is_new_term:
                    # Into a new file: a leader that was frozen wakes with the old one open.
                    write_atomically(self._folder.metrics, lambda draft: self._rewrite(draft, step))
                    self._file = self._folder.metrics.open("a")
                else:
                    self._append([row for row in self.recent if row["step"] > self._last_row.get("step", 0)])
        except OSError:
            self.close()
            raise
        self._term, self._refused = term, {}

    def try_writing_up_to(self, step: int, term: int) -> None:
        """Rows that the disk refuses are kept, and written once it has room again."""
        try:
            if not self._refused or time.monotonic() >= self._next_try:
                self.write_up_to(step, term)
                return
        except OSError as error:
            if not self._refused:
                warn(f"{error}. The run goes on, and tries again")
            self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
        self._refused |= {row["step"]: row for row in self.recent}

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # for lines that a full disk has refused once already
                self._file.close()
        self._file = self._term = None

    def _rewrite(self, draft: Path, step: int) -> None:
        """Drops the rows after `step`, and adds the rows and figures that the file lacks."""
        rows = self._refused | {row["step"]: row for row in self.recent}
        for number, row in (self._folder.logged_rows() if step else {}).items():
            rows[number] = rows.get(number, {}) | row
        self.close()
        self._file, self._last_row = draft.open("a"), {}
        self._append([rows[number] for number in sorted(rows) if number <= step])
        self.close()  # Windows cannot rename an open file

    def _append(self, rows: list[dict[str, Any]]) -> None:
        assert self._file is not None
        for row in rows:
            # Totals never fall, although the others do not hear what a leader added in its last step.
            self._last_row = row | {
                name: max(row[name], self._last_row[name])
                for name in _TOTALS
                if all(isinstance(either.get(name), int | float) for either in (row, self._last_row))
            }
            self._file.write(json.dumps(without_nan(self._last_row)) + "\n")
        self._file.flush()
