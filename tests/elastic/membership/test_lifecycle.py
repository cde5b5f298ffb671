"""Finding the run. Everything here stays on loopback."""

import threading

import pytest

from tests.support.fleet import free_address, in_thread, wait_until
from thinwire import ElasticGroup
from thinwire.errors import ExchangeError, InputError


def test_a_port_that_is_taken(fleet):
    fleet.found(1)
    with pytest.raises(InputError, match=f"cannot listen on {fleet.address}: Address already in use"):
        ElasticGroup(fleet.address, rank=0, world_size=1)


def test_a_run_that_never_begins_names_who_is_missing_and_leaves_no_thread(fleet):
    threads = set(threading.enumerate())
    starting = [
        in_thread(
            lambda rank=rank: ElasticGroup(fleet.address, rank=rank, world_size=3, timeout=1.2 - rank / 10)
        )
        for rank in (0, 2)
    ]
    assert "worker 1 of 3 never came" in str(starting[0].exception(10))
    assert "some of its ranks never came" in str(starting[1].exception(10))
    with pytest.raises(ExchangeError, match=f"nobody answered at {fleet.address} within 0.2 s"):
        ElasticGroup(fleet.address, timeout=0.2)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_another_world_size_is_refused(fleet):
    first = in_thread(lambda: ElasticGroup(fleet.address, rank=0, world_size=2, timeout=10))
    with pytest.raises(InputError, match="world_size is 3 here, and 2 on rank 0"):
        ElasticGroup(fleet.address, rank=1, world_size=3, timeout=10)
    with ElasticGroup(fleet.address, rank=1, world_size=2), first.result(10) as group:
        assert group.size == 2


def test_any_one_of_several_addresses_will_do(fleet):
    members = fleet.found(2)
    with ElasticGroup(f"{free_address()}, {members[1].group.address}", timeout=10) as group:
        assert group.members == members[0].group.members
