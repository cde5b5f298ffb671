"""The weights that a resume and the best model bring back."""

import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import thinwire
from tests.hf.checkpoints.best_model import BEST, best_of, zero_the_end
from tests.hf.trainers import bits_of, build, dataset
from tests.support import tiny
from thinwire.errors import CheckpointError

SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize(
    ("kind", "options"), [("gpt_neox", {}), ("mixtral", {"num_local_experts": 2, "num_key_value_heads": 2})]
)
def test_weights_that_are_saved_under_other_names_resume(tmp_path, kind, options):
    def trainer():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes, **options, **tiny.SPECIAL)
        return build("plain", tmp_path, model=AutoModelForCausalLM.from_config(config), max_steps=3, **SAVING)

    (unbroken := trainer()).train()
    (resumed := trainer()).train(str(tmp_path / "checkpoint-2"))
    assert bits_of(resumed.model.parameters()) == bits_of(unbroken.model.parameters())


def on_losing_the_first_copy(rank, folder, lora):
    return best_of(folder / str(rank), lambda best: rank or shutil.rmtree(best), lora=lora)


@pytest.mark.parametrize("lora", [False, True])
def test_all_end_with_the_weights_that_were_evaluated_whoever_has_them(pair, tmp_path, lora):
    first, second = pair(on_losing_the_first_copy, tmp_path, lora)
    assert first == second


def on_keeping_a_part_local(rank, folder, value, checkpoint):
    model, extra = tiny.model(), {"eval_dataset": dataset("plain").select(range(2))}
    norm = model.transformer.ln_f.requires_grad_(False)
    thinwire.keep_local(norm)
    norm.weight.fill_(value + rank)
    build("plain", folder, model=model, extra=extra, max_steps=2, **BEST).train(checkpoint)
    return norm.weight.unique().tolist()


def test_what_is_kept_local_survives_the_best_model_and_a_resume(pair, tmp_path):
    assert pair(on_keeping_a_part_local, tmp_path, 1, None) == ([1], [2])
    assert pair(on_keeping_a_part_local, tmp_path, 5, True) == ([1], [2])


def test_a_damaged_best_model_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="checkpoint-3/model.safetensors is damaged"):
        best_of(tmp_path, lambda best: zero_the_end(best / "model.safetensors"))
