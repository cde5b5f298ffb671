"""The tensors that a voting optimizer does not train are equal on all workers too, or all are told."""

import gc

import pytest
import torch
from torch import nn

import thinwire
from tests.support.pool import on_ranks
from tests.support.ranks import clones, noise, run_ranks, same_bits
from tests.sync.model.nets import Net, backward, muon_and_adamw, train, with_frozen_base
from thinwire import Lion
from thinwire.comm import resolve_group
from thinwire.errors import MismatchError, ThinwireWarning
from thinwire.sync.model import untrained


@pytest.mark.parametrize("given", [True, False])
def test_frozen_weights_and_constant_buffers_become_the_first_workers(given, caplog):
    def worker(rank, group):
        model, optimizer = with_frozen_base(rank, group, given, check_every=1)
        _only_here = nn.Sequential(model, nn.Linear(2, 2)) if rank else None
        train(model, [optimizer], rank, 2)
        return model

    first, second = run_ranks(2, worker)
    assert same_bits(first.state_dict().values(), second.state_dict().values())
    assert same_bits(
        [*second.base.parameters(), second.features], [*Net(0).base.parameters(), Net(0).features]
    )
    assert "3 tensors that the optimizer does not train differed" in caplog.text


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("budget", [2**28, 50])
def test_a_frozen_weight_that_changes_later_is_drift(given, budget, monkeypatch):
    monkeypatch.setattr(untrained, "CHECKED_BYTES", budget)

    def worker(rank, group):
        model, optimizer = with_frozen_base(rank, group, given, check_every=1)
        train(model, [optimizer], rank, 1)
        model.base.weight.data[0, 0] += rank
        with pytest.raises(MismatchError, match="worker 1 have drifted"):
            train(model, [optimizer], rank, 1 if budget > 100 else 2)
        optimizer.step()
        return model.parameters()

    assert same_bits(*run_ranks(2, worker))


def test_a_constant_buffer_that_comes_to_differ_is_named():
    def worker(rank, group):
        model, optimizer = with_frozen_base(rank, group, True, check_every=1)
        train(model, [optimizer], rank, 1)
        model.features += rank
        train(model, [optimizer], rank, 2)

    with pytest.warns(ThinwireWarning, match="buffer features was equal"):
        run_ranks(2, worker)


def quantised(kind, seed):
    """A weight, and how to read its values."""
    values = noise(64, 64, seed=seed)
    if kind == "integer":
        return nn.Parameter((values * 9).to(torch.int8), requires_grad=False), torch.clone
    if kind == "torchao":
        ao, layer = pytest.importorskip("torchao.quantization"), nn.Linear(64, 64)
        layer.weight.data = values
        ao.quantize_(layer, ao.Int8WeightOnlyConfig())
        return layer.weight, lambda weight: nn.functional.linear(torch.eye(64), weight)
    bnb = pytest.importorskip("bitsandbytes")
    weight = bnb.nn.Params4bit(values, quant_type="nf4").to("cpu")
    return weight, lambda weight: bnb.functional.dequantize_4bit(weight.data, weight.quant_state)


@pytest.mark.parametrize("kind", ["integer", "torchao", "nf4"])
def test_quantised_weights_travel_with_their_scales(kind):
    (first, read), (second, _) = quantised(kind, 0), quantised(kind, 1)
    wanted = read(first)

    def worker(rank, group):
        model = Net(0)
        train(model, [Lion([(first, second)[rank], *model.parameters()], group=group)], rank, 1)

    assert not torch.equal(read(second), wanted)
    run_ranks(2, worker)
    assert torch.equal(read(second), wanted)


def test_a_weight_that_cannot_be_sent_is_named():
    def worker(rank, group):
        model = Net(0)
        model.table = nn.Parameter(noise(3, 3, seed=rank).to_sparse(), requires_grad=False)
        with pytest.raises(MismatchError, match="table differs between workers"):
            train(model, [Lion(model.hidden.parameters(), group=group)], rank, 1)

    run_ranks(2, worker)


either_order = pytest.mark.parametrize("adamw_first", [True, False])


@either_order
def test_adamw_on_each_workers_own_gradients_is_refused_at_the_first_step(adamw_first):
    def worker(rank, group):
        model = Net(0)
        with pytest.raises(MismatchError, match=r"AdamW steps base\.\w+ with each worker's own.*keep_local"):
            train(model, muon_and_adamw(model, group, adamw_first), rank, 1)

    run_ranks(2, worker)


@pytest.mark.parametrize("disguise", ["begins later", "clipped between", "rate of zero at first"])
def test_adamw_is_refused_when_the_first_step_does_not_show_it(disguise):
    def worker(rank, group):
        model = Net(0)
        muon, adamw = muon_and_adamw(model, group, adamw_first=False)
        if disguise == "begins later":
            train(model, [muon], rank, 2)
        elif disguise == "clipped between":
            muon.register_step_post_hook(lambda *_: [p.grad.mul_(0.5) for p in model.parameters()] and None)
        else:
            adamw.param_groups[0]["lr"] = 0
            train(model, [adamw, muon], rank, 1)
            adamw.param_groups[0]["lr"] = 0.01
        with pytest.raises(MismatchError, match="AdamW steps"):
            train(model, [muon, adamw], rank + 2, 2)

    run_ranks(2, worker)


@either_order
def test_adamw_on_averaged_gradients_is_welcome(adamw_first):
    def worker(rank, group):
        model = Net(rank)
        optimizers = muon_and_adamw(model, group, adamw_first)
        for step in range(3):
            backward(model, rank, step)
            for optimizer in optimizers:
                if isinstance(optimizer, torch.optim.AdamW):
                    for param in optimizer.param_groups[0]["params"]:
                        param.grad = resolve_group(group).all_gather(param.grad)().mean(0)
                optimizer.step()
        return model.parameters()

    assert same_bits(*run_ranks(2, worker))


@pytest.mark.parametrize("how", ["keep_local", "SoloGroup", "LocalSGD"])
def test_a_head_that_is_meant_to_differ_is_left_alone(how):
    def worker(rank, group):
        model = Net(rank)
        shared = Lion([*model.base.parameters(), *model.hidden.parameters()], group=group, check_every=1)
        own = torch.optim.SGD(model.head.parameters(), 0.01)
        if how == "keep_local":
            thinwire.keep_local(model.head)
            thinwire.sync_model(model, group)
        elif how == "SoloGroup":
            own = Lion(model.head.parameters(), 0.01, group=thinwire.SoloGroup())
        else:
            own = thinwire.LocalSGD(own, sync_interval=9, group=group)
        train(model, [shared, own], rank, 3)
        return clones(model.hidden.parameters()), model.head.weight

    (hidden, head), (other_hidden, other_head) = run_ranks(2, worker)
    assert same_bits(hidden, other_hidden) and not torch.equal(head, other_head)
    assert how == "LocalSGD" or torch.allclose(other_head, Net(1).head.weight, atol=0.3)


def test_a_part_cannot_be_both_local_and_voted_on():
    def worker(rank, group):
        model = Net(0)
        thinwire.keep_local(model.head.bias)
        with pytest.raises(ValueError, match="parameter 5 is marked by keep_local"):
            train(model, [Lion(model.parameters(), group=group)], rank, 1)

    run_ranks(2, worker)


def test_another_model_and_a_part_that_nobody_steps_are_no_concern():
    def worker(rank, group):
        model, other = Net(0), Net(rank)
        lion, adamw = Lion(model.head.parameters(), group=group), torch.optim.AdamW(other.parameters())
        for _ in range(2):
            train(model, [lion], rank, 1)
            train(other, [adamw], rank, 1)
        return model.parameters()

    assert same_bits(*run_ranks(2, worker))


@pytest.mark.parametrize("how", ["on the first worker", "given to the optimizer", "of local weights"])
def test_a_moving_average_inside_the_model_starts_equal_and_is_then_the_loops(how):
    def worker(rank, group):
        model = Net(rank)
        task = nn.ModuleDict({"net": model, "ema": Net(rank).requires_grad_(False)})
        optimizer = Lion((task if "given" in how else model).parameters(), 0.1, group=group, check_every=1)
        if "local" in how:
            del optimizer
            optimizer = thinwire.LocalSGD(
                torch.optim.SGD(model.parameters(), 0.1), sync_interval=2, group=group
            )
        train(model, [optimizer], rank, 2)
        assert same_bits(task.ema.parameters(), Net(0).parameters())
        for step in range(4):
            if rank == 0 or "local" in how:
                for mean, param in zip(task.ema.parameters(), model.parameters(), strict=True):
                    mean.lerp_(param.detach(), 0.5)
            before = clones(task.ema.parameters())
            if step == 2:
                optimizer.load_state_dict(optimizer.state_dict())  # which makes them agree again
            train(model, [optimizer], (rank, step), 1)
            assert same_bits(before, task.ema.parameters())

    run_ranks(2, worker)


def test_a_resumed_worker_keeps_the_buffers_that_it_loaded():
    def worker(rank, group):
        model = Net(0)
        train(model, [optimizer := Lion(model.parameters(), group=group)], rank, 1)
        state, model = optimizer.state_dict(), Net(0)
        model.register_buffer("best_loss", torch.tensor(float(rank)))
        model.register_buffer("unsaved", torch.tensor(float(rank)), persistent=False)
        (optimizer := Lion(model.parameters(), group=group)).load_state_dict(state)
        train(model, [optimizer], rank, 1)
        return model.best_loss.item(), model.unsaved.item()

    assert run_ranks(2, worker) == [(0, 0), (1, 0)]


def test_a_backward_pass_that_is_pending_at_the_first_step_still_runs():
    def worker(rank, group):
        generator, critic = gan = nn.Sequential(Net(rank), nn.Linear(2, 1))
        optimizer = Lion(critic.parameters(), group=group)
        fake = generator(noise(3, 4, seed=rank))
        critic(fake.detach()).sum().backward()
        optimizer.step()
        critic(fake).sum().backward()
        return gan.parameters()

    assert same_bits(*run_ranks(2, worker))


def train_beside_garbage(rank):
    gc.disable()
    try:
        model, spare = Net(rank), Net(rank).head
        dropped = nn.ModuleList([model, spare])
        dropped.cycle = [dropped, Lion(model.base.parameters())]
        optimizer = Lion(model.head.parameters())
        del dropped
        train(model, [optimizer], rank, 1)
    finally:
        gc.enable()
    assert model.base.weight.equal(Net(0).base.weight) and spare.weight.equal(Net(rank).head.weight)


def test_a_wrapper_and_an_optimizer_that_were_dropped_but_not_yet_freed_do_not_count():
    on_ranks(2, train_beside_garbage)
