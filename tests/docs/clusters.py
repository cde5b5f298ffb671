"""A model for the examples that shard, which run on four processes in place of their clusters."""

from types import SimpleNamespace

import torch
from torch import nn

from tests.support.ranks import noise, raw_bytes

RANKS = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in "ab")

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return SimpleNamespace(loss=x.float().square().mean())


def batch(*seed):
    return {"x": noise(8, 4, seed=seed)}


def weights(model):
    return [getattr(param, "full_tensor", param.clone)().detach() for param in model.parameters()]


def bits(model):
    return [raw_bytes(weight) for weight in weights(model)]


def assert_one_changed_model(results):
    """Of the weights' bytes from every rank."""
    assert results == [results[0]] * RANKS and results[0] != bits(Model())


def step(model, optimizer, *batches):
    for one in batches:
        (model(**one).loss / len(batches)).backward()
    optimizer.step()
    optimizer.zero_grad()


def vote(rank, model, optimizer):
    """One step of two replicas."""
    step(model, optimizer, batch(rank))
    assert (optimizer.steps, optimizer.stats.members) == (1, 2)
    return bits(model)
