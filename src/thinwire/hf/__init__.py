"""Hugging Face trainers for slow links. They need the extra `hf`. See docs/how-to/huggingface.md."""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from thinwire.comm.job import start_group_of_one
from thinwire.elastic.settings import MACHINE_VARIABLE

if TYPE_CHECKING:
    from thinwire.hf.trainer import AsyncTrainer
    from thinwire.hf.trl_trainers import AsyncDPOTrainer, AsyncSFTTrainer

if importlib.util.find_spec("transformers") is None:
    raise ImportError('this needs the extra `hf`: run pip install ".[hf]" in a clone of thinwire')

# A script builds its TrainingArguments before a trainer can change them. Under `thinwire run` they see
# LOCAL_RANK, and would fail for want of torchrun's other variables.
if os.environ.get(MACHINE_VARIABLE) and "WORLD_SIZE" not in os.environ and not dist.is_initialized():
    start_group_of_one()

__all__ = ["AsyncDPOTrainer", "AsyncSFTTrainer", "AsyncTrainer"]


def __getattr__(name: str) -> Any:
    # On demand, because TRL takes seconds to import.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "trainer" if name == "AsyncTrainer" else "trl_trainers"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
