"""Entering and leaving the default group. GPUs are faked: only the decisions are tested."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from thinwire.comm import job
from thinwire.errors import InputError, ThinwireWarning

GPU = torch.device("cuda", 0)


@pytest.fixture
def start(monkeypatch):
    """Starts worker 0, with card "a", after the others. Returns what torch is asked for."""
    calls = []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: calls.append(backend))

    def start(backend, *others):
        store = dist.HashStore()
        for rank, card in enumerate(others, 1):
            store.set(f"thinwire/gpu/{rank}", card)
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", str(1 + len(others)))
        job.start_default_group(backend, 5, store, device_id=GPU)
        return calls.pop()

    return start


def test_workers_with_a_card_each_get_nccl(start):
    assert start(None, "b", "c") == "cpu:gloo,cuda:nccl"
    assert start("nccl", "b") == "nccl"


@pytest.mark.parametrize(
    ("others", "cause"), [(["a"], "share a GPU"), (["b", "b"], "share a GPU"), (["b", ""], "have no GPU")]
)
def test_no_worker_gets_nccl_if_any_lacks_a_card_of_its_own(start, others, cause):
    with pytest.warns(ThinwireWarning, match=cause):
        assert start(None, *others) == "gloo"
    with pytest.raises(InputError, match=cause):
        start("nccl", *others)


def test_cards_may_be_shared_between_teams_but_not_within_one(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    world = SimpleNamespace(share=lambda *_: ["a", "b", "a", "b"])
    monkeypatch.setattr(job, "resolve_group", lambda *_, **__: world)
    assert job.backends_for(torch.device("cpu"), [[0, 1], [2, 3]]) == "cpu:gloo,cuda:nccl"
    with pytest.warns(ThinwireWarning, match="share a GPU"):
        assert job.backends_for(torch.device("cpu"), [[0, 2], [1, 3]]) == "gloo"


@pytest.mark.parametrize(
    ("error", "is_destroyed"),
    [(SystemExit(0), True), (SystemExit(2), False), (KeyboardInterrupt(), False), (ValueError(), False)],
)
def test_only_a_clean_end_destroys_the_group(monkeypatch, error, is_destroyed):
    calls, destroy = [], dist.destroy_process_group
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append(destroy()))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pytest.raises(type(error)), job.job_scope():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with job.job_scope():
            pass
        assert dist.is_initialized()  # the inner scope did not start it
        raise error
    assert bool(calls) == is_destroyed and not dist.is_initialized()


_RAISES_AMID_A_COLLECTIVE = """
import os, sys, pathlib, torch, torch.distributed as dist
from thinwire.comm.job import job_scope, local_store, start_default_group
reader, writer = os.pipe()
is_first = os.fork() != 0
os.environ.update(RANK=str(int(not is_first)), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
with job_scope():
    start_default_group(None, 3600, local_store(pathlib.Path(sys.argv[1])))
    group = dist.new_group()
    dist.barrier()
    if not is_first:
        os.close(writer)
        os.read(reader, 1)  # alive and silent until the first has gone
        os._exit(0)
    dist.all_reduce(torch.ones(1), group=group, async_op=True)
    sys.exit(7)
"""


def test_a_worker_that_fails_amid_a_collective_exits(tmp_path):
    command = [sys.executable, "-c", _RAISES_AMID_A_COLLECTIVE, str(tmp_path)]
    assert subprocess.run(command, timeout=120, check=False).returncode == 7
