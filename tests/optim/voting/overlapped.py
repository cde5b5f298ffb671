"""A small model whose backward passes are overlapped, or not."""

import contextlib

import torch
from torch import nn

from tests.support.ranks import clones, momenta, noise, run_ranks
from thinwire import Lion


class Net(nn.Module):
    """Its embedding is also its head, and `spare` is used only on request."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.embed = nn.Embedding(13, 12)
        self.spare = nn.Linear(12, 12)
        self.layers = nn.ModuleList(nn.Linear(12, 12) for _ in range(5))
        for index, param in enumerate(self.parameters()):
            param.data = (noise(*param.shape, seed=index) / 3).to(dtype)

    def forward(self, seed, uses_spare=False):
        x = self.embed(noise(4, seed=seed).mul(100).long() % 13)
        for layer in [*self.layers, *[self.spare] * uses_spare]:
            x = x + layer(x).tanh()
        return (x @ self.embed.weight.T).float().logsumexp(1).mean()


def state_of(model, optimizer):
    return clones(model.parameters()) + momenta(optimizer)


def step(model, optimizer, rank, *, overlaps=True, between=lambda: None):
    optimizer.zero_grad()
    model((rank, optimizer.steps, 0)).backward()
    with optimizer.overlap() if overlaps else contextlib.nullcontext():
        model((rank, optimizer.steps, 1), uses_spare=(rank + optimizer.steps) % 5 == 0).backward()
    between()
    optimizer.step()


def run(size, overlaps, kind=Lion, dtype=torch.float32, steps=6, one_step=step, **options):
    def worker(rank, group):
        model = Net(dtype)
        named = list(model.named_parameters())
        groups = [{"params": [item for item in named if item[1].dim() == dim]} for dim in (2, 1)]
        optimizer = kind(groups, 0.01, weight_decay=0.1, group=group, **options)
        while optimizer.steps < steps:
            one_step(model, optimizer, rank, overlaps=overlaps(rank, optimizer.steps))
        return state_of(model, optimizer)

    return [tensor for state in run_ranks(size, worker) for tensor in state]


def never(rank, step):
    return False


def always(rank, step):
    return True
