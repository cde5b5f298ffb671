"""Tiny models built from configs, a byte tokenizer, and data to train them on."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

SPECIAL = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
QUESTIONS = [
    {"question": f"{n} and {n}?", "response_j": f"That makes {2 * n}.", "response_k": f"xq{n}z"}
    for n in range(60)
]


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


def model(kind="gpt2", seed=0):
    """GPT-2 has dropout."""
    torch.manual_seed(seed)
    if kind == "gpt2":
        return AutoModelForCausalLM.from_config(
            GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=64, **SPECIAL)
        )
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes, max_position_embeddings=64, **SPECIAL))


def save_model(kind, folder):
    model(kind).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_chat_model(folder):
    """Its weights are large enough that an answer depends on the whole prompt."""
    config = model("llama").config
    config.max_position_embeddings, config.initializer_range = 128, 0.2
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    chatting = tokenizer()
    chatting.chat_template = (
        "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}<end>{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    chatting.save_pretrained(folder)


def save_jsonl(rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
