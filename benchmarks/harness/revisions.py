"""Runs a benchmark on the source of another checkout or git revision, beside this one."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import thinwire
from harness.common import paired_ratio

ROOT = Path(__file__).resolve().parents[2]
HEADER = ["what", "ms", "ms of the other", "time over the other's"]
Timers = dict[str, Callable[[], float]]  # each takes a turn, and returns its seconds a step


def add_against(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument("--against", required=required, help="a git revision, or a built checkout's folder")


@contextlib.contextmanager
def checkout(against: str) -> Iterator[Path]:
    """The root of a tree whose kernels are built. A revision is unpacked into a temporary folder."""
    if (folder := Path(against).resolve()).is_dir():
        if not any(folder.glob("src/thinwire/kernels/_native*.so")):
            sys.exit(f"{folder} is no checkout of thinwire with built kernels: run `make install` there")
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        if subprocess.run(
            ["git", "archive", "--output", f"{scratch}/tree.tar", against], cwd=ROOT
        ).returncode:
            sys.exit(f"{against} is neither a folder nor a git revision")
        subprocess.run(["tar", "xf", "tree.tar"], cwd=scratch, check=True)
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=scratch, check=True)
        yield Path(scratch)


def environment(root: Path) -> dict[str, str]:
    """For a process that is to import thinwire from the tree at `root`."""
    return {**os.environ, "PYTHONPATH": str(root / "src")}


def require_source(root: Path) -> None:
    if not Path(thinwire.__file__).is_relative_to(root / "src"):
        raise ImportError(f"thinwire came from {thinwire.__file__}, and not from {root}")


def interleave(other: Path, build: Callable[[int], Timers], rounds: int) -> list[list[str]]:
    """Times this checkout and `other` in turns, and returns rows for `HEADER`.

    Each has a process that imports the running script, and calls `build(0)` here or `build(1)` there.
    Comparing a checkout with itself shows the machine's noise.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for side, root in enumerate((ROOT, other)):
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=_take_turns, args=(theirs, root, build, side), daemon=True))
        with theirs, mock.patch.object(sys, "path", [str(root / "src"), *sys.path]):
            processes[-1].start()
    names, _ = (pipe.recv() for pipe in pipes)
    seconds: dict[str, tuple[list[float], ...]] = {name: ([], []) for name in names}
    for number in range(-2, rounds):
        for name in names:
            for side in (0, 1) if number % 2 else (1, 0):
                pipes[side].send(name)
                taken = pipes[side].recv()
                if number >= 0:
                    seconds[name][side].append(taken)
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
    return [
        [name, *(f"{1e3 * statistics.median(times):.1f}" for times in both), paired_ratio(*both, digits=3)]
        for name, both in seconds.items()
    ]


def _take_turns(pipe: Connection, root: Path, build: Callable[[int], Timers], side: int) -> None:
    require_source(root)
    timers = build(side)
    pipe.send(list(timers))
    for name in iter(pipe.recv, None):
        pipe.send(timers[name]())
