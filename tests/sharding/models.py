"""Small models to shard, and the same training in one process to compare with."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.toy import Toy, assert_close, batch, sgd, train_alone, weights
from thinwire._utils.shards import is_sharded
from thinwire.sharding import accumulating


def square(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def split_blocks(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def train(model, data_rank, micros=1, defer=True):
    optimizer, losses = sgd(model.parameters()), []
    for step in range(3):
        for micro in range(micros):
            with accumulating(model, defer and micro < micros - 1):
                loss = model(*batch(step, data_rank, micro))
                (loss / micros).backward()
            losses.append(loss.item())
            with torch.no_grad():
                model(*batch(9, data_rank))
        assert all(map(is_sharded, model.parameters()))
        if step == 0:
            model(*batch(9, data_rank))  # an evaluation that forgot no_grad must not leave stale weights
        optimizer.step()
        optimizer.zero_grad()
    return losses, weights(model)


def assert_like_one_process(results, micros=1, tolerance=1e-5, model=None):
    losses, expected = train_alone(model or Toy(), len(results), micros)
    for rank, result in enumerate(results):
        assert_close(result, (losses[rank], expected), tolerance)
