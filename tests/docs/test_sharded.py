"""The examples that need a default process group, on four processes in place of their clusters."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import thinwire
from tests.docs.blocks import example
from tests.support.fleet import free_address
from tests.support.pool import on_ranks
from tests.support.ranks import noise, raw_bytes

RANKS = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in "ab")

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return SimpleNamespace(loss=x.float().square().mean())


def batch(*seed):
    return {"x": noise(8, 4, seed=seed)}


def weights(model):
    return [getattr(param, "full_tensor", param.clone)().detach() for param in model.parameters()]


def assert_one_changed_model(results):
    """Of the weights' bytes from every rank."""
    assert results == [results[0]] * RANKS and results[0] != bits(Model())


def bits(model):
    return [raw_bytes(weight) for weight in weights(model)]


def step(model, optimizer, *batches):
    for one in batches:
        (model(**one).loss / len(batches)).backward()
    optimizer.step()
    optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def assert_follows_one_process(model, *batches):
    step(alone := Model(), sgd(alone), *batches)
    torch.testing.assert_close(weights(model), weights(alone))


def run_the_readme(rank, block, folder):
    with contextlib.chdir(folder), mock.patch("torch.distributed.init_process_group"):  # the pool has one
        torch.manual_seed(rank)
        names = block.run()
    return names["optimizer"].steps, names["optimizer"].stats.members, bits(names["model"])


@example("README.md", "In your own loop")
def test_the_readme(block, tmp_path):
    first, *others = on_ranks(RANKS, run_the_readme, block, tmp_path)
    assert first[:2] == (100, RANKS) and others == [first] * 3
    assert len(list(tmp_path.glob("checkpoint/*/worker-*"))) == RANKS


def shard_and_train(rank, block):
    model = block.run(model=Model(), loader=[batch(rank, 0), batch(rank, 1)])["model"]
    assert all(RANKS * param.to_local().numel() == param.numel() for param in model.parameters())
    return bits(model)


@example("sharding.md", "Sharding")
def test_shard(block):
    assert_one_changed_model(on_ranks(RANKS, shard_and_train, block))


def accumulate(rank, block):
    model = thinwire.shard(Model(), stage=1)
    block.run(model=model, optimizer=sgd(model), batches=[batch(rank, index) for index in range(3)])
    assert_follows_one_process(model, *(batch(other, index) for other in range(RANKS) for index in range(3)))


@example("sharding.md", "Accumulation")
def test_accumulation_follows_one_process(block):
    on_ranks(RANKS, accumulate, block)


def split_three_ways(rank, block):
    tools = {"init_device_mesh": init_device_mesh, "parallelize_module": parallelize_module}
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    block.run({'"cuda", (2, 4, 2)': '"cpu", (1, 2, 2)'}, model=(model := Model()), plan=plan, **tools)
    assert model.blocks[0][0].weight.to_local().shape == (2, 4)
    step(model, sgd(model), batch(rank // 2))
    assert_follows_one_process(model, batch(0), batch(1))


@example("sharding.md", "Meshes")
def test_a_mesh_of_three_axes_follows_one_process(block):
    on_ranks(RANKS, split_three_ways, block)


def vote(rank, model, optimizer):
    step(model, optimizer, batch(rank))
    assert (optimizer.steps, optimizer.stats.members) == (1, 2)
    return bits(model)


def vote_between_sites(rank, block):
    names = block.run({'"cuda", (3, 8)': '"cpu", (2, 2)'}, model=Model(), init_device_mesh=init_device_mesh)
    return vote(rank, names["model"], names["optimizer"])


@example("sharding.md", "Votes between shard groups")
def test_sites_vote(block):
    assert_one_changed_model(on_ranks(RANKS, vote_between_sites, block))


def vote_between_elastic_sites(rank, block, address):
    def mesh_of_site(*_, mesh_dim_names):
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("site", *mesh_dim_names))[mesh_dim_names]

    changes = {"10.0.0.1:29501": address, "world_size=3": "world_size=2"}
    names = block.run(changes, model=Model(), site=rank // 2, init_device_mesh=mesh_of_site)
    with names["group"]:
        return vote(rank, names["model"], names["optimizer"])


@example("failures.md", "Sharded replicas")
def test_elastic_sites_vote(block):
    assert_one_changed_model(on_ranks(RANKS, vote_between_elastic_sites, block, free_address()))


def apply_the_methods(rank, block):
    methods = block.run({'("zero", 8), ("data", 4)': '("zero", 2), ("data", 2)'})["load_strategy"]
    _, result, strategy = thinwire.auto_accelerate(Model(), torch.optim.AdamW, load_strategy=methods)
    assert [name for name, _ in strategy] == ["parallel_mode", "amp_native", "fsdp", "vote"]
    return vote(rank, result.model, result.optim)


@example("auto.md", "Methods")
def test_a_strategy_of_your_own(block):
    assert_one_changed_model(on_ranks(RANKS, apply_the_methods, block))


def build_layer_by_layer(rank, block):
    names = block.run(modules=Model().blocks, rank=rank, world_size=RANKS, device=torch.device("cpu"))
    model, optimizer, x = names["model"], names["optimizer"], batch(0)["x"].half()
    losses = []
    for _ in range(2):
        losses.append(model(x).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses[1].item() < losses[0].item()


@example("sharding.md", "Zero3Layer and Zero3Sequential")
def test_zero3_layers_learn(block):
    assert on_ranks(RANKS, build_layer_by_layer, block) == [True] * RANKS
