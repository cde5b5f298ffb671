"""The benchmarks take too long to run here, but a renamed module or class must not break them unseen.

The race's figures also rest on its quick model and its simulated entrants, so those are checked.
"""

import ast
import importlib
import json
import math
import pkgutil
import re
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.docs.blocks import BLOCKS
from tests.support import ROOT
from thinwire.optim.plain.muon import LocalMuon


@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/**/*.py")), ids=lambda path: path.name)
def test_what_a_benchmark_imports_from_thinwire_exists(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "thinwire":
            for alias in node.names:
                pkgutil.resolve_name(f"{node.module}.{alias.name}")


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("measure")


def test_the_page_gives_the_commands_that_are_measured_and_dates_the_long_ones(measure):
    pattern = r"^(?:OMP_NUM_THREADS=(\d+) )?python benchmarks/(.*?)(  # [0-9a-f]{7}.*)?$"
    on_page = [
        (block.heading, command, int(threads or 0), bool(commit))
        for block in BLOCKS
        if block.page == "reference/benchmarks.md" and block.heading not in ("Benchmarks", "A step on a GPU")
        for threads, command, commit in re.findall(pattern, block.text, re.M)
    ]
    runs = measure.SHORT + measure.LONG
    listed = [(run.section, run.command, run.threads or 0, run in measure.LONG) for run in runs]
    assert sorted(on_page) == sorted(listed)
    assert len({run.name for run in runs}) == len(runs)


def test_the_page_names_every_script():
    page = (ROOT / "docs/reference/benchmarks.md").read_text()
    assert set(re.findall(r"\w+\.py", page)) == {path.name for path in ROOT.glob("benchmarks/*.py")}


@pytest.fixture
def measure_scripts(measure, monkeypatch, tmp_path):
    """Runs measure.py on a short list of the given sources, with tmp_path as the project and the data."""
    if sys.platform != "linux":
        pytest.skip("the benchmarks need Linux")
    (tmp_path / "benchmarks").mkdir()
    monkeypatch.setattr(measure, "ROOT", tmp_path)

    def run(*flags, arguments="", **sources):
        for name, source in sources.items():
            (tmp_path / f"benchmarks/{name}.py").write_text(source)
        runs = [measure.Run(name, "", f"{name}.py {arguments}", 60) for name in sources]
        monkeypatch.setattr(measure, "SHORT", runs)
        measure.main(["--out", str(tmp_path / "out"), "--data", str(tmp_path), *flags])

    return run


def test_measuring_goes_on_past_a_failure_and_resumes_with_it(measure_scripts, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(SystemExit, match=r"These failed: first\."):
        measure_scripts(first="raise SystemExit('no link')", second="print(1)")
    assert (out / "first.log").read_text() == "no link\n"
    record = json.loads((out / "second.json").read_text())
    assert (record["exit"], record["versions"]["numpy"]) == (0, importlib.import_module("numpy").__version__)
    measure_scripts(first="print(2)", second="print(2)")
    assert [(out / f"{name}.md").read_text() for name in ("first", "second")] == ["2\n", "1\n"]
    measure_scripts("--only", "second", arguments="--changed", first="print(3)", second="print(3)")
    assert [(out / f"{name}.md").read_text() for name in ("first", "second")] == ["2\n", "3\n"]


def test_a_script_that_hangs_is_ended(measure_scripts, tmp_path):
    with pytest.raises(SystemExit, match="These failed: hangs"):
        measure_scripts("--patience", "0.005", hangs="import time; time.sleep(3600)")
    assert json.loads((tmp_path / "out/hangs.json").read_text())["exit"] == "timed out"


def test_a_missing_text_is_named_before_anything_runs(measure_scripts, tmp_path, capsys):
    script = {"arguments": "data/plays.txt", "reads": "import sys; print(open(sys.argv[1]).read())"}
    with pytest.raises(SystemExit):
        measure_scripts(**script)
    assert f"cannot find {tmp_path / 'plays.txt'}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    (tmp_path / "plays.txt").write_text("Exeunt")
    measure_scripts(**script)
    assert (tmp_path / "out/reads.md").read_text() == "Exeunt\n"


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
