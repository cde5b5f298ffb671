"""Lion and FusedLion on sharded parameters, and votes between groups of shards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import thinwire
from tests.support.pool import on_ranks
from tests.support.ranks import clones, noise, same_bits
from tests.support.sharded_votes import (
    SETTINGS,
    backward,
    build,
    expected,
    grid,
    train,
    whole,
)
from thinwire.errors import MismatchError


def own_parts(model):
    return clones(param.detach().to_local() for param in model.parameters())


def one_replica(rank, kind):
    model = fully_shard(build(), mesh=grid(4, names=("shard",)))
    optimizer = getattr(thinwire, kind)(model.parameters(), **SETTINGS)
    train(model, optimizer, rank, 8)
    assert optimizer.state[model[0].weight]["exp_avg"].placements == model[0].weight.placements
    assert optimizer.stats.members == 1 and optimizer.kernel != "reference"
    return whole(model)


@pytest.mark.parametrize("kind", ["Lion", "FusedLion"])
def test_one_sharded_replica_is_plain_lion(kind):
    torch.testing.assert_close(on_ranks(4, one_replica, kind)[0], expected([[[0, 1, 2, 3]]] * 8))


def two_by_two(rank):
    model = fully_shard(build(seed=rank // 2), mesh=grid(2, 2)["shard"])
    thinwire.sync_model(model)
    optimizer = thinwire.Lion(model.parameters(), **SETTINGS, ties="zero", check_every=1)
    train(model, optimizer, rank, 8)
    assert optimizer.stats.members == 2
    return whole(model)


def test_gradients_are_reduced_inside_a_replica_and_only_votes_pass_between():
    results = on_ranks(4, two_by_two)
    assert same_bits(*results)
    torch.testing.assert_close(results[0], expected([[[0, 1], [2, 3]]] * 8))


def traffic(rank):
    model = fully_shard(nn.Linear(5, 200_000, bias=False), mesh=grid(2, 2)["shard"])
    optimizer = thinwire.Lion(model.parameters())
    train(model, optimizer, rank, 1)
    before = optimizer.stats.bytes_sent
    train(model, optimizer, rank, 1)
    return 8 * (optimizer.stats.bytes_sent - before) / 500_000


def test_a_pair_of_replicas_sends_one_bit_for_each_parameter_of_the_shard():
    assert all(1 <= bits <= 1.01 for bits in on_ranks(4, traffic))


def with_tensor_parallelism(rank, ties):
    model, mesh = build(width=129), grid(2, 2, names=("replica", "tensor"))
    model.append(nn.Linear(1, 300))  # whole on both workers, and after parts of unequal sizes
    if ties == "zero":
        model = build(width=8)
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    else:
        fully_shard(model[0], mesh=mesh["tensor"])
    optimizer = thinwire.Lion(model.parameters(), **SETTINGS, ties=ties)
    train(model, optimizer, rank // 2, 7)
    return whole(model)


def test_votes_between_tensor_parallel_groups():
    results = on_ranks(4, with_tensor_parallelism, "zero")
    assert same_bits(*results)
    torch.testing.assert_close(results[0], expected([[[0], [1]]] * 7, width=8))


def test_copies_of_a_whole_tensor_in_one_replica_break_ties_alike():
    assert same_bits(*on_ranks(4, with_tensor_parallelism, "alternate"))


def overflow(rank, replicas, culprit):
    model = fully_shard(build(), mesh=grid(replicas, 4 // replicas)["shard"])
    optimizer, scaler = thinwire.Lion(model.parameters()), torch.amp.GradScaler("cpu", init_scale=8.0)
    for step in range(3):
        before = own_parts(model)
        optimizer.zero_grad()
        scaler.scale(model(noise(6, 5, seed=(rank, step))).square().mean()).backward()
        if rank == culprit and step == 1:
            model[0].weight.grad.to_local()[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        assert same_bits(before, own_parts(model)) == (step == 1)
    backward(model, rank, 3)
    if rank == culprit:
        model[0].weight.grad.to_local()[0, 0] = torch.nan
    optimizer.step()
    return optimizer.steps, optimizer.stats.skipped_steps, scaler.get_scale()


@pytest.mark.parametrize(("replicas", "culprit"), [(1, 2), (2, 0), (2, 3)])
def test_an_overflow_on_one_shard_skips_the_step_on_all(replicas, culprit):
    assert on_ranks(4, overflow, replicas, culprit) == [(2, 2, 4.0)] * 4


def drift(rank):
    model = fully_shard(build().bfloat16(), mesh=grid(2, 2)["shard"])
    optimizer = thinwire.Lion(model.parameters(), check_every=1)
    train(model, optimizer, rank, 2)
    if rank == 3:
        model[0].bias.detach().to_local().add_(1)
    before = own_parts(model)
    with pytest.raises(MismatchError, match="the weights of worker 1 have drifted"):
        train(model, optimizer, rank, 1)
    assert same_bits(before, own_parts(model))
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, rank, 1)
    assert optimizer.state[model[0].bias]["residual"].dtype == torch.int16
    return whole(model)


def test_drift_on_one_shard_stops_all_before_any_has_moved():
    assert same_bits(*on_ranks(4, drift))


def synced(rank):
    model = fully_shard(build(seed=rank // 2).requires_grad_(False), mesh=grid(2, 2)["shard"])
    thinwire.sync_model(model)
    return whole(model)


def test_sync_model_gives_each_shard_that_of_the_first_replica():
    assert same_bits(whole(build()), *on_ranks(4, synced))


def refusals(rank):
    mesh = grid(2, 2)
    model = fully_shard(build(), mesh=mesh["shard"])
    backward(model, rank, 0)
    for group in (dist.group.WORLD, mesh.get_group("shard")):
        with pytest.raises(ValueError, match="sharding and voting need different axes. A voter keeps"):
            thinwire.Lion(model.parameters(), group=group).step()
    with pytest.raises(MismatchError, match="lr of parameter group 0"):
        thinwire.Lion(model.parameters(), lr=0.5 if rank == 3 else 0.1).step()
    model = fully_shard(build(), mesh=grid(2, 2, names=("rooms", "cards"))["cards"])
    with pytest.raises(ValueError, match='no "replica" axis: pass as group='):
        thinwire.Lion(model.parameters()).step()


def test_voting_on_the_axis_of_the_shards_is_refused():
    on_ranks(4, refusals)


def beside_the_vote(rank):
    model = fully_shard(build(seed=rank // 2), mesh=grid(2, 2)["shard"])
    model[0].requires_grad_(False)
    optimizer = thinwire.Lion([model[2].weight], check_every=1)
    train(model, optimizer, rank, 2)
    weights = whole(model)
    adamw = torch.optim.AdamW([model[2].bias])  # its second shard is empty, and that worker raises too
    with pytest.raises(MismatchError, match=r"AdamW steps 2\.bias"):
        for step in (2, 3):  # the first moves it by its gradient's sign, which the replicas share
            backward(model, rank, step)
            adamw.step()
            optimizer.step()
    return weights


def test_shards_outside_the_optimizer_are_made_equal_and_adamw_on_them_is_refused():
    results = on_ranks(4, beside_the_vote)
    assert same_bits(*results) and same_bits(results[0][:2], whole(build())[:2])
