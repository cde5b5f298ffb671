"""docs/how-to/auto.md."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.docs.blocks import example
from tests.docs.clusters import RANKS, Model, assert_one_changed_model, vote
from tests.support.pool import on_ranks
from tests.support.ranks import noise
from thinwire.auto.search import selection

PAGE = "how-to/auto.md"


@example(PAGE, "Accelerate a script")
def test_a_classifier_learns_from_pairs(block, capsys):
    x = noise(256, 4, seed=(0,))
    y = (x[:, 0] > 0).long()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))
    before = F.cross_entropy(model(x), y)
    with mock.patch.multiple(selection, LONGEST_TIMING=0.02, LONGEST_PROFILE=0.02):
        block.run(
            {"    optim_args": "    device='cpu', optim_args"}, model=model, dataset=TensorDataset(x, y)
        )
    assert F.cross_entropy(model(x).float(), y) < 0.8 * before and "Dry run" in capsys.readouterr().out


def apply_the_methods(rank, block):
    names = block.run({'("zero", 8), ("data", 4)': '("zero", 2), ("data", 2)'}, model=Model())
    assert [name for name, _ in names["strategy"]] == ["parallel_mode", "amp_native", "fsdp", "vote"]
    return vote(rank, names["result"].model, names["result"].optim)


@example(PAGE, "Name the methods yourself")
def test_a_strategy_of_your_own(block):
    assert_one_changed_model(on_ranks(RANKS, apply_the_methods, block))
