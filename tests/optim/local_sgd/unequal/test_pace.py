"""How much a member sends, by what it and the others know of its link."""

import json
from dataclasses import asdict

import pytest

from thinwire.optim.local_sgd.state.worker import Progress
from thinwire.optim.local_sgd.streaming.riders import Report, Rider, Timing
from thinwire.optim.local_sgd.unequal.pace import UnequalPace

FAST, BYTES, NUMBERS = 250_000, 278_528, [2, 3, 5, 8]
SIZES = [2**21] * 2  # each is a fragment of BYTES


def told(pace, uplink):
    """Of a flight on which the last member reported that."""
    reports = [Report(rate=1, uplink=each) for each in (FAST, FAST, FAST, uplink)]
    riders = [Rider(Timing(4, 0.4), report, [[n]]) for report, n in zip(reports, NUMBERS, strict=True)]
    pace.follow(SIZES, riders, has_moved=True)
    return pace


def test_a_member_sends_less_before_the_others_have_heard_that_its_link_slowed():
    pace = told(UnequalPace(4, 2), FAST)
    assert not pace.division.shares and pace.stride_of(8, FAST, BYTES) == 1
    assert pace.stride_of(8, FAST / 10, BYTES) == 16 and pace.stride_of(5, FAST, BYTES) == 1


@pytest.mark.parametrize("delay", [0.05, 0.3])
def test_a_link_that_has_recovered_sends_everything_again_although_receipts_come_late(delay):
    pace, measured = told(UnequalPace(4, 2), FAST / 10), FAST / 10
    assert pace.division.shares[3] == 0
    for _ in range(24):
        nbytes = BYTES / pace.stride_of(8, measured, BYTES)
        told(pace, measured)
        measured = (measured + nbytes / (nbytes / FAST + delay)) / 2
    assert pace.stride_of(8, measured, BYTES) == 1


def test_a_link_that_stays_slow_is_seldom_tried():
    pace = UnequalPace(4, 2)
    strides = [told(pace, FAST / 10).stride_of(8, FAST / 10, BYTES) for _ in range(32)]
    assert sorted(strides) == [8] * 2 + [16] * 30


def test_the_latency_is_measured_again_once_the_slices_have_moved():
    pace = UnequalPace(4, 2)
    plans = [told(pace, uplink).plan_flight(8, is_timed=True) for uplink in (FAST, FAST / 10, FAST / 10)]
    assert [plan["measures_latency"] for plan in plans] == [False, True, False]


def test_the_early_result_of_a_slow_link_does_not_make_fragments_larger():
    """Its speed is not yet known to be far from the median, so the slices stay."""
    seen = [(45_000, 38_000), (60_000, 38_000), (45_000, 38_000), (24_000, 124_000)]
    riders = [
        Rider(Timing(4, 0.4, 1 / flight_speed, 0.25), Report(rate=1, uplink=uplink), [[number]])
        for number, (uplink, flight_speed) in enumerate(seen)
    ]
    (pace := UnequalPace(4, 16, flights=1)).follow(sizes := [2**17] * 32, riders, has_moved=True)
    seconds = pace.bytes_for(sizes) / pace.fragments / 38_000
    assert not pace.division.shares and 2 < seconds < 3.5  # five times the 0.55 s that the link is idle


def test_a_joiner_is_given_all_of_it():
    progress = Progress(pace=told(UnequalPace(4, 2), FAST / 10))
    assert Progress(**json.loads(json.dumps(asdict(progress)))) == progress
