"""Saves, loads and exports hold a few tensors at a time, and never a second model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import thinwire
from tests.support.allocations import Allocations
from tests.support.ranks import clones, noise, run_ranks, same_bits
from thinwire.checkpoint import state
from thinwire.checkpoint.format import tensor_files

LAYERS, WIDTH = 12, 192
FEW = 4 * (4 * WIDTH**2)  # the bytes of four layers in fp32
METHODS = {
    "streaming": lambda ps, group: thinwire.LocalSGD(torch.optim.AdamW(ps), bits=1.0, group=group),
    "vote": lambda ps, group: thinwire.Lion(ps, group=group),
    "torch": lambda ps, group: torch.optim.AdamW(ps),
}


def build(method, group, dtype=torch.float32, seed=0):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for index, param in enumerate(model.parameters()):
        param.data = noise(WIDTH, WIDTH, seed=(seed, index)).to(dtype)
    model[-1].weight = model[0].weight
    return model, METHODS[method](list(model.parameters()), group)


def train(model, optimizer, rank, steps):
    for step in steps:
        for index, param in enumerate(model.parameters()):
            param.grad = noise(WIDTH, WIDTH, seed=(rank, step, index)).to(param.dtype)
        optimizer.step()
    return clones(model.parameters())


@pytest.mark.parametrize(
    ("method", "dtype"), [*((method, torch.float32) for method in METHODS), ("streaming", torch.bfloat16)]
)
@pytest.mark.filterwarnings("ignore:workers hold different weights")
def test_a_run_resumes_bit_for_bit_with_no_second_copy(tmp_path, method, dtype):
    def worker(rank, group):
        model, optimizer = build(method, group, dtype)
        train(model, optimizer, rank, range(4))
        common = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with Allocations() as saving:
            thinwire.save(tmp_path / "checkpoint", model, optimizer, group=group)
            thinwire.export(tmp_path / str(rank), model)
        exported = load_file(tmp_path / str(rank) / "model.safetensors")
        assert same_bits([exported[name] for name in common], common.values())
        expected = train(model, optimizer, rank, range(4, 8))
        model, optimizer = build(method, group, dtype, seed=1)
        with Allocations() as loading:
            thinwire.load(tmp_path / "checkpoint", model, optimizer, group=group)
        assert saving.peak <= FEW and FEW < loading.held <= loading.peak <= loading.held + FEW
        assert same_bits(train(model, optimizer, rank, range(4, 8)), expected)

    run_ranks(2, worker)


def test_a_model_in_eval_mode_saves_the_workers_own_weights_too(tmp_path):
    def worker(rank, group):
        model, optimizer = build("streaming", group)
        own = train(model, optimizer, rank, range(4))
        assert not same_bits(own, model.eval().parameters())
        thinwire.save(tmp_path, model, optimizer)
        model, optimizer = build("streaming", group, seed=1)
        thinwire.load(tmp_path, model, optimizer)
        assert same_bits(own, model.parameters())

    run_ranks(2, worker)


def test_a_module_that_keeps_what_it_loads_gets_a_real_tensor(tmp_path):
    class Keeping(nn.Linear):
        def _load_from_state_dict(self, saved, prefix, *_):
            self.weight = nn.Parameter(saved["weight"])

    thinwire.save(tmp_path, saved := nn.Linear(WIDTH, WIDTH, bias=False), None)
    thinwire.load(tmp_path, model := Keeping(WIDTH, WIDTH, bias=False), None)
    assert type(model.weight) is nn.Parameter and model.weight.equal(saved.weight)


@pytest.mark.parametrize("way", ["hook", "parent", "load_state_dict"])
def test_the_users_code_may_change_what_is_loaded_in_place(tmp_path, way):
    def double(saved):
        saved["0.weight"].mul_(2)

    class Parent(nn.Sequential):
        def _load_from_state_dict(self, saved, *_):
            double(saved)

    class Loading(nn.Sequential):
        def load_state_dict(self, saved):
            double(saved)
            return super().load_state_dict(saved)

    def halve(_, saved):
        saved["state"][0]["momentum_buffer"].div_(2)

    def make(kind):
        model = kind(nn.Linear(WIDTH, WIDTH, bias=False))
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    saved, optimizer = make(nn.Sequential)
    train(saved, optimizer, 0, range(1))
    thinwire.save(tmp_path, saved, optimizer)
    model, optimizer = make({"parent": Parent, "load_state_dict": Loading}.get(way, nn.Sequential))
    if way == "hook":
        model.register_load_state_dict_pre_hook(lambda _, saved, *rest: double(saved))
        optimizer.register_load_state_dict_pre_hook(halve)
    thinwire.load(tmp_path, model, optimizer)
    assert model[0].weight.equal(2 * saved[0].weight)
    momentum = optimizer.state[model[0].weight]["momentum_buffer"]
    assert momentum.equal(saved[0].weight.grad / (2 if way == "hook" else 1))


def test_a_snapshot_that_is_removed_in_mid_load_still_loads_whole(tmp_path, monkeypatch):
    """As when an evaluation loads from the folder of a run that saves."""
    thinwire.save(tmp_path / "checkpoint", saved := build("torch", None)[0], None)
    plain = state.restore
    monkeypatch.setattr(tensor_files, "_MAPPED_BYTES", 0)
    monkeypatch.setattr(
        state, "restore", lambda *args: (shutil.rmtree(tmp_path / "checkpoint"), plain(*args))
    )
    thinwire.load(tmp_path / "checkpoint", model := build("torch", None, seed=1)[0], None)
    assert same_bits(model.parameters(), saved.parameters())
