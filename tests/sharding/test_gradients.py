"""The global norm and the overflow decision, by torch's tools where they are right, and by ours."""

import pytest
import torch

from tests.sharding.models import split_blocks, square
from tests.support.pool import on_ranks
from tests.support.toy import Toy, assert_close, batch, sgd, weights
from thinwire._utils.shards import local
from thinwire.sharding import ShardedGradScaler, clip_grad_norm_, shard


def build(rank, axes):
    mesh = axes and square(*axes)
    if axes == ("shard", "tensor"):
        return shard(split_blocks(Toy(), mesh), mesh), rank // 2
    return shard(Toy(), mesh), rank


def _clip(rank, clip, axes):
    model, data_rank = build(rank, axes)
    model(*batch(0, data_rank)).backward()
    norm = clip(model.parameters(), 0.1)
    return float(norm), [p.grad.full_tensor().numpy() for p in model.parameters() if p.grad is not None]


@pytest.mark.parametrize(
    ("clip", "axes", "batches"),
    [
        (torch.nn.utils.clip_grad_norm_, None, 4),
        (clip_grad_norm_, None, 4),
        (clip_grad_norm_, ("replica", "shard"), 4),
        (clip_grad_norm_, ("shard", "tensor"), 2),
    ],
)
def test_clipping_uses_the_global_norm(clip, axes, batches):
    model = Toy()
    (sum(model(*batch(0, rank)) for rank in range(batches)) / batches).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    expected = (float(norm), [p.grad.numpy() for p in model.parameters() if p.grad is not None])
    assert_close(on_ranks(4, _clip, clip, axes), [expected] * 4)


def _clip_halves(rank):
    model = shard(torch.nn.Linear(10, 10, bias=False).half())
    model.weight.grad = torch.full_like(model.weight, 60000.0)
    return float(clip_grad_norm_(model.parameters(), 0.01)), float(local(model.weight.grad)[0, 0])


def test_a_norm_beyond_the_range_of_fp16():
    assert on_ranks(2, _clip_halves) == [pytest.approx((600000.0, 0.001), rel=1e-3)] * 2


def _overflow(rank, kind, axes):
    model, data_rank = build(rank, axes)
    # torch's scaler looks at the first gradient's placements, so the scalars go last.
    params = sorted(model.parameters(), key=lambda param: param.ndim == 0, reverse=kind is ShardedGradScaler)
    optimizer, scaler, moved = sgd(params), kind("cpu", init_scale=8.0), []
    for step in range(2):
        before = weights(model)["head.bias"]
        scaler.scale(model(*batch(0, data_rank))).backward()
        if step == 0 and rank == 2:
            local(model.blocks[2].down.weight.grad).fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(bool((weights(model)["head.bias"] != before).any()))
    return moved, scaler.get_scale(), weights(model)


@pytest.mark.parametrize(
    ("kind", "axes", "batches"),
    [
        (torch.amp.GradScaler, None, 4),
        (ShardedGradScaler, None, 4),
        (ShardedGradScaler, ("shard", "tensor"), 2),
    ],
)
def test_an_overflow_in_one_shard_skips_the_step_everywhere(kind, axes, batches):
    model = Toy()
    (sum(model(*batch(0, rank)) for rank in range(batches)) / batches).backward()
    sgd(model.parameters()).step()
    assert_close(on_ranks(4, _overflow, kind, axes), [([False, True], 4.0, weights(model))] * 4)
