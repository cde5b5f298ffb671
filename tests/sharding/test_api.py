"""`shard` against the same model in one process."""

import os
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from tests.sharding.models import assert_like_one_process, split_blocks, square, train
from tests.support.pool import on_ranks
from tests.support.toy import Block, Toy, assert_close, batch, sgd, weights
from thinwire._utils.shards import is_sharded, local
from thinwire.errors import MismatchError, ThinwireError, ThinwireWarning
from thinwire.sharding import accumulating, shard
from thinwire.sharding.blocks import find_blocks


def _train(rank, options, micros=1, defer=True, axes=None):
    model = shard(Toy(seed=rank), axes and square(*axes), **options)
    assert model.head.weight is model.embed.weight
    assert model.blocks[0].left.weight is model.blocks[1].left.weight
    return train(model, rank, micros, defer)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    ("size", "micros", "defer"), [(1, 1, True), (2, 2, True), (2, 2, False), (3, 1, True)]
)
def test_each_stage_trains_like_one_process(stage, size, micros, defer):
    assert_like_one_process(on_ranks(size, _train, {"stage": stage}, micros, defer), micros)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_checkpointing_changes_no_name_and_no_number(stage):
    assert_like_one_process(on_ranks(2, _train, {"stage": stage, "checkpoint_activations": True}, 2), 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_mixed_precision_computes_in_bf16_and_keeps_fp32(stage):
    results = on_ranks(2, _train, {"stage": stage, "compute_dtype": torch.bfloat16}, 2)
    assert_like_one_process(results, 2, tolerance=0.05)
    assert results[0][0][0] != pytest.approx(Toy()(*batch(0, 0)).item(), abs=1e-5)
    head = torch.tensor(results[0][1]["head.weight"])
    assert not torch.equal(head, head.bfloat16().float())


@pytest.mark.parametrize("stage", [1, 3])
def test_replicas_of_shards_average_over_all_ranks(stage):
    assert_like_one_process(on_ranks(4, _train, {"stage": stage}, 2, True, ("replica", "shard")), 2)


def _train_apart(rank):
    mesh = square("replica", "shard")
    model = shard(Toy(seed=rank), mesh, sync_replicas=False)
    assert all(param.device_mesh == mesh["shard"] for param in model.parameters())
    return train(model, rank)


def test_unsynced_replicas_start_equal_and_then_train_apart():
    results = on_ranks(4, _train_apart)
    assert_like_one_process(results[:2])
    assert_close(results[2][0][0], Toy()(*batch(0, 2)).item())
    assert (results[0][1]["rare"] != results[2][1]["rare"]).all()


def _train_split(rank):
    mesh = square("shard", "tensor")
    return train(shard(split_blocks(Toy(seed=rank), mesh), mesh), rank // 2)


def test_on_top_of_tensor_parallelism():
    results = on_ranks(4, _train_split)
    assert_like_one_process(results[::2])
    assert_like_one_process(results[1::2])


def _count_collectives(rank, stage):
    model, counts = shard(Toy(), stage=stage), Counter()
    reduced_early = []
    model.blocks[0].gate.register_full_backward_pre_hook(lambda *_: reduced_early.append(counts["reduce"]))

    def counting(kind, method):
        def call(*args, **kwargs):
            counts[kind] += 1
            return method(*args, **kwargs)

        return call

    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp

    with mock.patch.multiple(
        fsdp,
        foreach_all_gather=counting("gather", fsdp.foreach_all_gather),
        foreach_reduce=counting("reduce", fsdp.foreach_reduce),
    ):
        for micro in range(2):
            with accumulating(model, micro == 0):
                model(*batch(0, rank)).backward()
    return counts["gather"], counts["reduce"], reduced_early[0]


def test_the_stages_differ_in_what_they_send_and_when():
    # Three blocks and the rest, over two micro-batches.
    counts = [on_ranks(2, _count_collectives, stage)[0] for stage in (1, 2, 3)]
    assert counts == [(4, 4, 0), (4, 8, 2), (14, 8, 2)]


class Branches(nn.Module):
    """No block's input needs a gradient, so FSDP2 alone would free none of them before backward ends."""

    def __init__(self, depth):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(11, 6), nn.ModuleList(Block() for _ in range(depth))

    def forward(self, tokens, side):
        return sum(block(self.embed(tokens), side).square().mean() for block in self.blocks)


def biases_only(kind, first):
    model = kind(depth=6)
    for name, param in model.named_parameters():
        param.requires_grad_(name.endswith(".bias") and "blocks" in name and int(name.split(".")[1]) >= first)
    return model


def _tune_biases(rank, kind, first, checkpoint):
    model, gathered = shard(biases_only(kind, first), checkpoint_activations=checkpoint), []

    def count(*_):
        gathered.append(sum(not is_sharded(block.up.weight) for block in model.blocks))

    def watch(module, args, output):
        count()
        if output.requires_grad:
            output.register_hook(count)

    for block in model.blocks:
        block.up.register_forward_hook(watch)
    result = train(model, rank)
    return result, max(gathered)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize(("kind", "first"), [(Toy, 0), (Toy, 3), (Branches, 0)])
def test_bias_only_tuning_gathers_one_block_at_a_time(kind, first, checkpoint):
    results, gathered = zip(*on_ranks(2, _tune_biases, kind, first, checkpoint), strict=True)
    assert gathered == (1, 1)
    assert_like_one_process(results, model=biases_only(kind, first))
    for name, before in weights(kind(depth=6)).items():
        assert name.endswith(".bias") or (results[0][1][name] == before).all()


def _take_own_route(rank, stage, routes):
    model = shard(Toy(), stage=stage)
    try:
        model(*batch(0, rank), route=routes[rank]).backward()
    except MismatchError as error:
        return str(error)
    return {name: p.grad.full_tensor().numpy() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(("stage", "routes"), [(1, [[0, 2], [1]]), (3, [[2, 0, 0], [2, 0, 0]])])
def test_blocks_may_be_skipped_and_repeated(stage, routes):
    model = Toy()
    (sum(model(*batch(0, rank), route=routes[rank]) for rank in range(2)) / 2).backward()
    expected = {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}
    assert_close(on_ranks(2, _take_own_route, stage, routes), [expected] * 2)


def _swap_blocks_late(rank):
    model = shard(Toy(depth=4))
    for _ in range(5):
        model(*batch(0, rank)).backward()
    with pytest.raises(MismatchError, match="different blocks"):
        model(*batch(0, rank), route=[2 + rank]).backward()


def test_later_stages_refuse_ranks_that_run_different_blocks():
    assert all("stage=1" in error for error in on_ranks(2, _take_own_route, 3, [[0, 1, 2], [0, 1]]))
    on_ranks(2, _swap_blocks_late)


def _misuse(rank):
    def refused(reason, model=None, *args, **options):
        with pytest.raises(ValueError, match=reason):
            shard(Toy() if model is None else model, *args, **options)

    refused("stage must be", stage=0)
    refused("compute_dtype must be", compute_dtype="bf16")
    refused("'Blok' is not", blocks=["Blok"])
    refused("inside another", blocks=[Block, nn.Linear])
    refused("shard it first", torch.compile(Toy(), backend="eager"))
    refused("meta device", Toy().to("meta"))
    refused("'dp' is unknown", None, square("dp", "shard"))
    refused("no 'shard' axis", None, square("replica", "tensor"))
    refused("order", None, square("shard", "replica"))
    refused("needs mesh_dim_names", None, init_device_mesh("cpu", (2, 2)))
    refused("parallelize_module", None, square("shard", "tensor"))
    with pytest.raises(MismatchError, match="different models"):
        shard(Toy(depth=2 + rank % 2))
    with pytest.warns(ThinwireWarning, match="no effect"):
        shard(Toy(), sync_replicas=False)

    unnamed = init_device_mesh("cpu", (4,))
    model = shard(Toy(), unnamed, stage=2)
    assert local(model.embed.weight).shape == ([3, 3, 3, 2][rank], 6)
    assert shard(model, unnamed, stage=2) is model
    refused("already sharded", model)
    optimizer = sgd(model.parameters())
    with accumulating(model):
        model(*batch(0, rank)).backward()
    with pytest.raises(ThinwireError, match="not reduced"):
        optimizer.step()


def test_misuse_is_refused_with_its_cause():
    on_ranks(4, _misuse)


def test_blocks_are_the_members_of_large_stacks():
    model = Toy()
    model.heads = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
    for choice in (None, Block, ["Block"], model.blocks):
        assert find_blocks(model, choice) == list(model.blocks)
    trunk = nn.Sequential(Block(), Block())
    outer = nn.Sequential(nn.Embedding(20, 6), trunk, nn.ReLU())
    assert set(find_blocks(outer, None)) == {outer[0], *trunk}


@pytest.mark.slow
def test_importing_is_cheap_and_a_lone_process_needs_no_group():
    program = (
        "import sys, torch, thinwire.sharding\n"
        "assert not {'torch.distributed.tensor', 'torch.distributed.fsdp', 'transformers'} & {*sys.modules}\n"
        "thinwire.sharding.shard(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "RANK"}
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    assert "no process group" in run.stderr
