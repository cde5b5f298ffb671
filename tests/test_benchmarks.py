"""The benchmarks take too long to run here, but a renamed module or class must not break them unseen.

The race's figures also rest on its quick model and its simulated entrants, so those are checked.
"""

import ast
import importlib
import math
import pkgutil

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.support import ROOT
from thinwire.optim.plain.muon import LocalMuon


@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/**/*.py")), ids=lambda path: path.name)
def test_what_a_benchmark_imports_from_thinwire_exists(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "thinwire":
            for alias in node.names:
                pkgutil.resolve_name(f"{node.module}.{alias.name}")


@pytest.fixture
def race(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    with torch.compiler.set_stance("force_eager"):
        yield lambda name: importlib.import_module(f"harness.race_{name}")


def test_each_worker_gets_the_built_in_models_clipped_gradient(race):
    task = race("task")
    model = task.make_model("proxy")
    windows = torch.randint(9, (2, 4, 1, 65), generator=torch.Generator().manual_seed(0))
    task.set_gradients(weights := task.replicate(model, 4), windows)
    own = windows[:, 2, 0]
    cross_entropy(model(own[:, :-1]).flatten(0, 1), own[:, 1:].flatten()).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
    for name, param in model.named_parameters():
        assert (weights[name].grad[2] - param.grad).norm() < 0.02 * param.grad.norm(), name


def test_the_baselines_muon_steps_as_the_products_does(race):
    task = race("task")
    model = task.make_model("proxy")
    weights, before = task.replicate(model, 2), task.replicate(model, 1)
    inner = race("methods").Inner(weights, (0.9, 0.95), muon_momentum=0.9)
    product = LocalMuon(task.decay_groups(model.named_parameters()), lr=0.01)
    with torch.no_grad():
        for _ in range(2):
            for name, param in model.named_parameters():
                weights[name].grad = torch.randn_like(weights[name])
                param.grad = weights[name].grad[1].clone()
            inner.step(0.01)
            product.step()
    for name, param in model.named_parameters():
        assert (weights[name][1] - param).norm() < 0.02 * (before[name][0] - param).norm(), name


def test_no_held_out_byte_is_trained_on(race, tmp_path):
    blocks = torch.arange(200, dtype=torch.uint8).repeat_interleave(65 * 110)
    (path := tmp_path / "text").write_bytes(blocks.numpy().tobytes())
    text = race("task").Text(path)
    held_out, trained = text.held_out.unique(), torch.stack(list(text.batches(200, 1, seed=0))).unique()
    assert (len(held_out), len(trained)) == (10, 190) and not torch.isin(held_out, trained).any()


def test_e3m0_rounds_to_the_nearest_power_of_two(race):
    rounded = race("peers").round_to_e3m0(torch.tensor([[-8.0, 6.1, 5.9, -0.13, 0.07, 0.05, 0.0]]))
    assert rounded.tolist() == [[-8.0, 8.0, 4.0, -0.125, 0.125, 0.0, 0.0]]


def test_streaming_diloco_sends_its_budget(race):
    settings = {"betas": (0.9, 0.99), "outer": (1.0, 0.0), "kept": 0.5}
    method = race("peers").StreamingDiLoCo(race("methods").Trial("", 1.0, 60, 0.0, settings, size="proxy"))
    with torch.no_grad():
        for step in range(1, 61):
            method.step(step, 0.0)
    assert 60 <= method.sent / method.parameters <= 66  # the last step sends all fragments


def test_the_steps_to_a_loss_are_read_off_the_two_nearest_runs(race):
    seen = {steps: 3 - 0.2 * math.log2(steps) for steps in (100, 400)} | {10: 5.0}
    assert importlib.import_module("race_losses").steps_to(3 - 0.2 * math.log2(200), seen) == 200


def test_the_faulty_worker_of_the_benchmark_is_the_one_that_is_named(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    faulty = importlib.import_module("faulty")
    monkeypatch.setattr(faulty, "SEQUENCES", 1)
    result = faulty.train(faulty.bytes_in(ROOT / "LICENSE"), "lion", "stale", steps=19, onset=0)
    (message,) = result.messages
    assert message.startswith("worker 3 is left out") and message.endswith("its gradients are stale")
    assert result.loss < math.log(256)


@pytest.mark.slow
def test_a_converged_model_raises_no_alarm(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert importlib.import_module("false_alarms").alarms("converged", "equal", "lion", steps=200) == []
