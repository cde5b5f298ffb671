"""What the fork server imports once, so that no worker has to."""

import contextlib
import gc
import importlib

MODULES = """
    bitsandbytes hypothesis psutil pytest
    torch._dynamo torch.distributed.fsdp torch.distributed.run
    transformers.models.gpt2.modeling_gpt2 transformers.models.gpt_neox.modeling_gpt_neox
    transformers.models.llama.modeling_llama trl.trainer.dpo_trainer trl.trainer.sft_trainer
    encodings.idna numpy.ctypeslib torch.utils.serialization
    thinwire.cli.main tests.support.fork_server tests.support.interpreters
"""

gc.disable()  # importing makes many objects and little garbage
for name in MODULES.split():
    with contextlib.suppress(ModuleNotFoundError):  # not every platform or version has them all
        importlib.import_module(name)
# Hashing a secret is slow on purpose, and is cached. Runs on loopback have the empty one.
importlib.import_module("thinwire.comm.transport.zeromq.keys").derive_keys(b"")
# Optimizers search all objects for their model, and a collection would copy every page that holds one.
gc.freeze()
gc.enable()
