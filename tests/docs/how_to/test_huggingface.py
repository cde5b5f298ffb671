"""docs/how-to/huggingface.md, in one process."""

import dataclasses

import numpy as np
import pytest
import transformers

import thinwire
from tests.docs.blocks import example
from tests.hf import trainers
from tests.support import tiny
from tests.support.ranks import same_bits

PAGE = "how-to/huggingface.md"


@pytest.fixture
def names(tmp_path):
    options = {"use_cpu": True, "dataloader_pin_memory": False, "disable_tqdm": True}
    args = transformers.TrainingArguments(str(tmp_path), max_steps=2, save_strategy="no", **options)
    return {"model": tiny.model(), "args": args, "data": trainers.dataset("plain")}


@example(PAGE, "Use the Hugging Face trainers", "diff")
def test_the_two_lines(block, names):
    lines = [line[1:] for line in block.text.splitlines() if not line.startswith("-")]
    trainer = dataclasses.replace(block, text="\n".join(lines)).run(**names)["trainer"]
    assert trainer.train().global_step == 2
    assert isinstance(trainer.optimizer.optimizer, thinwire.Lion)


@example(PAGE, "Lose and add workers")
def test_a_trainer_in_an_elastic_group(block, launched_alone, names, tmp_path):
    trainer = block.run(**names)["trainer"]
    trainer.group.close()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert trainer.state.global_step == 2 and same_bits(saved.parameters(), trainer.model.parameters())


@example(PAGE, "Share the evaluation")
def test_summed_metrics(block):
    evaluation = transformers.EvalPrediction(np.eye(4), np.array([0, 1, 2, 0]))
    assert block.run()["compute_metrics"](evaluation) == {"accuracy": 0.75}
