"""Trains a small convolutional network with a plain loop, on workers that vote.

    torchrun --nproc-per-node 2 examples/image_classifier.py

The images are generated, so nothing is downloaded: each class is stripes at its own angle, under noise.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import thinwire

CLASSES, SIDE = 4, 12


def stripes(count: int) -> TensorDataset:
    labels = torch.randint(CLASSES, (count,))
    angle, phase = labels.view(-1, 1, 1, 1) * math.pi / CLASSES, torch.rand(count, 1, 1, 1) * 2 * math.pi
    rows, columns = torch.arange(SIDE).view(-1, 1), torch.arange(SIDE)
    images = torch.sin(rows * angle.sin() + columns * angle.cos() + phase)
    return TensorDataset(images + 0.5 * torch.randn_like(images), labels)


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model.eval()
    return (model(images).argmax(1) == labels).float().mean().item()


def main() -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", default="runs/classifier", help="the folder for the trained weights")
    args = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("gloo")  # the votes are so small that Gloo also serves GPUs

    torch.manual_seed(0)
    train_set, test_set = stripes(1024), stripes(256)
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=16, sampler=sampler)

    layers = block(1, 8), block(8, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES)
    model = nn.Sequential(*layers).to(device)  # no DDP
    optimizer = thinwire.Muon(model, lr=1e-2, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()  # the vote
            scheduler.step()

        thinwire.sync_model(model, buffers_only=True)  # each worker has its own BatchNorm statistics
        if dist.get_rank() == 0:
            right = accuracy(model, *(tensor.to(device) for tensor in test_set.tensors))
            print(f"epoch {epoch}: accuracy {right:.3f}, {optimizer.stats.bytes_sent:,} bytes sent")

    if dist.get_rank() == 0:
        thinwire.export(args.out, model)
    dist.destroy_process_group()
    return model


if __name__ == "__main__":
    main()
