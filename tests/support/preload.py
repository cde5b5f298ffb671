"""What the fork server imports and computes once, so that no worker has to."""

import contextlib
import gc
import importlib

MODULES = """
    bitsandbytes encodings.idna hypothesis numpy.ctypeslib psutil pytest
    torch._dynamo torch.distributed.fsdp torch.distributed.run torch.utils.serialization
    transformers.models.gpt2.modeling_gpt2 transformers.models.gpt_neox.modeling_gpt_neox
    transformers.models.llama.modeling_llama trl.trainer.dpo_trainer trl.trainer.sft_trainer
    thinwire.cli.main thinwire.lightning thinwire.recipes.trainer_run
    tests.support.fork_server tests.support.interpreters
"""


def fill_caches():
    """Each of these takes a tenth of a second or more at its first call."""
    import chardet
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from thinwire.comm.transport.zeromq.keys import derive_keys

    chardet.detect_all(b"plain text")
    get_checkpoint_conversion_mapping("gpt2")  # for from_pretrained and LoRA
    derive_keys(b"")  # the secret of runs on loopback


gc.disable()  # importing makes many objects and little garbage
for name in MODULES.split():
    with contextlib.suppress(ImportError):  # not every platform or version has them all
        importlib.import_module(name)
fill_caches()
# Optimizers search all objects for their model, and a collection would copy every page that holds one.
gc.freeze()
gc.enable()
