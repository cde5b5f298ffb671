"""Trains a small image classifier with Lightning's Trainer, and sends signs in place of gradients.

Two workers on this machine, which Lightning starts itself:

    python examples/lightning_trainer.py --accelerator cpu --devices 2

On each of two machines, with --node-rank 0 on the first and 1 on the second:

    torchrun --nnodes 2 --node-rank 0 --master-addr FIRST examples/lightning_trainer.py --nodes 2

Give --out an absolute path that both machines can write to. They need not share a disk.
Run it again with more --epochs, and it resumes.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import thinwire
from thinwire.lightning import ThinwireStrategy


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        features = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
        self.net = nn.Sequential(*features, nn.Linear(8 * 6 * 6, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return thinwire.Lion(self.parameters(), lr=self.hparams.lr)


def noisy_patterns(count: int, seed: int) -> TensorDataset:
    """Each class is a fixed 8 x 8 pattern under noise."""
    patterns = torch.randn(10, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, (count,), generator=generator)
    return TensorDataset(patterns[labels] + torch.randn(count, 1, 8, 8, generator=generator), labels)


def main() -> Classifier:
    parser = argparse.ArgumentParser()
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", type=int, default=1, help="workers on each machine")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    args = parser.parse_args()

    trainer = lightning.Trainer(
        strategy=ThinwireStrategy(),
        accelerator=args.accelerator,
        devices=args.devices,
        num_nodes=args.nodes,
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(args.out, save_last=True)],
        logger=False,
    )
    model, last = Classifier(), args.out / "last.ckpt"
    training = DataLoader(noisy_patterns(1024, seed=1), batch_size=32, shuffle=True)
    validation = DataLoader(noisy_patterns(256, seed=2), batch_size=128)
    trainer.fit(model, training, validation, ckpt_path=last if last.exists() else None)
    [scores] = trainer.validate(model, validation, verbose=False)
    trainer.print(f"accuracy {scores['accuracy']:.2f}")
    return model


if __name__ == "__main__":
    main()
