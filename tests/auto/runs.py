"""Small models, the user's loop, and the same training in plain torch."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import thinwire
from thinwire.auto.cost import cluster
from thinwire.auto.search import selection

BATCH, STEPS = 8, 4
EXACT = {"excluded": ["amp_native"]}
SGD = {"lr": 0.05, "momentum": 0.9}


class PlainRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width) + 0.5), 1e-6

    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = PlainRMSNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, width=16, depth=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, batch):
        x = self.first(batch[0])
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def dataset(size=BATCH * STEPS):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(size, 4, generator=generator, device="cpu")
    return TensorDataset(x, x[:, :2] * x[:, 2:])


def loss_func(batch, output):
    return F.mse_loss(output.float(), batch[1].float())


def mode(**sizes):
    return "parallel_mode", (list(sizes.items()), None)


def accelerate(model=None, optim_func=torch.optim.SGD, **options):
    defaults = {"dataset": dataset(), "loss_func": loss_func, "dataloader_args": {"batch_size": BATCH}}
    defaults["optim_args"] = SGD if optim_func is torch.optim.SGD else {}
    model = Net() if model is None else model
    return thinwire.auto_accelerate(model, optim_func, **{"device": "cpu", **defaults, **options})


def hurried(**options):
    """With short timings, and a limit that no busy machine reaches."""
    with (
        mock.patch.multiple(selection, LONGEST_TIMING=0.02, LONGEST_PROFILE=0.02),
        mock.patch.object(cluster, "LONGEST_PROBE_SECONDS", 0.02),
    ):
        return accelerate(**{**EXACT, "time_limit": 200, **options})


def train(result, after_backward=lambda: None):
    losses = []
    for batch in result.dataloader:
        batch = result.prepare_input(batch, "cpu")
        result.optim.zero_grad()
        loss = result.loss_func(batch, result.model(batch))
        loss.backward()
        after_backward()
        result.optim.step()
        losses.append(loss.item())
    return losses


def train_plainly(model=None, clip=None):
    model = Net() if model is None else model
    optimizer, losses = torch.optim.SGD(model.parameters(), **SGD), []
    for batch in zip(*(column.split(BATCH) for column in dataset().tensors), strict=True):
        optimizer.zero_grad()
        loss = loss_func(batch, model(batch))
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return losses


def mean_over_ranks(losses):
    return torch.tensor(losses).mean(0).tolist()


def held(model):
    return sum(getattr(param, "_local_tensor", param).numel() for param in model.parameters())


def fingerprint(model):
    return [getattr(param, "_local_tensor", param).detach().numpy().tobytes() for param in model.parameters()]
