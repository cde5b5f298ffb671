"""Trains a small network with Lightning Fabric, while the workers exchange in the background.

Two workers on this machine, which Fabric starts itself:

    python examples/lightning_fabric.py --accelerator cpu --devices 2

On each of two machines, with --node-rank 0 on the first and 1 on the second:

    torchrun --nnodes 2 --node-rank 0 --master-addr FIRST examples/lightning_fabric.py --nodes 2

Run it again with more --steps, and it resumes.
"""

import argparse
from pathlib import Path

import lightning
import torch
from torch import Tensor, nn

import thinwire
from thinwire.lightning import ThinwireFabricStrategy


def loss_on_new_batch(model: nn.Module, size: int, device: torch.device) -> Tensor:
    inputs = torch.randn(size, 4, device=device)
    return nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))


def main() -> nn.Module:
    parser = argparse.ArgumentParser()
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", type=int, default=1, help="workers on each machine")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/fabric/last.ckpt"))
    args = parser.parse_args()

    fabric = lightning.Fabric(
        strategy=ThinwireFabricStrategy(),
        accelerator=args.accelerator,
        devices=args.devices,
        num_nodes=args.nodes,
    )
    fabric.launch()
    torch.manual_seed(fabric.global_rank)  # for its own batches: setup() gives all the first one's weights

    model = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    model, optimizer = fabric.setup(model, thinwire.StreamingMuon(model, lr=1e-2, bits=1))
    state = {"model": model, "optimizer": optimizer}
    if args.checkpoint.exists():
        fabric.load(args.checkpoint, state)

    while optimizer.steps < args.steps:
        optimizer.zero_grad()
        fabric.backward(loss_on_new_batch(model, 64, fabric.device))
        optimizer.step()
        if optimizer.every(50):
            fabric.save(args.checkpoint, state)
    optimizer.sync()  # all workers now hold the same weights
    fabric.save(args.checkpoint, state)

    with torch.no_grad():
        loss = fabric.all_reduce(loss_on_new_batch(model.eval(), 1024, fabric.device))
    fabric.print(
        f"loss {loss:.3f} after {optimizer.steps} steps, with {optimizer.stats.bytes_sent:,} bytes sent"
    )
    return model


if __name__ == "__main__":
    main()
