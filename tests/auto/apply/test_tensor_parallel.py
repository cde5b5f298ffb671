"""What the ranks of a tensor group share besides their layers."""

import random

import numpy as np
import torch

from tests.auto.runs import Net, accelerate
from tests.support.pool import on_ranks


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    random.gauss(), np.random.randn()  # each keeps a second value for the next call


def draws():
    return random.gauss(), random.random(), np.random.randn(), np.random.rand(), torch.rand(()).item()


def drawing(rank):
    model = Net()
    seed_all(rank)
    accelerate(model, load_strategy=["tensor_parallel"])
    return draws()


def test_they_go_on_from_the_first_ones_random_state():
    seed_all(0)
    expected = draws()
    assert on_ranks(2, drawing) == [expected] * 2
