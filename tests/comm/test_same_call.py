"""One worker of a sharded model saves, loads or exports, while the others go on."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thinwire
from tests.support.pool import on_ranks
from tests.support.toy import Toy, batch
from thinwire.errors import MismatchError


def call_alone(rank, stage, replicas, folder):
    mesh = init_device_mesh("cpu", (replicas, 2), mesh_dim_names=("replica", "shard"))
    model = thinwire.shard(Toy(), mesh if replicas > 1 else mesh["shard"], stage=stage)
    adam = torch.optim.AdamW(model.parameters())

    def forward():
        return model(*batch(0, rank))

    calls = {
        "save": lambda: thinwire.save(folder, model, adam),
        "load": lambda: thinwire.load(folder, model, None),
        "export": lambda: thinwire.export(folder, model),
    }
    for name, call in calls.items():
        for other in [forward] if replicas > 1 else [forward, torch.no_grad()(forward), adam.step]:
            with pytest.raises(MismatchError, match=rf"is in thinwire.{name}\(\)"):
                call() if rank == 0 else other()
        forward().backward()  # they are still in step
        adam.step()
    if rank < 2:  # one replica may evaluate alone
        torch.no_grad()(forward)()


@pytest.mark.parametrize(("stage", "replicas"), [(1, 1), (2, 1), (3, 1), (3, 2)])
def test_a_call_on_the_first_worker_alone_raises_on_all(tmp_path, stage, replicas):
    on_ranks(2 * replicas, call_alone, stage, replicas, tmp_path)
    assert not any(tmp_path.iterdir())


def save_alone_under_bare_fsdp(rank, folder):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    fully_shard(model[0])
    fully_shard(model)
    optimizer, inputs = thinwire.Lion(model.parameters()), torch.ones(2, 4)
    for forward in (model, torch.no_grad()(model.__call__)):
        with pytest.raises(MismatchError, match=r"is in thinwire.save\(\)"):
            thinwire.save(folder, model, optimizer) if rank == 0 else forward(inputs)
        model(inputs).sum().backward()
        optimizer.step()
    thinwire.save(folder, model, optimizer)
    model[0].unshard()
    model.unshard()
    if rank == 0:  # gathered weights need nobody
        torch.no_grad()(model.__call__)(inputs)


def test_so_does_one_under_torchs_own_fully_shard(tmp_path):
    on_ranks(2, save_alone_under_bare_fsdp, tmp_path)
