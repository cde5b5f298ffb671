"""Where `shard` puts a model and which group it takes. GPUs are faked: only the decisions are tested."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import thinwire
from tests.auto.runs import Net, accelerate, dataset, hurried, train
from tests.support.pool import on_ranks
from tests.support.toy import Toy, assert_close, batch, sgd, weights
from thinwire.sharding import mesh


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("default", "device", "possible", "expected"),
    [
        ("cuda:nccl", "cpu", None, "gloo"),
        ("cuda:nccl", "cuda", "cpu:gloo,cuda:nccl", "the default"),
        ("cpu:gloo", "cuda", "gloo", "gloo"),
        ("cpu:gloo,cuda:gloo", "cpu", None, "the default"),
        ("cpu:gloo,cuda:gloo", "cuda", "gloo", "the default"),
        ("cpu:gloo,cuda:gloo", "cuda", "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl"),
    ],
)
def test_the_mesh_gets_a_backend_for_its_device(monkeypatch, default, device, possible, expected, offload):
    class World(str):
        pass

    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=World("the default")))
    monkeypatch.setattr(dist, "get_backend_config", lambda _: default)
    monkeypatch.setattr(dist, "new_group", lambda backend, timeout: backend)
    monkeypatch.setattr(mesh, "backends_for", lambda _: possible)
    monkeypatch.setattr(mesh, "timeout_of_job", lambda: None)
    mesh._new_group.cache_clear()
    if offload and (default, device) == ("cuda:nccl", "cuda"):  # the shards need Gloo
        expected = "cpu:gloo,cuda:nccl"
    assert mesh._group_for(torch.device(device), offload) == expected


def under_default_device(rank, device, folder):
    model, nets, batches, data = (
        Toy(rank),
        [Net(), Net()],
        [batch(step, rank) for step in range(2)],
        dataset(),
    )
    with torch.device(device):
        optimizer = sgd(thinwire.shard(model, stage=2, pretrained=folder).parameters())
        with thinwire.accumulating(model):
            model(*batches[0]).backward()
        model(*batches[1]).backward()
        thinwire.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        loader = {"batch_size": 8, "shuffle": True}
        methods = ["module_replace", ("amp_native", "fp16"), "tensor_parallel"]
        losses = train(accelerate(nets[0], load_strategy=methods, dataloader_args=loader, dataset=data)[1])
        works = hurried(
            model=nets[1], dataset=data, excluded=["amp_native", "zero1", "zero2", "fsdp", "checkpoint"]
        )[0]
    return weights(model), losses, works


def test_the_default_device_changes_nothing(tmp_path):
    save_file(
        {name: tensor.clone() for name, tensor in Toy(5).state_dict().items()}, tmp_path / "model.safetensors"
    )
    found, expected = (on_ranks(2, under_default_device, device, tmp_path) for device in ("meta", "cpu"))
    assert_close(found, expected, 0)
    assert found[0][2]
