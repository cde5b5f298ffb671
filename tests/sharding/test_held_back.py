"""`zero_grad` discards what `accumulating` holds back. The oracle is the same loop on a plain model."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import thinwire
from tests.support.pool import on_ranks
from tests.support.toy import Toy, assert_close, batch, sgd, weights


def some(model):
    return [model.blocks[2].gate.weight, model.blocks[2].up.weight, model.blocks[2].gain]


CLEARS = {
    "optimizer": lambda model, optimizer, part: optimizer.zero_grad(),
    "optimizer, to zeros": lambda model, optimizer, part: optimizer.zero_grad(set_to_none=False),
    "model": lambda model, optimizer, part: model.zero_grad(),
    "model, to zeros": lambda model, optimizer, part: model.zero_grad(set_to_none=False),
    "a wrapper": lambda model, optimizer, part: nn.Sequential(model).zero_grad(),
    "some": lambda model, optimizer, part: part.zero_grad(),
    "some, to zeros": lambda model, optimizer, part: part.zero_grad(set_to_none=False),
    "nothing": lambda model, optimizer, part: None,
}


def train(model, ranks, clear, holding):
    optimizer, part = sgd(model.parameters()), torch.optim.SGD(some(model), foreach=True)

    def loss(step, micro):
        return sum(model(*batch(step, rank, micro)) for rank in ranks) / len(ranks)

    for step in (0, 2):
        loss(step, 0).backward()
        with holding():
            (loss(step, 1) * (1 if clear.startswith(("some", "nothing")) else math.nan)).backward()
        late = loss(step, 2) if step and clear != "a wrapper" else None  # cleared between the two passes
        CLEARS[clear](model, optimizer, part)
        with holding():
            (loss(step, 2) if late is None else late).backward()
        loss(step, 3).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def sharded(rank, stage, replicas, dtype, clears):
    mesh = init_device_mesh("cpu", (replicas, 2), mesh_dim_names=("replica", "shard"))
    found = {}
    for clear in clears:
        model = thinwire.shard(Toy(), mesh if replicas > 1 else None, stage=stage, compute_dtype=dtype)
        found[clear] = train(model, [rank], clear, lambda model=model: thinwire.accumulating(model))
    return found


@pytest.mark.parametrize(
    ("stage", "replicas", "dtype"),
    [(1, 1, None), (1, 2, torch.float16), (2, 1, None), (2, 2, None), (3, 1, None), (3, 2, None)],
)
def test_zero_grad_clears_what_it_would_in_a_plain_model(stage, replicas, dtype):
    clears = list(CLEARS) if replicas == 1 else ["optimizer", "model, to zeros", "some"]
    expected = {clear: train(Toy(), range(2 * replicas), clear, contextlib.nullcontext) for clear in clears}
    found = on_ranks(2 * replicas, sharded, stage, replicas, dtype, clears)[0]
    assert_close(found, expected, 5e-3 if dtype else 1e-5)


def abandoning(rank, stage):
    model = thinwire.shard(Toy(), stage=stage)
    optimizer, before = sgd(model.parameters()), weights(model)
    with thinwire.accumulating(model):
        model(*batch(0, rank)).backward()
    for _ in range(2):
        with pytest.raises(thinwire.ThinwireError, match="not reduced yet"):
            optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    assert_close(weights(model), before, 0)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_step_after_zero_grad_finds_nothing_held_back(stage):
    on_ranks(2, abandoning, stage)
