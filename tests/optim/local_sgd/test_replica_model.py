"""The model around LocalSGD's parameters: what is frozen, what is changed in mid-run, and its buffers."""

import math

import pytest
import torch
from torch import nn

import thinwire
from tests.optim.local_sgd.runs import DILOCO, backward, build, sgd
from tests.support import fleet as elastic
from tests.support.ranks import clones, noise, run_ranks, same_bits
from thinwire.errors import MismatchError, ThinwireError


def network(seed):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    for index, param in enumerate(model.parameters()):
        param.data = noise(*param.shape, seed=(seed, index))
    return model


def local_sgd(params, group, **options):
    return thinwire.LocalSGD(
        torch.optim.AdamW(params, 0.01), sync_interval=3, group=group, **DILOCO, **options
    )


def step(model, optimizer, rank, factor=1.0, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    optimizer.zero_grad()
    inputs = noise(5, 3, seed=(rank, optimizer.steps)).to(model[0].weight.dtype)
    scaler.scale(model(inputs * factor).sin().sum()).backward()
    scaler.step(optimizer)
    scaler.update()


def train(model, optimizer, rank, until):
    while optimizer.steps < until:
        step(model, optimizer, rank)
    return clones(model.parameters())


@pytest.mark.parametrize("is_given", [True, False])
def test_frozen_weights_are_made_equal_and_may_not_drift(is_given):
    def worker(rank, group):
        model = network(rank)
        model[0].requires_grad_(False)
        optimizer = local_sgd([p for p in model.parameters() if is_given or p.requires_grad], group)
        weights = train(model, optimizer, rank, 3)
        model[0].weight.add_(rank)
        with pytest.raises(MismatchError, match="weights that LocalSGD does not train"):
            train(model, optimizer, rank, 6)
        return weights

    weights = run_ranks(2, worker)
    assert same_bits(*weights) and same_bits(weights[1][:2], network(0)[0].parameters())


def test_a_joiner_gets_the_weights_that_are_outside_the_optimizer(fleet):
    class Worker(elastic.Worker):
        def __init__(self, group, seed):
            self.group, self.seed, self.model = group, seed, network(seed)
            self.model[0].requires_grad_(False)
            self.optimizer = local_sgd(self.model[1:].parameters(), group)

        def thaw(self):
            pass

        def step(self):
            step(self.model, self.optimizer, self.seed)

    def until_it_joins(worker):
        while not worker.group.is_member or worker.group.size < 2:
            worker.step()
        return train(worker.model, worker.optimizer, worker.seed, worker.steps + 3)

    [founder] = fleet.found(1, worker=Worker)
    founder.step()
    assert same_bits(*elastic.run_all([founder, fleet.add(founder, worker=Worker)], until_it_joins))


def test_a_module_that_one_worker_adds_does_not_stop_the_run():
    def worker(rank, group):
        optimizer = local_sgd((model := network(0)).parameters(), group)
        train(model, optimizer, rank, 1)
        if rank == 1:
            model.append(nn.Identity())
        return train(model, optimizer, rank, 9)

    assert same_bits(*run_ranks(2, worker))


def test_nothing_trainable_is_named():
    with pytest.raises(ValueError, match="no trainable parameter: the 6 .* frozen"):
        local_sgd(network(0).requires_grad_(False).parameters(), None).step()


def widen(model, optimizer):
    model.zero_grad()
    for param in model[2].parameters():
        param.data = torch.cat([param.data, param.data[:1]])


def swap_head(model, optimizer):
    del optimizer.param_groups[0]["params"][-2:]
    model[2] = network(5)[2]
    optimizer.add_param_group({"params": list(model[2].parameters())})


def drop_first(model, optimizer):
    for param in model[0].parameters():
        param.requires_grad_(False).grad = None
    del optimizer.param_groups[0]["params"][:2]


@pytest.mark.parametrize("options", [{}, {"delay": 2, "compress": "sparse"}])
@pytest.mark.parametrize("change", [widen, swap_head, drop_first, lambda model, _: model.bfloat16()])
def test_a_model_that_is_changed_in_mid_round_trains_on(change, options):
    def worker(rank, group):
        optimizer = local_sgd((model := network(0)).parameters(), group, **options)
        train(model, optimizer, rank, 4)
        change(model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict()) if change is widen else None
        before = train(model, optimizer, rank, 5)
        train(model, optimizer, rank, 10)
        optimizer.sync()
        assert not torch.equal(before[-1], model[2].bias) and model[2].bias.isfinite().all()
        return clones(model.parameters())

    assert same_bits(*run_ranks(2, worker))


def test_a_parameter_that_was_replaced_is_named():
    optimizer = local_sgd((model := network(0)).parameters(), None)
    step(model, optimizer, 0)
    model[2] = nn.Linear(4, 2)
    with pytest.raises(ThinwireError, match="2.weight was replaced"):
        step(model, optimizer, 0)


@pytest.mark.parametrize(("warmup_steps", "has_scaler"), [(5, False), (0, True), (0, False)])
def test_a_nan_batch_leaves_batchnorms_statistics_as_they_were(warmup_steps, has_scaler):
    def worker(rank, group):
        optimizer = local_sgd((model := network(0)).parameters(), group, warmup_steps=warmup_steps)
        scaler = torch.amp.GradScaler("cpu", enabled=has_scaler)
        for _ in range(2):
            step(model, optimizer, rank, scaler=scaler)
        before = clones(model.buffers())
        step(model, optimizer, rank, math.nan if rank else 1.0, scaler)
        return same_bits(before, model.buffers())

    assert run_ranks(2, worker) == [False, True]


def run_with(wrap, group, rank):
    params, optimizer = build(group, inner=sgd, sync_interval=2, warmup_steps=1, compress="sparse", **DILOCO)
    step = wrap(optimizer.step)
    for number in range(5):
        backward(params, rank, number)
        step()
    wrap(optimizer.sync)()
    return clones(params)


def on_meta(call):
    def wrapped():
        with torch.device("meta"):
            call()

    return wrapped


def test_the_default_device_does_not_matter():
    plain = run_ranks(3, lambda rank, group: run_with(lambda call: call, group, rank))
    assert same_bits(*plain, *run_ranks(3, lambda rank, group: run_with(on_meta, group, rank)))


def test_a_compiled_step_is_the_plain_one():
    compiled = run_with(lambda call: torch.compile(call, backend="eager"), None, 0)
    assert same_bits(compiled, run_with(lambda call: call, None, 0))


@pytest.mark.parametrize("warmup_steps", [0, 9])
def test_accelerate_hears_of_a_skipped_step(warmup_steps):
    accelerate = pytest.importorskip("accelerate")
    accelerator, model, skips = accelerate.Accelerator(cpu=True), network(0), []
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = accelerator.prepare(local_sgd(model.parameters(), None, warmup_steps=warmup_steps))
    for factor in (1, math.inf, 1):
        optimizer.zero_grad()
        accelerator.backward(model(noise(5, 3, seed=0)).sum() * factor)
        optimizer.step()
        skips.append(optimizer.step_was_skipped)
    assert skips == [False, True, False]
