"""Writes whatever library/ and stopped-runs/ lack, with the thinwire that it imports. See README.md."""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, GPT2Config, GPTNeoXConfig

import thinwire
from tests.released import library
from tests.support import RELEASED, tiny

STOPPED = RELEASED / "stopped-runs"


def save_library(rank, name, store):
    dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=library.WORKERS)
    model, optimizer = library.build(name, None)
    library.train(model, optimizer, rank, library.SAVED_AT)
    thinwire.save(RELEASED / "library" / name, model, optimizer, extra={"rank": rank})
    library.train(model, optimizer, rank, library.STEPS)
    save_file(library.tensors(model, optimizer), RELEASED / "library" / name / f"end-{rank}.safetensors")


def save_inputs():
    (STOPPED / "text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(120)))
    tiny.save_jsonl(tiny.QUESTIONS[:40], STOPPED / "questions.jsonl")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, **tiny.SPECIAL}
    sizes |= {"max_position_embeddings": 16, "initializer_range": 0.2}
    configs = {
        "gpt2": GPT2Config(**sizes),
        "gpt-neox": GPTNeoXConfig(**sizes, intermediate_size=8, rotary_pct=1),
    }
    for name, config in configs.items():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(STOPPED / name)
        tiny.tokenizer().save_pretrained(STOPPED / name)


def interrupt_train(name, words):
    """Ctrl-C for the launcher, once the first steps are logged."""
    launcher = subprocess.Popen([sys.executable, "-m", *words, "--workers", "2"], cwd=STOPPED)
    metrics = STOPPED / name / "metrics.jsonl"
    while launcher.poll() is None and not (metrics.exists() and metrics.stat().st_size):
        time.sleep(0.001)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait() == 130, f"{name} ended before it could be stopped: remove it, and try again"


def terminate_recipe(rank, words):
    """SIGTERM in the fifth step, as on a spot machine."""
    os.chdir(STOPPED)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29631")
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == 5:
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_post_hook(count)
    sys.argv = words
    runpy.run_module(words[0], run_name="__main__")


def on_two_workers(work, *arguments):
    context = torch.multiprocessing.start_processes(work, arguments, 2, join=False, start_method="fork")
    for process in context.processes:
        process.join()


def remove_local_traces():
    """PEFT notes the base model's absolute path, and the libraries write model cards."""
    for card in STOPPED.rglob("README.md"):
        card.unlink()
    for config in STOPPED.rglob("adapter_config.json"):
        config.write_text(config.read_text().replace(f"{STOPPED}/", ""))


if __name__ == "__main__":
    for name in library.OPTIMIZERS:
        if not (RELEASED / "library" / name).exists():
            with tempfile.TemporaryDirectory() as scratch:
                on_two_workers(save_library, name, f"{scratch}/store")
    if not (STOPPED / "text.txt").exists():
        save_inputs()
    for name, command in json.loads((STOPPED / "commands.json").read_text()).items():
        if (STOPPED / name).exists():
            continue
        if command.startswith("thinwire train"):
            interrupt_train(name, command.split())
        else:
            on_two_workers(terminate_recipe, command.split())
    remove_local_traces()
