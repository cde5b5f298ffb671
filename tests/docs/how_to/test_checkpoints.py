import contextlib

import torch
import transformers

import thinwire
from tests.docs.blocks import example
from tests.docs.loss_model import Model
from tests.support import tiny
from tests.support.fleet import Bare, Fleet
from tests.support.machines import on_all
from tests.support.ranks import clones, noise, same_bits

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


class Crash(Exception):
    pass


@example(PAGE, "Resume a loop over epochs")
def test_two_machines_resume_in_the_middle_of_an_epoch(block, fleet, folder, request):
    def work(worker, crash_at=None):
        model, data, seen = Model(), noise(64, 4, seed=0), []
        sampler = thinwire.EpochSampler(data, 4, worker.group, epochs=5)
        loader = torch.utils.data.DataLoader(data, batch_size=4, sampler=sampler)
        optimizer = thinwire.StreamingMuon(model, lr=0.01, group=worker.group)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5 * len(loader))

        def save(*arguments, **options):
            thinwire.save(*arguments, **options)
            seen.append(optimizer.steps)
            if optimizer.steps == crash_at:
                raise Crash

        names = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "sampler": sampler}
        changes = {"every(500)": "every(10)", "thinwire.save(": "save("}
        with contextlib.suppress(Crash):
            block.run(changes, **names, loader=loader, EPOCHS=5, save=save)
        return seen, scheduler.last_epoch, clones(model.parameters())

    before = on_all(fleet.found(2, worker=Bare), lambda worker: work(worker, crash_at=20))
    request.addfinalizer((later := Fleet()).shut_down)
    first, second = on_all(later.found(2, worker=Bare), work)
    assert before[0][0] == before[1][0] == [10, 20]
    assert first[:2] == second[:2] == ([30, 40], 40) and same_bits(first[2], second[2])
