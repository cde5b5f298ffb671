"""Zero3Layer and Zero3Sequential against the same layers in one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.pool import on_ranks
from tests.support.toy import Block, assert_close, batch, sgd, weights
from thinwire.sharding import Zero3Layer, Zero3Sequential


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x, side=0)


def layers(seed):
    torch.manual_seed(seed)
    modules = [nn.Embedding(11, 6), Step(), nn.Tanh(), Step(), nn.Linear(6, 11)]
    modules[-1].weight = modules[0].weight
    modules[1].block.up.requires_grad_(False)
    return modules


def train_layers(model, params, ranks):
    optimizer = sgd(params)
    for step in range(3):
        for micro in range(2):
            sum(model(batch(step, rank, micro)[0]).square().mean() / len(ranks) for rank in ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(weights(model).values())


def _train_layers(rank, container):
    size = dist.get_world_size()
    with pytest.raises(ValueError, match="this process is"):
        Zero3Layer(nn.Linear(2, 2), rank, size + 1, "cpu", torch.float32)
    wrapped = [Zero3Layer(module, rank, size, torch.device("cpu"), torch.float32) for module in layers(rank)]
    if not container:
        params = [param for layer in wrapped for param in layer.get_trainable_chunk()]
        return train_layers(nn.Sequential(*wrapped), params, [rank])
    model, prefetched = Zero3Sequential(wrapped), []
    following = wrapped[1]._get_fsdp_state()._fsdp_param_group
    wrapped[0].module.register_forward_hook(lambda *_: prefetched.append(following._all_gather_result))
    result = train_layers(model, model.get_trainable_chunk(), [rank])
    assert prefetched and all(prefetched)
    return result


@pytest.mark.parametrize(("size", "container"), [(2, False), (3, True)])
def test_zero3_layers_train_like_one_process(size, container):
    model = nn.Sequential(*layers(0))
    expected = train_layers(model, model.parameters(), range(size))
    assert_close(on_ranks(size, _train_layers, container), [expected] * size)
