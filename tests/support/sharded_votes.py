"""A small model on a mesh, and the vote's formula for its replicas."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from tests.support.ranks import noise

LR, BETAS, DECAY = 0.01, (0.9, 0.95), 0.1
SETTINGS = {"lr": LR, "betas": BETAS, "weight_decay": DECAY}


def build(width=7, seed=0):
    """The last bias has one element, so that its second shard is empty."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 1))


def grid(*sizes, names=("replica", "shard")):
    return init_device_mesh("cpu", sizes, mesh_dim_names=names)


def backward(model, rank, step):
    model.zero_grad()
    batch = noise(6, 5, seed=(rank, step)).to(next(model.parameters()).dtype)
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()


def train(model, optimizer, rank, steps):
    for _ in range(steps):
        backward(model, rank, optimizer.steps)
        optimizer.step()


def whole(model):
    return [p.detach().full_tensor() if hasattr(p, "placements") else p.detach() for p in model.parameters()]


def expected(replicas_by_step, width=7):
    """The paper's formula in one process. A replica is the list of ranks whose gradients it averages."""
    model, momenta = build(width), {}
    for step, replicas in enumerate(replicas_by_step):
        votes = [torch.zeros_like(param) for param in model.parameters()]
        for ranks in replicas:
            gradients = []
            for rank in ranks:
                backward(model, rank, step)
                gradients.append([param.grad for param in model.parameters()])
            held = momenta.setdefault(ranks[0], [torch.zeros_like(vote) for vote in votes])
            for vote, momentum, *parts in zip(votes, held, *gradients, strict=True):
                gradient = sum(parts) / len(parts)
                vote += (BETAS[0] * momentum + (1 - BETAS[0]) * gradient).sign()
                momentum.mul_(BETAS[1]).add_((1 - BETAS[1]) * gradient)
        for param, vote in zip(model.parameters(), votes, strict=True):
            param.data.mul_(1 - LR * DECAY).sub_(LR * vote.sign())
    return whole(model)
