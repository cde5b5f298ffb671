"""Overlapped votes and Muon, while members come and go."""

import contextlib

import pytest
import torch

from tests.support.fleet import (
    BETAS,
    LR,
    Worker,
    assert_each_step_once,
    assert_identical,
    run_all,
    train,
    train_until,
)
from tests.support.ranks import noise
from thinwire import Muon, ThinwireError
from thinwire.errors import ExchangeError
from thinwire.exchange import layout


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(layout, "STREAMED_BUCKET_WORDS", 1)


class Overlapping(Worker):
    """The gradients of `Worker`, through a backward pass. A loss rides with each step."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.in_backward = lambda step: None
        self.params[0].register_hook(lambda _: self.in_backward(self.steps))

    def backward(self):
        self.optimizer.zero_grad()
        parts = [
            (p * noise(*p.shape, seed=(self.seed, self.steps, i))).sum() for i, p in enumerate(self.params)
        ]
        is_plain = self.seed == 2 and self.steps % 2
        with contextlib.nullcontext() if is_plain else self.optimizer.overlap():
            sum(parts).backward()

    def step(self):
        self.backward()
        losses = self.group.gather_with_step(torch.ones(3))
        self.optimizer.step()
        self.voters[self.steps - 1] = [member.number for member in self.group.members]
        assert losses().shape == (len(self.group.members), 3)


class Orthogonalising(Overlapping):
    def __init__(self, group, seed):
        super().__init__(group, seed)
        self.optimizer = Muon(zip("abc", self.params, strict=True), LR, BETAS, group=group, momentum_bits=8)


class InOneRound(Overlapping):
    def __init__(self, group, seed):
        super().__init__(group, seed, rounds=1)


@pytest.mark.parametrize(("kind", "victim"), [(Overlapping, 0), (Overlapping, 3), (InOneRound, 1)])
def test_a_death_after_its_first_ballots_loses_no_step(fleet, kind, victim):
    workers = fleet.found(4, worker=kind)
    workers[victim].in_backward = lambda step: workers[victim].die() if step == 3 else None
    survivors = train(workers, 7)
    assert_each_step_once(survivors, 7)
    assert [len(survivors[0].voters[step]) for step in range(7)] == [4, 4, 4, 3, 3, 3, 3]


@pytest.mark.parametrize("kind", [Overlapping, Orthogonalising, InOneRound])
def test_a_joiner_takes_the_order_of_the_buckets(fleet, kind):
    members = fleet.found(3, worker=kind)
    train(members, 3)
    everyone = [*members, fleet.add(members[1], worker=kind)]
    train_until(everyone, lambda worker: len(worker.group.members) == 4)
    assert_identical(everyone)


def test_a_joiner_may_be_the_first_to_overlap(fleet):
    members = fleet.found(2)
    train(members, 3)
    joiner = fleet.add(members[1], worker=Overlapping)
    joiner.seed = 7

    def step():
        joiner.backward()
        joiner.optimizer.step()
        joiner.voters[joiner.steps - 1] = []

    joiner.step = step
    train_until([*members, joiner], lambda worker: len(worker.group.members) == 3)
    assert_identical([*members, joiner])


def test_nothing_follows_early_ballots_that_failed(fleet):
    """A member that got further would take the loss that rides along for a reply, and Gloo would abort."""
    workers = fleet.found(3, worker=Overlapping)
    train(workers, 2)
    voters, later = workers[0].group._rounds.session.holders, []

    def fail_once(*args, **kwargs):
        voters.all_to_all = lambda rows, **_: later.append(rows) or fail_once()
        raise ExchangeError("a member has gone")

    voters.all_to_all = fail_once
    assert_each_step_once(train(workers, 4), 4)
    assert not later


def test_bytes_sent_early_are_counted(fleet):
    workers = fleet.found(2, worker=Overlapping)
    train(workers, 2)
    sent = [workers[0].optimizer.stats.bytes_sent]
    for steps, worker_kind in ((3, Overlapping), (4, Worker)):
        run_all(workers, worker_kind.step)
        assert workers[0].steps == steps
        sent.append(workers[0].optimizer.stats.bytes_sent)
    assert sent[1] - sent[0] == sent[2] - sent[1] + 12  # the loss that rode along


def test_clipping_and_other_rounds_are_refused(fleet):
    def misuse(worker):
        worker.backward()
        with pytest.raises(ThinwireError, match="must follow overlap"):
            worker.group.share("a log", 1)
        worker.params[2].grad.clamp_(-0.1, 0.1)
        with pytest.raises(ThinwireError, match="a gradient changed"):
            worker.optimizer.step()

    workers = fleet.found(2, worker=Overlapping)
    train(workers, 2)
    assert run_all(workers, misuse) == [None, None]
    assert_each_step_once(train(workers, 4), 4)
