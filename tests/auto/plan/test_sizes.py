"""A model's sizes against what real passes count and keep."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, MixtralConfig

from tests.support import tiny
from thinwire.auto.plan.sizes import size_of_count, size_of_model
from thinwire.errors import InputError

SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, **tiny.SPECIAL}
CONFIGS = {
    "llama": LlamaConfig(intermediate_size=224, num_key_value_heads=2, **SIZES),
    "gpt2": GPT2Config(attn_pdrop=0.0, n_positions=64, **SIZES),
    "mixtral": MixtralConfig(intermediate_size=128, num_key_value_heads=2, **SIZES),
}
CONTEXT = 16


def size_of(kind, folder, lora_rank=None):
    """The folder holds nothing but the configuration."""
    CONFIGS[kind].save_pretrained(folder)
    return size_of_model(str(folder), lora_rank)


def kept_bytes(model, sequences):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        tokens = torch.zeros(sequences, CONTEXT, dtype=torch.long)
        model(input_ids=tokens, labels=tokens, use_cache=False)
    return sum(storages.values())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_parameters_operations_and_activations(kind, tmp_path):
    size, model = size_of(kind, tmp_path), AutoModelForCausalLM.from_config(CONFIGS[kind])
    assert size.trained.parameters == model.num_parameters()
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.zeros(1, CONTEXT, dtype=torch.long)).logits.sum().backward()
    assert CONTEXT * size.operations(CONTEXT) == pytest.approx(counter.get_total_flops(), rel=0.05)
    kept = (kept_bytes(model, 2) - kept_bytes(model, 1)) / CONTEXT
    assert size.activation_bytes(4) == pytest.approx(kept, rel=0.4)


def test_a_token_meets_two_experts_of_eight_but_all_are_orthogonalised(tmp_path):
    size = size_of("mixtral", tmp_path)
    attention, expert, head = 2 * 64 * 64 + 2 * 64 * 32, 3 * 64 * 128, 257 * 64
    assert size.multiplied == pytest.approx(3 * (attention + 2 * expert) + head, rel=0.01)
    assert size.orthogonalizing > 3 * 8 * 5 * 4 * 64 * expert / 2


def test_lora_adapts_the_queries_and_the_values(tmp_path):
    size = size_of("llama", tmp_path, lora_rank=4)
    assert size.trained.parameters == 3 * 4 * ((64 + 64) + (64 + 32))
    assert size.frozen == AutoModelForCausalLM.from_config(CONFIGS["llama"]).num_parameters()


@pytest.mark.parametrize("parameters", [10**5, 124 * 10**6, 7 * 10**9])
def test_a_count_gets_a_shape_of_that_size(parameters):
    size = size_of_count(parameters)
    assert 12 * size.layers * size.width**2 == pytest.approx(parameters, rel=0.1)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(InputError, match=f"cannot load the configuration of {tmp_path}"):
        size_of_model(str(tmp_path))
