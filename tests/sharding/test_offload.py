"""Offload without a GPU: FSDP2's policy on a CPU mesh, and CPU shards on a mesh that claims to be CUDA's."""

import copy
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import thinwire
from tests.sharding.models import assert_like_one_process, train
from tests.support.pool import on_ranks
from tests.support.ranks import noise, raw_bytes
from tests.support.toy import Toy, assert_close, batch, sgd, weights
from thinwire._utils.shards import local, replicated
from thinwire.errors import ThinwireError, ThinwireWarning
from thinwire.sharding import offload, schedule

NO_GAIN = partial(pytest.warns, ThinwireWarning, match="offload saves no memory")


def _train(rank, stage):
    with NO_GAIN():
        model = thinwire.shard(Toy(seed=rank), stage=stage, offload=True)
    members = [member for unit in model._shard_schedule.units for member in unit._members]
    assert members and all(member.offload_to_cpu for member in members)
    return train(model, rank, micros=2)


def _train_layers(rank, offloads):
    torch.manual_seed(0)
    modules = [nn.Embedding(11, 6), nn.Linear(6, 6), nn.Linear(6, 11)]
    modules[2].weight = modules[0].weight
    with NO_GAIN() if offloads else warnings.catch_warnings():
        layers = [thinwire.Zero3Layer(m, rank, 2, "cpu", torch.float32, offload=offloads) for m in modules]
    model = thinwire.Zero3Sequential(layers)
    assert all(member.offload_to_cpu == offloads for member in layers[1]._shard_schedule.root._members)
    optimizer = sgd(model.get_trainable_chunk())
    model(batch(0, rank)[0]).square().mean().backward()
    optimizer.step()
    return weights(model)


def test_offloaded_shards_train_like_one_process():
    for stage in (1, 3):
        assert_like_one_process(on_ranks(2, _train, stage), 2)
    assert_close(on_ranks(2, _train_layers, True), on_ranks(2, _train_layers, False), 0)


def _alone(rank):
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="offload must be True or False, not 'cpu'"):
        thinwire.shard(Toy(), offload="cpu")
    with NO_GAIN() as caught:
        model = thinwire.shard(Toy(), offload=True)
    assert not [one for one in caught if "torchrun" in str(one.message)]
    result = copy.deepcopy(train(model, 0))  # its arrays are views of the weights

    model._shard_schedule._uploads = True  # as on a GPU
    optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler("cpu")
    with mock.patch.object(schedule, "wait_for_uploads") as wait:
        with torch.no_grad():
            model(*batch(0, 0))
        assert wait.call_count == 1
        scaler.scale(model(*batch(0, 0))).backward()
        assert wait.call_count == 3
    with pytest.raises(ThinwireError, match=r"use thinwire\.ShardedGradScaler"):
        scaler.step(optimizer)
    scaler = thinwire.ShardedGradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    return result


def test_a_worker_alone_offloads_and_the_host_never_overtakes_the_copies():
    assert_like_one_process(on_ranks(1, _alone))


def test_a_mesh_with_only_nccl_is_refused(monkeypatch):
    mesh = mock.Mock(device_type="cuda", get_all_groups=lambda: ["cpu:gloo,cuda:nccl", "cuda:nccl"])
    monkeypatch.setattr(dist, "get_backend_config", lambda group: group)
    with pytest.raises(ValueError, match=r'init_process_group\("cpu:gloo,cuda:nccl"\)'):
        offload.check_offload(mesh)


class Factored:
    """Its state has a sharded tensor and a whole one, and its ballot is a whole one."""

    def init(self, param, settings):
        return {"sum": torch.zeros_like(param), "size": torch.zeros(())}

    def propose(self, param, grad, state, settings):
        return (grad + state["sum"] * state["size"]).full_tensor()

    def commit(self, param, grad, state, settings):
        state["sum"].add_(grad)
        state["size"].add_(grad.abs().sum().full_tensor())


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AdamFP16": partial(thinwire.AdamFP16, clip_norm=1.0),
    "DistributedLamb": thinwire.DistributedLamb,
    "FusedLion": thinwire.FusedLion,
    "Lion": thinwire.Lion,
    "a direction": partial(thinwire.VotingOptimizer, direction=Factored(), lr=1e-2),
    "rounds": lambda params: thinwire.LocalSGD(sgd(params), sync_interval=2),
    "streaming": lambda params: thinwire.LocalSGD(sgd(params), bits=8.0),
}


def _host_part(whole, mesh):
    """As FSDP2 makes it, since `from_local` would move it."""
    part = whole.chunk(mesh.size())[mesh.get_local_rank()].clone()
    spec = DTensor.from_local(
        part.to("meta"), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
    )._spec
    return DTensor(part, spec, requires_grad=False)


def _step_on_host(rank, device, shape, folder):
    """Any move to the mesh's device would raise without a GPU, and with one would leave a tensor there."""
    ranks = torch.arange(2).view(shape)
    groups = [dist.new_subgroups_by_enumeration(rows.tolist())[0] for rows in (ranks.T, ranks)]
    mesh = DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=("replica", "shard"))
    shards, replica, results = mesh["shard"], mesh.get_local_rank("replica"), {}

    def tensors(*seed):
        split = [_host_part(noise(*size, seed=(*seed, len(size))), shards) for size in ((5, 300), (4,))]
        return [*split, replicated(noise(seed=seed), shards)]

    def build(make):
        model = nn.ParameterList(map(nn.Parameter, tensors(0)))
        return model, make(model.parameters())

    def run(model, optimizer, steps):
        scaler = thinwire.ShardedGradScaler("cpu", 4.0)
        for step in steps:
            scaler.scale(torch.ones(()))
            for param, gradient in zip(model, tensors(step, replica, 1), strict=True):
                param.grad = gradient
            thinwire.clip_grad_norm_(model.parameters(), 10.0)
            scaler.step(optimizer)
            scaler.update()
        return [raw_bytes(local(param)) for param in model]

    for name, make in OPTIMIZERS.items():
        model, optimizer = build(make)
        if shape[0] > 1 and not hasattr(optimizer, "sync"):
            continue
        run(model, optimizer, range(2))
        thinwire.save(folder / name, model, optimizer)
        model, optimizer = build(make)
        thinwire.load(folder / name, model, optimizer)
        results[name] = run(model, optimizer, range(2, 4))
        assert results[name] != [raw_bytes(local(start)) for start in tensors(0)]
        held = torch.utils._pytree.tree_leaves((optimizer.state_dict(), model.state_dict()))
        assert all(local(tensor).is_cpu for tensor in held if torch.is_tensor(tensor))
        if name in ("Lion", "FusedLion"):
            assert optimizer.kernel in ("avx512", "avx2", "neon", "portable")
    return results


def _step_on_both_meshes(rank, shape, folder):
    with mock.patch.object(torch.cuda, "device_count", lambda: 1):  # DTensor's cost model divides by it
        return [_step_on_host(rank, device, shape, folder / device) for device in ("cuda", "cpu")]


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)], ids=["shards", "replicas"])
def test_steps_and_checkpoints_stay_on_the_host_beside_a_gpu_mesh(shape, tmp_path):
    for offloaded, plain in on_ranks(2, _step_on_both_meshes, shape, tmp_path):
        assert offloaded == plain and "streaming" in plain
