"""Ranks with unlike arguments, hardware or speed take the same decisions, or are all told."""

import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.auto.runs import Net, accelerate, dataset, loss_func, mode
from tests.support.pool import on_ranks
from thinwire.auto import Strategy, layout, precision, trial
from thinwire.auto.candidates import Wishes
from thinwire.auto.layout import Groups, Layout
from thinwire.auto.survey import survey
from thinwire.auto.task import Task, own_random_state
from thinwire.auto.tensor import share_random_state
from thinwire.comm import SoloGroup, resolve_group
from thinwire.errors import MismatchError, ThinwireWarning

CPU = torch.device("cpu")


def disagreeing(rank, options, fact):
    with pytest.raises(MismatchError, match=fact):
        accelerate(**{"load_strategy": [], **(options if rank else {})})


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"load_strategy": ["fsdp"]}, "load_strategy"),
        ({"sampler_seed": 1}, "sampler_seed"),
        ({"model": Net(depth=4)}, "the parameter blocks.3"),
        ({"sample_batch": 0}, "the arguments given"),
    ],
)
def test_ranks_that_ask_for_different_things_are_told(options, fact):
    on_ranks(2, disagreeing, options, fact)


def with_a_function(rank):
    backends = [lambda graph, _: graph.forward for _ in range(2)]
    return accelerate(load_strategy=[("native_dynamo", {"backend": backends[rank]})])[0]


def test_the_address_of_a_function_is_no_difference():
    assert all(on_ranks(2, with_a_function))


def on_unlike_hardware(rank):
    with (
        mock.patch.object(precision, "lacking", lambda _: ["bf16", "fp8"] * rank),
        pytest.warns(ThinwireWarning, match="sm 8.9") if rank == 0 else mock.MagicMock(),
    ):
        return list(accelerate(load_strategy=["amp_native", "fp8"])[2])[1:]


def test_the_least_capable_rank_decides_for_all():
    assert on_ranks(2, on_unlike_hardware) == [[("amp_native", {"dtype": "fp16"})]] * 2


def profiled_steps(rank):
    steps = []

    def loss(batch, output):
        steps.append(time.sleep(0.02 * rank))
        return loss_func(batch, output)

    task = Task(CPU, loss_func=loss, dataset=dataset(), batch_size=2)
    survey(Net(), task, resolve_group(None), Wishes({}, {}, ["module_replace", "amp_native"]), 0.1)
    return len(steps)


def test_ranks_profile_as_many_steps_so_that_a_loss_may_hold_a_collective():
    first, second = on_ranks(2, profiled_steps)
    assert first == second


def breaking_off(rank):
    groups = Groups(Layout(data=4), timedelta(seconds=50))
    group = groups.by_dimension["data"]
    waiting = None if rank % 2 else group.recv([torch.empty(1)], 2 - rank, 7)
    for turn in (1, 3, 0):
        dist.barrier()
        if rank == turn:
            groups.break_off(CPU)
    if waiting:
        with pytest.raises(RuntimeError) as caught:
            waiting.wait(timedelta(seconds=10))
        assert "Timed out waiting 10000ms" not in str(caught.value)
    groups.close()


def test_breaking_off_frees_a_rank_whose_neighbour_has_broken_off_already():
    on_ranks(4, breaking_off)


@pytest.mark.parametrize(
    ("backends", "aborts"), [("cpu:gloo,cuda:nccl", 1), ("cuda:nccl", 1), ("cpu:gloo,cuda:gloo", 0)]
)
def test_breaking_off_reaches_every_backend_of_a_gpu_job(monkeypatch, backends, aborts):
    groups, group = Groups(Layout()), mock.Mock(size=lambda: 2, rank=lambda: 0)
    groups._own.append(group)
    monkeypatch.setattr(dist, "get_backend_config", lambda _: backends)
    groups.break_off(torch.device("cuda"))
    assert group.abort.call_count == aborts


@pytest.mark.parametrize(
    ("backends", "methods", "expected"),
    [
        ("cpu:gloo,cuda:nccl", ["vote"], ["nccl"]),
        ("cpu:gloo,cuda:nccl", ["local_sgd"], ["nccl"]),
        ("cpu:gloo,cuda:nccl", [], []),
        ("cpu:gloo,cuda:gloo", ["vote"], []),
    ],
)
def test_replicas_talk_through_the_backend_that_is_measured(monkeypatch, backends, methods, expected):
    monkeypatch.setattr(dist, "group", mock.Mock())
    monkeypatch.setattr(dist, "get_backend_config", lambda _: backends)
    monkeypatch.setattr(dist, "new_subgroups_by_enumeration", new := mock.Mock(return_value=(None, None)))
    monkeypatch.setattr(layout, "timeout_of_job", lambda: None)
    Groups.of(Strategy([mode(data=2), *methods]), torch.device("cuda"))
    assert [call.args[2] for call in new.call_args_list] == expected


def overrunning_in_silence(rank):
    """As under NCCL, where a collective that is aborted returns as though it had succeeded."""
    is_aborted = threading.Event()

    task = Task(CPU)
    with (
        mock.patch.object(Groups, "break_off", lambda *_: is_aborted.set()),
        mock.patch.object(dist, "destroy_process_group") as destroy,
        mock.patch.object(trial._Trial, "run", lambda self, *_: self._together(lambda: is_aborted.wait(50))),
    ):
        outcome = trial.dry_run(
            Strategy([mode(data=2)]), Net(), task, resolve_group(None), memory=1e9, timed=0, limit=0.2
        )
    return outcome.failure, destroy.call_count


def test_a_dry_run_that_was_broken_off_has_failed_and_its_groups_are_not_destroyed():
    assert on_ranks(2, overrunning_in_silence) == [("out of time", 0)] * 2


def test_the_random_state_is_that_of_the_models_gpu(monkeypatch):
    gpu, calls = torch.device("cuda", 3), []
    monkeypatch.setattr(
        torch.cuda, "get_rng_state", lambda device="the current": torch.tensor([device == gpu])
    )
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, device=None: calls.append((state.item(), device))
    )
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    with own_random_state(gpu):
        share_random_state(SoloGroup(), gpu)
    assert calls == [(True, gpu)] * 2
