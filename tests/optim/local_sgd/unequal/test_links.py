"""How a flight's bytes are shared among unequal links."""

import random

import pytest

from thinwire.optim.local_sgd.unequal.links import Division, divide

BYTES = 10**7


def hops(division, speeds):
    """The seconds that each member takes for each, from a count of what it sends to each other."""
    members = range(len(speeds))
    shares, strides = (
        division.shares or [1 / len(speeds)] * len(speeds),
        division.strides or [1] * len(speeds),
    )
    first = [
        sum(BYTES * shares[to] / strides[by] / speeds[by] for to in members if to != by) for by in members
    ]
    return first, [sum(BYTES * shares[by] / speeds[by] for to in members if to != by) for by in members]


def seconds(division, speeds):
    """No reply can leave before the last part has come."""
    return sum(map(max, hops(division, speeds)))


def divided(speeds, before=None, idle_seconds=0.0):
    return divide(speeds, BYTES, before or Division(), idle_seconds=idle_seconds)


def test_owners_finish_together():
    speeds = [4e6, 3e6, 3e6, 1.5e6]
    division = divided(speeds, Division([0.1, 0.1, 0.1, 0.7], [1] * 4))
    _, second = hops(division, speeds)
    assert division.strides == [1] * 4 and second == pytest.approx([second[0]] * 4, rel=1e-3)


@pytest.mark.parametrize("slow", [1e5, 2e5, 4e5])
def test_a_slow_link_holds_up_neither_hop_and_is_given_a_slice_again(slow):
    speeds = [1e6, 1e6, 1e6, slow]
    (*others, own), _ = hops(division := divided(speeds), speeds)
    assert division.shares[3] == 0 and 0.6 * max(others) < own <= max(others)
    # Three owners each send 2/3 and then 3 times 1/3, where four send 3/4 twice.
    assert seconds(Division(), [1e6] * 4) / seconds(division, speeds) == pytest.approx(0.9, rel=1e-3)
    assert divided([1e6] * 4, division) == Division()


def test_strides_follow_a_link_while_the_slices_stay():
    before = divided([1e6, 1e6, 1e6, 1e5])
    after = divided([1.25e6, 1e6, 1e6, 3e5], before)
    assert after.shares == before.shares and 1 < after.strides[3] < before.strides[3] / 2


def test_noise_gives_no_owner_a_larger_slice():
    assert divided([1.1e6, 1e6, 0.9e6, 1e5]).shares == [0.3333, 0.3333, 0.3333, 0]


def test_slices_from_wrong_speeds_are_corrected():
    before = Division([0.46, 0.27, 0.27, 0.0], [1, 1, 1, 16])
    assert divided([2e5, 2e5, 2e5, 2e4], before).shares == [0.3333, 0.3333, 0.3333, 0]


def test_noise_and_short_flights_change_nothing():
    chance = random.Random(0)
    assert all(divided([chance.uniform(0.9, 1.1) for _ in range(4)]) == Division() for _ in range(100))
    assert divided([1e9, 1e9, 1e9, 1e8], idle_seconds=1.0) == divided([0, 0, 0, 1e5]) == Division()


def test_any_division_is_whole_and_no_slower_than_equal_slices():
    chance = random.Random(0)
    for _ in range(300):
        speeds = [10 ** chance.uniform(4, 8) for _ in range(chance.randint(2, 12))]
        if (division := divided(speeds)).shares:
            assert sum(division.shares) == pytest.approx(1, abs=1e-2) and min(division.shares) >= 0
            assert 2 * division.strides.count(1) >= len(speeds)
            assert seconds(division, speeds) <= seconds(Division(), speeds)
