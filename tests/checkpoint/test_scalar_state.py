"""The optimizer state of a 0-dim parameter, which looks like a step count."""

import pytest
import torch
from torch import nn

import thinwire
from tests.optim.voting.test_sharded import whole
from tests.support.pool import on_ranks
from tests.support.ranks import noise


class Scaled(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return (super().forward(x) * self.scale).square().mean()


def step(model, optimizer):
    optimizer.zero_grad()
    model(noise(5, 4, seed=0)).backward()
    optimizer.step()


def resume_sharded(rank, folder, kind):
    model = thinwire.shard(Scaled(), blocks=[])
    thinwire.load(folder, model, optimizer := kind(model.parameters()))
    step(model, optimizer)
    return whole(model)


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [(torch.optim.AdamW,) * 2, (torch.optim.NAdam,) * 2, (thinwire.Lamb, thinwire.DistributedLamb)],
)
def test_it_goes_from_a_whole_model_to_a_sharded_one(tmp_path, saved, resumed):
    model = Scaled()
    step(model, optimizer := saved(model.parameters()))
    thinwire.save(tmp_path, model, optimizer)
    step(model, optimizer)
    torch.testing.assert_close(on_ranks(2, resume_quietly, tmp_path, resumed)[0], whole(model))


def resume_quietly(*arguments):
    with pytest.warns(thinwire.errors.ThinwireWarning, match="workers"):
        return resume_sharded(*arguments)
