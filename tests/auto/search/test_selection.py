"""The automatic choice: ranks agree, failures are skipped, limits hold, and nothing of the user's moves."""

import random
import re
import threading
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.auto.runs import (
    BATCH,
    EXACT,
    Net,
    accelerate,
    dataset,
    fingerprint,
    held,
    hurried,
    loss_func,
    mean_over_ranks,
    train,
    train_plainly,
)
from tests.support.pool import on_ranks
from thinwire import Strategy
from thinwire.auto.cost import cluster
from thinwire.auto.search import selection
from thinwire.errors import ThinwireError, ThinwireWarning


def searching(rank, options):
    groups = len(dist.distributed_c10d._world.pg_map)
    _, result, strategy = hurried(model=Net(seed=rank), **options)
    groups = len(dist.distributed_c10d._world.pg_map) - groups
    return train(result), strategy.to_json(), groups


def test_ranks_agree_and_train_as_one_process_does():
    losses, texts, groups_left = zip(*on_ranks(2, searching, {}), strict=True)
    strategy = Strategy.from_json(texts[0])
    assert texts[0] == texts[1] and "vote" not in strategy and "local_sgd" not in strategy
    assert mean_over_ranks(losses) == pytest.approx(train_plainly(), rel=1e-5)
    assert all(strategy.reasons[name] for name, _ in strategy) and "Dry run of data 2" in str(strategy)
    assert groups_left[0] <= 1 and "failed" not in str(strategy)


def test_included_methods_are_used_and_excluded_ones_are_not():
    options = {"included": ["zero2", "checkpoint"], "excluded": ["module_replace", "amp_native"]}
    strategy = Strategy.from_json(on_ranks(2, searching, options)[0][1])
    assert [name for name, _ in strategy] == ["parallel_mode", "checkpoint", "zero2"]


def test_finetuning_keeps_the_methods_and_divides_the_ranks_anew():
    start = Strategy([("parallel_mode", ([("zero", 8)], None)), "fsdp"])
    text = on_ranks(2, searching, {"load_strategy": start, "finetune_strategy": True})[0][1]
    assert Strategy.from_json(text)["parallel_mode"]["dims"] == [["zero", 2]]


class Noisy(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)

    def forward(self, batch):
        return self.norm(nn.functional.dropout(super().forward(batch))) + random.random() + np.random.rand()


def test_dry_runs_leave_weights_gradients_buffers_random_state_and_data_order():
    def run(**options):
        model, scale = Noisy(), nn.Parameter(torch.ones(()))
        scale.grad = torch.tensor(3.0)
        random.seed(0), np.random.seed(0)
        options["optim_param_func"] = lambda model: [*model.parameters(), scale]
        options["loss_func"] = lambda batch, output: loss_func(batch, output * scale) + model.last.bias[0]
        options["dataloader_args"] = {
            "batch_size": BATCH,
            "shuffle": True,
            "generator": (generator := torch.Generator()),
        }
        _, result, _ = hurried(model=model, **options)
        assert scale.grad == 3
        assert model.norm.num_batches_tracked == 0 and all(p.grad is None for p in model.parameters())
        return train(result), fingerprint(model), scale.item(), generator.get_state().tolist()

    assert run(excluded=["module_replace", "amp_native"]) == run(load_strategy=[], excluded=None)


class FailsWhenWhole(Net):
    """Like a model that runs out of memory on one rank, unless it is sharded."""

    def __init__(self, error, rank):
        super().__init__()
        self.error, self.rank, self.calls = error, rank, 0

    def forward(self, batch):
        self.calls += 1
        is_under_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
        if self.rank == 1 and is_under_ddp and self.calls == 2:
            raise self.error
        return super().forward(batch)


def failing(rank, error):
    _, result, strategy = hurried(model=FailsWhenWhole(error, rank))
    return train(result), str(strategy), threading.active_count()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), KeyError("no room")])
def test_a_candidate_that_fails_on_one_rank_is_skipped(error):
    losses, texts, _ = zip(*on_ranks(2, failing, error), strict=True)
    assert texts[0] == texts[1] and f"failed on rank 1: {type(error).__name__}" in texts[0]
    assert mean_over_ranks(losses) == pytest.approx(train_plainly(), rel=1e-5)


def buggy(rank):
    try:
        hurried(loss_func=lambda batch, output: loss_func(batch, output) * (1 / (1 - rank)))
    except (ZeroDivisionError, ThinwireError) as error:
        return type(error), str(error)


def test_a_bug_of_the_user_is_raised_on_every_rank():
    first, second = on_ranks(2, buggy)
    assert first[0] is ThinwireError and "rank 1: ZeroDivisionError" in first[1]
    assert second[0] is ZeroDivisionError


def test_with_no_time_for_a_dry_run_it_goes_by_prediction():
    def slow_loss(batch, output):
        time.sleep(0.05)
        return loss_func(batch, output)

    with pytest.warns(ThinwireWarning, match="prediction alone.*time_limit"):
        status, result, _ = accelerate(loss_func=slow_loss, time_limit=0.05, **EXACT)
    assert status and train(result) == pytest.approx(train_plainly(), rel=1e-5)


def test_without_data_or_a_copy_it_goes_by_prediction():
    with pytest.warns(ThinwireWarning, match="prediction alone.*loss_func"):
        assert hurried(dataset=None)[1].dataloader is None
    model = Net()
    model.lock = threading.Lock()
    with pytest.warns(ThinwireWarning, match="prediction alone.*cannot be copied"):
        assert hurried(model=model)[1].model is model


def uncopiable_on_one_rank(rank):
    model = Net()
    model.lock = None if rank else threading.Lock()
    with pytest.warns(ThinwireWarning, match="prediction alone.*cannot be copied"):
        return train(hurried(model=model)[1])


def test_a_model_that_one_rank_cannot_copy_goes_by_prediction_on_all():
    assert mean_over_ranks(on_ranks(2, uncopiable_on_one_rank)) == pytest.approx(train_plainly(), rel=1e-5)


def limited(rank, share):
    model = Net(width=128, depth=8)
    whole = 16 * held(model)  # weights, gradients and AdamW's state
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = {"optim_func": torch.optim.AdamW, "memory_limit": share * whole}
        status, result, strategy = hurried(model=model, excluded=["tensor_parallel", "amp_native"], **options)
    if status:
        train(result)
    return status, [name for name, _ in strategy], 16 * held(model) / whole, [str(w.message) for w in caught]


def test_a_memory_limit_that_ddp_exceeds():
    status, methods, share, caught = on_ranks(4, limited, 0.42)[0]
    assert status and "fsdp" in methods and share == pytest.approx(0.25, rel=0.01) and not caught


def test_a_memory_limit_that_nothing_meets():
    status, _, share, [warning] = on_ranks(4, limited, 0.2)[0]
    assert not status and share == 1 and "No strategy ran within" in warning


def test_dry_runs_train_a_model_that_came_in_eval_mode():
    model, modes = Net().eval(), set()
    model.register_forward_hook(lambda module, *_: modes.add(module.training))
    hurried(model=model)
    assert modes == {True} and not model.training


def test_an_included_method_that_is_dropped_is_told_of_whichever_candidate_wins(monkeypatch):
    monkeypatch.setattr(selection, "CLEAR_GAIN", 1e3)  # so that the plainest wins
    with pytest.warns(ThinwireWarning, match="fp8 is not applied"):
        strategy = hurried(included=["fp8"])[2]
    assert not list(strategy) and "fp8" in strategy.dropped


def splitting(rank):
    options = {
        "sample_batch": dataset()[: BATCH // 2],
        "memory_limit": 1,
        "excluded": ["zero1", "zero2", "fsdp"],
    }
    with pytest.warns(ThinwireWarning, match="needs the least memory"):
        return "tensor_parallel" in hurried(model=Net(width=128), **options)[2]


def test_a_sample_batch_of_fixed_size_rules_out_tensor_parallelism():
    assert not any(on_ranks(2, splitting))


def on_a_slow_link(rank, options):
    slow = cluster.LinkSpeed(0.1, 0.0)  # so slow that the measured compute cannot count
    with mock.patch.object(cluster, "_measure_link", lambda *_: slow):
        return hurried(time_limit=1e9, dataset=dataset(), **options)[2].to_json()


def test_inexact_methods_are_advised_and_taken_only_if_included():
    advised = Strategy.from_json(on_ranks(2, on_a_slow_link, {"excluded": ["tensor_parallel"]})[0])
    assert "vote" not in advised and "local_sgd" not in advised
    gains = dict(re.findall(r"with (\w+), steps would be ([\d.]+)x", str(advised)))
    dense, message = 4 * held(Net()), 600  # a vote is 1 bit for 32, and a round is two messages in 50 steps
    assert float(gains["vote"]) == pytest.approx(dense / (dense / 32 + message), abs=0.1)
    assert float(gains["local_sgd"]) == pytest.approx(50 * dense / (dense + 2 * message), abs=0.1)
    options = {"included": ["vote"], "excluded": ["tensor_parallel"]}
    assert "vote" in Strategy.from_json(on_ranks(2, on_a_slow_link, options)[0])
