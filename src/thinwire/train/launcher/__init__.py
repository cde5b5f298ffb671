"""Runs a program in workers: local ones that it starts, or those that torchrun has started."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from thinwire.train.launcher.local import run_local_workers
from thinwire.train.launcher.options import LaunchOptions
from thinwire.train.launcher.worker import LAUNCHER_VARIABLE, Ending, Worker, under_torchrun

__all__ = ["Ending", "LaunchOptions", "Worker", "launch", "under_torchrun"]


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
        scratch, address = json.loads(launcher)
        return Worker(options, Path(scratch), address).run(work, lambda _: None)
    with tempfile.TemporaryDirectory(prefix="thinwire-") as scratch:
        if command is None or under_torchrun():
            return Worker(options, Path(scratch), None).run(work, prepare)
        return run_local_workers(options, command, Path(scratch), prepare)
