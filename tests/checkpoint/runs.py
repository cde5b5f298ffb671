"""Small runs of Lion that save and load, with threads as workers."""

import pytest
import torch

import thinwire
from tests.support.ranks import clones, noise, run_ranks, same_bits
from thinwire.errors import CheckpointError


def build(group=None, seed=0, dtype=torch.float32):
    """Has tied weights, a frozen weight and buffers that differ between workers."""
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 6))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    for index, param in enumerate(model.parameters()):
        param.data = noise(*param.shape, seed=(seed, index))
    return model.to(dtype), thinwire.Lion(model.parameters(), lr=0.01, weight_decay=0.1, group=group)


def train(model, optimizer, rank, until):
    while optimizer.steps < until:
        optimizer.zero_grad()
        model(noise(5, 6, seed=(rank, optimizer.steps)).to(model[0].weight.dtype)).sin().sum().backward()
        optimizer.step()
    return everything(model, optimizer)


def everything(model, optimizer):
    return clones([*model.state_dict().values(), *(t for s in optimizer.state.values() for t in s.values())])


def save_run(size, folder_of, steps=3, **options):
    def worker(rank, group):
        model, optimizer = build(group)
        train(model, optimizer, rank, steps)
        thinwire.save(folder_of(rank), model, optimizer, extra={"rank": rank}, **options)
        return model, optimizer

    return run_ranks(size, worker)


def load_run(size, folder_of):
    def worker(rank, group):
        model, optimizer = build(group, seed=1)
        return model, optimizer, thinwire.load(folder_of(rank), model, optimizer)

    return run_ranks(size, worker)


def assert_load_fails(size, folder_of, match):
    def worker(rank, group):
        model, optimizer = build(group, seed=1)
        before = everything(model, optimizer)
        with pytest.raises(CheckpointError, match=match):
            thinwire.load(folder_of(rank), model, optimizer)
        assert same_bits(before, everything(model, optimizer))

    run_ranks(size, worker)
