"""What the fork server imports once, so that no worker has to. Each of these takes seconds."""

# ruff: noqa: F401
import gc

import hypothesis
import pytest
import torch._dynamo
import torch.distributed.fsdp
from transformers import GPT2LMHeadModel, GPTNeoXForCausalLM, LlamaForCausalLM
from trl import DPOTrainer, SFTTrainer

import thinwire.cli.main

# Optimizers search all objects for their model, and a collection would copy every page that holds one.
gc.freeze()
