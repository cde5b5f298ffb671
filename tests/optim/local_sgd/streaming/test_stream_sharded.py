"""Streaming between replicas that are each made of shards."""

import math
import os
import signal
import time

import pytest
import torch
from torch import nn

import thinwire
from tests.support.fleet import free_address
from tests.support.pool import Pool, on_ranks
from tests.support.ranks import same_bits
from tests.support.sharded_votes import backward, grid, whole
from thinwire._utils import memory
from thinwire.optim.local_sgd.streaming import pace
from thinwire.optim.plain.muon import LocalMuon

BITS = 96  # at which a flight of this model takes a few steps


def build(mesh=None, stage=3, seed=0):
    """The shards of the hidden matrix are unequal, and the last bias has an empty one."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 1))
    return model if mesh is None else thinwire.shard(model, mesh, stage=stage, sync_replicas=False)


def train(model, optimizer, seed, steps, after_step=lambda: None):
    for _ in range(steps):
        backward(model, seed, optimizer.steps)
        optimizer.step()
        after_step()


def saved(model):
    return [tensor.full_tensor() for tensor in model.state_dict().values()]


def step_alone(rank, is_sharded):
    model = thinwire.shard(build()) if is_sharded else build()
    kind = thinwire.StreamingMuon if is_sharded else LocalMuon
    optimizer = kind(model, lr=0.01, weight_decay=0.1)
    for step in range(4):
        if is_sharded and step == 2:
            backward(model, 0, step)
            model[0].bias.grad.to_local().mul_(math.nan if rank else 1)
            optimizer.step()
            assert optimizer.stats.skipped_steps == 1
        backward(model, 0, step)
        optimizer.step()
    return whole(model)


def test_one_replica_takes_the_steps_of_unsharded_muon_and_skips_a_nan_on_any_shard():
    torch.testing.assert_close(on_ranks(2, step_alone, True)[0], step_alone(0, False), atol=2e-4, rtol=0)


def look_and_resume(rank, folder, stage):
    memory._LARGE_BYTES = 1

    def start():
        model = build(grid(2, 2), stage)
        return model, thinwire.StreamingMuon(model, 0.01, bits=BITS)

    model, optimizer = start()
    train(model, optimizer, rank, 9)
    unwatched, (model, optimizer), outputs, states = whole(model), start(), [], []

    @torch.no_grad()
    def look():
        states.append(saved(model))
        outputs.append(model.eval()(torch.ones(5)))
        model.train()
        (plain := build()).load_state_dict(dict(zip(model.state_dict(), states[-1], strict=True)))
        torch.testing.assert_close(outputs[-1], plain(torch.ones(5)))

    train(model, optimizer, rank, 5, look)
    thinwire.save(folder, model, optimizer)
    train(model, optimizer, rank, 4)
    assert same_bits(unwatched, whole(model)) and not same_bits(states[0], states[-1])
    model, optimizer = start()
    thinwire.load(folder, model, optimizer)
    train(model, optimizer, rank, 4)
    assert same_bits(unwatched, whole(model))
    optimizer.sync()
    return outputs, whole(model)


@pytest.mark.parametrize("stage", [1, 3])
def test_evaluation_has_the_common_weights_and_changes_nothing_nor_does_a_resume(tmp_path, stage):
    outputs, weights = zip(*on_ranks(4, look_and_resume, tmp_path, stage), strict=True)
    assert same_bits(*outputs) and same_bits(*weights)


def follow_the_link(rank, folder, is_urgent):
    pace.LONGEST_LEAD, pace._FIRST_LEAD = (256, 256) if is_urgent else (8, 16)
    model, notes = build(grid(2, 2)), []
    optimizer = thinwire.LocalSGD(
        torch.optim.SGD(model.parameters(), 0.05), bits="auto", clip_pseudo_grad=0.1
    )
    optimizer.note, optimizer.note_is_urgent = [rank], is_urgent and rank == 3
    train(model, optimizer, rank, 5, lambda: time.sleep(0.01 * rank))
    thinwire.save(folder, model, optimizer)
    common = saved(model)
    train(model, optimizer, rank, 13, lambda: notes.append(optimizer.notes))
    optimizer.sync()
    return common, notes, whole(model)


@pytest.mark.parametrize("is_urgent", [False, True])
def test_under_auto_the_shards_of_a_replica_land_together(tmp_path, is_urgent):
    common, notes, weights = zip(*on_ranks(4, follow_the_link, tmp_path, is_urgent), strict=True)
    assert same_bits(*common) and same_bits(*weights) and all(theirs == notes[0] for theirs in notes)
    heard = next(filter(None, notes[0]))
    assert heard.numbers == [row[0] for row in heard.rows] == [0, 1, 2, 3]


def join_and_lose_a_shard(rank, address, bits):
    """The third replica joins, and then the second loses a worker."""
    pace.LONGEST_LEAD = 8
    mesh, replica = grid(3, 2), rank // 2
    founding = {"rank": replica, "world_size": 2} if replica < 2 else {}
    model = build(mesh)
    with thinwire.ElasticGroup(address, mesh=mesh, timeout=60, heartbeat_timeout=20, **founding) as group:
        optimizer = thinwire.StreamingMuon(model, 0.01, bits=bits, group=group)
        sampler, drawn = thinwire.ElasticSampler(range(10**6), 1, group), []
        for numbers in ([0, 1, 2, 3, 4, 5], [0, 1, 4, 5]):
            while not (optimizer.notes and optimizer.notes.numbers == numbers):
                drawn += next(iter(sampler)) * group.is_member
                train(model, optimizer, rank, 1)
            if rank == 3:
                os.kill(os.getpid(), signal.SIGKILL)
        optimizer.sync()
        return (optimizer.steps, optimizer.counts_samples or sampler.position), whole(model), drawn


@pytest.mark.slow
@pytest.mark.parametrize("bits", [BITS, "auto"])
def test_a_replica_joins_an_elastic_run_and_another_is_lost(bits):
    pool = Pool(6)
    try:
        pool.start(join_and_lose_a_shard, free_address(), bits)
        places, weights, drawn = zip(*pool.results([0, 1, 4, 5]), strict=True)
    finally:
        pool.close()
    assert len(set(places)) == 1 and same_bits(*weights)
    assert len(set().union(*drawn)) == sum(map(len, drawn))
