"""Runs a benchmark on the source of another checkout or git revision, beside this one."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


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
