"""What `thinwire train` learns, and what it reports of that."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.train.commands import metrics_of, summary_of, thinwire
from thinwire.kernels import available_kernels
from thinwire.train.gpt import ByteGPT


@pytest.mark.slow
def test_four_workers_learn_the_built_in_text_at_one_and_a_half_bits(tmp_path):
    """Each is a new interpreter, so they hash strings differently, and end as a user's do."""
    done = thinwire("train", "--optimizer", "vote", "--steps", 30, "--out", tmp_path, new_interpreters=True)
    summary, metrics = summary_of(tmp_path), metrics_of(tmp_path)
    assert (summary["workers"], summary["steps"], summary["replicas_identical"]) == (4, 30, True)
    assert summary["kernel"] == available_kernels()[0] != "reference"
    assert 1.5 < summary["bits_per_param_step"] < 1.55
    assert metrics[0]["loss"] == pytest.approx(math.log(256), abs=0.4) and summary["val_loss"] < 3.6
    assert [row["step"] for row in metrics] == list(range(1, 31))
    assert all(word in done.stdout for word in ("loss", "tokens/s", "sent", "waited"))
    assert "\r" not in done.stdout and "\x1b" not in done.stdout and done.stderr == ""


def test_the_validation_loss_is_that_of_the_saved_weights(tiny, finished):
    out, _ = finished
    model = ByteGPT(layers=1, width=32, heads=4, context=16)
    model.load_state_dict(load_file(out / "model.safetensors"))
    text = Path(tiny[-1]).read_bytes()
    windows = torch.tensor(list(text[-(len(text) // 10) :])).unfold(0, 17, 16)
    loss = torch.nn.functional.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])
    assert summary_of(out)["val_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "bits"),
    [
        (["--optimizer", "average", "--dtype", "fp16"], 1),
        (["--optimizer", "lion", "--accumulation", "2", "--dtype", "bf16"], 32),
        (["--optimizer", "adamw", "--dtype", "fp16"], 32),
    ],
    ids=str,
)
def test_other_optimizers_and_dtypes(tiny, tmp_path, options, bits):
    done = thinwire(*tiny, *options, "--workers", 2, "--steps", 40, "--out", tmp_path)
    summary = summary_of(tmp_path)
    assert summary["replicas_identical"] and summary["val_loss"] < 4 and done.stderr == ""
    assert summary["bits_per_param_step"] == pytest.approx(bits, rel=0.05)


@pytest.mark.slow
def test_accumulation_equals_a_larger_batch(tiny, tmp_path):
    losses = []
    for batch, accumulation in ((8, 1), (2, 4)):
        options = ["--batch-size", batch, "--accumulation", accumulation, "--out", tmp_path / str(batch)]
        thinwire(*tiny, "--workers", 1, "--steps", 5, *options)
        losses.append([row["loss"] for row in metrics_of(tmp_path / str(batch))])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
