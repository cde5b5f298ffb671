"""Replicas that are each made of shards."""

import math
import warnings

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import thinwire
from tests.optim.local_sgd.runs import DILOCO, adamw, assert_close
from tests.support.fleet import free_address
from tests.support.pool import on_ranks
from tests.support.ranks import run_ranks, same_bits
from tests.support.sharded_votes import backward, build, grid, whole

RULES = {"clip_pseudo_grad": 0.2, "norm_temperature": 0.02, **DILOCO}
STREAMING = {"sync_interval": 4, "warmup_steps": 1, "fragments": 2, "delay": 2}


def train(model, optimizer, seed, until):
    while optimizer.steps < until:
        backward(model, seed, optimizer.steps)
        optimizer.step()


def finish(model, optimizer, seed):
    train(model, optimizer, seed, 10)
    optimizer.sync()
    return whole(model)


def wrap(model, **options):
    return model, thinwire.LocalSGD(adamw(model.parameters()), **{**STREAMING, **RULES, **options})


def sharded(kind):
    """Both shards of a replica see the same batches, as one unsharded worker would."""
    if kind == "tensor":
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(build(8), grid(2, 2, names=("replica", "tensor"))["tensor"], plan)
    model = build(8)
    thinwire.shard(model, grid(2, 2), stage=kind, sync_replicas=False)
    return model


def unsharded(**options):
    models = [build(8), build(8)]
    return run_ranks(2, lambda rank, group: finish(*wrap(models[rank], group=group, **options), rank))[0]


def run(rank, kind, options):
    return finish(*wrap(sharded(kind), **options), rank // 2)


@pytest.mark.parametrize("kind", [1, 3, "tensor"])
def test_norms_are_of_the_whole_replica(kind):
    weights = on_ranks(4, run, kind, {})
    assert same_bits(*weights)
    assert_close(weights[0], unsharded())


@pytest.mark.parametrize("compress", ["int4", thinwire.TopK(k=2, chunk=8)])
def test_a_tensor_that_both_shards_hold_stays_equal_under_compression(compress):
    assert same_bits(*on_ranks(4, run, "tensor", {"compress": compress}))


def evaluate_around_sync(rank):
    model, optimizer = wrap(sharded(1))
    train(model, optimizer, rank // 2, 4)
    with torch.no_grad():
        before = model(torch.ones(5))
        optimizer.sync()
        return [before], [model(torch.ones(5))]


def test_no_gathered_weights_outlive_a_sync():
    before, after = zip(*on_ranks(4, evaluate_around_sync), strict=True)
    assert same_bits(*after) and not same_bits(*before)


def spoil_one_shard(rank):
    model, optimizer = wrap(
        sharded(3), sync_interval=2, warmup_steps=0, fragments=1, delay=0, clip_pseudo_grad=None
    )
    train(model, optimizer, rank // 2, 1)
    backward(model, rank // 2, 1)
    model[0].bias.grad.to_local().mul_(math.nan if rank == 3 else 1)
    optimizer.step()
    return whole(model)


def test_a_nan_on_one_shard_leaves_out_its_whole_replica():
    weights = on_ranks(4, spoil_one_shard)
    model, optimizer = wrap(
        build(8), sync_interval=2, warmup_steps=0, fragments=1, delay=0, clip_pseudo_grad=None
    )
    train(model, optimizer, 0, 2)
    assert same_bits(*weights)
    assert_close(weights[0], whole(model))


def save_and_resume(rank, folder, options):
    model, optimizer = wrap(sharded(3), **options)
    train(model, optimizer, rank // 2, 8)
    thinwire.save(folder, model, optimizer)
    own, unbroken = whole(model), finish(model, optimizer, rank // 2)
    model, optimizer = wrap(sharded(3), **options)
    thinwire.load(folder, model, optimizer)
    assert same_bits(unbroken, finish(model, optimizer, rank // 2))
    return own


@pytest.mark.parametrize(
    "options", [{"compress": "int4"}, {"outer_optim_class": torch.optim.Adam, "outer_optim_kwargs": {}}]
)
def test_resume_in_flight_is_exact_and_one_process_loads_the_mean(options, tmp_path):
    own = on_ranks(4, save_and_resume, tmp_path, options)
    model, optimizer = wrap(build(8, seed=1), **options)
    with warnings.catch_warnings(action="ignore"):
        thinwire.load(tmp_path, model, optimizer)
    assert_close(whole(model), [(first + second) / 2 for first, second in zip(own[0], own[2], strict=True)])
    assert all(weight.isfinite().all() for weight in finish(model, optimizer, 0))


def join(rank, address, options):
    mesh, replica = grid(3, 2), rank // 2
    founding = {"rank": replica, "world_size": 2} if replica < 2 else {}
    with thinwire.ElasticGroup(address, mesh=mesh, timeout=40, heartbeat_timeout=20, **founding) as group:
        model = fully_shard(build(seed=replica), mesh=mesh["shard"])
        thinwire.sync_model(model, group)
        model, optimizer = wrap(model, group=group, **options)
        while len(group.members) < 6 or not group.is_member:
            train(model, optimizer, rank, optimizer.steps + 1)
        train(model, optimizer, rank, optimizer.steps + 6)
        optimizer.sync()
        return optimizer.steps, [member.number for member in group.members], whole(model)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"compress": "int8"}, {"warmup_steps": 10**6}])
def test_a_sharded_replica_joins_an_elastic_run(options):
    steps, numbers, weights = zip(*on_ranks(6, join, free_address(), options), strict=True)
    assert len(set(steps)) == 1 and same_bits(*weights) and numbers[0] == list(range(6))
