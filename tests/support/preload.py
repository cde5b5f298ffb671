"""What the fork server imports once, so that no worker has to."""

import contextlib
import gc
import importlib

MODULES = """
    bitsandbytes hypothesis psutil pytest
    torch._dynamo torch.distributed.fsdp torch.distributed.run
    transformers.models.gpt2.modeling_gpt2 transformers.models.gpt_neox.modeling_gpt_neox
    transformers.models.llama.modeling_llama trl.trainer.dpo_trainer trl.trainer.sft_trainer
    thinwire.cli.main tests.support.fork_server tests.support.interpreters
"""

gc.disable()  # importing makes many objects and little garbage
for name in MODULES.split():
    with contextlib.suppress(ModuleNotFoundError):  # not every platform or version has them all
        importlib.import_module(name)
# Optimizers search all objects for their model, and a collection would copy every page that holds one.
gc.freeze()
gc.enable()
