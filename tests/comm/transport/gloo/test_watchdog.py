"""A transfer may outlast the group's timeout. The link is the loopback of a private network namespace."""

import gc
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support import ROOT
from tests.support.fleet import wait_until
from tests.support.ranks import gloo_group, noise, run_ranks
from thinwire.comm import FixedGroup
from thinwire.comm.transport.gloo import collectives, cut, transport_of, watchdog
from thinwire.errors import ExchangeError

TIMEOUT, RATE = 2.0, 10**6  # seconds, and bytes a second
FLOATS = int(2 * TIMEOUT * RATE / 4)  # so many take twice the timeout
# The small window keeps the queue from dropping packets, after which TCP could fall silent for seconds.
SHAPE = (
    "ip link set lo mtu 1500 up && ip route replace local 127.0.0.1 dev lo table local window 16384 && "
    "tc qdisc add dev lo root tbf rate 8mbit burst 30k limit 1m"
)


def exchange(rank, gloo):
    group, width = FixedGroup(gloo), FLOATS // 6
    small = group.all_gather(torch.tensor([rank]))
    halves = [group.all_to_all(noise(3, width // 2, seed=(rank, half))) for half in range(2)]
    assert FixedGroup(gloo).share("behind it", rank) == [0, 1, 2] == small().flatten().tolist()
    for half, finish in enumerate(halves):
        assert finish().equal(torch.stack([noise(3, width // 2, seed=(r, half))[rank] for r in range(3)]))


def first_weights(rank, gloo):
    data = FixedGroup(gloo).broadcast(noise(FLOATS // 2, seed=rank).view(torch.uint8), source=1)
    assert data.view(torch.float32).equal(noise(FLOATS // 2, seed=1))


def over_two_interfaces():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        groups = list(pool.map(lambda rank: gloo_group(store, rank, 3, TIMEOUT, devices=2), range(3)))
        list(pool.map(exchange, range(3), groups))


@pytest.mark.slow
def test_transfers_that_make_progress_outlast_the_timeout():
    private = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*private, SHAPE], check=False).returncode:
        pytest.skip("needs network namespaces and tc")
    command = [*private, f'{SHAPE} && exec "$0" -m {__name__}', sys.executable]
    subprocess.run(command, cwd=ROOT, timeout=200, check=True)


@pytest.mark.parametrize("width", [1, 2**18])
def test_silence_ends_a_transfer_and_what_waits_behind_it(width):
    def worker(rank, gloo):
        if rank:
            group = FixedGroup(gloo)
            pending = group.all_to_all(torch.ones(2, width))
            for wait in (lambda: group.share("behind it", None), pending):
                with pytest.raises(ExchangeError, match="did not answer in time"):
                    wait()

    run_ranks(2, worker, timeout=1.0)


def test_a_collective_that_a_cut_does_not_wake_lets_go_of_its_group_in_the_end(monkeypatch):
    """Gloo does not wake one whose message waits behind another that was half sent."""
    monkeypatch.setattr(watchdog, "_close_connections", lambda *_: None)
    monkeypatch.setattr(collectives, "_TRANSFER_SECONDS", 0.5)

    def worker(rank, gloo):
        if rank:
            FixedGroup(gloo).all_to_all(torch.ones(2, 1))
            wait_until(lambda: not transport_of(gloo).watchdog.is_busy)
            assert "silence" in transport_of(gloo).watchdog.failure

    run_ranks(2, worker, timeout=1.0)


def test_a_cut_ends_a_wait_that_gloo_does_not_and_one_thread_keeps_the_group_meanwhile(monkeypatch):
    monkeypatch.setattr(watchdog, "_close_connections", lambda *_: None)
    ours, theirs = run_ranks(2, lambda rank, gloo: gloo)
    group, kept, threads = FixedGroup(ours), weakref.ref(ours), set(threading.enumerate())
    [work] = transport_of(ours).broadcast(torch.zeros(1, dtype=torch.uint8), 1)
    cut(ours, "cut by the test")
    assert len(set(threading.enumerate()) - threads) == 1
    with pytest.raises(ExchangeError, match="cut by the test"):
        group._wait(work)
    with pytest.raises(ExchangeError, match="cut by the test"):
        group.share("after the cut", None)
    del group, ours
    assert kept() is not None
    FixedGroup(theirs).broadcast(torch.ones(1, dtype=torch.uint8), 1)
    wait_until(lambda: gc.collect() >= 0 and kept() is None)


def test_members_with_unlike_timeouts_cut_their_data_alike():
    def worker(rank, gloo):
        gloo.set_timeout(timedelta(seconds=20 + 100 * rank))
        group = FixedGroup(gloo)
        data = group.broadcast(noise(2**20, seed=rank).view(torch.uint8))
        return data.view(torch.float32), group.all_gather(noise(2**20, seed=rank))()

    for data, rows in run_ranks(2, worker):
        assert (
            data.equal(noise(2**20, seed=0)) and rows[0].equal(data) and rows[1].equal(noise(2**20, seed=1))
        )


if __name__ == "__main__":
    run_ranks(3, exchange, TIMEOUT)
    run_ranks(3, first_weights, TIMEOUT)
    over_two_interfaces()
