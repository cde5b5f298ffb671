"""Runs the `thinwire` command as a user does, and reads what it leaves."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tests.support.command import train
from tests.support.interpreters import forked, is_server
from thinwire.train.lm.job import LanguageModelJob

THINWIRE = [sys.executable, "-m", "thinwire"]
SIZES = ["--layers", "1", "--width", "32", "--context", "16"]
TINY = [*SIZES, "--lr", "0.003", "--optimizer", "vote"]  # a later --optimizer wins
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def thinwire(*arguments, status=0, new_interpreters=False):
    with contextlib.nullcontext() if new_interpreters else forked():
        done = subprocess.run([*THINWIRE, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


class Command:
    """A running `thinwire`, whose two outputs go to one file."""

    def __init__(self, log, arguments, environment):
        self._log, self.seen = log, set()
        with log.open("w") as file, forked():
            self.process = subprocess.Popen(
                [*THINWIRE, *map(str, arguments)],
                stdout=file,
                stderr=file,
                env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
            )

    @property
    def output(self):
        return self._log.read_text()

    def workers(self):
        pids = workers_of(self.process)
        self.seen.update(pids)
        return pids

    def says(self, pattern):
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.output))
        found = re.search(pattern, self.output)
        assert found, self.output
        return found

    def ends_with(self, status):
        assert self.process.wait(90) == status, self.output
        assert "Traceback" not in self.output and not any(map(is_alive, self.seen))
        return self.output

    def invitation(self, command):
        """The words and the variables of the line that it has printed for that command."""
        *assignments, _, words = self.says(rf"(?m)^  (\S+ )?(thinwire) ({command} --join .*)\n").groups("")
        return shlex.split(words), dict(word.strip().split("=") for word in assignments if word)


def wait_for_steps(out, more=3):
    def count():
        return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0

    target = count() + more
    wait_until(lambda: count() >= target)


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


def metrics_of(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def running(arguments, out, **streams):
    """Yields a launcher that has taken some steps, and its workers' ids."""
    streams = streams or {"stdout": subprocess.DEVNULL}
    command = [*THINWIRE, *map(str, arguments), "--workers", "2", "--out", out]
    with forked():
        launcher = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, start_new_session=True, **streams
        )
    with launcher:
        try:
            wait_until(
                lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size > 999
            )
            yield launcher, workers_of(launcher)
        finally:
            launcher.kill()


def workers_of(launcher):
    """Their ids, by rank. The kernel lists children in no promised order."""
    children = [child for child in psutil.Process(launcher.pid).children() if not is_server(child)]
    return [child.pid for child in sorted(children, key=lambda child: int(child.environ()["LOCAL_RANK"]))]


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


@contextlib.contextmanager
def signal_in_step(job_class, step):
    """The last worker, and no other, gets SIGTERM in the middle of that step."""
    backward = job_class.backward

    def signalled_backward(job):
        if (job.totals.step + 1, job.group.rank + 1) == (step, job.group.size):
            signal.raise_signal(signal.SIGTERM)
        return backward(job)

    with mock.patch.object(job_class, "backward", signalled_backward):
        yield


def train_until_signal(folder, words):
    with signal_in_step(LanguageModelJob, 3):
        return train(folder, words)[0]
