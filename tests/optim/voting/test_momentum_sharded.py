"""8-bit momentum of sharded parameters, whose blocks lie inside each worker's part."""

import warnings

import pytest
import torch

import thinwire
from tests.checkpoint.sharded_runs import build, on, train, whole
from tests.support.ranks import clones, same_bits
from thinwire._utils.shards import local


def build_lion(layout, bits=8, seed=0):
    model, optimizer = build(layout, seed, kind="Lion")
    optimizer.param_groups[0]["momentum_bits"] = bits
    return model, optimizer


def own_tensors(model, optimizer):
    states = [value for param in model.parameters() for _, value in sorted(optimizer.state[param].items())]
    return clones(map(local, [*model.parameters(), *states]))


def resumes(rank, layout, root):
    model, optimizer = build_lion(layout)
    torch.manual_seed(rank // 2 if layout == "tensor" else rank)
    train(model, optimizer, 3)
    thinwire.save(root, model, optimizer)
    train(model, optimizer, 3)
    twin, resumed = build_lion(layout, seed=1)
    thinwire.load(root, twin, resumed)
    train(twin, resumed, 3)
    assert all(state["exp_avg_codes"].dtype == torch.int8 for state in resumed.state.values())
    return same_bits(own_tensors(model, optimizer), own_tensors(twin, resumed))


@pytest.mark.parametrize("layout", ["4", "tensor", "replicas"])
def test_training_resumes_bit_for_bit(layout, tmp_path):
    assert all(on(layout, resumes, tmp_path))


def saves_one_step(rank, layout, root):
    model, optimizer = build_lion(layout)
    train(model, optimizer, 1)
    thinwire.save(root, model, optimizer)
    return [0.01 * whole(param.grad).float() for param in model.parameters()]


def loads(rank, layout, root):
    model, optimizer = build_lion(layout)
    with warnings.catch_warnings(action="ignore"):
        thinwire.load(root, model, optimizer)
    assert all("exp_avg_codes" in state for state in optimizer.state.values())
    _, wide = build_lion(layout, 32)
    wide.load_state_dict(optimizer.state_dict())
    return [whole(wide.state[param]["exp_avg"]) for param in wide.param_groups[0]["params"]]


@pytest.mark.parametrize(("before", "after"), [("4", "2"), ("2", "plain"), ("plain", "4")])
def test_momentum_is_split_anew(before, after, tmp_path):
    expected = on(before, saves_one_step, tmp_path)[0]
    for ours, theirs in zip(on(after, loads, tmp_path)[0], expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()
