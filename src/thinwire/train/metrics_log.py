"""metrics.jsonl, under a leader that may change."""

import time
from collections import deque
from typing import Any

from thinwire.errors import warn
from thinwire.train.inputs import Inputs
from thinwire.train.run_folder import RunFolder

_RECENT_ROWS = 16  # each leader that dies in turn can leave one unwritten
_SECONDS_BETWEEN_TRIES = 10.0  # each copies the whole file


class Record:
    """Every worker keeps the last few rows, so that a new leader can write those that the old one did not."""

    def __init__(self, folder: RunFolder, inputs: Inputs) -> None:
        self._folder, self._inputs = folder, inputs
        self.recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_ROWS)
        self._term: int | None = None
        self._written = 0
        self._refused: dict[int, dict[str, Any]] = {}  # by the disk, so far
        self._next_try = 0.0

    def write_up_to(self, step: int, term: int) -> None:
        """For the leader. `term` must differ if another may have led since its last call."""
        is_new_term, self._term = term != self._term, None  # after a failure, too, the file is written anew
        if is_new_term:
            self._folder.begin(self._inputs.identity, step, [*self._refused.values(), *self.recent])
        else:
            for row in self.recent:
                if row["step"] > self._written:
                    self._folder.log(row)
        self._term, self._written, self._refused = term, step, {}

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
