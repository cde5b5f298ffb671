"""The examples that need only torch, in forked workers with their launcher's variables."""

import contextlib
import io
import os
import re
import runpy
import sys
import warnings

import pytest
from safetensors.torch import load_file

from tests.support import ROOT
from tests.support.ranks import raw_bytes

pytestmark = pytest.mark.slow


def run_example(name, words, variables=None):
    """Returns what it printed, and the bytes of the model that it ends with."""
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", **(variables or {})}
    warnings.filterwarnings(
        "ignore", ".* is loaded by 1"
    )  # the first machine resumes, and the other joins it
    sys.argv = [name, *map(str, words)]
    with contextlib.redirect_stdout(text := io.StringIO()):
        model = runpy.run_path(str(ROOT / "examples" / name))["main"]()
    weights = model if isinstance(model, dict) else dict(model.named_parameters())
    return text.getvalue(), {key: raw_bytes(tensor) for key, tensor in weights.items()}


def figures(label, log):
    return [float(figure) for figure in re.findall(rf"{label} (\d+\.\d+)", log)]


def test_image_classifier(crowd, tmp_path):
    crowd.found(2, run_example, "image_classifier.py", ["--out", tmp_path])
    (log, weights), (_, others) = crowd.results()
    exported = load_file(tmp_path / "model.safetensors")
    assert figures("accuracy", log)[-1] > 0.9
    assert weights == others == {key: raw_bytes(exported[key]) for key in weights}


def test_gpt_learns_and_resumes(crowd, tmp_path):
    (tmp_path / "text").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(300)))
    sizes = ["--layers", 1, "--width", 32, "--context", 16, "--save-every", 30, "--data", tmp_path / "text"]

    def launch(start):
        for machine in range(2):
            arguments = "gpt.py", [*sizes, "--out", tmp_path / str(machine)], {"THINWIRE_MIN_WORKERS": "2"}
            crowd.start_machine(
                1, tmp_path / f"{start}-{machine}", run_example, *arguments, begins=not machine
            )
        (log, weights), (_, others) = crowd.results()
        assert weights == others and figures("held-out loss", log)[0] < 2.5  # a guess scores 5.5
        return [int(step) for step in re.findall(r"step (\d+) of", log)]

    assert launch("first")[0] < 30 < launch("again")[0]


def test_sharded_site(crowd, tmp_path):
    crowd.found(4, run_example, "sharded_site.py", ["--steps", 30, "--out", tmp_path])
    logs, weights = zip(*crowd.results(), strict=True)
    losses = figures("loss", logs[0])
    assert losses[-1] < losses[0] / 2 and weights == (weights[0],) * 4
