"""A strategy's process groups: their backends, and aborting them."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.auto.runs import mode
from tests.support.pool import on_ranks
from thinwire.auto import Strategy
from thinwire.auto.apply import process_groups
from thinwire.auto.apply.process_groups import ProcessGroups

CPU = torch.device("cpu")


def breaking_off(rank):
    groups = ProcessGroups(Strategy([mode(data=4)]), CPU, timedelta(seconds=50))
    group = groups.by_dimension["data"]
    waiting = None if rank % 2 else group.recv([torch.empty(1)], 2 - rank, 7)
    for turn in (1, 3, 0):
        dist.barrier()
        if rank == turn:
            groups.abort()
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
    groups, group = ProcessGroups(Strategy(), torch.device("cuda")), mock.Mock(size=lambda: 2, rank=lambda: 0)
    groups._own.append(group)
    monkeypatch.setattr(dist, "get_backend_config", lambda _: backends)
    groups.abort()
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
    monkeypatch.setattr(process_groups, "timeout_of_job", lambda: None)
    ProcessGroups(Strategy([mode(data=2), *methods]), torch.device("cuda"))
    assert [call.args[2] for call in new.call_args_list] == expected
