"""The training behind library/: make.py saves it with the release, and the tests resume it.

Gradients are small multiples of 1/64, and the inner SGD multiplies only by powers of two. So but for Muon's
matrix products, every CPU computes the same bits.
"""

import torch
from torch import nn

import thinwire

WORKERS, SAVED_AT, STEPS = 2, 7, 14
MOMENTA = {"exp_avg", "exp_avg_codes", "exp_avg_scales", "momentum_buffer"}


def local_sgd(model, group, **options):
    inner = torch.optim.SGD(model.parameters(), lr=1 / 16, momentum=0.5)
    outer = {"outer_optim_class": torch.optim.SGD, "outer_optim_kwargs": {"lr": 0.8, "momentum": 0.6}}
    return thinwire.LocalSGD(inner, sync_interval=4, group=group, **outer, **options)


OPTIMIZERS = {
    "lion-bf16": lambda model, group: thinwire.Lion(model.parameters(), 1e-3, weight_decay=0.1, group=group),
    "lion-8-bit": lambda model, group: thinwire.Lion(model.parameters(), 1e-2, momentum_bits=8, group=group),
    "muon": lambda model, group: thinwire.Muon(model, 1e-2, weight_decay=0.1, group=group),
    "local-sgd-mid-round": local_sgd,
    "local-sgd-in-flight": lambda model, group: local_sgd(
        model, group, compress="int8", fragments=2, delay=2
    ),
}


def pattern(like, seed):
    values = (torch.arange(like.numel()) + 3 * seed + 1) ** 2 * (2 * seed + 5) % 101 - 50
    return (values / 64).view_as(like).to(like.dtype)


def build(name, group, seed=0):
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model.to(torch.bfloat16 if "bf16" in name else torch.float32)
    for index, param in enumerate(model.parameters()):
        param.detach().copy_(pattern(param, seed + index))
    return model, OPTIMIZERS[name](model, group)


def train(model, optimizer, rank, until):
    while optimizer.steps < until:
        for index, param in enumerate(model.parameters()):
            param.grad = pattern(param, 17 * optimizer.steps + 7 * rank + index)
        optimizer.step()


def tensors(model, optimizer):
    """A worker's weights and momenta."""
    found = {name: param.detach().clone() for name, param in model.named_parameters()}
    for name, param in model.named_parameters():
        for key in MOMENTA & optimizer.state[param].keys():
            found[f"{key} of {name}"] = optimizer.state[param][key].clone()
    return found
