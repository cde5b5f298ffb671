"""metrics.jsonl, under a leader that may change."""

from collections import deque
from typing import Any

from thinwire.cli.inputs import Inputs
from thinwire.cli.run_folder import RunFolder

_RECENT_ROWS = 16  # each leader that dies in turn can leave one unwritten


class Record:
    """Every worker keeps the last few rows, so that a new leader can write those that the old one did not."""

    def __init__(self, folder: RunFolder, inputs: Inputs) -> None:
        self._folder, self._inputs = folder, inputs
        self.recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_ROWS)
        self._term: int | None = None
        self._written = 0

    def write_up_to(self, step: int, term: int) -> None:
        """For the leader. `term` must differ if another may have led since its last call."""
        if term != self._term:
            self._folder.begin(self._inputs.identity, step, self.recent)
        else:
            for row in self.recent:
                if row["step"] > self._written:
                    self._folder.log(row)
        self._term, self._written = term, step
