"""A small model with a frozen part, and ways to train it."""

import torch
from torch import nn

from tests.support.ranks import noise
from thinwire import Lion, Muon


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.base, self.hidden, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.register_buffer("features", noise(4, seed=seed))
        for index, param in enumerate(self.parameters()):
            param.data = noise(*param.shape, seed=(seed, index))

    def forward(self, x):
        return self.head(self.hidden(self.base(x * self.features)).tanh())


def backward(model, *seed):
    model.zero_grad()
    model(noise(3, 4, seed=seed)).square().mean().backward()


def train(model, optimizers, rank, steps):
    for step in range(steps):
        backward(model, rank, step)
        for optimizer in optimizers:
            optimizer.step()


def with_frozen_base(rank, group, given, **options):
    model = Net(rank)
    model.base.requires_grad_(False)
    params = [param for param in model.parameters() if given or param.requires_grad]
    return model, Lion(params, group=group, **options)


def muon_and_adamw(model, group, adamw_first):
    muon = Muon([{"params": [model.hidden.weight], "orthogonalize": True}], 0.01, group=group)
    adamw = torch.optim.AdamW([p for p in model.parameters() if p is not model.hidden.weight], 0.01)
    return [adamw, muon] if adamw_first else [muon, adamw]
