"""The method `offload`. A CPU stands in for the GPU, so the search is shown a second memory."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffload

from tests.auto.runs import accelerate, hurried, mean_over_ranks, train, train_plainly
from tests.support.pool import on_ranks
from thinwire import Strategy
from thinwire.auto.cost.cluster import Cluster, LinkSpeed
from thinwire.auto.cost.model import predict
from thinwire.auto.cost.workload import Workload
from thinwire.auto.search import selection
from thinwire.auto.search.dry_run import DryRunResult
from thinwire.errors import ThinwireWarning


def test_atorchs_cpu_offload_is_the_method_and_a_file_keeps_it():
    for value in (True, CPUOffload(offload_params=True)):
        strategy = Strategy([("fsdp", {"cpu_offload": value})])
        assert list(Strategy.from_json(strategy.to_json())) == [("fsdp", {}), ("offload", {})]
    assert list(Strategy([("zero2", {"cpu_offload": False})])) == [("zero2", {})]
    with pytest.raises(ValueError, match="cpu_offload of fsdp must be True or False"):
        Strategy([("fsdp", {"cpu_offload": "nvme"})])


def test_the_shards_are_predicted_on_the_host():
    link = LinkSpeed(1e18, 0.0)
    one_gpu, billion = Cluster(1, link, 1, link, 8e9, True, 1e18, 0.0), Workload(10**9, (10**8,) * 10, 0)
    cost = predict(Strategy(["offload"]), billion, one_gpu)
    # Weights, gradients and two moments. The GPU has two blocks, one's gradient, and a buffer of that size.
    assert (cost.offloaded, cost.memory) == pytest.approx((16e9, 1.6e9))
    assert cost.seconds == pytest.approx(3 * 4e9 / 12e9 + 16e9 / 10e9)
    assert predict(Strategy(["offload"]), billion, replace(one_gpu, host_memory=0)).offloaded == 0


def _train(rank, methods):
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
    with pytest.warns(ThinwireWarning, match="offload saves no memory"):
        _, result, strategy = accelerate(load_strategy=methods)
    schedule = result.model._shard_schedule
    assert all(unit.offload for unit in schedule.units) and not strategy.dropped
    return train(result), (schedule.stage, schedule.mesh.shape)


@pytest.mark.parametrize(
    ("size", "cases"),
    [
        (1, [(["zero2", "offload"], (2, (1,)))]),
        (2, [(["offload"], (3, (2, 1))), (["fsdp", "offload"], (3, (2,)))]),
    ],
)
def test_it_trains_like_plain_torch(size, cases):
    for methods, expected in cases:
        losses, layouts = zip(*on_ranks(size, _train, methods), strict=True)
        assert mean_over_ranks(losses) == pytest.approx(train_plainly(), rel=1e-4)
        assert set(layouts) == {expected}


def _search(rank, cases):
    measure, outcomes = selection.measure_cluster, []
    for fits_plainly, host_memory, excluded in cases:
        tried = []

        def dry_run(strategy, *_, fits=fits_plainly, tried=tried, **limits):
            tried.append("offload" in strategy)
            return DryRunResult(1.0, 1) if fits or tried[-1] else DryRunResult(failure="out of memory")

        def measured(*arguments, host_memory=host_memory):
            return replace(measure(*arguments), host_memory=host_memory)

        with (
            mock.patch.multiple(selection, dry_run=dry_run, measure_cluster=measured),
            warnings.catch_warnings(action="ignore", category=ThinwireWarning),
        ):
            works, _, strategy = hurried(excluded=["amp_native", "module_replace", *excluded])
        outcomes.append((works, any(tried), works and strategy.reasons.get("offload", "")[:11]))
    return outcomes


def test_the_search_offloads_only_if_nothing_else_runs_and_the_host_has_room():
    cases = [(True, 1e9, []), (False, 1e9, []), (False, 1e9, ["offload"]), (False, 100, []), (False, 0, [])]
    expected = [(True, False, ""), (True, True, "nothing ran"), *[(False, False, False)] * 3]
    assert on_ranks(1, _search, cases) == [expected]
