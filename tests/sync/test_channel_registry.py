"""Only an optimizer that the program still holds costs the others on its group a round trip."""

import gc

import pytest

from tests.support.ranks import make_params, run_ranks, set_gradients
from thinwire import Lion


def bytes_of_a_later_step(optimizer, rank):
    for step in range(2):
        set_gradients(optimizer.param_groups[0]["params"], rank, step)
        before = optimizer.stats.bytes_sent
        optimizer.step()
    return optimizer.stats.bytes_sent - before


@pytest.mark.parametrize("is_dropped", [True, False])
def test_an_earlier_optimizer_counts_until_it_is_dropped_and_not_until_it_is_collected(is_dropped):
    def worker(rank, group):
        first = Lion(make_params((64,)), group=group)
        alone = bytes_of_a_later_step(first, rank)
        first.cycle = first
        if is_dropped:
            del first
        return bytes_of_a_later_step(Lion(make_params((64,)), group=group), rank) - alone

    gc.disable()
    try:
        assert run_ranks(2, worker) == [0 if is_dropped else 8] * 2
    finally:
        gc.enable()
