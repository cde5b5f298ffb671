"""A small model in each layout of shards, and its whole tensors as torch gathers them."""

from functools import cache

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import thinwire
from tests.support.pool import on_ranks
from tests.support.ranks import noise, same_bits

WORKERS = {"plain": 1, "2": 2, "3": 3, "4": 4, "tensor": 4, "hybrid": 4, "replicas": 4}


class Net(nn.Module):
    """Has a tied embedding of 11 rows, and two parameters of one row, whose shards are mostly empty."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6)
        self.gain, self.shift = nn.Parameter(torch.ones(1, 6)), nn.Parameter(torch.ones(1, 6))
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, tokens):
        hidden = nn.functional.dropout(self.embed(tokens) * self.gain + self.shift, 0.2)
        return self.head(self.down(self.up(hidden).tanh()) * self.scale)


@cache
def mesh_of(*names):
    shape = (2, 2) if len(names) == 2 else (torch.distributed.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def build(layout, seed=0, kind="AdamW"):
    model = Net()
    for index, param in enumerate(model.parameters()):
        param.data = noise(*param.shape, seed=(seed, index)).to(torch.bfloat16 if kind == "Lion" else None)
    if layout == "tensor":
        mesh = mesh_of("shard", "tensor")
        parallelize_module(model, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(model, mesh=mesh["shard"])
    elif layout in ("hybrid", "replicas"):
        mesh = mesh_of("replica", "shard")
        fully_shard(model, mesh=mesh if layout == "hybrid" else mesh["shard"])
    elif layout != "plain":
        fully_shard(model, mesh=mesh_of("shard"))
    if kind == "Lion":
        group = mesh_of("replica", "shard").get_group("replica") if layout == "replicas" else None
        return model, thinwire.Lion(model.parameters(), lr=0.01, group=group)
    # With lr 0, replicas that do not talk keep equal weights and get their own momentum, as voters do.
    return model, torch.optim.AdamW(model.parameters(), lr=0.0 if layout == "replicas" else 0.01)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(11, (5,))).sin().sum().backward()
        optimizer.step()


def wholes(model, optimizer):
    tensors = dict(model.state_dict())
    for name, param in model.named_parameters():
        tensors.update({f"{name}/{key}": value for key, value in optimizer.state.get(param, {}).items()})
    return {name: whole(tensor) for name, tensor in sorted(tensors.items())}


def whole(tensor):
    if tensor.dtype == torch.int16:  # Gloo cannot gather it
        return whole(tensor.int()).short()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def assert_same(ours, theirs):
    assert [name for name in {**ours, **theirs} if not same_bits([ours[name]], [theirs[name]])] == []


def on(layout, work, *arguments):
    if layout == "plain":
        return [work(0, layout, *arguments)]
    return on_ranks(WORKERS[layout], work, layout, *arguments)
