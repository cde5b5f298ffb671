"""Large rows take another path over Gloo than small ones, with the same results and the same failures."""

import gc
import threading

import pytest
import torch
import torch.distributed as dist

from tests.support.pool import on_ranks
from tests.support.ranks import gloo_group, noise, run_ranks
from thinwire.comm import FixedGroup, has_arrived
from thinwire.comm.duplex import can_be_duplex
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


def kind_of_default_group(rank):
    return can_be_duplex(dist.group.WORLD)


def test_only_a_group_with_one_interface_takes_that_path():
    assert (
        can_be_duplex(gloo_group(dist.HashStore(), 0, 1)) and on_ranks(2, kind_of_default_group) == [True] * 2
    )
    assert not can_be_duplex(gloo_group(dist.HashStore(), 0, 1, devices=2))
