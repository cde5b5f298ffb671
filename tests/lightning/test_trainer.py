"""Lightning's Trainer on two workers gives the bits of a plain loop."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import MixedPrecision

import thinwire
from tests.lightning.modules import METHODS, Module, bits, in_order, loader, loss_of, plain_loop, trainer

pytestmark = pytest.mark.slow


def validate_in_mid_epoch(rank, method):
    model = Module(method)
    wrapper = torch.compile(model, backend="eager")  # never called, but now the outermost module
    trainer(val_check_interval=4, accumulate_grad_batches=2, gradient_clip_val=0.5).fit(
        wrapper._orig_mod, in_order(), loader()
    )
    return bits(model), plain_loop(method, passes=2, clip=0.5)[0], model.validated


@pytest.mark.parametrize("method", METHODS)
def test_accumulation_clipping_a_scheduler_and_validation(lightning_pair, method):
    (first, expected, validated), (second, _, others_validated) = lightning_pair(
        validate_in_mid_epoch, method
    )
    assert first == second == expected
    assert len(validated) == 2
    assert (validated == others_validated) == (method != "local")  # which validates within a round


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=2.0**17)  # the first steps overflow


def in_low_precision(rank, method, dtype):
    model, own = Module(method), scaler() if dtype == torch.float16 else None
    precision = {"plugins": MixedPrecision("16-mixed", "cpu", own)} if own else {"precision": "bf16-mixed"}
    trainer(gradient_clip_val=0.5, **precision).fit(model, in_order())
    expected, _ = plain_loop(method, clip=0.5, dtype=dtype, scaler=own and scaler())
    return bits(model), expected, own and own.get_scale()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["lion", "streaming"])
def test_mixed_precision_with_clipping(lightning_pair, method, dtype):
    (first, expected, scale), (second, _, _) = lightning_pair(in_low_precision, method, dtype)
    assert first == second == expected
    assert scale is None or 2**8 < scale < 2**17


class Manual(Module):
    def __init__(self, method):
        super().__init__(method)
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = loss_of(self.net, batch)
        with torch.autocast("cpu", enabled=False):  # which Lightning leaves on for all of this method
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5)
            optimizer.step()
        self.lr_schedulers().step()
        self.sent = optimizer.stats.bytes_sent, optimizer.optimizer.stats.bytes_sent


def optimize_manually(rank, method):
    trainer(precision="bf16-mixed").fit(model := Manual(method), in_order())
    return bits(model), plain_loop(method, clip=0.5, dtype=torch.bfloat16)[0], model.sent


@pytest.mark.parametrize("method", ["muon", "local"])
def test_manual_optimization(lightning_pair, method):
    (first, expected, (by_wrapper, sent)), (second, _, _) = lightning_pair(optimize_manually, method)
    assert first == second == expected
    assert by_wrapper == sent > 0


class UnderAutocast(Manual):
    """As most users write it, with the step inside the autocast that Lightning has entered."""

    def training_step(self, batch):
        (optimizer := self.optimizers()).zero_grad()
        self.manual_backward(loss_of(self.net, batch))
        optimizer.step()


def step_under_autocast(rank, method):
    trainer(precision="bf16-mixed", max_epochs=1).fit(model := UnderAutocast(method), in_order())
    return bits(model)


@pytest.mark.parametrize("method", ["muon", "streaming"])
def test_a_step_inside_autocast_keeps_the_replicas_equal(lightning_pair, method):
    first, second = lightning_pair(step_under_autocast, method)
    assert first == second


def bytes_written():
    """By this process, to any socket or file."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


class Measured(Module):
    def on_train_epoch_start(self):
        self.before = bytes_written()

    def on_train_epoch_end(self):
        self.bits_a_step = 8 * (bytes_written() - self.before) / 6 / sum(p.numel() for p in self.parameters())


def measure_traffic(rank):
    trainer().fit(ours := Measured(width=256), in_order())
    ddp = Measured(width=256)
    ddp.configure_optimizers = lambda: torch.optim.SGD(ddp.parameters(), lr=1e-3)
    trainer(strategy="ddp").fit(ddp, in_order())
    return ours.bits_a_step, ddp.bits_a_step


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel does not count a process's bytes")
def test_no_gradient_crosses_the_network(lightning_pair):
    for ours, ddps in lightning_pair(measure_traffic):
        assert 0.5 < ours < 2 and ddps > 30


def stop_early(rank):
    model = Module("streaming")
    model.configure_optimizers = lambda: thinwire.StreamingMuon(model, lr=1e-2)  # bits="auto"
    run = trainer(max_epochs=9, callbacks=[EarlyStopping("val_loss", min_delta=100, patience=2)])
    run.fit(model, loader(), loader())
    return run.current_epoch, run.callback_metrics["val_loss"].item(), model.validated, bits(model)


def test_early_stopping_leaves_one_model(lightning_pair):
    first, second = lightning_pair(stop_early)
    assert first == second and first[0] == 3


def decay_on_own_loss(rank):
    model = Module()
    optimizer = thinwire.Lion(model.parameters())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    model.configure_optimizers = lambda: {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "score"}
    model.on_train_epoch_end = lambda: model.log("score", 0.1 ** (rank * model.current_epoch))
    with pytest.raises(thinwire.errors.MismatchError, match="lr"):
        trainer(max_epochs=3).fit(model, loader())
    dist.barrier()


def test_rates_that_part_are_an_error(lightning_pair):
    lightning_pair(decay_on_own_loss)


def test_importing_thinwire_does_not_import_lightning():
    code = "import sys, thinwire; sys.exit(any(name.startswith('lightning') for name in sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True)
