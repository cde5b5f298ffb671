"""The shapes that loops written for DDP really have. The oracle is what each would do under DDP."""

import threading
import time
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader

import thinwire
from tests.support.fleet import PATIENCE, Bare, in_thread
from tests.support.machines import machines, on_all
from tests.support.ranks import noise, same_bits
from tests.train.ddp.loops import DATA, EPOCHS, LR, Loop, prefetching
from thinwire.errors import InputError

BOTH = pytest.mark.parametrize("kind", [thinwire.StreamingMuon, thinwire.Muon])


def local_sgd(model, lr, group):
    return thinwire.LocalSGD(torch.optim.SGD(model.parameters(), lr), sync_interval=7, group=group)


def accumulate(loop, count, ahead=0):
    for _ in range(EPOCHS):
        for index, batch in enumerate(prefetching(loop.loader, ahead), 1):
            loop.model(batch).square().mean().backward()
            if index % count == 0 or index == len(loop.loader):
                loop.optimizer.step()
                loop.optimizer.zero_grad()
    return loop


@pytest.fixture
def group(fleet):
    return fleet.found(1, worker=Bare)[0].group


@pytest.mark.parametrize("kind", [thinwire.StreamingMuon, thinwire.Muon, local_sgd])
@pytest.mark.parametrize("size", [2, 8])
def test_each_epoch_is_one_pass_whatever_the_batch_size(group, kind, size):
    epochs = [epoch for epoch, *_ in Loop(group, size, kind).run().calls]
    assert epochs == [epoch for epoch in range(EPOCHS) for _ in range(0, len(DATA), size)]


@pytest.mark.parametrize("size", [2, 8])
def test_a_batch_size_that_is_not_the_loaders_is_refused(group, size):
    loop = Loop(group)
    loop.loader = DataLoader(DATA, batch_size=size, sampler=loop.sampler)
    with pytest.raises(InputError, match=f"takes {size} samples"):
        loop.run()


def test_accumulation_that_the_optimizer_was_not_told_of_is_refused(group):
    with pytest.raises(InputError, match=r"optimizer\.batch_size = 12"):
        accumulate(Loop(group), 3, ahead=2)


@pytest.mark.parametrize("kind", [thinwire.StreamingMuon, local_sgd])
@pytest.mark.parametrize("count", [1, 3])
def test_all_end_alike_however_far_their_loaders_fetch_ahead(fleet, kind, count):
    def work(worker):
        loop = Loop(worker.group, kind=kind)
        loop.optimizer.batch_size = 4 * count
        return accumulate(loop, count, ahead=(0, 3)[worker.seed]).weights

    assert same_bits(*on_all(fleet.found(2, worker=Bare), work))


def test_a_short_step_at_the_end_of_each_epoch_is_no_mistake(group):
    loop = Loop(group, kind=thinwire.Muon, data=DATA[:16])
    loop.optimizer.batch_size = 12
    assert accumulate(loop, 3).optimizer.steps == 2 * EPOCHS


def test_epochs_that_count_from_one_are_refused_before_the_training(group):
    loop = Loop(group)
    with pytest.raises(InputError, match=r"set_epoch\(epoch - 1\)"):
        loop.run(first=1)
    assert not loop.calls


@BOTH
def test_a_look_at_one_batch_is_not_an_epoch(group, kind):
    loop = Loop(group, kind=kind)
    next(iter(loop.loader))
    assert accumulate(loop, 1).optimizer.steps == EPOCHS * 16


def test_a_resumed_run_ends_where_its_schedule_does(fleet, group):
    """Batches that were fetched ahead have taken the checkpoint a little beyond the end of its epoch."""

    def build(group):
        loop = Loop(group)
        return loop, OneCycleLR(loop.optimizer, LR, total_steps=EPOCHS * len(loop.loader))

    first, scheduler = build(group)
    first.run(each_batch=scheduler, ahead=3, end=2)
    states = [each.state_dict() for each in (first.model, first.optimizer, scheduler)]
    with machines() as others:
        second, scheduler = build(others.found(1)[0][0])
        for each, state in zip((second.model, second.optimizer, scheduler), states, strict=True):
            each.load_state_dict(state)
        assert second.run(each_batch=scheduler, first=2).optimizer.steps == EPOCHS * 16


@BOTH
def test_a_loop_that_starts_over_with_a_loaded_sampler_keeps_its_schedule(group, kind):
    def build(group):
        loop = Loop(group, kind=kind)
        return loop, (loop.model, loop.optimizer, loop.sampler, StepLR(loop.optimizer, 1, 0.5))

    def save_in_third_epoch():
        if first.optimizer.steps == 40:
            states.extend(each.state_dict() for each in parts)

    (first, parts), states = build(group), []
    first.run(each_epoch=parts[-1], ahead=2, after_step=save_in_third_epoch, end=3)
    with machines() as others:
        second, parts = build(others.found(1)[0][0])
        for each, state in zip(parts, states, strict=True):
            each.load_state_dict(state)
        second.run(each_epoch=parts[-1])
    assert [call[1:] for call in second.calls] == [(step, LR / 2 ** (step // 16)) for step in range(40, 64)]


def test_a_scheduler_that_the_loop_has_stopped_stays_stopped(group):
    loop = Loop(group)
    warmup = LambdaLR(loop.optimizer, lambda step: step / 10)
    loop.run(after_step=lambda: len(loop.calls) <= 10 and warmup.step())
    assert [rate for *_, rate in loop.calls[10:]] == pytest.approx([LR] * (EPOCHS * 16 - 10))


@pytest.mark.parametrize("kind", [thinwire.Muon, local_sgd])
@pytest.mark.parametrize("ahead", [(4, 0), (0, 4)], ids=str)
def test_a_worker_that_joins_in_short_epochs_stays_in_step_to_the_end(fleet, kind, ahead):
    """It takes a step for each epoch that it has missed, and meanwhile the run begins new ones."""
    [founder], is_late = fleet.found(1, worker=Bare), threading.Event()

    def work(group, ahead):
        loop = Loop(group, kind=kind, data=DATA[:12], epochs=60)
        scheduler = StepLR(loop.optimizer, 1, 0.9)
        return loop.run(each_epoch=scheduler, ahead=ahead, after_step=partial(wait_for_joiner, loop, group))

    def wait_for_joiner(loop, group):
        if loop.calls[-1][0] >= 5 and len(group.members) == 1:
            is_late.set()
            time.sleep(0.4)  # so the run lasts for a minute, unless the other joins

    running = in_thread(lambda: work(founder.group, ahead[0]))
    assert is_late.wait(PATIENCE)
    joiner = work(fleet.add(founder, worker=Bare).group, ahead[1])
    assert same_bits(joiner.weights, running.result(PATIENCE).weights) and joiner.optimizer.steps == 180


def test_every_worker_of_a_machine_that_joins_takes_the_runs_rate():
    is_late = threading.Event()

    def work(group):
        def wait_for_joiner():
            if loop.calls[-1][0] >= 2 and len(group.members) == 1:
                is_late.set()
                time.sleep(0.4)

        loop = Loop(group, data=noise(400, 4, seed=0))
        return loop.run(each_epoch=StepLR(loop.optimizer, 1, 0.5), after_step=wait_for_joiner).calls

    with machines() as made:
        [[founder]] = made.found(1)
        running = in_thread(lambda: work(founder))
        assert is_late.wait(PATIENCE)
        first, second = on_all(made.add(2, founder), work)
        running.result(PATIENCE)
    assert first == second and first[-1][2] == LR / 8
