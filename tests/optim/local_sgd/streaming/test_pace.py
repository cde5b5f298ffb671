"""The schedule that follows from a budget, and under "auto" from a model of a link."""

import math
import random
from types import SimpleNamespace

import pytest

from thinwire.optim.local_sgd.state.flat import deal
from thinwire.optim.local_sgd.streaming.pace import BoundedPace, Pace
from thinwire.optim.local_sgd.streaming.riders import Clock, Timing

GPT2 = [
    50257 * 768,
    1024 * 768,
    *[768 * 2304, 768 * 768, 768 * 3072, 768 * 3072, *[768] * 6, 2304, 3072] * 12,
]


def fragments_of(pace, sizes):
    owners = deal(sizes, pace.fragments)
    return [[s for s, owner in zip(sizes, owners, strict=True) if owner == f] for f in range(pace.fragments)]


def payload(pace, sizes):
    """All-to-all and all-gather each carry (N - 1) / N of an encoding. A pair swaps one."""
    return 2 * sum(sizes) * (pace.width + 1 / 16) / 8 * (pace.members - 1) / pace.members


@pytest.mark.parametrize("seed", range(20))
def test_no_flight_exceeds_the_budget_of_its_steps_and_little_of_it_is_left(seed):
    chance = random.Random(seed)
    members, bits = chance.choice([2, 3, 4, 16]), 10 ** chance.uniform(-2, -0.5)
    sizes = GPT2 if seed % 2 else [chance.randrange(10**4, 10**6) for _ in range(chance.randrange(20, 200))]
    (pace := Pace(members)).fit(sizes, budget := bits * sum(sizes) / 8)
    steps = [pace.steps_for(fragment, budget) for fragment in fragments_of(pace, sizes)]
    for fragment, count in zip(fragments_of(pace, sizes), steps, strict=True):
        assert 1.04 * payload(pace, fragment) <= (count - 0.3) * budget  # and its round trips take time
    assert payload(pace, sizes) > 0.75 * (sum(steps) - 0.3 * len(steps)) * budget


def test_values_get_more_bits_only_where_that_costs_no_step():
    """On four workers, each bit of a value is about 1.7 bits on the wire."""
    plans = []
    for bits in (0.04, 0.2, 3, 6, 12, 100):
        (pace := Pace(4)).fit(GPT2, budget := bits * sum(GPT2) / 8)
        plans.append((pace.width, pace.fragments == pace.steps_for(GPT2, budget) == 1))
    assert plans == [(1, False), (1, False), (1, True), (2, True), (4, True), (8, True)]


@pytest.mark.parametrize("latency", [0.001, 0.15])
def test_it_follows_a_link_that_changes_and_the_bound_never_falls(latency):
    """Steps take half a second, and a flight leaves when the last member's step ends."""
    sizes, step_seconds = GPT2[2:], 0.5
    pace, step, measured = BoundedPace.following_the_link(sizes, 4, 0), 1, 0.0
    for bits in (0.2, 0.04, 1.0, 0.1):
        rate, log = bits * sum(sizes) / 8 / step_seconds, []
        for _ in range(30):
            fragments, bound = fragments_of(pace, sizes), pace.bound
            nbytes = pace.bytes_for(fragments[pace.turn % len(fragments)])
            steps = math.ceil((nbytes / rate + latency) / step_seconds + 0.25)
            pace.follow(sizes, [Timing(step, step_seconds, measured, latency)] * 4)
            pace.turn, step, measured = pace.turn + 1, step + steps, 1 / rate
            assert pace.bound >= bound
            assert step <= bound or bits == 0.1  # a fall to a fifth holds nobody up. One to a tenth may
            assert pace.bound <= pace.slowest + 256
            log.append((nbytes / rate, steps, pace.bound - step))
        busy, steps, room = zip(*log[4:], strict=True)
        assert sum(busy) > 0.7 * sum(steps) * step_seconds and max(steps) <= 12
        assert min(room) > max(steps)  # so nobody waits for the next flight


@pytest.mark.parametrize("speed", [1.0, 1.01, 1.2, 3.0])
def test_a_fast_member_gets_no_further_ahead_than_a_stop_can_wait(speed):
    """The slowest takes a second for a step, and four for a flight."""
    pace, fast = BoundedPace.following_the_link(GPT2, 2, 0), 1.0
    for slow in range(1, 4000, 4):
        pace.follow(GPT2, [Timing(slow, 1.0), Timing(int(fast), 1 / speed)])
        fast = min(fast + 4 * speed, pace.bound)
        assert slow + 4 <= fast <= slow + 17


def test_the_lead_has_its_limit_also_while_a_joiner_has_no_step_time():
    (pace := BoundedPace.following_the_link(GPT2, 2, 0)).follow(GPT2, [Timing(150, 1.0), Timing(150)])
    assert pace.bound == 150 + 256


def test_neither_a_burst_nor_a_late_probe_makes_a_slow_link_look_fast(monkeypatch):
    """A link lets its first bytes through at once, and a probe may wait behind the flight before it."""
    sizes, clock = GPT2[2:], Clock()
    monkeypatch.setattr(
        "thinwire.optim.local_sgd.streaming.riders.time", SimpleNamespace(monotonic=[0.5, 0.0].pop)
    )
    clock.tick(0), clock.tick(0)
    pace = BoundedPace.following_the_link(sizes, 4, 0)
    measured = pace.bytes_for(fragments_of(pace, sizes)[0])
    clock.note_flight(0.07, measured, latency=0.06)
    clock.note_flight(0.07, measured, latency=2.0)
    pace.follow(sizes, [clock.timing(1)] * 4)
    assert 2 * measured < pace.bytes_for(fragments_of(pace, sizes)[0]) < 6 * measured
