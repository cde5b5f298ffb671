"""Reports a run's metrics to TensorBoard and wandb, each from a thread, so that no step waits for them."""

import importlib.util
import os
import queue
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from thinwire.errors import InputError, first_line, warn
from thinwire.train.metric_names import STEP_TAG

_BACKLOG = 10_000  # steps
_SECONDS_TO_FINISH = 60.0


@dataclass(frozen=True)
class TrackedRun:
    """`id` is the same on all workers, and after a resume."""

    folder: Path
    id: str
    options: dict[str, Any]


class Tracker(Protocol):
    def log(self, step: int, figures: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, run: TrackedRun, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides the steps that a crashed run took after its last checkpoint.
        self._writer = SummaryWriter(run.folder / "tensorboard", purge_step=first_step, flush_secs=10)

    def log(self, step: int, figures: dict[str, float]) -> None:
        for tag, value in figures.items():
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    """wandb's own variables, such as WANDB_MODE and WANDB_PROJECT, choose the rest."""

    def __init__(self, run: TrackedRun, first_step: int) -> None:
        import wandb

        settings: dict[str, Any] = {"console": "off", "quiet": True}
        if "finish_timeout" in wandb.Settings.model_fields:  # or it tries to upload for ever at the exit
            settings["finish_timeout"] = _SECONDS_TO_FINISH / 2
        self._run = wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or run.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or "thinwire",
            name=os.environ.get("WANDB_NAME") or run.folder.resolve().name,
            dir=os.environ.get("WANDB_DIR") or run.folder,
            config=run.options,
            settings=wandb.Settings(**settings),
        )
        # wandb's own step cannot go back, and a run that resumes after a crash does.
        self._run.define_metric(STEP_TAG)
        self._run.define_metric("*", step_metric=STEP_TAG)

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({**figures, STEP_TAG: step})

    def close(self) -> None:
        self._run.finish()


# Each name is also that of its package.
TRACKERS: dict[str, Callable[[TrackedRun, int], Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


def require_installed(names: Iterable[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"--report-to {name} needs its package: pip install {name}, or --report-to none")


class Reporter:
    """Feeds one tracker. If that fails or stalls, the run goes on without it, and with a warning."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._run = name, run
        self._queue = queue.SimpleQueue[tuple[int, int, dict[str, float]] | None]()
        self._problem: str | None = None
        self._has_given_up = False
        self._thread = threading.Thread(target=self._feed, name=f"thinwire-{name}", daemon=True)
        self._thread.start()

    def report(self, step: int, figures: dict[str, float], term: int) -> None:
        """`term` must differ if another worker may have reported since the last call."""
        if self._queue.qsize() >= _BACKLOG:
            self._problem = self._problem or f"it is {_BACKLOG} steps behind"
        if self._problem is None:
            self._queue.put((term, step, figures))
        self._tell_of_problem()

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            self._problem = self._problem or f"it has not finished in {_SECONDS_TO_FINISH:g} s"
        self._tell_of_problem()

    def _tell_of_problem(self) -> None:
        if self._problem is not None and not self._has_given_up:
            self._has_given_up = True
            warn(f"reporting to {self._name} has stopped, and metrics.jsonl goes on: {self._problem}")

    def _feed(self) -> None:
        tracker, open_term = None, None
        try:
            for term, step, figures in iter(self._queue.get, None):
                if tracker is None or term != open_term:
                    if tracker is not None:
                        tracker.close()
                    tracker, open_term = TRACKERS[self._name](self._run, step), term
                tracker.log(step, figures)
            if tracker is not None:
                tracker.close()
        except Exception as error:
            self._problem = first_line(error) or type(error).__name__
