"""A loop with Fabric on two workers gives the bits of a plain loop, and resumes."""

import pytest
import torch
from lightning import Fabric
from lightning.fabric.plugins import MixedPrecision

import thinwire
from tests.lightning.modules import (
    METHODS,
    OPTIMIZERS,
    bits,
    in_order,
    loss_of,
    network,
    plain_loop,
    schedule,
)
from thinwire.errors import CheckpointError, InputError
from thinwire.lightning import ThinwireFabricStrategy

pytestmark = pytest.mark.slow


def launch(**options):
    fabric = Fabric(strategy=ThinwireFabricStrategy(), accelerator="cpu", devices=2, **options)
    fabric.launch()
    return fabric


def train(rank, method, *, dropout=0.0, save=None, load=None, **options):
    fabric, net = launch(**options), network(rank, dropout=dropout)
    model, optimizer = fabric.setup(net, OPTIMIZERS[method](net))
    scheduler, batches = schedule(optimizer), 2 * list(in_order())
    state = {"optimizer": optimizer, "model": model, "scheduler": scheduler, "count": 0, "losses": []}
    if load:
        assert fabric.load(load, state) == {}
    for batch in batches[state["count"] :]:
        state["count"] += 1
        with fabric.no_backward_sync(model, enabled=state["count"] % 2 == 1):
            fabric.backward((loss := loss_of(model, batch)) / 2)
        state["losses"].append(loss.item())
        if state["count"] % 2 == 0:
            fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if save and state["count"] == 6:
            model.eval()
            fabric.save(save, state)
            model.train()
    optimizer.sync()
    thinwire.sync_model(model, buffers_only=True)
    return bits(net), state["losses"], optimizer.stats


def beside_a_plain_loop(rank, method):
    (result, _, stats), (expected, optimizer) = train(rank, method), plain_loop(method, passes=2, clip=0.5)
    return result, expected, stats.bytes_sent, optimizer.stats.bytes_sent


@pytest.mark.parametrize("method", METHODS)
def test_it_equals_a_plain_loop(lightning_pair, method):
    (first, expected, sent, plainly_sent), (second, *_) = lightning_pair(beside_a_plain_loop, method)
    assert first == second == expected
    assert sent == pytest.approx(plainly_sent, rel=0.2)  # the names in the first comparison are longer


def resume(rank, method, path):
    return train(rank, method, dropout=0.2, save=path)[:2], train(rank, method, dropout=0.2, load=path)[:2]


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_loop_equals_an_unbroken_one(lightning_pair, tmp_path, method):
    for unbroken, resumed in lightning_pair(resume, method, tmp_path / "last.ckpt"):
        assert resumed == unbroken
    saved, net = torch.load(tmp_path / "last.ckpt"), network(0)
    net.load_state_dict(saved["model"])
    with pytest.raises(CheckpointError, match=r"fabric.load\(path, state\)"):
        OPTIMIZERS[method](net).load_state_dict(saved["optimizer"])


def in_fp16(rank):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
    result, _, stats = train(rank, "lion", plugins=MixedPrecision("16-mixed", "cpu", scaler))
    return result, stats.skipped_steps, scaler.get_scale()


def test_fp16_clips_and_skips_on_all_workers(lightning_pair):
    first, second = lightning_pair(in_fp16)
    assert first == second and 0 < first[1] < 6 and first[2] == 2.0 ** (18 - first[1])


def use_adamw(rank):
    fabric, net = launch(), network(rank)
    with pytest.raises(InputError, match="AdamW would step on each worker's own gradients"):
        fabric.setup(net, torch.optim.AdamW(net.parameters()))
    model, before = fabric.setup(net), [param.clone() for param in net.parameters()]
    fabric.backward(loss_of(model, next(iter(in_order()))))
    with pytest.raises(InputError, match="AdamW would step on each worker's own gradients"):
        torch.optim.AdamW(model.parameters()).step()
    assert all(map(torch.equal, before, net.parameters()))
    OPTIMIZERS["local"](model).step()  # thinwire's own need no setup


def test_an_ordinary_optimizer_is_refused_even_if_it_skips_setup(lightning_pair):
    lightning_pair(use_adamw)


def use_the_wrapper(rank):
    fabric, net = launch(), network(rank)
    model, wrapper = fabric.setup(net, lion := thinwire.Lion(net.parameters()))
    wrapper.batch_size = 7
    for batch in in_order():
        wrapper.zero_grad()
        with wrapper.overlap():
            fabric.backward(loss_of(model, batch))
        wrapper.step()
    return lion.batch_size, lion.steps, wrapper.stats == lion.stats, bits(net)[0]


def test_fabrics_wrapper_acts_on_the_optimizer_itself(lightning_pair):
    first, second = lightning_pair(use_the_wrapper)
    assert first == second and first[:3] == (7, 6, True)
