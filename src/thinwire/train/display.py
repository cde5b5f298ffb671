"""Shows a run's progress: a live bar on a terminal, and plain lines elsewhere."""

import sys
import time
from typing import Any

from tqdm import tqdm

from thinwire._utils.console import say
from thinwire.train.job import Job

_SECONDS_BETWEEN_LINES = 5.0


class Progress:
    """With `job.log_every` there is no bar, and a line shows the mean loss and time since the last one."""

    def __init__(self, job: Job) -> None:
        self._job, self._next_line = job, 0.0
        self._unshown: list[tuple[float, float]] = []  # losses and seconds
        self._bar = tqdm(
            total=job.steps,
            initial=job.totals.step - 1,
            file=sys.stdout,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {desc}  {remaining} left",
            dynamic_ncols=True,
            disable=job.log_every is not None or not sys.stdout.isatty(),
        )

    def show(self, row: dict[str, Any], seconds: float) -> None:
        job, step = self._job, row["step"]
        if job.log_every is None:
            is_due, self._unshown = time.monotonic() >= self._next_line, []
        else:
            is_due = step % job.log_every == 0 or not self._next_line
        self._unshown.append((row["loss"], seconds))
        if not self._bar.disable:
            self._bar.set_description_str(job.describe_step(row, seconds), refresh=False)
            self._bar.update(step - self._bar.n)
        elif is_due or step == job.steps or "events" in row:
            loss, seconds = (sum(column) / len(column) for column in zip(*self._unshown, strict=True))
            self._next_line, self._unshown = time.monotonic() + _SECONDS_BETWEEN_LINES, []
            say(f"step {step}/{job.steps}  {job.describe_step(row | {'loss': loss}, seconds)}")
        if "val_loss" in row:
            say(f"step {step}/{job.steps}  validation loss {row['val_loss']:.3f}")

    def close(self) -> None:
        self._bar.close()
