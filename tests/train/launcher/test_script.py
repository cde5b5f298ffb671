"""`thinwire run`. Scripts that import no torch start in milliseconds."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import thinwire
from tests.train.commands import is_alive, linux_only, wait_until
from thinwire.cli.main import main
from thinwire.errors import InputError
from thinwire.train.launcher import machine, script_worker, supervisor

pytestmark = linux_only

OPENING = """
import json, os, signal, subprocess, sys, time
rank, restarts = (int(os.environ[name]) for name in ("LOCAL_RANK", "THINWIRE_RESTARTS"))
def note(value=None):
    with open(f".{restarts}-{rank}", "w") as file:
        json.dump(value, file)
    os.rename(file.name, file.name[1:] + ".json")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns the exit status, and what the workers noted, by restart and local rank."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("THINWIRE_SECRET", raising=False)
    monkeypatch.setattr(machine, "_FIRST_PAUSE", 0.01)

    def run_script(body, *words):
        Path("job.py").write_text(OPENING + textwrap.dedent(body))
        status = main(["run", *words])
        return status, {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}

    return run_script


@pytest.mark.parametrize("script", [["job.py"], ["-m", "job"]], ids=str)
def test_workers_run_as_under_python_and_have_no_rank(run, tmp_path, monkeypatch, capfd, script):
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.setenv(name, "7")
    body = """note([__name__, sys.argv[1:], sys.path[0], sys.stdin.read(), "torch" in sys.modules,
        [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]])"""
    arguments = ["--workers", "a b", "--hub_token", "hf_private", "--", "-m"]
    seen = ["__main__", arguments, str(tmp_path), "", False, [None, None, "2"]]
    assert run(body, "--workers", "2", *script, *arguments) == (0, {"0-0": seen, "0-1": seen})
    assert capfd.readouterr().out.endswith(f" {' '.join(script)} --workers 'a b' -- -m\n")


def test_after_a_crash_all_start_again_and_nothing_is_left(run, monkeypatch, capfd):
    monkeypatch.setattr(supervisor, "_SECONDS_TO_REPORT", 0.1)
    body = """
        child = subprocess.Popen(["sleep", "600"])
        note([os.getpid(), child.pid, os.environ["THINWIRE_MACHINE"]])
        while restarts < 2 and not (rank and os.path.exists(f"{restarts}-0.json")):
            time.sleep(0.01)
        if restarts == 0:
            signal.raise_signal(signal.SIGKILL)
        assert restarts == 2
    """
    status, notes = run(body, "--workers", "2", "job.py")
    assert (status, len(notes)) == (0, 6)
    stores = {Path(store) for *_, store in notes.values()}
    assert len(stores) == 3 and not any(store.parent.exists() for store in stores)
    wait_until(lambda: not any(is_alive(pid) for *pids, _ in notes.values() for pid in pids))
    errors = capfd.readouterr().err
    assert "in 0.01 s (restart 1 of at most 5)" in errors and "in 0.02 s (restart 2 of" in errors
    assert "AssertionError" in errors and "runpy" not in errors and "script_worker" not in errors


@pytest.mark.parametrize(
    ("ending", "status", "starts"),
    [
        ("sys.exit(7)", 7, 3),
        ("sys.exit(2)", 2, 1),
        ("import no_such_module", 2, 1),
        ("os.environ['RANK']", 2, 1),
        ("from thinwire.errors import MismatchError; raise MismatchError", 2, 1),
        ("signal.raise_signal(signal.SIGTERM)", 130, 1),
    ],
)
def test_only_a_crash_is_restarted_and_not_for_ever(run, ending, status, starts):
    found, notes = run(f"note()\n{ending}", "--max-restarts", "2", "job.py")
    assert (found, len(notes)) == (status, starts)


def test_a_run_that_one_worker_has_finished_is_not_restarted(run, monkeypatch):
    monkeypatch.setattr(supervisor, "_SECONDS_TO_REPORT", 90)
    assert run("note()\nsys.exit(rank)", "--workers", "2", "job.py") == (1, {"0-0": None, "0-1": None})


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_to_the_command_reaches_the_script_as_sigterm(run, name):
    body = f"""
        signal.signal(signal.SIGTERM, lambda *_: (note("saved"), sys.exit(1)))
        os.kill(os.getppid(), signal.{name})
        while True:
            time.sleep(0.01)
    """
    assert run(body, "job.py") == (130, {"0-0": "saved"})


def test_a_worker_that_ignores_the_end_of_its_launcher_is_killed(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nprint(flush=True)\ntime.sleep(600)"
    )
    command = [sys.executable, "-P", script_worker.__file__, "0.1", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True) as worker:
        worker.stdout.readline()
        worker.stdin.close()
        assert worker.wait(90) == -signal.SIGKILL


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run"], "name a script"),
        (["run", "gone.py"], "no such script"),
        (["run", "--workers", "0", os.devnull], "--workers must be"),
        (["run", "--max-restarts", "-1", os.devnull], "--max-restarts must be"),
        (["run", "--join", "127.0.0.1", os.devnull], "is not HOST:PORT"),
        (["witness"], "to be the hub"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line(refused, words, cause):
    assert cause in refused(*words)


def test_a_script_that_makes_no_group_is_pointed_out(run, capfd):
    assert run("note()", "job.py")[0] == 0
    assert "has not called thinwire.ElasticGroup.from_env()" in capfd.readouterr().err


@pytest.mark.parametrize("wraps", [False, True])
def test_an_optimizer_without_a_group_refuses_to_train_alone(monkeypatch, wraps):
    def step(**group):
        weight = torch.nn.Parameter(torch.zeros(8))
        optimizer = torch.optim.SGD([weight], lr=0.1) if wraps else thinwire.Lion([weight], **group)
        if wraps:
            optimizer = thinwire.LocalSGD(optimizer, sync_interval=1, **group)
        weight.grad = torch.ones(8)
        optimizer.step()
        return weight

    monkeypatch.setenv("THINWIRE_RESTARTS", "0")
    assert (step(group=thinwire.SoloGroup()) < 0).all()
    with pytest.raises(InputError, match="would train alone"):
        step()


def test_a_program_with_its_own_launcher_refuses(refused, tmp_path, monkeypatch):
    monkeypatch.setenv("THINWIRE_RESTARTS", "0")
    assert "without `thinwire run`" in refused("train", "--out", tmp_path)
