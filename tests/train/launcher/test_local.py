"""The launcher of a fixed run, with real processes and signals."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support.interpreters import forked
from tests.train.commands import (
    is_alive,
    linux_only,
    metrics_of,
    running,
    summary_of,
    thinwire,
    wait_until,
)


def listening_addresses(pid):
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(link.readlink().name)
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.slow
@linux_only
def test_workers_stay_on_loopback_hold_their_folder_and_do_not_outlive_a_killed_launcher(tiny, tmp_path):
    arguments = [*tiny, "--steps", 10**6]
    with running(arguments, tmp_path) as (launcher, workers):
        addresses = set().union(*map(listening_addresses, [launcher.pid, *workers]))
        assert addresses and addresses <= {"0100007F", "0" * 24 + "01000000"}
        assert (
            "another run is writing"
            in thinwire(*arguments, "--workers", 1, "--out", tmp_path, status=2).stderr
        )
        launcher.kill()
        wait_until(lambda: not any(map(is_alive, workers)))
    assert summary_of(tmp_path)["steps"] == len(metrics_of(tmp_path))


@pytest.mark.slow
@linux_only
def test_a_terminal_gets_a_live_bar_and_a_killed_worker_ends_the_run(tiny, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    with running([*tiny, "--steps", 10**6], tmp_path, stdout=terminal) as (launcher, workers):
        shown = b""
        while b"waited" not in shown:
            shown += os.read(screen, 4096)
        os.kill(workers[1], signal.SIGKILL)
        assert launcher.wait(60) == 1
        errors = launcher.stderr.read()
    os.close(screen)
    os.close(terminal)
    assert b"/1000000 |" in shown and b"tokens/s" in shown
    assert "worker 1 was killed" in errors and "Traceback" not in errors and not is_alive(workers[0])


ONE_WORKER_ENDS = """
import signal, sys, threading
from thinwire.errors import InputError
from thinwire.train.launcher import LaunchOptions, launch, supervisor

def work(worker):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker.group.share("both are here", None)
    if worker.group.rank == 0:  # stuck and deaf, as inside a collective of NCCL
        threading.Event().wait()
    if sys.argv[1] == "killed":
        signal.raise_signal(signal.SIGKILL)
    raise {"bad input": InputError, "bug": KeyError}[sys.argv[1]]("it ends")

supervisor._SECONDS_TO_REPORT = 0.1
sys.exit(launch(LaunchOptions(workers=2, device="cpu"), sys.argv, work))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [("killed", 1), ("bad input", 2), ("bug", 1)])
@forked()
def test_a_failed_worker_ends_the_run(tmp_path, how, status):
    """A worker that was left behind would hold the pipes open."""
    (script := tmp_path / "script.py").write_text(ONE_WORKER_ENDS)
    done = subprocess.run([sys.executable, script, how], capture_output=True, text=True, timeout=120)
    assert done.returncode == status and ("Traceback" in done.stderr) == (how == "bug"), done.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
@forked()
def test_a_signal_while_the_data_is_prepared_leaves_no_file(tmp_path, name):
    program = f"""
import signal, sys
from thinwire._utils.processes import exit_status
from thinwire.train.launcher import LaunchOptions, launch

def prepare(scratch):
    (scratch / "tokens").touch()
    signal.raise_signal(signal.{name})
    print("went on")

signal.signal(signal.{name}, signal.SIG_DFL)
sys.exit(exit_status(lambda: launch(LaunchOptions(device="cpu"), ["-c", ""], print, prepare)))
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (130, b"") and not list(tmp_path.glob("thinwire-*"))
