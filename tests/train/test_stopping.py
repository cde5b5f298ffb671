"""Signals as requests to stop, and when the workers hear of them."""

import signal

import pytest

from tests.support.ranks import run_ranks
from thinwire.comm import FixedGroup
from thinwire.train.stopping import Request, StopPoll, StopSignal


@pytest.fixture
def ignored_sigint():
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_ignored_signal_stays_so(ignored_sigint):
    with StopSignal() as stop:
        signal.raise_signal(signal.SIGINT)
    assert stop.request is Request.NONE


def test_only_a_second_ctrl_c_interrupts_and_handlers_come_back(ignored_sigint):
    calls = []
    with StopSignal(lambda: calls.append(None), always=[signal.SIGINT]) as stop:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)
        assert stop.request is Request.SIGNAL and len(calls) == 3
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN


@pytest.mark.parametrize(
    ("step_seconds", "local_steps", "polls"),
    [(0.001, 0, range(12)), (0.001, 5, [0, 5, 10]), (0.25, 50, [0, 4, 8]), (9.0, 50, range(12))],
)
def test_local_steps_are_polled_every_two_seconds_of_the_slowest(step_seconds, local_steps, polls):
    def worker(rank, group):
        stop, met, stops = StopSignal(), [], []
        poll = StopPoll(FixedGroup(group), stop)
        for step in range(12):
            if (rank, step) == (1, 6):
                stop.ask(Request.SIGNAL)
            before = group._get_sequence_number_for_group()
            result = poll.start(step_seconds * (1 + rank), local_steps, [10.0 + rank])()
            met += [step] * (group._get_sequence_number_for_group() - before)
            stops += [step] * bool(result and result.run_stops)
            assert result is None or result.numbers.tolist() == [[10], [11]]
        return met, stops

    assert run_ranks(2, worker) == [(list(polls), [step for step in polls if step >= 6])] * 2
