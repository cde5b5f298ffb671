"""Is a sound worker ever left out? Small tasks that come as near to a fault as sound training does.

Four workers, as threads, train each task in a fixed group. It exits with 1 if any of them is named.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from faulty import on_workers
from harness.common import print_table
from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

import thinwire

METHODS = {
    "lion": lambda model, group: thinwire.Lion(model.parameters(), 2e-3, group=group),
    "muon": lambda model, group: thinwire.Muon(model, 4e-3, group=group),
    "streaming": lambda model, group: thinwire.StreamingMuon(model, 1e-2, bits=2, group=group),
    "sgd": lambda model, group: thinwire.LocalSGD(
        torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), sync_interval=4, group=group
    ),
}
SPLITS = {  # each worker's batch
    "equal": (16, 16, 16, 16),
    "tiny": (1, 1, 1, 1),
    "one large": (1, 1, 1, 256),
    "one small": (64, 64, 64, 1),
    "sorted": (16, 16, 16, 16),  # each has a quarter of the examples, which are sorted by their targets
}


class Task(NamedTuple):
    model: nn.Module
    inputs: Tensor
    targets: Tensor

    def loss(self, rows: Tensor) -> Tensor:
        loss = mse_loss if self.targets.is_floating_point() else cross_entropy
        return loss(self.model(self.inputs[rows]), self.targets[rows])


class Adapted(nn.Module):
    """A frozen linear layer with LoRA."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.base(inputs) + self.up(self.down(inputs))


def classes(count: int, spread: float, *shape: int) -> tuple[Tensor, Tensor]:
    labels = torch.arange(count) * 8 // count
    return torch.randn(8, *shape)[labels] + spread * torch.randn(count, *shape), labels


def mlp(layer: Callable[[int, int], nn.Module] = nn.Linear) -> nn.Module:
    return nn.Sequential(layer(32, 48), nn.ReLU(), layer(48, 48), nn.ReLU(), layer(48, 8))


def images() -> Task:
    layers = nn.Conv2d(1, 8, 3, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten()
    return Task(nn.Sequential(*layers, nn.Linear(64, 8)), *classes(2048, 1.0, 1, 9, 9))


def regression(signal: float) -> Task:
    inputs = torch.randn(8192, 32)
    targets = inputs @ torch.randn(32, 32) * signal + torch.randn(8192, 32)
    return Task(nn.Linear(32, 32), inputs, targets)


def embeddings() -> Task:
    ids, model = torch.randint(128, [2048]), nn.Embedding(128, 32)
    return Task(model, ids, (torch.randn(128, 2) @ torch.randn(2, 32))[ids])


TASKS = {
    "images": images,
    "regression": lambda: regression(0.3),
    "noise": lambda: regression(0.0),
    "embeddings": embeddings,
    "lora": lambda: Task(mlp(Adapted), *classes(2048, 1.0, 32)),
    "converged": lambda: Task(mlp(), *classes(2048, 0.7, 32)),
    "overfitted": lambda: Task(mlp(), *classes(64, 4.0, 32)),
}


def rows_for(task: Task, split: str, rank: int, generator: Generator) -> Tensor:
    count = len(task.inputs) // (4 if split == "sorted" else 1)
    rows = torch.randint(count, [SPLITS[split][rank]], generator=generator)
    return rows + rank * count if split == "sorted" else rows


def alarms(name: str, split: str, method: str, steps: int, seed: int = 0) -> list[str]:
    tasks = [torch.manual_seed(seed) and TASKS[name]() for _ in range(4)]

    def work(rank: int, group: Any) -> None:
        task, generator = tasks[rank], Generator().manual_seed(4 * seed + rank)
        optimizer = METHODS[method](task.model, group)
        for _ in range(steps):
            optimizer.zero_grad()
            task.loss(rows_for(task, split, rank, generator)).backward()
            nn.utils.clip_grad_norm_(task.model.parameters(), 1.0)
            optimizer.step()
        optimizer.sync()

    messages: list[str] = []
    on_workers(4, work, messages.append)
    return list(dict.fromkeys(messages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("tasks", TASKS), ("splits", SPLITS), ("methods", METHODS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    runs = itertools.product(args.tasks, args.splits, args.methods)
    rows = [(*run, "; ".join(alarms(*run, args.steps, args.seed))) for run in runs]
    print_table(["task", "batches", "method", "log"], rows)
    sys.exit(any(log for *_, log in rows))


if __name__ == "__main__":
    main()
