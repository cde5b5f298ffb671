"""Large rows take another path over Gloo than small ones, with the same results and the same failures."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.support import ROOT
from tests.support.pool import on_ranks
from tests.support.ranks import gloo_group, noise, run_ranks
from thinwire.comm import FixedGroup, has_arrived
from thinwire.comm.transport.gloo import transport_of
from thinwire.errors import ExchangeError

LARGE = 2**20  # more than a socket takes at once


@pytest.mark.parametrize("size", [2, 3, 4])
def test_rows_of_mixed_sizes_in_flight_together(size):
    widths = [LARGE, 3, 4096, 4095, LARGE]

    def worker(rank, gloo):
        group = FixedGroup(gloo)
        pending = [group.all_to_all(noise(size, n, seed=(rank, i))) for i, n in enumerate(widths)]
        gathered = group.all_gather(noise(LARGE, 2, seed=rank)[:, 0])
        return [finish() for finish in reversed(pending)][::-1], gathered()

    for rank, (results, gathered) in enumerate(run_ranks(size, worker)):
        for source in range(size):
            for index, width in enumerate(widths):
                assert results[index][source].equal(noise(size, width, seed=(source, index))[rank])
            assert gathered[source].equal(noise(LARGE, 2, seed=source)[:, 0])


def test_it_can_be_polled_and_outlives_a_caller_that_never_waits():
    is_polled = threading.Event()

    def worker(rank, gloo):
        group = FixedGroup(gloo)
        if rank == 1:
            assert is_polled.wait(20)
            return group.all_to_all(torch.ones(2, LARGE))()[0].sum().item(), group.share("after", rank)
        had_arrived = has_arrived(group.all_to_all(torch.full((2, LARGE), 2.0)))
        gc.collect()
        is_polled.set()
        return had_arrived, group.share("after", rank)

    assert run_ranks(2, worker) == [(False, [0, 1]), (2 * LARGE, [0, 1])]


def test_a_member_that_never_comes_is_a_timeout():
    def worker(rank, gloo):
        if rank:
            with pytest.raises(ExchangeError):
                FixedGroup(gloo).all_to_all(torch.ones(3, LARGE))()
        return rank

    assert run_ranks(3, worker, timeout=2.0) == [0, 1, 2]


def is_default_group_duplex(rank):
    return transport_of(dist.group.WORLD).is_duplex


def test_only_a_group_with_one_interface_takes_that_path():
    assert transport_of(gloo_group(dist.HashStore(), 0, 1)).is_duplex
    assert on_ranks(2, is_default_group_duplex) == [True] * 2
    assert not transport_of(gloo_group(dist.HashStore(), 0, 1, devices=2)).is_duplex


def test_over_two_interfaces_large_rows_go_in_columns_and_arrive_whole():
    store, width = dist.HashStore(), 50_001  # a few pieces, and a short last one

    def worker(rank):
        group = FixedGroup(gloo_group(store, rank, 2, devices=2))
        finish = group.all_to_all(noise(2, width, seed=rank))
        return group, finish().clone(), finish()

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(worker, range(2)))
    for rank, (_, first, again) in enumerate(results):
        assert first.equal(torch.stack([noise(2, width, seed=r)[rank] for r in range(2)])) and again.equal(
            first
        )


_HOLDS_A_TENSOR_AT_EXIT = """
import atexit, os, threading, time, torch
from tests.support.ranks import gloo_group
from thinwire.comm.transport.gloo import transport_of
backend = torch.zeros(4, dtype=torch.uint8)
transport = transport_of(gloo_group(torch.distributed.HashStore(), 0, 1))
backend.grad = transport._bytes(torch.zeros(1))  # held from C++ alone, as by a collective
def let_go(held):
    time.sleep(0.3)
    print("released", flush=True)
    held.clear()
threading.Thread(target=let_go, args=([backend],), daemon=True).start()
del backend
atexit._run_exitfuncs()
os._exit(0)
"""


def test_the_exit_waits_until_gloo_has_let_go_of_its_tensors():
    command = [sys.executable, "-c", _HOLDS_A_TENSOR_AT_EXIT]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=120) == "released\n"
