"""Scenarios that need the default process group, and so real processes."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.interpreters import forked

PRELUDE = """
import os, sys, warnings, torch, thinwire, torch.distributed as dist
from torch import nn
from thinwire._utils.hashing import hash_tensors
rank, size, folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[1]
def join():
    dist.init_process_group("gloo", store=dist.FileStore(folder + "/store", size), rank=rank, world_size=size)
def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    return model, thinwire.Lion(model.parameters(), lr=0.01)
def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().sum().backward()
        optimizer.step()
"""


@forked()
def run_workers(size, folder, script):
    environment = {**os.environ, "WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), folder]
    workers = [
        subprocess.Popen(command, env={**environment, "RANK": str(rank)}, stdout=-1, stderr=-1, text=True)
        for rank in range(size)
    ]
    try:
        return [(*worker.communicate(timeout=90), worker.returncode) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def outputs(results):
    assert all(code == 0 for *_, code in results), results
    return [out.split() for out, *_ in results]


@pytest.mark.slow
def test_an_optimizer_built_before_the_group_votes_and_resumes_exactly_with_dropout(tmp_path):
    report = """
        print(hash_tensors(model.parameters()), hash_tensors(s["exp_avg"] for s in optimizer.state.values()))
        dist.destroy_process_group()
    """
    unbroken = """
        model, optimizer = build(seed=rank)
        join()
        train(model, optimizer, 5)
        thinwire.save(folder, model, optimizer)
        train(model, optimizer, 5)
    """
    resumed = """
        join()
        model, optimizer = build(seed=99)
        thinwire.load(folder, model, optimizer)
        train(model, optimizer, 5)
    """
    first, second = outputs(run_workers(2, tmp_path, unbroken + report))
    assert first[0] == second[0] and first[1] != second[1]
    (tmp_path / "store").unlink(missing_ok=True)
    assert outputs(run_workers(2, tmp_path, resumed + report)) == [first, second]


@pytest.mark.slow
def test_ddp_draws_a_warning_unless_it_is_told_not_to_sync_and_subgroups_vote_apart(tmp_path):
    script = """
        import contextlib
        join()
        for syncs in (True, False):
            model, optimizer = build(seed=rank)
            model = nn.parallel.DistributedDataParallel(model)
            context = contextlib.nullcontext() if syncs else model.no_sync()
            with warnings.catch_warnings(record=True) as caught, context:
                train(model, optimizer, 2)
            print(any("still being all-reduced" in str(warning.message) for warning in caught))
        pair, single = dist.new_group([1, 2]), dist.new_group([0])
        model, _ = build(seed=rank)
        train(model, thinwire.Lion(model.parameters(), group=pair if rank else single), 2)
        print(hash_tensors(model.parameters()))
        dist.destroy_process_group()
    """
    alone, second, third = outputs(run_workers(3, tmp_path, script))
    assert alone[:2] == second[:2] == ["True", "False"]
    assert alone[2] != second[2] == third[2]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", "raise OSError('the loader failed')"])
def test_a_worker_that_stops_early_ends_the_others_with_the_cause(tmp_path, ending):
    script = f"""
        join()
        train(*build(seed=rank), 7 if rank else 5)
        {ending}
    """
    _, *others = run_workers(3, tmp_path, script)
    for _, errors, code in others:
        assert code == 1
        assert (
            "step 6 was not applied: another worker has exited" in errors and "run out of batches" in errors
        )
