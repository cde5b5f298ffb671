"""examples/sft_lora.py on two workers, with a tiny model in place of the one that it downloads."""

import runpy
import sys
from unittest import mock

import pytest
from peft import AutoPeftModelForCausalLM

from tests.support import ROOT, tiny
from tests.support.ranks import raw_bytes


def adapters(model):
    return [raw_bytes(param) for name, param in model.named_parameters() if "lora_" in name]


def run(*words):
    with mock.patch.object(sys, "argv", ["sft_lora.py", *words]):
        trainer = runpy.run_path(str(ROOT / "examples/sft_lora.py"))["main"]()
    if trainer.group is not None:
        trainer.group.close()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return losses, adapters(trainer.model)


def run_as_rank(rank, *words):
    return run(*words)


@pytest.mark.slow
@pytest.mark.parametrize("is_elastic", [False, True], ids=["fixed", "elastic"])
def test_it_learns_and_saves_the_adapter_that_both_workers_have(pair, crowd, tmp_path, is_elastic):
    model, out = tiny.save_model("llama", tmp_path / "model"), str(tmp_path / "out")
    words = ["--model", model, "--out", out, "--steps", "12", "--lr", "0.02"]
    if is_elastic:
        crowd.found(2, run, *words, "--elastic")
    (losses, first), (_, second) = crowd.results() if is_elastic else pair(run_as_rank, *words)
    assert losses[-1] < losses[0] - 0.2
    assert first and first == second == adapters(AutoPeftModelForCausalLM.from_pretrained(out))
