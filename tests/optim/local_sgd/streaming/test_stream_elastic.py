"""Streaming among members that come and go, and that under "auto" are some steps apart."""

import math
import random
import threading
import time
from functools import partial

import pytest
import torch

import thinwire
from tests.optim.local_sgd.elastic_worker import BITS, Streamer, assert_in_step
from tests.optim.local_sgd.runs import train
from tests.support import fleet as elastic
from tests.support.joining import hold_first_offer, record_offers
from tests.support.machines import Net, on_all
from tests.support.ranks import clones, run_ranks, same_bits
from thinwire.errors import ExchangeError, MismatchError

pytestmark = pytest.mark.usefixtures("near_bound")
on_both = pytest.mark.parametrize("bits", [BITS, "auto"])


def found(fleet, size, bits="auto", **options):
    return fleet.found(size, worker=partial(Streamer, bits=bits), **options)


def add(fleet, through):
    return fleet.add(through, worker=partial(Streamer, bits=through.optimizer.bits))


@pytest.mark.parametrize("has_hub", [False, True])
def test_a_number_of_bits_gives_the_weights_of_a_fixed_group(fleet, has_hub):
    def fixed(rank, group):
        model = Net()
        optimizer = thinwire.StreamingMuon(model, 0.01, bits=BITS, group=group)
        train(params := list(model.parameters())[:3], optimizer, rank, 14)
        return clones(params)

    if has_hub:
        fleet.hub()
    workers = found(fleet, 3, BITS, unreachable=range(3 * has_hub))
    elastic.train(workers, 14)
    assert len(workers[0].anchors) > 3
    assert all(map(same_bits, run_ranks(3, fixed), (worker.params for worker in workers)))


@on_both
@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_the_others_stay_in_step_through_a_death(fleet, bits, moment):
    first, victim, last = workers = found(fleet, 3, bits)
    on_all(workers, lambda worker: (worker.train(5), worker.optimizer.sync()))
    victim.plan_death(moment)
    results = elastic.run_all(workers, lambda worker: worker.train_until_notes_of([0, 2], more=4))
    assert results[0] is results[2] is None
    drawn = [*first.drawn, *victim.drawn, *last.drawn]
    assert len(set(drawn)) == len(drawn)
    assert bits == "auto" or first.drawn[-1] - first.drawn[-2] == 2
    assert_in_step([first, last])


@on_both
@pytest.mark.parametrize("founders", [1, 3])
def test_a_joiner_replays_compressed_flights_to_the_same_anchors(fleet, bits, founders):
    members = found(fleet, founders, bits)
    elastic.train(members, 5)
    joiner, replayed = add(fleet, members[0]), []
    offers, replay = record_offers(joiner), joiner.group.tracked.replay
    joiner.group.tracked.replay = lambda record: (replayed.append(record), replay(record))

    def miss_flights():
        wanted = len(members[0].anchors) + 3
        elastic.wait_until(lambda: len(members[0].anchors) >= wanted)

    hold_first_offer(joiner, miss_flights)
    workers = [*members, joiner]
    on_all(workers, lambda worker: worker.train_until_notes_of(list(range(founders + 1)), more=4))
    assert offers[0] and offers[-1] == []
    assert len(replayed) >= 2 and all(mean["rows"].dtype == torch.uint8 for *_, mean in replayed)
    drawn = [index for worker in workers for index in worker.drawn]
    assert len(set(drawn)) == len(drawn) and (bits == "auto" or max(drawn) == len(drawn) - 1)
    assert_in_step(workers)


def test_a_founder_that_is_alone_takes_the_steps_of_plain_muon(fleet):
    [founder], model = found(fleet, 1, BITS), Net()
    founder.train(12)
    train(params := list(model.parameters())[:3], thinwire.StreamingMuon(model, 0.01), 0, 12)
    assert len(founder.anchors) > 2
    torch.testing.assert_close(founder.params, params, atol=1e-3, rtol=0)


def test_a_worker_that_freezes_behind_a_hub_is_dropped_and_comes_back(fleet):
    fleet.hub()
    workers = found(fleet, 3, unreachable=range(3), heartbeat_timeout=1.5, straggler_timeout=3.0)
    elastic.train(workers, 4)
    workers[0].freeze()
    on_all(workers[1:], lambda worker: worker.train_until_notes_of([1, 2]))
    workers[0].thaw()
    on_all(workers, lambda worker: worker.train_until_notes_of([1, 2, 3]))
    assert_in_step(workers, [])


@on_both
def test_too_few_wait_for_a_joiner(fleet, bits):
    [founder] = found(fleet, 1, bits, min_workers=2)
    running = elastic.in_thread(lambda: founder.train_until_notes_of([0, 1], more=3))
    elastic.wait_until(lambda: founder.group.member.seconds_waited > 0.2)
    assert list(founder.anchors) in ([], [0])
    (joiner := add(fleet, founder)).train_until_notes_of([0, 1], more=3)
    running.result(elastic.PATIENCE)
    assert_in_step([founder, joiner])


@on_both
def test_a_slower_worker_ends_the_run_below_min_workers_but_goes_no_further(fleet, bits):
    fast, slow = workers = found(fleet, 2, bits, min_workers=2, timeout=1.0)
    on_all(workers, lambda worker: (worker.train(3), worker.optimizer.sync()))
    fast.step()
    fast.group.close()
    slow.step()
    with pytest.raises(ExchangeError, match="1 of the min_workers=2 are left"):
        slow.train(100)


def test_a_worker_that_takes_no_step_leaves_and_joins_again(fleet):
    *others, idle = workers = found(fleet, 3)
    elastic.train(workers, 3)
    idle.group._membership.limits.straggler_timeout = 1.0
    on_all(others, lambda worker: worker.train_until_notes_of([0, 1]))
    assert "it took no step for 1 s" in others[0].group.take_events()[0].reason
    idle.group._membership.limits.straggler_timeout = elastic.PATIENCE
    on_all(workers, lambda worker: worker.train_until_notes_of([0, 1, 3]))
    assert_in_step(workers, ["anchors"])


@pytest.mark.parametrize("call", ["save", "load", "load_state_dict", "sync", "unfreeze"])
def test_a_worker_that_is_ahead_waits_in_a_call_until_the_others_come(fleet, tmp_path, call):
    ahead, *_ = workers = found(fleet, 3)

    def save(worker):
        thinwire.save(tmp_path, worker.model, worker.optimizer, group=worker.group)

    on_all(workers, lambda worker: (worker.train(2), save(worker)))
    saved = {
        w: (w.common(), torch.save(w.optimizer.state_dict(), tmp_path / str(w.seed)))[0] for w in workers
    }
    step, is_there = ahead.steps + 8, threading.Event()

    def work(worker):
        if worker is not ahead:
            elastic.wait_until(lambda: is_there.is_set() and ahead.group.member.is_waiting)
        worker.train(step)
        is_there.set()
        if call == "save":
            save(worker)
        elif call == "load":
            thinwire.load(tmp_path, worker.model, worker.optimizer)
        elif call == "sync":
            worker.optimizer.sync()
        elif call == "unfreeze":
            worker.params.append(worker.model.frozen.requires_grad_())
        else:
            worker.optimizer.load_state_dict(torch.load(tmp_path / str(worker.seed)))
        common = clones(worker.common())
        worker.train(step + 5)
        return common

    common = on_all(workers, work)
    assert call == "unfreeze" or same_bits(*common)
    assert "load" not in call or same_bits(common[0], saved[ahead])
    assert ahead.group.numbers == [0, 1, 2]
    assert_in_step(workers, [])


@pytest.mark.parametrize("version", [2, 3])
def test_states_that_were_saved_one_flight_apart_resume(fleet, tmp_path, version):
    workers = found(fleet, 2)
    elastic.train(workers, 2)
    for worker, other in (workers, workers[::-1]):
        worker.optimizer.marks.next_after = lambda step: step  # so that the flights alone move on
        while worker.anchors.keys() <= other.anchors.keys():
            worker.step()
        torch.save([worker.model.state_dict(), worker.optimizer.state_dict()], tmp_path / str(worker.seed))
    assert not same_bits(*(worker.common() for worker in workers))

    def resume(rank, group):
        model, (weights, state) = Net(1), torch.load(tmp_path / str(rank))
        model.load_state_dict(weights)
        if version == 2:  # whose pace had the fields of every kind of group
            saved = state["param_groups"][0]["local_sgd"]
            saved["version"], pace = version, saved["progress"]["pace"]
            pace |= {**pace.pop("division"), "bound": 16, "slowest": 0, "news": []}
        (optimizer := thinwire.StreamingMuon(model, 0.01, group=group)).load_state_dict(state)
        train(params := list(model.parameters())[:3], optimizer, rank, 5)
        optimizer.sync()
        return params

    assert same_bits(*run_ranks(2, resume))


@pytest.mark.parametrize("call", ["optimizer.sync()", "thinwire.save()", "a question"])
def test_a_worker_that_makes_a_call_alone_leaves_and_the_others_go_on(fleet, tmp_path, call):
    stray, *others = workers = found(fleet, 3, BITS, heartbeat_timeout=2.0)
    elastic.train(workers, 4)
    calls = {
        "optimizer.sync()": stray.optimizer.sync,
        "thinwire.save()": lambda: thinwire.save(tmp_path, stray.model, stray.optimizer),
        "a question": lambda: stray.group.share("a question", None),
    }
    straying = elastic.in_thread(calls[call])
    on_all(others, lambda worker: worker.train_until_notes_of([1, 2]))
    assert isinstance(error := straying.exception(elastic.PATIENCE), MismatchError) and call in str(error)
    assert on_all(others, lambda worker: worker.group.share("another question", worker.seed)) == [[1, 2]] * 2
    assert_in_step(others)


def test_a_save_at_another_step_is_refused(fleet, tmp_path):
    workers = found(fleet, 3, BITS)
    elastic.train(workers, 2)
    workers[0].step()
    error, *saved = elastic.run_all(workers, lambda w: thinwire.save(tmp_path, w.model, w.optimizer))
    assert "the step at which they save" in str(error) and saved == [True, True]


@on_both
def test_weights_that_every_loop_sets_become_the_anchors(fleet, bits):
    workers, target = found(fleet, 3, bits), [param.detach() + 100 for param in Net().parameters()][:3]

    def work(worker):
        worker.train(4)
        for param, values in zip(worker.params, target, strict=True):
            param.data.copy_(values)
        worker.optimizer.param_groups[0]["lr"] = 0.0
        worker.train(22)
        anchors = worker.optimizer.outer.param_groups[0]["params"]
        while bits == "auto" and anchors[0].min() < 50:
            worker.step()
        return anchors

    for anchors in on_all(workers, work):
        torch.testing.assert_close(anchors, target)
    assert_in_step(workers, ["notes"])


@on_both
def test_nan_and_drift_are_mended(fleet, bits, caplog):
    workers = found(fleet, 3, bits)
    on_all(workers, lambda worker: (worker.train(3), worker.optimizer.sync()))
    for anchor in workers[0].optimizer.outer.param_groups[0]["params"]:
        anchor.add_(100)
    on_all(workers, lambda worker: worker.train_until_notes_of([1, 2, 3]))
    workers[1].before_step = lambda _: workers[1].params[1].grad.fill_(math.nan)
    on_all(workers, lambda worker: worker.train(worker.steps + 1))
    workers[1].before_step = lambda _: None
    on_all(workers, lambda worker: worker.train(worker.steps + 15))
    assert_in_step(workers, ["notes"])
    assert workers[0].params[0].abs().max() < 50 and "an inf or NaN on worker 1" in caplog.text


def test_a_flight_is_judged_by_its_own_members_and_not_by_a_newer_list(fleet, caplog):
    workers = found(fleet, 3, BITS)
    on_all(workers, lambda worker: (worker.train(2), worker.optimizer.sync()))
    workers[2].before_step = lambda _: [param.grad.fill_(math.nan) for param in workers[2].params]
    on_all(workers, lambda worker: (worker.step(), worker.flight.result(elastic.PATIENCE)))
    workers.pop(1).group.close()
    workers[1].before_step = lambda _: None
    on_all(workers, lambda worker: (worker.group.share("who is here", None), worker.train(10)))
    assert "an inf or NaN on worker 2" in caplog.text
    assert_in_step(workers)


def run_chaos(fleet, folder, seed, bits, events=4):
    """Workers of unequal speed die, leave and join, while all evaluate, share, save and sync now and then."""
    chance, is_over, running = random.Random(seed), threading.Event(), {}

    def work(worker):
        pauses = random.Random(seed + worker.seed)
        while not (worker.optimizer.notes and any(row[0] < 0 for row in worker.optimizer.notes.rows)):
            time.sleep(pauses.choice([0, 0, 0.001 * worker.seed, 0.01]))
            worker.step()
            interval = 7 if bits == "auto" else 1
            call = random.Random(seed + worker.steps).randrange(30 // interval + 3)
            if not worker.optimizer.every(interval):
                continue
            if call == 0:
                thinwire.save(folder, worker.model, worker.optimizer)
            elif call == 1:
                worker.optimizer.sync()
            elif call < 5:
                assert set(worker.group.share("the step", worker.steps)) == {worker.steps}
            elif call < 8:
                worker.model.eval().train()

    def start(worker):
        def ask_to_end(_):
            if is_over.is_set():
                worker.optimizer.note, worker.optimizer.note_is_urgent = [-1], True

        worker.before_step = ask_to_end
        running[worker] = elastic.in_thread(lambda: work(worker))

    def advance(worker, steps):
        wanted = len(worker.notes) + steps
        elastic.wait_until(lambda: len(worker.notes) >= wanted or any(f.done() for f in running.values()))
        assert not [future.result() for future in running.values() if future.done()]

    for founder in found(fleet, 3, bits, heartbeat_timeout=10.0):
        start(founder)
    for _ in range(events):
        advance(list(running)[-1], chance.randrange(1, 8))
        if len(running) < 3 or (len(running) < 5 and chance.random() < 0.5):
            start(add(fleet, chance.choice(list(running))))
            continue
        del running[victim := chance.choice(list(running))]
        if chance.random() < 0.5:
            victim.kill()
        else:
            victim.after_step = lambda _, victim=victim: (victim.group.close(), victim.die())
        view = next(iter(running)).group._membership
        elastic.wait_until(lambda view=view: len(view.view.members) == len(running))
    advance(list(running)[-1], 1)
    is_over.set()
    assert [future.result(elastic.PATIENCE) for future in running.values()] == [None] * len(running)
    assert_in_step(list(running), ["notes", "positions"])
    assert len(running) == sum(worker.group.numbers[worker.group.rank] == worker.seed for worker in running)


@on_both
def test_chaos(fleet, tmp_path, bits):
    run_chaos(fleet, tmp_path, 0, bits)
