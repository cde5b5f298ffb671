"""Validation loss of FusedLion with 8-bit momentum against fp32 momentum, on the bytes of a text file.

The two runs of a pair have the same initial weights, batches and settings. The file's last tenth is held out.
"""

import argparse
import math
import statistics
from pathlib import Path

import torch
from harness.common import print_table
from torch import Tensor
from torch.nn.functional import cross_entropy

import thinwire
from thinwire.train.gpt import ByteGPT


def loss_on(model: ByteGPT, rows: Tensor) -> Tensor:
    return cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def validation_loss(args: argparse.Namespace, text: Tensor, beta2: float, bits: int, seed: int) -> float:
    split = len(text) * 9 // 10
    windows = text[:split].unfold(0, args.context + 1, 1)
    held_out = text[split:].unfold(0, args.context + 1, args.context)
    torch.manual_seed(seed)
    model = ByteGPT(args.layers, args.width, 4, args.context).to(args.device)
    optimizer = thinwire.FusedLion(model.parameters(), args.lr, (0.9, beta2), 0.1, momentum_bits=bits)
    for step, batch in enumerate(torch.randint(len(windows), (args.steps, args.batch_size))):
        warmup, cosine = min(1, 20 * (step + 1) / args.steps), (1 + math.cos(math.pi * step / args.steps)) / 2
        optimizer.param_groups[0]["lr"] = args.lr * warmup * cosine
        loss_on(model, windows[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = sum(loss_on(model, rows).item() * len(rows) for rows in held_out.split(64)) / len(held_out)
    print(f"beta2 {beta2}, {bits} bits, seed {seed}: {loss:.4f}", flush=True)
    return loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--beta2", nargs="+", type=float, default=[0.99, 0.999])
    sizes = {"steps": 1000, "seeds": 3, "layers": 2, "width": 64, "context": 48, "batch-size": 16}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    text = torch.tensor(list(args.data.read_bytes()), device=args.device)
    rows = []
    for beta2 in args.beta2:
        wide, narrow = (
            [validation_loss(args, text, beta2, bits, seed) for seed in range(args.seeds)] for bits in (32, 8)
        )
        means = statistics.mean(wide), statistics.mean(narrow)
        each = ", ".join(f"{ours / theirs - 1:+.2%}" for ours, theirs in zip(narrow, wide, strict=True))
        rows.append((beta2, *(f"{mean:.4f}" for mean in means), f"{means[1] / means[0] - 1:+.2%}", each))
    print_table(["beta2", "fp32 momentum", "8-bit momentum", "change", "each seed"], rows)
