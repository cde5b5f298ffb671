"""What becomes of a faulty member, under each kind of exchange and in each kind of group."""

import contextlib
import re

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import thinwire
from tests.support import fleet as fleets
from tests.support.faults import SHAPES, gradient, set_gradients
from tests.support.fleet import run_all, wait_until
from tests.support.machines import machines
from tests.support.pool import on_ranks
from tests.support.ranks import clones, make_params, run_ranks, same_bits
from tests.support.sharded_votes import grid
from thinwire.cli.status import describe
from thinwire.elastic import inquire
from thinwire.errors import WOULD_RECUR, FaultyWorkerError
from thinwire.exchange import layout
from thinwire.sync import left_out

LR, BETAS = 0.01, (0.9, 0.95)


def steps_in(caplog, pattern):
    """Each of the lines comes from the first worker and from the one that it is about."""
    return sorted({int(step) for step in re.findall(pattern, caplog.text)})


def expected_weights(kind_of, voters_by_step, aggregate="vote"):
    """The paper's formula, with ties left at zero."""
    weights, momenta = clones(make_params(*SHAPES)), {}
    for step, voters in enumerate(voters_by_step):
        for index, weight in enumerate(weights):
            votes = torch.zeros_like(weight)
            for rank in voters_by_step[0]:
                own = gradient(SHAPES[index], index, rank, step, kind_of(rank, step))
                momentum = momenta.setdefault((rank, index), torch.zeros_like(own))
                votes += (BETAS[0] * momentum + (1 - BETAS[0]) * own).sign() * (rank in voters)
                momentum.mul_(BETAS[1]).add_((1 - BETAS[1]) * own)
            weight -= LR * (votes.sign() if aggregate == "vote" else votes / len(voters))
    return weights


@pytest.mark.parametrize(
    ("size", "options", "overlaps"),
    [
        (4, {"ties": "zero"}, False),
        (5, {"ties": "zero"}, True),
        (4, {"aggregate": "average", "rounds": 1}, False),
    ],
)
def test_a_vote_is_that_of_the_others_until_it_recovers(caplog, monkeypatch, size, options, overlaps):
    monkeypatch.setattr(layout, "STREAMED_BUCKET_WORDS", 1)
    monkeypatch.setattr(left_out, "_STEPS_TO_RECOVER", 2)  # a fixed group cannot send it away

    def kind_of(rank, step):
        return "random" if rank == 1 and step < 24 else "sound"

    def work(rank, group):
        params = make_params(*SHAPES)
        optimizer = thinwire.Lion(params, LR, BETAS, group=group, **options)
        for step in range(44):
            optimizer.zero_grad()
            with optimizer.overlap() if overlaps else contextlib.nullcontext():
                own = [gradient(shape, i, rank, step, kind_of(rank, step)) for i, shape in enumerate(SHAPES)]
                torch.autograd.backward(params, own)
            optimizer.step()
        return clones(params)

    results = run_ranks(size, work)
    (out,) = steps_in(caplog, r"worker 1 is left out after step (\d+): its gradients are random")
    (back,) = steps_in(caplog, r"worker 1 counts again after step (\d+)")
    voters = [[rank for rank in range(size) if rank != 1 or not out <= step < back] for step in range(44)]
    assert same_bits(*results) and out < 24 < back
    torch.testing.assert_close(
        results[0], expected_weights(kind_of, voters, options.get("aggregate", "vote"))
    )


def test_a_worker_can_be_told_not_to_check(caplog):
    def work(rank, group):
        optimizer = thinwire.Lion(params := make_params(*SHAPES), LR, BETAS, ties="zero", group=group)
        optimizer.checks_faults = rank != 1
        for step in range(24):
            set_gradients(params, rank, step, "random" if rank == 1 else "sound")
            optimizer.step()
        return clones(params)

    expected = expected_weights(lambda rank, _: "random" if rank == 1 else "sound", [range(4)] * 24)
    torch.testing.assert_close(run_ranks(4, work)[0], expected)
    assert "left out" not in caplog.text


@pytest.mark.parametrize(
    "options", [{"sync_interval": 2}, {"sync_interval": 2, "warmup_steps": 99}, {"bits": 16}], ids=str
)
def test_a_mean_does_not_depend_on_a_worker_that_is_left_out(caplog, options):
    def work(rank, group, factor):
        params = make_params(*SHAPES)
        optimizer = thinwire.LocalSGD(torch.optim.SGD(params, LR), group=group, **options)
        for step in range(44):
            set_gradients(params, rank, step, "random" if rank == 1 else "sound")
            params[0].grad *= factor if rank == 1 and step > 34 else 1
            optimizer.step()
        optimizer.sync()
        return clones(params)

    first, second = (run_ranks(4, lambda *place, factor=factor: work(*place, factor)) for factor in (1, -1))
    assert same_bits(*first, *second)
    assert {*re.findall(r"worker (\d) (?:is left out|counts).*: (.*)", caplog.text)} == {
        ("1", "its gradients are random")
    }


@pytest.mark.parametrize("options", [{"sync_interval": 2}, {"bits": 16}], ids=str)
def test_weights_that_blow_up_reach_nobody_and_are_replaced(caplog, options):
    def work(rank, group):
        params = make_params(*SHAPES)
        optimizer = thinwire.LocalSGD(torch.optim.SGD(params, LR), group=group, **options)
        for step in range(50):
            set_gradients(params, rank, step)
            optimizer.param_groups[0]["lr"] = 1e6 if (rank, step) == (2, 12) else LR
            optimizer.step()
        own = clones(params)
        optimizer.sync()
        return own + clones(params)

    assert max(weight.abs().max() for weights in run_ranks(4, work) for weight in weights) < 20
    assert re.search("worker 2 is left out .*: the moves of its weights are huge", caplog.text)
    assert "worker 2 counts again" in caplog.text


class Voter(fleets.Worker):
    def __init__(self, group, seed):
        super().__init__(group, seed, SHAPES, weight_decay=0)
        self.before_step = lambda step: set_gradients(self.params, seed, step, self.kind_of(seed, step))

    @staticmethod
    def kind_of(seed, step):
        return "stale" if seed == 1 else "sound"


def test_at_a_hub_it_is_left_out_shown_and_at_last_sent_away(fleet, caplog, monkeypatch):
    monkeypatch.setattr(left_out, "_STEPS_TO_RECOVER", 12)
    hub = fleet.hub()
    workers = fleet.found(4, worker=Voter, unreachable=range(4))
    fleets.train(workers, 24)
    wait_until(lambda: inquire(hub.address)["members"][1]["fault"])
    remarks = [line.endswith("left out: its gradients are stale") for line in describe(inquire(hub.address))]
    assert remarks[3:7] == [False, True, False, False]
    errors = run_all(workers, lambda worker: worker.train(40))
    assert [type(error) for error in errors] == [type(None), FaultyWorkerError, type(None), type(None)]
    assert "its gradients are stale" in str(errors[1]) and isinstance(errors[1], WOULD_RECUR)
    (out,) = steps_in(caplog, r"worker 1 is left out after step (\d+)")
    assert workers[1].steps == out + 12
    fleets.assert_identical([workers[0], *workers[2:]])
    expected = expected_weights(Voter.kind_of, [range(4)] * out + [[0, 2, 3]] * (40 - out))
    torch.testing.assert_close(clones(workers[0].params), expected)


def test_it_stays_if_the_others_would_be_too_few_and_a_joiner_agrees_with_them(fleet, monkeypatch):
    monkeypatch.setattr(left_out, "_STEPS_TO_RECOVER", 2)
    workers = fleet.found(3, worker=Voter, min_workers=3)
    assert len(fleets.train(workers, 30)) == 3
    monkeypatch.setattr(left_out, "_STEPS_TO_RECOVER", 10**9)
    workers.append(fleet.add(workers[0], worker=Voter))
    fleets.train_until(workers, lambda worker: len(worker.group.members) == 4)
    fleets.assert_identical(workers)


class Streamer(fleets.Worker):
    def __init__(self, group, seed):
        super().__init__(group, seed, SHAPES)
        self.optimizer = thinwire.LocalSGD(torch.optim.SGD(self.params, LR), bits="auto", group=group)
        self.calls = 0

    def step(self):
        set_gradients(self.params, self.seed, self.calls % 50, "random" if self.seed == 1 else "sound")
        self.optimizer.step()
        self.calls += 1


def test_at_its_own_pace_it_is_sent_away_and_the_others_go_on(fleet, near_bound, monkeypatch):
    monkeypatch.setattr(left_out, "_STEPS_TO_RECOVER", 10)
    workers = fleet.found(4, worker=Streamer)

    def work(worker):
        while worker.seed == 1 or not worker.calls or len(worker.group.members) == 4:
            worker.step()
        worker.optimizer.sync()

    errors = run_all(workers, work)
    assert [type(error) for error in errors] == [type(None), FaultyWorkerError, type(None), type(None)]
    assert same_bits(*(worker.params for worker in workers if worker.seed != 1))


def with_one_bad_shard(rank, factor, is_vote):
    """Only the second shard of replica 1 is faulty. `factor` is for the first, once the fault is known."""
    mesh, replica = grid(3, 2)["shard"], rank // 2

    def sharded(tensor):
        return distribute_tensor(tensor.detach(), mesh, [Shard(0)], src_data_rank=None)

    params = [torch.nn.Parameter(sharded(param)) for param in make_params(*SHAPES)]
    inner = torch.optim.SGD(params, LR)
    optimizer = thinwire.Lion(params, LR) if is_vote else thinwire.LocalSGD(inner, sync_interval=2)
    for step in range(30):
        for index, param in enumerate(params):
            own = gradient(SHAPES[index], index, replica, step, "stale" if rank == 3 else "sound")
            param.grad = sharded(own * (factor if rank == 2 and step > 23 else 1))
        optimizer.step()
    return [param.detach().full_tensor() for param in params]


@pytest.mark.slow
def test_a_fault_in_one_shard_leaves_its_whole_replica_out():
    for is_vote in (True, False):
        first, second = (on_ranks(6, with_one_bad_shard, factor, is_vote) for factor in (1, -1))
        assert same_bits(*first, *second)


@pytest.mark.parametrize("is_vote", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_machine_with_one_bad_card_is_sent_away_whole(caplog, monkeypatch, is_vote):
    monkeypatch.setattr(left_out, "_STEPS_TO_RECOVER", 4)

    def work(place):
        machine, group = place
        params, is_bad = make_params(*SHAPES), (machine, group.machine.rank) == (1, 1)
        if is_vote:
            optimizer = thinwire.Lion(params, LR, group=group)
        else:
            optimizer = thinwire.LocalSGD(torch.optim.SGD(params, LR), bits=16, group=group)
        for step in range(30):
            set_gradients(params, 2 * machine + group.machine.rank, step, "random" if is_bad else "sound")
            for param in params if is_bad else ():
                param.grad *= 30
            optimizer.step()
        optimizer.sync()
        return params

    with machines() as run:
        groups = run.found(2, 2, 1)
        results = run_all([(machine, group) for machine, each in enumerate(groups) for group in each], work)
        assert groups[0][0].numbers == [0, 0, 2]
    # A launcher would start the machine again after any other error.
    assert [type(result) for result in results] == [list, list, *[FaultyWorkerError] * 2, list]
    assert same_bits(*results[:2], *results[4:])
    assert {*re.findall(r"worker (\d) is left out", caplog.text)} == {"1"}
