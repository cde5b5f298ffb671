"""The examples for Lightning, on two workers as under torchrun."""

import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import pytest

from tests.support import ROOT
from tests.support.ranks import raw_bytes

pytestmark = pytest.mark.slow


def run(rank, name, folder, words):
    with (
        contextlib.chdir(folder),
        mock.patch.object(sys, "argv", [name, "--accelerator", "cpu", "--devices", "2", *words.split()]),
        contextlib.redirect_stdout(text := io.StringIO()),
    ):
        model = runpy.run_path(str(ROOT / "examples" / name))["main"]()
    return [raw_bytes(tensor) for tensor in (*model.parameters(), *model.buffers())], text.getvalue()


def test_the_trainer_learns_and_resumes(lightning_pair, tmp_path):
    lightning_pair(run, "lightning_trainer.py", tmp_path, "--epochs 1")
    (first, text), (second, _) = lightning_pair(run, "lightning_trainer.py", tmp_path, "")
    assert first == second and float(re.findall(r"accuracy ([\d.]+)", text)[-1]) > 0.9
    assert "Epoch 0" not in text and "Epoch 2" in text


def test_fabric_learns_and_resumes(lightning_pair, tmp_path):
    (before, _), _ = lightning_pair(run, "lightning_fabric.py", tmp_path, "")
    (first, text), (second, _) = lightning_pair(
        run, "lightning_fabric.py", tmp_path, ""
    )  # it has no step left
    assert first == second == before
    assert float(re.search(r"loss ([\d.]+) after 150 steps", text)[1]) < 0.1  # it begins at 1.7
