"""Workers die, freeze and leave, at every phase of a step and of the recovery."""

import threading
import time

import pytest
import torch

import thinwire
from tests.support.fleet import (
    Crash,
    assert_each_step_once,
    assert_identical,
    in_thread,
    run_all,
    train,
    wait_until,
)
from tests.support.ranks import clones, momenta, run_ranks, same_bits, set_gradients
from thinwire.comm.serialization import Payload
from thinwire.elastic import Witness
from thinwire.elastic.membership import protocol
from thinwire.elastic.session import Session
from thinwire.errors import ExchangeError, MismatchError, ThinwireWarning

BALLOTS, RESULTS = 0, 1  # the two collectives of a step among three or more


def at_step(step, action):
    return lambda now: action() if now == step else None


def losses(worker):
    return [(e.member.number, e.kind, e.reason) for e in worker.group.take_events() if e.kind != "joined"]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_calm_run_follows_the_formula(fleet, size):
    workers = fleet.found(size)
    assert_each_step_once(train(workers, 6), 6)
    assert [worker.group.rank for worker in workers] == list(range(size))


def test_a_calm_run_equals_a_fixed_group_in_bits_and_bytes(fleet):
    def work(worker, steps=8):
        worker.optimizer.ties = "alternate"
        for step in range(steps):
            sent = worker.optimizer.stats.bytes_sent
            set_gradients(worker.params, worker.seed, step)
            worker.optimizer.step()
        return worker.params, worker.optimizer.stats.bytes_sent - sent

    elastic = run_all(fleet.found(4), work)
    fixed = run_ranks(4, lambda rank, group: work(type(fleet.workers[0])(group, rank)))
    assert same_bits(elastic[0][0], fixed[0][0]) and elastic[0][1] == fixed[0][1] > 0


@pytest.mark.parametrize("kind", [thinwire.Lion, thinwire.Muon])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_member_that_is_left_alone_steps_as_a_worker_without_a_group_does(fleet, kind, dtype):
    def run(group):
        torch.manual_seed(0)
        layers = torch.nn.Embedding(70, 5), torch.nn.Linear(5, 9), torch.nn.Linear(9, 2)
        model = torch.nn.Sequential(*layers).to(dtype)
        unused = model[0].weight[3:].clone()
        optimizer = kind(model.named_parameters() if kind is thinwire.Lion else model, lr=0.01, group=group)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(3)).square().mean().backward()
            optimizer.step()
            assert torch.equal(model[0].weight[3:], unused)
        return list(model.parameters()) + momenta(optimizer)

    first, second = fleet.found(2)
    second.kill()
    assert same_bits(run(first.group), run(thinwire.SoloGroup()))


@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize(
    ("collective", "moment"),
    [(BALLOTS, "before"), (BALLOTS, "after"), (RESULTS, "before"), (RESULTS, "after")],
)
def test_a_death_at_any_phase_loses_no_step(fleet, victim, collective, moment):
    workers = fleet.found(4)
    workers[victim].on_collective(2, collective, **{moment: workers[victim].die})
    survivors = train(workers, 5)
    assert len(survivors) == 3
    assert_each_step_once(survivors, 5)
    assert victim in survivors[0].voters[1] and victim not in survivors[0].voters[3]
    assert losses(survivors[0]) == [(victim, "lost", "its process has ended")]


def test_a_death_before_the_first_step(fleet):
    workers = fleet.found(3)
    workers[0].kill()
    assert_each_step_once(train(workers[1:], 3), 3)
    assert workers[2].group.numbers == [1, 2] and (workers[2].group.rank, workers[2].group.size) == (1, 2)


def script_partial_delivery(workers, victim, reached, step=2):
    """The victim's share of the result gets to the workers in `reached` alone, and then it dies."""
    unreached = [worker for worker in workers if worker is not victim and worker not in reached]
    arrived = threading.Barrier(len(unreached) + 1)
    for worker in unreached:
        worker.on_collective(step, RESULTS, after=lambda w=worker: (arrived.wait(), w.wait_for_next_epoch()))

    def die():
        arrived.wait()
        wait_until(lambda: all(worker.steps > step for worker in reached))
        victim.die()

    victim.on_collective(step, RESULTS, after=die)


@pytest.mark.parametrize("reached", [[], [1], [3], [1, 2]])
def test_a_result_that_reached_only_some_is_handed_over(fleet, reached):
    workers = fleet.found(4)
    script_partial_delivery(workers, workers[0], [workers[rank] for rank in reached])
    survivors = train(workers, 5)
    assert_each_step_once(survivors, 5)
    assert survivors[0].voters[2] == ([0, 1, 2, 3] if reached else [1, 2, 3])


def test_the_hand_over_does_not_wait_for_a_worker_that_is_computing(fleet):
    workers = fleet.found(3)
    script_partial_delivery(workers, workers[0], [workers[1]])
    workers[1].before_step = at_step(3, lambda: wait_until(lambda: workers[2].steps == 3))
    assert_each_step_once(train(workers, 4), 4)


@pytest.mark.parametrize("phase", ["prepare", "accept", "chosen", "connecting", "reporting", "handing over"])
def test_a_second_death_during_the_recovery(fleet, monkeypatch, phase):
    monkeypatch.setattr(protocol, "_TURN_SECONDS", 1.0)  # or on a busy machine a third would propose first
    workers = fleet.found(5)
    second, node = workers[1], workers[1].group._membership  # it proposes, and alone has the result
    script_partial_delivery(workers, workers[0], [second])
    wait_until(lambda: all(worker.group._rounds.session.group for worker in workers))

    def dying_if(owner, name, condition):
        plain = getattr(owner, name)

        def wrapper(*args, **kwargs):
            if not condition(*args):
                return plain(*args, **kwargs)
            second.kill()
            if threading.current_thread().name == "thinwire-connection":
                raise ExchangeError("killed by the test")

        monkeypatch.setattr(owner, name, wrapper)

    if phase in ("prepare", "accept"):  # which reach one voter, and not the rest
        last = (workers[3].group._membership.id, "membership")
        dying_if(
            node.router, "send", lambda *m: node.is_stopped or (m[:2] == last and m[2].get("phase") == phase)
        )
    elif phase == "chosen":
        dying_if(node, "_install", lambda view: True)
    elif phase == "connecting":
        dying_if(Session, "open", lambda self, *_: self._id == node.id)
    elif phase == "reporting":
        dying_if(second.group._rounds, "_catch_up", lambda group: True)
    else:
        dying_if(Payload, "send", lambda self, group: True)
    survivors = train(workers, 5)
    assert survivors == workers[2:]
    assert_each_step_once(survivors, 5)
    assert survivors[0].voters[2] == [2, 3, 4]


def test_every_survivor_proposes_at_once(fleet, monkeypatch):
    monkeypatch.setattr(protocol, "_TURN_SECONDS", 0.0)
    workers, proposers = fleet.found(5), set()
    for worker in workers[1:]:
        router = worker.group._membership.router

        def send(to, kind, message, *more, router=router, plain=router.send):
            if kind == "membership" and message.get("phase") == "prepare":  # held back until they cross
                proposers.add(router.id)
                router.wire._loop.call_later(0.3, lambda: plain(to, kind, message))
            else:
                plain(to, kind, message, *more)

        router.send = send
    workers[0].before_step = at_step(2, workers[0].die)
    survivors = train(workers, 4)
    assert len(proposers) > 1 and len(survivors) == 4
    assert_each_step_once(survivors, 4)


def test_one_after_another_down_to_the_tie_break(fleet):
    workers = fleet.found(4)
    for rank, step in ((0, 1), (2, 3), (3, 5)):
        workers[rank].before_step = at_step(step, workers[rank].die)
    assert train(workers, 7) == [workers[1]]
    assert_each_step_once([workers[1]], 7)


def test_a_broken_connection_is_rebuilt_with_the_same_members(fleet):
    workers = fleet.found(3)
    workers[1].on_collective(
        2, RESULTS, before=lambda: workers[1].group._rounds.session.connections[0].abort()
    )
    assert_each_step_once(train(workers, 4), 4)
    assert workers[0].voters[3] == [0, 1, 2] and workers[0].group.lineage["epoch"] > 0


@pytest.mark.parametrize("collective", [BALLOTS, RESULTS])
def test_a_frozen_worker_is_dropped_and_its_channel_is_released(fleet, collective):
    workers = fleet.found(3, heartbeat_timeout=1.0)
    frozen = workers[0]
    frozen.on_collective(
        2, collective, before=lambda: (frozen.freeze(), frozen.wait_for_thaw(), frozen.die())
    )
    in_thread(lambda: frozen.train(5))
    train(workers[1:], 2)
    [abandoned] = (streams := workers[1].group._membership.streams)._channels
    assert_each_step_once(train(workers[1:], 5), 5)
    assert losses(workers[1]) == [(0, "lost", "no heartbeat for 1 s")]
    assert abandoned not in streams._channels


def test_a_slow_worker_is_kept_past_the_heartbeat_timeout(fleet):
    workers = fleet.found(3, heartbeat_timeout=1.0)
    workers[2].before_step = at_step(1, lambda: time.sleep(2.0))
    assert_each_step_once(train(workers, 3), 3)
    assert workers[0].voters[2] == [0, 1, 2] and losses(workers[0]) == []


def test_a_straggler_is_shed_at_its_deadline(fleet):
    workers = fleet.found(3, straggler_timeout=1.0)
    train(workers, 2)
    assert_each_step_once(train(workers[1:], 4), 4)
    assert losses(workers[1]) == [(0, "lost", "it kept the others waiting for 1 s")]


def test_a_slow_majority_is_not_shed(fleet):
    workers = fleet.found(3, straggler_timeout=0.2, timeout=1.0)
    run_all(workers, lambda worker: worker.group.share("starting", None))
    with pytest.raises(ExchangeError, match=r"worker 1 .*, worker 2 .* did not come to optimizer.step"):
        workers[0].step()
    assert_each_step_once(train(workers[1:], 2), 2)


def test_without_a_quorum_a_worker_stops_with_its_state_intact(fleet, tmp_path):
    first, second = fleet.found(2, timeout=1.5)
    train([first, second], 3)
    before = clones(second.params) + momenta(second.optimizer)
    first.kill()
    with pytest.raises(ExchangeError, match=r"step 4 was not applied: no quorum for 1.5 s: 1 of 2.*worker 0"):
        second.step()
    assert same_bits(before, second.params + momenta(second.optimizer)) and second.steps == 3
    model = torch.nn.ParameterList(second.params)
    thinwire.save(tmp_path, model, second.optimizer, group=thinwire.SoloGroup())
    thinwire.load(tmp_path, model, second.optimizer, group=thinwire.SoloGroup())
    assert second.steps == 3


@pytest.mark.parametrize("victim", [0, 1])
def test_with_a_witness_a_pair_survives_either_crash(fleet, victim):
    workers = fleet.found(2)
    with Witness(fleet.address) as witness:
        wait_until(lambda: witness.is_voter)
        workers[victim].before_step = at_step(2, workers[victim].die)
        [survivor] = train(workers, 4)
        assert_each_step_once([survivor], 4)
        assert not witness.wait(0)
        survivor.group.close()
        assert witness.wait(10)


def test_a_lost_witness_does_no_harm(fleet):
    workers, witness = fleet.found(2), Witness(fleet.address)
    wait_until(lambda: witness.is_voter)
    witness._membership.stop(thinwire.ThinwireError("killed by the test"))
    wait_until(lambda: not workers[0].group._membership.view.witnesses)
    assert_each_step_once(train(workers, 3), 3)


def test_clean_leaves_shrink_the_quorum(fleet):
    workers = fleet.found(4)
    train(workers, 2)
    run_all(workers[:3], lambda worker: worker.group.close("preempted"))
    assert_each_step_once(train(workers[3:], 4), 4)
    assert sorted(losses(workers[3])) == [(rank, "left", "preempted") for rank in range(3)]
    with pytest.raises(thinwire.ThinwireError, match="has left the run"):
        workers[0].step()


def test_a_worker_that_finishes_first_leaves_the_last_result_behind(fleet):
    workers = fleet.found(3)
    for late in workers[1:]:
        late.on_collective(2, RESULTS, after=lambda: time.sleep(0.5))
    run_all(workers, lambda worker: (worker.train(3), worker.group.close()))
    assert_each_step_once(workers, 3)


def test_below_min_workers_a_step_waits_and_then_raises(fleet, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("thinwire.elastic.rounds._SECONDS_TO_SAY_WHY", 0.0)
    workers = fleet.found(3, min_workers=3, timeout=1.5)
    train(workers, 2)
    workers[0].kill()
    for error in run_all(workers[1:], lambda worker: worker.step()):
        assert isinstance(error, ExchangeError) and "2 of the min_workers=3 are left" in str(error)
    assert caplog.text.count("training waits for up to 1.5 s: it has 2 of the min_workers=3") == 2
    assert_each_step_once(workers[1:], 2)
    saves = run_all(
        workers[1:], lambda w: thinwire.save(tmp_path, torch.nn.ParameterList(w.params), w.optimizer)
    )
    assert saves == [True, True] and len(list(tmp_path.glob("*/worker-*"))) == 2


def test_a_nan_skips_the_step_on_all_also_when_its_owner_dies(fleet):
    workers = fleet.found(3)
    train(workers, 1)
    before = clones(workers[0].params)

    def poisoned_step(worker):
        worker.before_step = lambda step: worker.seed == 2 and worker.params[0].grad.fill_(torch.nan)
        worker.step()

    workers[1].on_collective(1, BALLOTS, after=workers[1].wait_for_next_epoch)
    workers[2].after_step = lambda _: (
        wait_until(lambda: 0 in workers[0].voters and skips(0)),
        workers[2].die(),
    )

    def skips(rank):
        return workers[rank].optimizer.stats.skipped_steps

    assert [type(result) for result in run_all(workers, poisoned_step)] == [type(None), type(None), Crash]
    assert skips(0) == skips(1) == 1 and same_bits(before, workers[0].params, workers[1].params)


@pytest.mark.parametrize("odd", [0, 2])
def test_a_worker_with_another_rate_leaves_and_the_rest_go_on(fleet, odd):
    workers = fleet.found(3)
    train(workers, 2)
    workers[odd].optimizer.param_groups[0]["lr"] = 0.5
    results = run_all(workers, lambda worker: worker.train(4))
    assert isinstance(results[odd], MismatchError) and workers[odd].steps == 2
    assert "lr of parameter group 0, but it is 0.01 on the others and 0.5 on this one" in str(results[odd])
    assert_each_step_once([worker for worker in workers if worker.seed != odd], 4)


def test_a_state_that_only_one_worker_loads_ends_only_that_worker(fleet):
    def work(worker):
        optimizer = thinwire.LocalSGD(
            torch.optim.SGD(worker.params, 0.1), sync_interval=3, group=worker.group
        )
        for step in range(9):
            set_gradients(worker.params, worker.seed, step)
            if (step, worker.seed) == (4, 0):
                optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()

    error, *rest = run_all(workers := fleet.found(3, heartbeat_timeout=2.0), work)
    assert isinstance(error, MismatchError) and "on a new or loaded state while the others" in str(error)
    assert rest == [None, None]
    assert same_bits(workers[1].params, workers[2].params)


@pytest.mark.parametrize("others", ["step", "share"])
def test_a_call_that_only_one_worker_makes_ends_only_that_worker(fleet, tmp_path, others):
    workers = fleet.found(3, heartbeat_timeout=2.0)
    train(workers, 2)

    def work(worker):
        if worker.seed == 0:
            thinwire.save(tmp_path, torch.nn.ParameterList(worker.params), worker.optimizer)
        if others == "share":
            assert worker.group.share("a log", worker.seed) == [1, 2]
        worker.train(4)

    error, *rest = run_all(workers, work)
    assert isinstance(error, MismatchError) and "is in thinwire.save() while the others" in str(error)
    assert rest == [None, None]
    assert_each_step_once(workers[1:], 4)


@pytest.mark.parametrize("phase", range(1, 7))
def test_a_death_in_the_middle_of_a_save(fleet, tmp_path, phase):
    workers = fleet.found(3)
    train(workers, 2)
    group, calls = workers[0].group._rounds.session.group, iter(range(1, 100))
    plain = group.share
    group.share = lambda *args: workers[0].die() if next(calls) == phase else plain(*args)

    def save(worker):
        thinwire.save(tmp_path, torch.nn.ParameterList(worker.params), worker.optimizer, extra=worker.seed)

    def load(worker):
        return thinwire.load(tmp_path, torch.nn.ParameterList(worker.params), worker.optimizer)

    assert run_all(workers, save)[1:] == [None, None]
    [manifest] = tmp_path.glob("*/manifest.json")
    assert '"epoch": 1' in manifest.read_text() and '"history"' in manifest.read_text()
    train(workers[1:], 3)
    assert run_all(workers[1:], load) == [1, 2]
    train(workers[1:], 4)
    assert_identical(workers[1:])


def test_hosts_that_share_no_disk_resume_in_another_order(fleet, tmp_path):
    workers = fleet.found(2)
    train(workers, 2)
    saved = [momenta(worker.optimizer) for worker in workers]
    run_all(
        workers,
        lambda w: thinwire.save(tmp_path / str(w.seed), torch.nn.ParameterList(w.params), w.optimizer),
    )

    def swap(worker):
        thinwire.load(
            tmp_path / str(1 - worker.seed), torch.nn.ParameterList(worker.params), worker.optimizer
        )
        return momenta(worker.optimizer)

    with pytest.warns(ThinwireWarning, match="random state is not restored"):
        first, second = run_all(workers, swap)
    assert same_bits(first, saved[1]) and same_bits(second, saved[0])
