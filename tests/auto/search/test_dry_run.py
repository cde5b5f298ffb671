"""Dry runs: every method runs, and the limits of time and memory hold."""

import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.auto.runs import Net, accelerate, held, loss_func, mode
from tests.support.pool import on_ranks
from thinwire.auto import Strategy
from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.search import dry_run
from thinwire.auto.task import Task
from thinwire.comm import resolve_group
from thinwire.errors import ThinwireWarning

CPU = torch.device("cpu")


def dry_running(rank, methods):
    return accelerate(load_strategy=methods, ignore_dryrun_on_load_strategy=False)[2].notes


@pytest.mark.parametrize(
    "methods",
    [
        ["fsdp", ("amp_native", "fp16"), "checkpoint"],
        ["zero1", ("fp8", {"emulate": True})],
        ["tensor_parallel"],
        [("native_dynamo", {"backend": "aot_eager"})],
        [("vote", {"optimizer": "muon"})],
        [("local_sgd", {"compress": "int4", "fragments": 2, "delay": 1, "warmup_steps": 3})],
    ],
)
def test_every_kind_of_method_can_be_dry_run(methods):
    [note] = on_ranks(2, dry_running, methods)[0]
    assert "a step" in note


def with_a_learnt_scale(rank, methods):
    scale = torch.nn.Parameter(torch.ones(()))
    scale.grad = torch.tensor(3.0)
    options = {"load_strategy": methods, "ignore_dryrun_on_load_strategy": False}
    return accelerate(loss_func=lambda b, output: loss_func(b, scale * output), **options)[
        0
    ], scale.grad.item()


@pytest.mark.parametrize("methods", [[], ["fsdp", ("amp_native", "fp16")]], ids=str)
def test_a_tensor_outside_the_model_keeps_its_gradient(methods):
    assert on_ranks(2, with_a_learnt_scale, methods) == [(True, 3.0)] * 2


class Stalls(Net):
    """Under DDP, one rank waits inside a collective for another that is busy until the first has given up."""

    def forward(self, batch):
        ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
        if ddp is not None and dist.get_rank() == 1:
            never_sent = torch.empty(1)
            dist.recv(never_sent, group_src=0, group=ddp.process_group, tag=7)
        return super().forward(batch)


def stalling(rank):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = {"load_strategy": [], "ignore_dryrun_on_load_strategy": False, "time_limit": 1}
        status, result, strategy = accelerate(Stalls(), **options)
    dist.barrier()  # the default group is unharmed
    return status, result, strategy.notes, len(caught)


def test_the_time_limit_ends_a_dry_run_that_hangs():
    assert on_ranks(2, stalling) == [(False, None, ["Dry run: out of time."], 1)] * 2


def test_a_memory_limit_also_checks_a_loaded_strategy():
    model = Net(width=256)
    needed = 12 * held(model)  # weights, gradients and momentum
    assert accelerate(model, load_strategy=[], memory_limit=1.2 * needed)[0]
    with pytest.warns(ThinwireWarning, match="over the memory limit"):
        assert not accelerate(model, load_strategy=[], memory_limit=0.95 * needed)[0]


def test_the_memory_of_fp16_counts_the_state_that_a_skipped_step_would_hide():
    model = Net(width=256)
    options = {"load_strategy": [("amp_native", "fp16")], "memory_limit": 15 * held(model)}
    with pytest.warns(ThinwireWarning, match="over the memory limit"):
        accelerate(model, torch.optim.AdamW, loss_func=lambda *both: 100 * loss_func(*both), **options)


def overrunning_in_silence(rank):
    """As under NCCL, where a collective that is aborted returns as though it had succeeded."""
    is_aborted = threading.Event()

    task = Task(CPU)
    with (
        mock.patch.object(ProcessGroups, "abort", lambda *_: is_aborted.set()),
        mock.patch.object(dist, "destroy_process_group") as destroy,
        mock.patch.object(
            dry_run._DryRun, "measure", lambda self, *_: self._together(lambda: is_aborted.wait(50))
        ),
    ):
        outcome = dry_run.dry_run(
            Strategy([mode(data=2)]), Net(), task, resolve_group(None), memory=1e9, timed=0, limit=0.2
        )
    return outcome.failure, destroy.call_count


def test_a_dry_run_that_was_broken_off_has_failed_and_its_groups_are_not_destroyed():
    assert on_ranks(2, overrunning_in_silence) == [("out of time", 0)] * 2
