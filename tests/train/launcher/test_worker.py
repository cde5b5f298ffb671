"""A worker that something else has started."""

import subprocess
import sys

import pytest
import torch

from tests.support.fleet import free_port
from tests.support.interpreters import forked
from tests.train.commands import linux_only, summary_of
from thinwire.errors import ThinwireError
from thinwire.train.launcher import LaunchOptions, launch


@pytest.mark.slow
@linux_only
@forked()
def test_under_torchrun_it_joins_the_job(tiny, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    arguments = [*tiny, "--steps", "300", "--workers", "5", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, *torchrun, "-m", "thinwire", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0 and "--workers 5 has no effect" in done.stderr, done.stderr
    assert summary_of(tmp_path)["val_loss"] == pytest.approx(summary_of(finished[0])["val_loss"], rel=0.05)
    assert (summary_of(tmp_path)["workers"], summary_of(tmp_path)["replicas_identical"]) == (2, True)


def fail_in_a_group():
    """Returns the exit status, and whether the process group is still there."""

    def work(worker):
        raise ThinwireError("it ends")

    torch.distributed.destroy_process_group = lambda: pytest.fail("it waits")
    return launch(LaunchOptions(device="cpu"), None, work), torch.distributed.is_initialized()


def test_a_worker_that_has_raised_does_not_wait_to_destroy_its_group(crowd):
    """Under NCCL that would wait for collectives which the others never enter."""
    crowd.found(1, fail_in_a_group)
    assert crowd.results() == ((1, False),)
