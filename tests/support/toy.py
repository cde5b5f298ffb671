"""A small language model with every awkward kind of parameter, and its training in one process."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6)
        self.gate = nn.Linear(6, 1)  # one row, so most ranks hold an empty shard
        self.left, self.right = nn.Linear(6, 6), nn.Linear(6, 6)  # a batch uses one or the other
        self.idle = nn.Linear(6, 2)
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, x, side):
        x = x + self.gain * self.down(self.up(x).tanh()) * self.gate(x).sigmoid()
        return x + (self.left if side else self.right)(x).tanh()


class Toy(nn.Module):
    def __init__(self, seed=0, depth=3):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head.weight = self.embed.weight
        self.blocks[1].left.weight = self.blocks[0].left.weight
        self.blocks[0].up.weight.requires_grad_(False)
        self.rare = nn.Parameter(torch.rand(6))
        self.idle = nn.Parameter(torch.rand(()))
        self.register_buffer("shift", torch.rand(()))

    def forward(self, tokens, side=0, route=None):
        x = self.embed(tokens[:, :-1]) + self.shift
        if side:
            x = x * self.rare
        for index in range(len(self.blocks)) if route is None else route:
            x = self.blocks[index](x, side=side)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens[:, 1:].flatten())


def batch(step, rank, micro=0):
    """In step 1 every rank takes the same side, and so leaves the other with no gradient."""
    generator = torch.Generator().manual_seed(100 * step + 10 * rank + micro)
    return torch.randint(11, (2, 5), generator=generator), 0 if step == 1 else (rank + micro) % 2


def sgd(params):
    # Momentum and decay move a weight whose gradient is zero, but not one whose gradient is None.
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.1)


def weights(model):
    """As arrays, which cross a pipe by value."""
    tensors = {name: getattr(t, "full_tensor", t.clone)() for name, t in model.state_dict().items()}
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


def train_alone(model, ranks, micros=1, steps=3):
    """Returns each rank's losses, and the final weights."""
    optimizer, losses = sgd(model.parameters()), [[] for _ in range(ranks)]
    for step in range(steps):
        for micro in range(micros):
            for rank in range(ranks):
                loss = model(*batch(step, rank, micro))
                (loss / ranks / micros).backward()
                losses[rank].append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, weights(model)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
