"""Runs a program in workers: local ones that it starts, or those that torchrun has started."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from thinwire._utils.processes import under_thinwire_run
from thinwire.errors import InputError
from thinwire.train.launcher.local import run_local_workers
from thinwire.train.launcher.meeting import Meeting
from thinwire.train.launcher.options import LaunchOptions
from thinwire.train.launcher.worker import LAUNCHER_VARIABLE, Ending, Worker, under_torchrun

__all__ = ["Ending", "LaunchOptions", "Worker", "has_launcher", "launch", "under_torchrun"]


def has_launcher() -> bool:
    """Before `launch`: whether this process is a local worker that `launch` has started."""
    return LAUNCHER_VARIABLE in os.environ


def launch(
    options: LaunchOptions,
    command: Sequence[str] | None,
    work: Callable[[Worker], Ending],
    prepare: Callable[[Path], None] = lambda scratch: None,
) -> int:
    """Calls `work` in every worker, and returns this process's exit status.

    As under torchrun, each local worker runs the program from its start, and so calls this function too.

    Args:
        command: Python's arguments that start this program. With None, this process is the one local worker.
        prepare: checks the inputs, and writes what `work` needs into a temporary folder, `Worker.scratch`.
            It runs once before any local worker starts, and under torchrun in every worker.
    """
    if launcher := os.environ.pop(LAUNCHER_VARIABLE, None):
        scratch, meeting = json.loads(launcher)
        worker = Worker(options, Path(scratch), has_launcher=True, meeting=meeting and Meeting(**meeting))
        return worker.run(work, lambda _: None)
    if under_thinwire_run():
        raise InputError("this program has a launcher of its own: start it without `thinwire run`")
    with tempfile.TemporaryDirectory(prefix="thinwire-", ignore_cleanup_errors=True) as scratch:
        if command is None or under_torchrun():
            return Worker(options, Path(scratch)).run(work, prepare)
        return run_local_workers(options, command, Path(scratch), prepare)
