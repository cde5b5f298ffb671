"""A small LightningModule, and the same training as a plain loop, which is the tests' oracle."""

import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import thinwire
from tests.support.ranks import noise, raw_bytes
from thinwire.lightning import ThinwireStrategy

OPTIMIZERS = {
    "lion": lambda net: thinwire.Lion(net.parameters(), lr=1e-2),
    "muon": lambda net: thinwire.Muon(net, lr=1e-2),
    "local": lambda net: thinwire.LocalSGD(torch.optim.AdamW(net.parameters(), lr=1e-2), sync_interval=5),
    "streaming": lambda net: thinwire.StreamingMuon(net, lr=1e-2, bits=2),
}
METHODS = ["lion", pytest.param("muon", marks=pytest.mark.exhaustive), "local", "streaming"]
ROWS, BATCH = 48, 4  # 6 batches an epoch on each of two workers


def network(seed, width=16, dropout=0.0):
    torch.manual_seed(seed)
    layers = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Linear(width, width)
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 1))


def dataset():
    inputs = noise(ROWS, 8, seed=1)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def loader(**options):
    return DataLoader(dataset(), BATCH, **options)


def loss_of(net, batch):
    return nn.functional.mse_loss(net(batch[0]), batch[1])


def bits(model):
    """Of the tensors themselves, where a state dict might have the common weights."""
    return [raw_bytes(tensor) for tensor in (*model.parameters(), *model.buffers())]


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


class Module(lightning.LightningModule):
    """Each worker begins with other weights, and has its own random numbers."""

    def __init__(self, method="lion", width=16, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.validated = (
            network(dist.get_rank() if dist.is_initialized() else 0, width, dropout),
            [],
        )

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss := loss_of(self.net, batch), sync_dist=True)
        self.log("own_loss", loss)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.validated.append(bits(self))

    def configure_optimizers(self):
        optimizer = OPTIMIZERS[self.hparams.method](self)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": schedule(optimizer), "interval": "step"},
        }


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    settings = {"strategy": ThinwireStrategy(), "accelerator": "cpu", "devices": 2, "max_epochs": 2, **quiet}
    saves = any(
        isinstance(each, lightning.pytorch.callbacks.Checkpoint) for each in options.get("callbacks", ())
    )
    return lightning.Trainer(**settings | {"enable_checkpointing": saves} | options)


def plain_loop(method, *, passes=1, clip=None, dtype=None, scaler=None):
    """Returns the bits of the model after two epochs, and the optimizer."""
    net = network(0)
    optimizer, scaler = OPTIMIZERS[method](net), scaler or torch.amp.GradScaler("cpu", enabled=False)
    scheduler, data = schedule(optimizer), dataset()
    for count, batch in enumerate(2 * list(loader(sampler=DistributedSampler(data, shuffle=False))), 1):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_of(net, batch)
        scaler.scale(loss / passes).backward()
        if count % passes == 0:
            scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(net.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
    optimizer.sync()
    thinwire.sync_model(net, buffers_only=True)
    return bits(net), optimizer


def in_order():
    return loader(sampler=DistributedSampler(dataset(), shuffle=False))
