"""Weights that the loop sets between two steps."""

import copy
from functools import partial

import pytest
import torch

import thinwire
from tests.optim.local_sgd.elastic_worker import Worker
from tests.optim.local_sgd.runs import (
    DILOCO,
    NESTEROV,
    SHAPES,
    assert_close,
    backward,
    build,
    expected,
    sgd,
    train,
)
from tests.support import fleet as elastic
from tests.support.ranks import clones, make_params, run_ranks, same_bits
from thinwire.optim.local_sgd.state.edits import Edits

WANTED = clones(make_params(*SHAPES, seed=7))


def overwrite(params, optimizer, weights):
    """From here on the inner optimizer stands still, so whatever moves the weights is the rounds' doing."""
    optimizer.param_groups[0]["lr"] = 0.0
    for param, weight in zip(params, weights, strict=True):
        param.data.copy_(weight)


@pytest.mark.parametrize("step", [6, 7, 8])
@pytest.mark.parametrize(
    "options",
    [
        DILOCO,
        {"compress": "int4", "clip_pseudo_grad": 0.1},
        {"compress": "sparse", "fragments": 2, "delay": 2, **DILOCO},
        {"dtype": torch.bfloat16, "delay": 1, **DILOCO},
    ],
)
def test_loaded_weights_stay(step, options):
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=6 if "fragments" in options else 3, **options)
        train(params, optimizer, rank, step)
        overwrite(params, optimizer, WANTED)
        train(params, optimizer, rank, 20)
        optimizer.sync()
        return clones(params)

    assert same_bits([w.to(options.get("dtype", w.dtype)) for w in WANTED], *run_ranks(2, worker))


@pytest.mark.parametrize("options", [{}, {"delay": 3}])
def test_sync_model_in_mid_round_leaves_the_first_workers_weights(options):
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=6, **DILOCO, **options)
        train(params, optimizer, rank, 11)
        optimizer.param_groups[0]["lr"], before = 0.0, clones(params)
        thinwire.sync_model(torch.nn.ParameterList(params), group)
        train(params, optimizer, rank, 24)
        return before, clones(params)

    before, after = zip(*run_ranks(3, worker), strict=True)
    assert_close(list(after), [before[0]] * 3)


def test_the_other_parameters_go_on_as_before_and_different_weights_are_averaged():
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=3, **DILOCO)
        train(params, optimizer, rank, 5)
        params[0].data[rank] = 5
        before = params[0].detach().clone()
        backward(params, rank, 5)
        params[0].grad = None
        optimizer.step()
        return before, clones(params)

    before, after = zip(*run_ranks(2, worker), strict=True)
    assert same_bits(*after)
    assert_close(after[0], [sum(before) / 2, *expected(2, 6, interval=3, outer=NESTEROV)[0][1:]])


@pytest.mark.parametrize("options", [{}, {"fragments": 2, "delay": 1, "compress": "int4"}])
def test_sync_averages_weights_that_were_set_with_no_step_since_the_last(options):
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=4, **DILOCO, **options)
        train(params, optimizer, rank, 8)
        optimizer.sync()
        if rank == 1:
            params[0].data.fill_(5)
        before = clones(params)
        optimizer.sync()
        after = clones(params)
        overwrite(params, optimizer, WANTED)
        optimizer.sync()  # equal weights need no mean, which would round them
        assert same_bits(WANTED, params)
        return before, after

    before, after = zip(*run_ranks(3, worker), strict=True)
    assert same_bits(*after) and same_bits(after[0][1:], before[0][1:])
    assert_close(after[0][0], sum(weights[0] for weights in before) / 3)


def test_sync_does_so_in_an_elastic_group(fleet):
    workers = elastic.train(fleet.found(2, worker=partial(Worker, sync_interval=3, **DILOCO)), 3)
    for value, worker in enumerate(workers):
        worker.params[0].data.fill_(value)
    assert elastic.run_all(workers, lambda worker: worker.optimizer.sync()) == [None, None]
    assert all((worker.params[0] == 0.5).all() for worker in workers)


def test_watching_the_weights_reads_nothing_from_their_device():
    edits, params = Edits(), [torch.empty(shape, device="meta") for shape in SHAPES]
    for _ in range(3):
        edits.remember(params)
        edits.compare()
    with pytest.raises(NotImplementedError, match="meta"):  # as any read would have
        edits.has_jumped(params[0])


def test_a_parameter_that_is_frozen_in_mid_run_stays_where_the_workers_had_it():
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=3, compress="int4", **DILOCO)
        train(params, optimizer, rank, 7)
        before = params[0].requires_grad_(False).clone()
        for step in range(7, 18):
            backward(params, rank, step)
            params[0].grad = None
            optimizer.step()
        return before, params[0]

    before, after = zip(*run_ranks(2, worker), strict=True)
    assert_close(list(after), [sum(before) / 2] * 2)


def test_a_change_at_every_step_is_training_and_weights_that_come_back_are_no_change():
    def decaying(params):
        optimizer = sgd(params)
        optimizer.register_step_pre_hook(lambda *_: [param.data.mul_(0.9) for param in params] and None)
        return optimizer

    def worker(rank, group):
        params, optimizer = build(group, inner=decaying, sync_interval=4, **DILOCO)
        train(params, optimizer, rank, 1)
        optimizer.inner._optimizer_step_pre_hooks.clear()
        for step in range(1, 12):
            backward(params, rank, step)
            for param in params:
                kept = param.data * 0.9
                param.data.zero_()  # as when an average of the weights is evaluated
                param.data.copy_(kept)
            optimizer.step()
        return clones(params)

    assert_close(run_ranks(2, worker), expected(2, 12, interval=4, outer=NESTEROV, inner=decaying))


@pytest.mark.parametrize("overwrites_first", [True, False])
def test_they_stay_across_a_checkpoint(tmp_path, overwrites_first):
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=3, **DILOCO)
        train(params, optimizer, rank, 4)
        if overwrites_first:
            overwrite(params, optimizer, WANTED)
        thinwire.save(tmp_path, torch.nn.ParameterList(params), optimizer)
        params, optimizer = build(group, seed=1, sync_interval=3, **DILOCO)
        thinwire.load(tmp_path, torch.nn.ParameterList(params), optimizer)
        if not overwrites_first:
            overwrite(params, optimizer, WANTED)
        train(params, optimizer, rank, 12)
        return clones(params)

    assert same_bits(WANTED, *run_ranks(2, worker))


def test_they_stay_in_an_elastic_group_and_reach_a_joiner(fleet):
    make = partial(Worker, sync_interval=3, compress="int8", **DILOCO)
    workers = fleet.found(2, worker=make)
    elastic.train(workers, 4)
    joiner = fleet.add(workers[0], worker=make)
    joined = elastic.in_thread(joiner.step)
    for worker in workers:  # again and again, so that the joiner has such a round to replay
        worker.before_step = lambda step, w=worker: (
            step % 3 == 1 and overwrite(w.params, w.optimizer, [weight + step for weight in WANTED])
        )

    def until_it_joins(worker):
        while worker.group.size < 3:
            worker.step()

    assert elastic.run_all(workers, until_it_joins) == [None, None] and joined.result(30) is None
    assert same_bits([weight + (joiner.steps - 2) for weight in WANTED], joiner.params, workers[0].params)


def test_a_rollback_forgets_the_weights_that_were_set_in_the_abandoned_flight():
    def worker(rank, group, takes_a_detour):
        options = {"sync_interval": 4, "fragments": 2, "delay": 1, **DILOCO}
        params, optimizer = build(group, inner=sgd, shapes=[(64,), (64,)], **options)
        train(params, optimizer, rank, 6)
        state, weights = copy.deepcopy(optimizer.state_dict()), clones(params)
        if takes_a_detour:
            train(params, optimizer, rank, 7)
            params[1].data.add_(0 if rank else 10)
            train(params, optimizer, rank, 8)
            torch._foreach_copy_([param.data for param in params], weights)
            optimizer.load_state_dict(state)
        train(params, optimizer, rank, 16)
        optimizer.sync()
        return params

    assert same_bits(*(run_ranks(2, partial(worker, takes_a_detour=how))[0] for how in (True, False)))
