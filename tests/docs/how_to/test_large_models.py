"""docs/how-to/large-models.md."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import thinwire
from tests.docs.blocks import example
from tests.docs.clusters import RANKS, Model, assert_one_changed_model, batch, bits, step, vote, weights
from tests.support.pool import on_ranks
from thinwire.errors import ThinwireWarning

PAGE = "how-to/large-models.md"


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def assert_follows_one_process(model, *batches):
    step(alone := Model(), sgd(alone), *batches)
    torch.testing.assert_close(weights(model), weights(alone))


def shard_and_train(rank, block):
    model = block.run(model=Model(), loader=[batch(rank, 0), batch(rank, 1)])["model"]
    assert all(RANKS * param.to_local().numel() == param.numel() for param in model.parameters())
    return bits(model)


@example(PAGE, "Train a large model")
def test_shard(block):
    assert_one_changed_model(on_ranks(RANKS, shard_and_train, block))


@example(PAGE, "Load a pretrained model")
def test_a_model_on_the_meta_device_gets_its_weights(block, folder):
    from tests.support import tiny  # the other tests' processes need no transformers

    tiny.save_model("llama", folder / "EleutherAI/pythia-160m")  # a folder is found before the hub
    try:
        with pytest.warns(ThinwireWarning, match="holds the only shard"):
            model = block.run()["model"]
        tokens = torch.arange(8)[None]
        with torch.no_grad():
            torch.testing.assert_close(model(tokens).logits, tiny.model("llama")(tokens).logits)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def vote_between_sites(rank, block):
    names = block.run({'"cuda", (3, 8)': '"cpu", (2, 2)'}, model=Model())
    return vote(rank, names["model"], names["optimizer"])


@example(PAGE, "Train across sites")
def test_sites_vote(block):
    assert_one_changed_model(on_ranks(RANKS, vote_between_sites, block))


def split_three_ways(rank, block):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    block.run({'"cuda", (2, 4, 2)': '"cpu", (1, 2, 2)'}, model=(model := Model()), plan=plan)
    assert model.blocks[0][0].weight.to_local().shape == (2, 4)
    step(model, sgd(model), batch(rank // 2))
    assert_follows_one_process(model, batch(0), batch(1))


@example(PAGE, "Add tensor parallelism")
def test_a_mesh_of_three_axes_follows_one_process(block):
    on_ranks(RANKS, split_three_ways, block)


def accumulate(rank, block):
    model = thinwire.shard(Model(), stage=1)
    block.run(model=model, optimizer=sgd(model), batches=[batch(rank, index) for index in range(3)])
    assert_follows_one_process(model, *(batch(other, index) for other in range(2) for index in range(3)))


@example(PAGE, "Accumulate gradients")
def test_accumulation_follows_one_process(block):
    on_ranks(2, accumulate, block)


@example(PAGE, "Use less optimizer memory")
def test_the_momentum_takes_as_little_as_the_page_says(block):
    model = nn.Linear(64, 64, bias=False)
    optimizer = block.run(model=model)["optimizer"]
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    held = sum(value.nbytes for value in optimizer.state[model.weight].values() if torch.is_tensor(value))
    assert round(held / 64**2, 2) == 1.06


def build_layer_by_layer(rank, block):
    names = block.run(modules=iter(Model().blocks), rank=rank, world_size=2, device=torch.device("cpu"))
    model, optimizer, x = names["model"], names["optimizer"], batch(0)["x"].half()
    losses = []
    for _ in range(2):
        losses.append(model(x).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses[1].item() < losses[0].item()


@example(PAGE, "Build a model layer by layer")
def test_zero3_layers_learn(block):
    assert on_ranks(2, build_layer_by_layer, block) == [True, True]
