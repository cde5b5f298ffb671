"""The `thinwire` command, as a user runs it."""

import contextlib
import json
import math
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.ranks import same_bits
from thinwire.cli.main import main
from thinwire.kernels import available_kernels
from thinwire.train.gpt import ByteGPT
from thinwire.train.mesh import process_group
from thinwire.train.notices import Notices
from thinwire.train.options import TrainOptions

THINWIRE = [sys.executable, "-m", "thinwire"]
TINY = ["--layers", "1", "--width", "32", "--context", "16", "--lr", "0.003"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def thinwire(*arguments, status=0):
    done = subprocess.run([*THINWIRE, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail before it starts a worker, and returns its one line."""

    def run(*arguments):
        assert main(list(map(str, arguments))) != 0
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(400)))
    return ["train", *TINY, "--data", str(path)]


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, thinwire(*tiny, "--workers", 2, "--steps", 300, "--out", out)


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


def metrics_of(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_four_workers_learn_the_built_in_text_at_one_and_a_half_bits(tmp_path):
    done = thinwire("train", "--steps", 30, "--out", tmp_path)
    summary, metrics = summary_of(tmp_path), metrics_of(tmp_path)
    assert (summary["workers"], summary["steps"], summary["replicas_identical"]) == (4, 30, True)
    assert summary["kernel"] == available_kernels()[0] != "reference"
    assert 1.5 < summary["bits_per_param_step"] < 1.55
    assert metrics[0]["loss"] == pytest.approx(math.log(256), abs=0.4) and summary["val_loss"] < 3.6
    assert [row["step"] for row in metrics] == list(range(1, 31))
    assert all(word in done.stdout for word in ("loss", "tokens/s", "sent", "waited"))
    assert "\r" not in done.stdout and "\x1b" not in done.stdout and done.stderr == ""


def test_the_validation_loss_is_that_of_the_saved_weights(tiny, finished):
    out, _ = finished
    model = ByteGPT(layers=1, width=32, heads=4, context=16)
    model.load_state_dict(load_file(out / "model.safetensors"))
    text = Path(tiny[-1]).read_bytes()
    windows = torch.tensor(list(text[-(len(text) // 10) :])).unfold(0, 17, 16)
    loss = torch.nn.functional.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])
    assert summary_of(out)["val_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_sample_continues_the_prompt_and_escapes_control_characters(finished, capsys):
    assert main(["sample", str(finished[0]), "--prompt", "é\x1b[2J\n12 an", "--temperature", "0"]) == 0
    assert capsys.readouterr().out.startswith("é\\x1b[2J\n12 and ")


def test_info_names_the_versions_and_the_kernel():
    text = thinwire("info").stdout
    assert torch.__version__ in text and available_kernels()[0] in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "bits"),
    [
        (["--optimizer", "average", "--dtype", "fp16"], 1),
        (["--optimizer", "lion", "--accumulation", "2", "--dtype", "bf16"], 32),
        (["--optimizer", "adamw", "--dtype", "fp16"], 32),
    ],
    ids=str,
)
def test_other_optimizers_and_dtypes(tiny, tmp_path, options, bits):
    done = thinwire(*tiny, *options, "--workers", 2, "--steps", 40, "--out", tmp_path)
    summary = summary_of(tmp_path)
    assert summary["replicas_identical"] and summary["val_loss"] < 4 and done.stderr == ""
    assert summary["bits_per_param_step"] == pytest.approx(bits, rel=0.05)


@pytest.mark.slow
def test_accumulation_equals_a_larger_batch(tiny, tmp_path):
    losses = []
    for batch, accumulation in ((8, 1), (2, 4)):
        options = ["--batch-size", batch, "--accumulation", accumulation, "--out", tmp_path / str(batch)]
        thinwire(*tiny, "--workers", 1, "--steps", 5, *options)
        losses.append([row["loss"] for row in metrics_of(tmp_path / str(batch))])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@contextlib.contextmanager
def running(arguments, out, **streams):
    """Yields a launcher that has taken some steps, and its workers' ids."""
    streams = streams or {"stdout": subprocess.DEVNULL}
    command = [*THINWIRE, *map(str, arguments), "--workers", "2", "--out", out]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, **streams
    ) as launcher:
        try:
            wait_until(
                lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size > 999
            )
            yield launcher, workers_of(launcher)
        finally:
            launcher.kill()


def workers_of(launcher):
    """Their ids, by rank. The kernel lists children in no promised order."""
    children = psutil.Process(launcher.pid).children()
    return [child.pid for child in sorted(children, key=lambda child: int(child.environ()["RANK"]))]


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


@pytest.mark.slow
@linux_only
def test_ctrl_c_leaves_a_checkpoint_from_which_the_run_ends_the_same(tiny, finished, tmp_path):
    with running([*tiny, "--steps", 300], tmp_path) as (launcher, workers):
        os.killpg(launcher.pid, signal.SIGINT)
        assert launcher.wait(60) == 130 and "Traceback" not in launcher.stderr.read()
    assert len(workers) == 2 and not any(map(is_alive, workers))
    assert 0 < summary_of(tmp_path)["steps"] < 300 and not summary_of(tmp_path)["finished"]
    with (tmp_path / "metrics.jsonl").open("a") as metrics:  # as a later kill would leave it
        metrics.write('{"step": 299, "loss": 0}\n{"st')

    assert "resuming at" in thinwire(*tiny, "--workers", 2, "--steps", 300, "--out", tmp_path).stdout
    assert same_bits(*(load_file(out / "model.safetensors").values() for out in (tmp_path, finished[0])))
    assert [row["loss"] for row in metrics_of(tmp_path)] == [row["loss"] for row in metrics_of(finished[0])]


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
            in thinwire(*arguments, "--workers", 1, "--out", tmp_path, status=1).stderr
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


@pytest.mark.slow
def test_a_run_goes_on_with_more_steps_and_other_workers(tiny, finished, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "copy")
    notices = thinwire(*tiny, "--workers", 3, "--steps", 305, "--out", out).stderr
    assert "saved by 2 workers and is loaded by 3" in notices and "--steps 305, where it had 300" in notices
    assert summary_of(out)["replicas_identical"] and len(metrics_of(out)) == 305


@pytest.mark.slow
def test_a_finished_run_is_left_as_it_is(tiny, finished, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "copy")
    before = contents(out)
    assert "raise --steps" in thinwire(*tiny, "--workers", 1, "--steps", 300, "--out", out).stdout
    assert contents(out) == before


@pytest.mark.slow
def test_a_diverged_model_is_never_saved_over_a_good_one(tiny, tmp_path):
    command = [*tiny, "--workers", 1, "--optimizer", "lion", "--out", tmp_path]
    thinwire(*command, "--steps", 2)
    before = contents(tmp_path / "checkpoint"), (tmp_path / "model.safetensors").read_bytes()
    assert "has diverged by step 12" in thinwire(*command, "--steps", 12, "--lr", 1e9, status=1).stderr
    assert (contents(tmp_path / "checkpoint"), (tmp_path / "model.safetensors").read_bytes()) == before


@pytest.mark.slow
@linux_only
def test_results_of_an_earlier_end_do_not_outlive_a_newer_checkpoint(tiny, tmp_path):
    command = [*tiny, "--optimizer", "adamw", "--save-every", 10]
    thinwire(*command, "--workers", 2, "--steps", 1, "--out", tmp_path)
    with running([*command, "--steps", 10**6], tmp_path) as (launcher, workers):
        wait_until(lambda: (tmp_path / "metrics.jsonl").read_text().count("\n") > 12)
        os.kill(workers[1], signal.SIGKILL)
        assert launcher.wait(60) == 1 and "Traceback" not in launcher.stderr.read()
    assert not (tmp_path / "summary.json").exists()
    (tmp_path / "model.safetensors").write_text("stale")
    assert main(["sample", str(tmp_path), "--length", "1"]) == 0


@pytest.mark.slow
@linux_only
def test_under_torchrun_it_joins_the_job(tiny, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    arguments = [*tiny, "--steps", "300", "--workers", "5", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, *torchrun, "-m", "thinwire", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0 and "--workers 5 has no effect" in done.stderr, done.stderr
    assert summary_of(tmp_path)["val_loss"] == pytest.approx(summary_of(finished[0])["val_loss"], rel=0.05)
    assert (summary_of(tmp_path)["workers"], summary_of(tmp_path)["replicas_identical"]) == (2, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--steps", "0"], "--steps must be"),
        (["--steps", "many"], "invalid int value"),
        (["--workers", "1000"], "at most 64"),
        (["--lr", "nan"], "--lr must be"),
        (["--betas", "0.9", "1"], "--betas"),
        (["--width", "30"], "multiple of --heads"),
        (["--width", "1000000", "--device", "cpu"], "GiB"),
        (["--optimizer", "sgd"], "invalid choice"),
        (["--stepz", "3"], "unrecognized arguments"),
        (["--data", "no\nsuch.txt"], "no such file"),
        (["--data", "~nobody-of-that-name.txt"], "no such file"),
        (["--accumulation", "2000000000", "--device", "cpu"], "GiB"),
        (["--text-column", "body"], "no --data"),
        (["--data", sys.executable], "binary file"),
        (["--context", "100000", "--batch-size", "1"], "too short"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line_and_writes_nothing(refused, tmp_path, options, cause):
    assert cause in refused("train", "--out", tmp_path / "out", *options)
    assert not any(tmp_path.iterdir())


def test_another_run_or_a_users_files_are_never_overwritten(refused, tiny, finished, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "run")
    for name in ("metrics.jsonl", "run.json"):
        (tmp_path / name[0]).mkdir()
        (tmp_path / name[0] / name).write_text("mine")
    without_checkpoint = shutil.copytree(out, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoint"))
    before = contents(tmp_path)
    assert "--width 32, not 64" in refused(*tiny, "--width", 64, "--out", out)
    assert "other data" in refused("train", *TINY, "--out", out)
    assert "would be overwritten" in refused(*tiny, "--out", tmp_path / "m")
    assert "would be overwritten" in refused(*tiny, "--out", without_checkpoint)
    assert "not written by" in refused(*tiny, "--out", tmp_path / "r")
    assert "is a file" in refused(*tiny, "--out", tmp_path / "r/run.json")
    assert "holds no run" in refused("sample", tmp_path / "m")
    assert "would then become data" in refused("train", "--data", tmp_path / "m", "--out", tmp_path / "m")
    assert contents(tmp_path) == before


def test_what_a_launcher_has_said_its_workers_do_not_repeat(tmp_path, capsys):
    launcher, first, second = Notices(tmp_path), Notices(tmp_path), Notices(tmp_path, show=False)
    for process, text in [(launcher, "a"), (first, "a"), (second, "b"), (first, "b"), (first, "b")]:
        process.complain(text)
    assert capsys.readouterr().err == "thinwire: a\nthinwire: b\nthinwire: b\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_on_a_full_disk_does_not_change_the_exit_status():
    program = "from thinwire._utils.console import *; route_notices(show=True); say('a'); complain('b')"
    with Path("/dev/full").open("w") as full:
        environment = {**os.environ, "PYTHONUNBUFFERED": ""}
        done = subprocess.run([sys.executable, "-c", program], stdout=full, stderr=full, env=environment)
    assert done.returncode == 0


def test_a_worker_that_has_raised_does_not_wait_to_destroy_its_group(monkeypatch):
    """Under NCCL that would wait for collectives which the others never enter."""
    monkeypatch.setattr(os, "environ", {**os.environ, "RANK": "0", "WORLD_SIZE": "1"})
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: pytest.fail("it waits"))
    with (
        pytest.raises(KeyError),
        process_group(TrainOptions(), torch.device("cpu"), torch.distributed.HashStore()),
    ):
        raise KeyError
    assert not torch.distributed.is_initialized()


def test_the_schedule_warms_up_and_decays_to_a_tenth():
    options = TrainOptions(steps=1000, lr=2.0, warmup=0.2)
    rates = [options.learning_rate(step) for step in (0, 99, 200, 600, 999)]
    assert rates == pytest.approx([0.01, 1.0, 2.0, 1.1, 0.2], abs=1e-4)
