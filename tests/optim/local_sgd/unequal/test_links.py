"""How a flight's bytes are shared among unequal links."""

import random

import pytest

from thinwire.optim.local_sgd.unequal.links import Division, divide

BYTES = 10**7


def seconds_by_member(division, speeds):
    """From a count of what each sends to each other."""
    members = range(len(speeds))
    shares, strides = (
        division.shares or [1 / len(speeds)] * len(speeds),
        division.strides or [1] * len(speeds),
    )
    sent = [sum(shares[to] / strides[by] + shares[by] for to in members if to != by) for by in members]
    return [BYTES * each / speed for each, speed in zip(sent, speeds, strict=True)]


def divided(speeds, before=None, idle_seconds=0.0):
    return divide(speeds, BYTES, before or Division(), idle_seconds=idle_seconds)


def test_owners_finish_together():
    speeds = [3e6, 2e6, 2e6, 1.5e6]
    seconds = seconds_by_member(division := divided(speeds), speeds)
    assert division.strides == [1] * 4 and seconds == pytest.approx([seconds[0]] * 4, rel=1e-3)


def test_a_slow_link_does_not_set_the_pace_and_is_given_a_slice_again():
    speeds = [1e6, 1e6, 1e6, 1e5]
    *others, slow = seconds_by_member(division := divided(speeds), speeds)
    assert division.shares[3] == 0 and 0.8 * max(others) < slow <= max(others) < 17
    assert divided([1e6] * 4, division) == Division()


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
            assert max(seconds_by_member(division, speeds)) <= max(seconds_by_member(Division(), speeds))
