"""The files in examples/deploy, as far as they run without Docker, systemd or Slurm."""

import configparser
import contextlib
import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.docs.parsers import check
from tests.support import ROOT
from tests.support.command import TEXT
from tests.support.fleet import free_address
from tests.support.interpreters import forked
from tests.train.commands import THINWIRE, TINY, linux_only, metrics_of, wait_for_steps, wait_until
from thinwire.elastic import Witness

pytestmark = linux_only
DEPLOY = ROOT / "examples" / "deploy"
ENDLESS = [*TINY, "--device", "cpu", "--workers", "1", "--steps", "1000000", "--save-every", "1000000"]
SECRET = "0123456789abcdef" * 2
# Stand-ins. `thinwire` notes how it was called, so that the test can start the real one as a quick fork.
SLURM = {
    "srun": """while [[ $1 == --* ]]; do shift; done
        for node in 0 1; do SLURM_NODEID=$node "$@"; status=$?; done; exit $status""",
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; echo 127.0.0.2; else echo "$@" > requests; fi',
    "thinwire": 'printf "%s\\n" "$THINWIRE_SECRET" "$@" > "node-$SLURM_NODEID"; exit "$STATUS"',
}


def write_programs(folder, **programs):
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)


@contextlib.contextmanager
def started(words, folder):
    if not (corpus := folder / "corpus.txt").exists():
        corpus.write_text(TEXT)
    with forked():
        launcher = subprocess.Popen([*THINWIRE, *words, *ENDLESS], cwd=folder)
    try:
        yield launcher
    finally:
        launcher.kill()  # whose workers then stop
        launcher.wait()


def saved_steps(out):
    return [json.loads(path.read_text())["step"] for path in out.glob("checkpoint/*/manifest.json")]


@pytest.fixture
def unit(tmp_path):
    """The unit's text, with its program and its data in `tmp_path`."""
    write_programs(tmp_path, thinwire="")
    return re.sub("/opt/thinwire/bin|/srv", str(tmp_path), (DEPLOY / "thinwire.service").read_text())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(unit, tmp_path):
    (path := tmp_path / "thinwire.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert done.returncode == 0 and "thinwire" not in done.stderr


@pytest.mark.slow
def test_the_units_command_joins_a_hub_and_saves_when_it_is_stopped(unit, tmp_path):
    (sections := configparser.ConfigParser(interpolation=None)).read_string(unit)
    service, address = sections["Service"], free_address()
    _, *words = service["ExecStart"].replace("${RUN_ADDRESS}", address).split()
    os.environ["THINWIRE_SECRET"] = SECRET
    with Witness(None, listen=address), started(words, tmp_path) as launcher:
        wait_for_steps(tmp_path / "run")
        launcher.terminate()
        assert launcher.wait(90) == int(service["SuccessExitStatus"])
    assert saved_steps(tmp_path / "run") == [metrics_of(tmp_path / "run")[-1]["step"]]


def submit(folder, status):
    """Runs the job, whose tasks end with that status. Returns each node's secret and words."""
    write_programs(folder, **SLURM)
    job = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_ID": "7", "RUN_PORT": free_address().split(":")[1]}
    job |= {"PATH": f"{folder}:{os.environ['PATH']}", "STATUS": str(status)}
    command = ["bash", DEPLOY / "train.slurm", "--data", "corpus.txt", "--out", "a run"]
    assert subprocess.run(command, cwd=folder, env=os.environ | job).returncode == status
    return [(folder / f"node-{node}").read_text().splitlines() for node in (0, 1)]


@pytest.mark.parametrize("status", [0, 1, 130])
def test_the_slurm_job_queues_again_only_after_a_stop(tmp_path, status):
    os.environ["THINWIRE_SECRET"] = SECRET
    assert [secret for secret, *_ in submit(tmp_path, status)] == [SECRET] * 2
    assert [path.read_text() for path in tmp_path.glob("requests")] == ["requeue 7\n"] * (status == 130)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_slurm_jobs_commands_train_together_and_save_at_the_signal(tmp_path):
    os.environ.pop("THINWIRE_SECRET", None)
    (secret, *begin), (same, *join) = submit(tmp_path, 0)
    assert secret == same and len(secret) == 32 and secret not in " ".join(begin + join)
    os.environ["THINWIRE_SECRET"], metrics = secret, tmp_path / "a run" / "metrics.jsonl"
    with started(begin, tmp_path) as first, started(join, tmp_path) as second:
        wait_until(lambda: metrics.exists() and '"members": 2' in metrics.read_text())
        first.terminate()
        second.terminate()
        assert (first.wait(90), second.wait(90)) == (130, 130)
    assert saved_steps(tmp_path / "a run")


def test_the_images_commands_parse():
    recipe = (DEPLOY / "Dockerfile").read_text()
    program, default = (
        json.loads(re.search(rf"(?m)^{key} (.*)", recipe)[1]) for key in ("ENTRYPOINT", "CMD")
    )
    page = (ROOT / "docs" / "how-to" / "services.md").read_text().replace("\\\n", " ")
    words = re.search(r"(?m)^docker run .* thinwire (train .*)", page)[1].split()
    assert program == ["thinwire"]
    check(program + default)
    check(program + words)


def test_the_image_gets_every_file_that_the_build_reads():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = re.findall(r"(?m)^!(.*)", Path(ROOT, ".dockerignore").read_text())
    assert {"pyproject.toml", "setup.py", "src", project["readme"], *project["license-files"]} <= set(allowed)
