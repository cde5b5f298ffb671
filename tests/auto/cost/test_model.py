"""The cost model against figures worked out on paper."""

from dataclasses import replace

import pytest

from thinwire import Strategy
from thinwire.auto.cost.cluster import Cluster, LinkSpeed
from thinwire.auto.cost.model import predict
from thinwire.auto.cost.workload import Workload
from thinwire.cli import main as cli


@pytest.fixture(autouse=True)
def _leave_warnings_alone(monkeypatch):
    monkeypatch.setattr(cli, "route_notices", lambda show: None)


GIGABIT, INSTANT = LinkSpeed(125e6, 0.0), LinkSpeed(1e18, 0.0)
BILLION = Workload(10**9, (10**8,) * 10, 0, hidden_share=0.75)


def cost(methods, link=GIGABIT, per_host=1, uses_nccl=True, **sizes):
    strategy = Strategy([("parallel_mode", (list(sizes.items()), None)), *methods])
    return predict(strategy, BILLION, Cluster(8, link, per_host, INSTANT, 1e12, uses_nccl, 1e18, 0.0))


@pytest.mark.parametrize(
    ("methods", "options", "gigabytes", "over_the_link", "memory"),
    [
        ([], {"data": 8}, 7, 7, 16),
        ([], {"data": 8, "per_host": 4}, 7, 7, 16),
        (["zero2"], {"zero": 8}, 7, 7, 2 + 4 + 0.8),
        (["fsdp"], {"zero": 8}, 10.5, 10.5, 2 + 1.6),
        (["fsdp"], {"zero": 8, "uses_nccl": False}, 14, 14, 2 + 1.6),
        (["fsdp"], {"zero": 4, "data": 2, "per_host": 4}, 9 + 1, 4, 4 + 1.6),
        (["vote"], {"data": 8}, 7 / 32, 7 / 32, 12),
        (["fsdp", "vote"], {"zero": 4, "data": 2, "per_host": 4}, 9 + 1 / 32, 1 / 8, 3 + 1.6),
        ([("local_sgd", {"sync_interval": 10})], {"data": 8}, 0.7, 0.7, 32),
        ([("streaming", {"bits": 0.2})], {"data": 8}, 0.025, 0.025, 8 + 3 + 2),
        ([("local_sgd", {"bits": 100})], {"data": 8}, 7 / 4, 7 / 4, 16),  # no value takes over a byte
    ],
)
def test_bytes_time_and_memory(methods, options, gigabytes, over_the_link, memory):
    found = cost(methods, **options)
    expected = [1e9 * gigabytes, 1e9 * over_the_link, 8 * over_the_link, 1e9 * memory]
    assert [found.sent_bytes, found.host_bytes, found.seconds, found.memory] == pytest.approx(
        expected, rel=1e-3
    )


def test_streaming_follows_the_link_and_keeps_masters_of_16_bit_weights():
    workload = replace(BILLION, weight_size=2.0, forward=1.0, backward=1.0)
    strategy = Strategy([("parallel_mode", ([("data", 8)], None)), "streaming"])
    found = predict(strategy, workload, Cluster(8, GIGABIT, 1, INSTANT, 1e12, True, 1e18, 0.0))
    assert found.seconds == pytest.approx(2) and 0.7 * 250e6 < found.sent_bytes < 250e6
    assert found.memory == pytest.approx(1e9 * (2 + 2 + 0.75 * 6 + 0.25 * 12))


@pytest.mark.parametrize(
    ("methods", "sizes", "gigabytes", "seconds"),
    [
        ([], [("data", 8)], 7, 3 * 0.3 + 4 + 56 - 0.2),  # only the last backward pass hides a transfer
        (["fsdp"], [("zero", 8)], 3 * 14, 3 * (0.3 + 112) + 4 / 8),
    ],
)
def test_replicas_average_once_in_a_step_and_shards_in_each_pass(methods, sizes, gigabytes, seconds):
    workload = replace(BILLION, forward=0.1, backward=0.2, passes=3, direction=4.0)
    strategy = Strategy([("parallel_mode", (sizes, None)), *methods])
    found = predict(strategy, workload, Cluster(8, GIGABIT, 1, INSTANT, 1e12, False, 1e18, 0.0))
    assert (found.sent_bytes, found.seconds) == pytest.approx((1e9 * gigabytes, seconds), rel=1e-4)


def test_latency_counts_by_hops():
    far = LinkSpeed(1e18, 0.03)
    assert cost(["vote"], far, data=8).seconds == pytest.approx(2 * 0.03, rel=1e-3)
    # Ten blocks, each gathered and then all-reduced, and one small all-reduce.
    hops = 10 * (7 + 14) + 14
    assert cost(["zero2"], far, uses_nccl=False, zero=8).seconds == pytest.approx(hops * 0.03, rel=1e-3)
