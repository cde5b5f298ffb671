"""What the user sees: a live bar on a terminal, and plain lines elsewhere."""

import sys
import time
from typing import Any

from tqdm import tqdm

from thinwire._utils.console import quantity, say

_PLAIN_SECONDS = 5.0


class Progress:
    def __init__(self, step: int, steps: int) -> None:
        self._steps, self._next_line = steps, 0.0
        layout = "{n_fmt}/{total_fmt} |{bar}| {desc}  {remaining} left"
        live = sys.stdout.isatty()
        self._bar = tqdm(
            total=steps,
            initial=step,
            file=sys.stdout,
            bar_format=layout,
            dynamic_ncols=True,
            disable=not live,
        )

    def show(self, row: dict[str, Any]) -> None:
        figures = f"loss {row['loss']:.3f}  {tqdm.format_sizeof(row['tokens_per_second'])} tokens/s"
        figures += f"  sent {quantity(row['bytes_sent'], 'B')}"
        if row["seconds_waited"] is not None:
            figures += f"  waited {row['seconds_waited']:.1f}s"
        if "members" in row:
            figures += f"  members {row['members']}"
        step = f"step {row['step']}/{self._steps}"
        if not self._bar.disable:
            self._bar.set_description_str(figures, refresh=False)
            self._bar.update(row["step"] - self._bar.n)
        elif time.monotonic() >= self._next_line or row["step"] == self._steps or "events" in row:
            self._next_line = time.monotonic() + _PLAIN_SECONDS
            say(f"{step}  {figures}")
        if "val_loss" in row:
            say(f"{step}  validation loss {row['val_loss']:.3f}")

    def close(self) -> None:
        self._bar.close()
