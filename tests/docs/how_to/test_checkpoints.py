import torch
import transformers

import thinwire
from tests.docs.blocks import example
from tests.support import tiny
from tests.support.ranks import same_bits

PAGE = "how-to/checkpoints.md"


@example(PAGE, "Save and resume")
def test_a_checkpoint_brings_back_the_schedule(block, folder):
    def build():
        optimizer = thinwire.Lion((model := torch.nn.Linear(4, 1)).parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    trained, fresh = build(), build()
    trained["model"](torch.ones(4)).backward()
    trained["optimizer"].step()
    trained["scheduler"].step()
    block.run(**trained)
    block.run({"thinwire.save(": "# "}, **fresh)
    assert fresh["optimizer"].steps == fresh["scheduler"].last_epoch == 1
    assert same_bits(fresh["model"].parameters(), trained["model"].parameters())


@example(PAGE, "Export to Hugging Face")
def test_an_export_opens_with_transformers(block, folder):
    model = block.run(transformers=transformers, model=tiny.model(), tokenizer=tiny.tokenizer())["model"]
    saved = transformers.AutoModelForCausalLM.from_pretrained("model")
    assert same_bits(saved.parameters(), model.bfloat16().parameters())
    assert transformers.AutoTokenizer.from_pretrained("model").eos_token == "<end>"
