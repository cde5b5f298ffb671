"""The tasks of tasks.py: a model, each worker's batches, and a held-out score."""

import argparse
import json
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from thinwire.train.gpt import ByteGPT

CONTEXT, HEAD_WIDTH = 64, 32
BLOCKS, HELD_OUT_EVERY = 200, 20
LORA_RANK = 16

Batch = tuple[Tensor, Tensor]  # inputs and targets


@dataclass
class Task:
    """Each source is a pair of examples to train on and held-out ones. Worker r draws from source r, in turn.

    Attributes:
        batch: the examples of one worker in one step.
        lr: where the search for AdamW's rate begins.
        is_dear: the rule's rate is not checked against its neighbours.
        baseline: the task that has the same examples in each step, and so the same runs under DDP.
    """

    make_model: Callable[[], nn.Module]
    load: Callable[[], Sequence[tuple[Batch, Batch]]]
    steps: int
    batch: int
    lr: float
    budgets: tuple[float, ...] = (0.2, 0.04)
    workers: int = 4
    is_dear: bool = False
    in_bf16: bool = True
    baseline: str | None = None

    @cached_property
    def _sources(self) -> Sequence[tuple[Batch, Batch]]:
        return self.load()

    def whole_batch(self, generator: torch.Generator, device: str) -> Batch:
        """All workers' examples, one worker after another."""
        parts, count = [], self.workers * self.batch // len(self._sources)
        for (inputs, targets), _ in self._sources:
            rows = torch.randint(len(inputs), (count,), generator=generator)
            parts.append((inputs[rows], targets[rows]))
        inputs, targets = (torch.cat(column).to(device) for column in zip(*parts, strict=True))
        return inputs, targets

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.in_bf16):
            output = model(inputs if inputs.is_floating_point() else inputs.long())
        return getattr(output, "logits", output).flatten(0, -2).float()

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.logits(model, inputs), targets.flatten().long())

    @torch.no_grad()
    def score(self, model: nn.Module, device: str) -> dict[str, float]:
        """Means over all sources' held-out examples."""
        loss = correct = count = 0.0
        for _, held_out in self._sources:
            for inputs, targets in zip(*(x.to(device).split(4 * self.batch) for x in held_out), strict=True):
                logits, labels = self.logits(model, inputs), targets.flatten().long()
                loss += cross_entropy(logits, labels, reduction="sum").item()
                correct += (logits.argmax(1) == labels).sum().item()
                count += len(labels)
        return {"loss": loss / count, "accuracy": correct / count}


def windows(tokens: Tensor, held_out: int) -> tuple[Batch, Batch]:
    """Every twentieth of 200 blocks is held out, and so many windows of those are scored."""
    if len(tokens) < (least := (HELD_OUT_EVERY * held_out + BLOCKS) * (CONTEXT + 1)):
        raise ValueError(f"a text has {len(tokens):,} tokens, and its task needs {least:,}")
    length = len(tokens) // BLOCKS // (CONTEXT + 1) * (CONTEXT + 1)
    blocks, is_out = tokens[: BLOCKS * length].view(BLOCKS, -1), torch.arange(BLOCKS) % HELD_OUT_EVERY == 0
    seen, unseen = blocks[~is_out].flatten().unfold(0, CONTEXT + 1, 1), blocks[is_out].view(-1, CONTEXT + 1)
    unseen = unseen[:: len(unseen) // held_out][:held_out]
    return (seen[:, :-1], seen[:, 1:]), (unseen[:, :-1], unseen[:, 1:])


def text_of(path: Path) -> str:
    """A folder gives its Python files, and a .jsonl file the values of its rows."""
    if path.is_dir():
        return "".join(file.read_text(errors="replace") for file in sorted(path.glob("*.py")))
    if path.suffix == ".jsonl":
        return "\n\n".join("\n".join(json.loads(row).values()) for row in path.read_text().splitlines())
    return path.read_text()


def as_bytes(paths: Sequence[Path], held_out: int) -> list[tuple[Batch, Batch]]:
    texts = (torch.frombuffer(bytearray(text_of(path).encode()), dtype=torch.uint8) for path in paths)
    return [windows(text, held_out // len(paths)) for text in texts]


@cache
def as_tokens(path: Path, model: str) -> list[tuple[Batch, Batch]]:
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)(text_of(path), return_tensors="pt", verbose=False)
    return [windows(tokens.input_ids[0], held_out=64)]


def digits() -> list[tuple[Batch, Batch]]:
    """The last third is held out."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = torch.tensor(data.images).float()[:, None] / 16, torch.tensor(data.target)
    return [((images[:1200], labels[:1200]), (images[1200:], labels[1200:]))]


def classifier() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def gpt(layers: int, width: int) -> Callable[[], nn.Module]:
    return partial(ByteGPT, layers, width, width // HEAD_WIDTH, CONTEXT)


def pretrained(name: str, *, with_lora: bool) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    if not with_lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear"))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prose", type=Path, required=True, help="plain text, 3 MB or more")
    parser.add_argument("--plays", type=Path, required=True, help="plain text of another kind")
    parser.add_argument("--maths", type=Path, required=True, help="a third kind, as text or .jsonl")
    parser.add_argument("--code", type=Path, default=Path(sysconfig.get_path("stdlib")), help="a fourth")
    parser.add_argument("--pretrained", default="EleutherAI/pythia-14m", help="it is fine-tuned on --maths")
    parser.add_argument("--large", nargs=2, type=int, default=[13, 256], metavar=("LAYERS", "WIDTH"))


def make_tasks(args: argparse.Namespace) -> dict[str, Task]:
    """The cheapest come first."""
    prose = partial(as_bytes, [args.prose], 512)
    kinds = partial(as_bytes, [args.prose, args.plays, args.maths, args.code], 512)
    tokens = partial(as_tokens, args.maths, args.pretrained)
    full, lora = (partial(pretrained, args.pretrained, with_lora=choice) for choice in (False, True))
    fine_tune = {"batch": 1, "budgets": (0.2,), "in_bf16": False}  # Pythia is worse in bf16
    return {
        "digits": Task(classifier, digits, 300, 16, 4e-3, in_bf16=False),
        "prose": Task(gpt(3, 96), prose, 600, 4, 8e-3),
        "four kinds": Task(gpt(2, 64), kinds, 600, 4, 16e-3),
        "long": Task(gpt(2, 64), prose, 1330, 8, 8e-3),
        "LoRA": Task(lora, tokens, 100, lr=1e-3, **fine_tune),
        "fine-tune": Task(full, tokens, 60, lr=6.25e-5, **fine_tune),
        "16 workers": Task(gpt(3, 96), prose, 600, 1, 4e-3, workers=16, is_dear=True, baseline="prose"),
        "large": Task(
            gpt(*args.large), partial(as_bytes, [args.prose], 128), 60, 2, 1e-3, (0.2,), is_dear=True
        ),
    }
