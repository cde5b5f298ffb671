"""Small Hugging Face models, written to folders."""

import pytest
import torch

TOKENS = [[1, 5, 2, 7], [3, 3, 9, 4]]


def write(kind, folder):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    if kind.startswith("neox"):
        config = transformers.GPTNeoXConfig(**sizes, intermediate_size=24)
    else:
        config = transformers.GPT2Config(**sizes, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if kind == "neox, fp16, indexed":
        model.half().save_pretrained(folder, max_shard_size="2KB")
    elif kind == "neox, pickled":
        config.save_pretrained(folder)
        state = {key.replace("lm_head", "embed_out"): value for key, value in model.state_dict().items()}
        state["gpt_neox.layers.0.attention.masked_bias"] = torch.tensor(-1e9)
        torch.save(state, folder / "pytorch_model.bin")
    else:
        model.transformer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
