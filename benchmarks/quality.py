"""Validation loss of the vote against Lion on averaged gradients, through `thinwire train`.

Every method sees the same tokens from the same initial weights. Each tries the same learning rates
on one seed, and then runs its best on three others.

The model is a byte-level GPT of 2 layers, width 64 and context 48. Four workers take 8 sequences a step each.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.common import print_table

TUNING_SEED, SEEDS = 0, (1, 2, 3)
MODEL = ["--layers", "2", "--width", "64", "--context", "48", "--batch-size", "8", "--workers", "4"]


def validation_loss(args: argparse.Namespace, optimizer: str, lr: float, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        options = {"optimizer": optimizer, "lr": lr, "seed": seed, "out": out}
        options.update(dict.fromkeys(("steps", "eval-every", "save-every"), args.steps))
        flags = [f"--{name}={value}" for name, value in options.items()]
        data = ["--data", *args.data] if args.data else []
        command = [sys.executable, "-m", "thinwire", "train", *MODEL, *flags, *data]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        summary = json.loads(Path(out, "summary.json").read_text())
    if not summary["replicas_identical"]:
        sys.exit(f"the replicas of {optimizer} differ")
    print(f"{optimizer}, lr {lr}, seed {seed}: {summary['val_loss']:.4f}", flush=True)
    return summary["val_loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--optimizers", nargs="+", default=["lion", "vote"], help="the first is the baseline")
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 2e-3, 4e-3])
    args = parser.parse_args()
    rows, means = [], []
    for optimizer in args.optimizers:
        _, lr = min((validation_loss(args, optimizer, lr, TUNING_SEED), lr) for lr in args.rates)
        losses = [validation_loss(args, optimizer, lr, seed) for seed in SEEDS]
        means.append(statistics.mean(losses))
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        rows.append((optimizer, lr, each, f"{means[-1]:.3f}", f"{means[-1] / means[0] - 1:+.2%}"))
    print_table(["optimizer", "lr", "each seed", "mean", f"against {args.optimizers[0]}"], rows)
