"""The oracle for each rate is its schedule's formula."""

import math
import threading
import time

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, StepLR

import thinwire
from tests.support.fleet import PATIENCE, Bare, in_thread
from tests.support.machines import on_all
from tests.support.ranks import noise, same_bits
from tests.train.ddp.loops import DATA, EPOCHS, LR, Loop
from thinwire.errors import InputError


def test_a_schedule_by_batches_follows_the_run_and_all_end_alike(fleet):
    """A call of the first adds a quarter of a step, and both loaders fetch beyond the end."""

    def work(worker):
        loop = Loop(worker.group, batch_size=(2, 6)[worker.seed])
        scheduler = CosineAnnealingLR(loop.optimizer, EPOCHS * len(loop.loader))
        return loop.run(each_batch=scheduler, ahead=(1, 3)[worker.seed])

    loops, total = on_all(fleet.found(2, worker=Bare), work), EPOCHS * math.ceil(62 / 8)
    assert same_bits(*(loop.weights for loop in loops))
    for loop in loops:
        assert loop.optimizer.steps == total
        for _, steps, rate in loop.calls:
            assert rate == pytest.approx(LR * (1 + math.cos(math.pi * steps / total)) / 2, abs=1e-9)


def test_a_schedule_that_refuses_extra_steps_gets_none(fleet):
    loop = Loop(fleet.found(1, worker=Bare)[0].group)
    scheduler = OneCycleLR(loop.optimizer, LR, total_steps=EPOCHS * len(loop.loader))
    loop.run(each_batch=scheduler, ahead=4)
    assert scheduler.last_epoch == loop.optimizer.steps == EPOCHS * 16
    before = loop.weights
    loop.optimizer.step()  # only the batches that were fetched ahead are dropped
    assert not same_bits(before, loop.weights)


@pytest.mark.parametrize("kind", [thinwire.StreamingMuon, thinwire.Muon])
@pytest.mark.parametrize("by_epochs", [True, False])
def test_a_late_joiner_takes_the_runs_schedule(fleet, kind, by_epochs):
    [founder], is_late = fleet.found(1, worker=Bare), threading.Event()

    def work(group, after_step=lambda _: None):
        loop = Loop(group, kind=kind, data=noise(400, 4, seed=0))
        schedule = {"each_epoch" if by_epochs else "each_batch": StepLR(loop.optimizer, 1, gamma)}
        return loop.run(**schedule, after_step=lambda: after_step(loop))

    def admit_in_third_epoch(loop):
        if loop.calls[-1][0] >= 2 and founder.group.size == 1:
            is_late.set()
            joined_in[0] = loop.calls[-1][0] + (len(loop.calls) % 100 == 0)
            time.sleep(0.4)  # so the run lasts for over a minute, unless the other joins

    gamma, joined_in = 0.5 if by_epochs else 0.99, [2]
    running = in_thread(lambda: work(founder.group, admit_in_third_epoch))
    assert is_late.wait(PATIENCE)
    joiner = work(fleet.add(founder, worker=Bare).group)
    assert same_bits(joiner.weights, running.result(PATIENCE).weights)
    assert [epoch for epoch, *_ in joiner.calls[:3]] == [0, 1, 2]
    for epoch, steps, rate in joiner.calls[1 if by_epochs else 2 :]:
        assert rate == pytest.approx(LR * gamma ** (max(epoch, joined_in[0]) if by_epochs else steps))


@pytest.mark.parametrize("kind", [thinwire.StreamingMuon, thinwire.Muon])
def test_a_loop_that_begins_at_a_later_epoch_runs_only_the_rest(fleet, kind):
    loop = Loop(fleet.found(1, worker=Bare)[0].group, kind=kind).run(first=2)
    assert [epoch for epoch, *_ in loop.calls] == [2] * 16 + [3] * 16


def test_no_epoch_is_empty_on_a_machine_that_the_run_has_left_behind(fleet):
    loop = Loop(fleet.found(1, worker=Bare)[0].group)
    loop.run(after_step=lambda: setattr(loop.optimizer, "batch_size", 10_000))  # its second call ends the run
    assert [epoch for epoch, *_ in loop.calls] == [0, 0, 1, 2, 3] and loop.optimizer.steps == EPOCHS * 16


def test_bad_use_is_refused(fleet):
    group = fleet.found(1, worker=Bare)[0].group
    with pytest.raises(ValueError, match="epochs must be a whole number"):
        thinwire.EpochSampler(DATA, 4, group, epochs=0.5)
    loop = Loop(group, kind=lambda model, lr, group: torch.optim.AdamW(model.parameters(), lr))
    with pytest.raises(InputError, match="each machine would train alone"):
        loop.run()
    loop.optimizer = thinwire.Muon(loop.model, group=group)
    loop.sampler.set_epoch(EPOCHS)
    with pytest.raises(InputError, match="has epochs=4"):
        next(iter(loop.loader))
