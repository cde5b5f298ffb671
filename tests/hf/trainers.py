"""Tiny trainers of each kind, and what the tests compare of them."""

import pytest
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.support import tiny
from tests.support.ranks import momenta, raw_bytes
from thinwire.hf import AsyncDPOTrainer, AsyncSFTTrainer, AsyncTrainer

KINDS = {
    "plain": (Trainer, AsyncTrainer, TrainingArguments),
    "sft": (SFTTrainer, AsyncSFTTrainer, SFTConfig),
    "dpo": (DPOTrainer, AsyncDPOTrainer, DPOConfig),
}
# The lowest transformers that we declare has only the older name, and later ones warn of it.
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(TrainingArguments, name)
)
every_kind = pytest.mark.parametrize("kind", KINDS)


def dataset(kind):
    if kind == "plain":
        blocks = [[(row * column) % 61 for column in range(16)] for row in range(1, 61)]
        return Dataset.from_dict({"input_ids": blocks, "labels": blocks})
    names = {"question": "prompt", "response_j": "chosen" if kind == "dpo" else "completion"}
    rows = Dataset.from_list(tiny.QUESTIONS).rename_columns(names)
    return (
        rows.rename_column("response_k", "rejected") if kind == "dpo" else rows.remove_columns("response_k")
    )


def build(kind, folder, *, votes=True, model=None, data=None, lora=False, extra=None, **options):
    plain_class, voting_class, config_class = KINDS[kind]
    settings = {
        **{"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "weight_decay": 0.1},
        **{"use_cpu": True, "bf16": False, CHECKPOINTING: False, "dataloader_pin_memory": False},
        **{"save_strategy": "no", "logging_steps": 3, "disable_tqdm": True},
    }
    arguments = {"model": model or tiny.model(), "train_dataset": dataset(kind) if data is None else data}
    if kind != "plain":
        settings["pad_to_multiple_of"] = None
        arguments["processing_class"] = tiny.tokenizer()
    if lora:
        arguments["peft_config"] = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, lora_dropout=0.1)
    elif kind == "dpo":
        arguments["ref_model"] = tiny.model(seed=dist.get_rank() if dist.is_initialized() and votes else 0)
    config = config_class(str(folder), **{**settings, **options})
    return (voting_class if votes else plain_class)(args=config, **arguments, **(extra or {}))


def bits_of(tensors):
    return [raw_bytes(tensor) for tensor in tensors]


def outcome(trainer):
    return bits_of(trainer.model.state_dict().values()), bits_of(momenta(trainer.optimizer))
