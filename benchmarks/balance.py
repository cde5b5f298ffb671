"""Samples a second of four unequal workers that vote, with and without `balance=True`. Needs the extra `hf`.

Each worker is a process with an AsyncTrainer, in a fixed group on loopback. Its model has 16 parameters and
sleeps through each pass, so that all fit on few cores. The first steps, which find the speeds, are left out.
"""

import argparse
import multiprocessing
import os
import socket
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from harness.common import print_table
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from thinwire.hf import AsyncTrainer

SPEEDS = {
    "1, 1, 1, 1": (1, 1, 1, 1),
    "1, 1, 1, 1/3": (1, 1, 1, 1 / 3),
    "1, 1/2, 1/4, 1/8": (1, 0.5, 0.25, 0.125),
}
WORKERS, UNTIMED_STEPS = 4, 5


class Sleeper(torch.nn.Module):
    """Counts the samples that it has seen."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.weight, self.seconds, self.samples = torch.nn.Parameter(torch.ones(16)), seconds, 0

    def forward(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(self.seconds)
        self.samples += len(values)
        return {"loss": (values @ self.weight).square().mean()}


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def on_step_end(self, *_: Any, model: Sleeper, **__: Any) -> None:
        self.marks.append((time.perf_counter(), model.samples))


def train(rank: int, port: int, speed: float, balance: bool, args: argparse.Namespace) -> tuple[float, int]:
    """Returns the seconds and this worker's samples in the timed steps."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": WORKERS, "LOCAL_WORLD_SIZE": WORKERS}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in (place | address).items()})
    steps, stopwatch = UNTIMED_STEPS + args.steps, Stopwatch()
    rows = [{"values": values} for values in torch.randn(steps * WORKERS * args.accumulation, 16)]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": args.accumulation}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    config = TrainingArguments(
        args.folder, max_steps=steps, use_cpu=True, dataloader_pin_memory=False, **sizes, **quiet
    )
    model = Sleeper(args.pass_seconds / speed)
    trainer = AsyncTrainer(model, config, train_dataset=rows, callbacks=[stopwatch], balance=balance)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    torch.distributed.destroy_process_group()
    (began, before), (ended, after) = stopwatch.marks[UNTIMED_STEPS - 1], stopwatch.marks[-1]
    return ended - began, after - before


def measure(speeds: tuple[float, ...], balance: bool, args: argparse.Namespace) -> tuple[float, str]:
    """Returns the samples a second, and each worker's passes in a step."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as pool:
        runs = [pool.submit(train, rank, port, speed, balance, args) for rank, speed in enumerate(speeds)]
        seconds, samples = zip(*(run.result() for run in runs), strict=True)
    return sum(samples) / max(seconds), ", ".join(f"{own / args.steps:.3g}" for own in samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10, help="that are timed")
    parser.add_argument("--accumulation", type=int, default=8)
    parser.add_argument("--pass-seconds", type=float, default=0.02, help="of the fastest worker")
    args, rows = parser.parse_args(), []
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for name, speeds in SPEEDS.items():
        with tempfile.TemporaryDirectory() as args.folder:
            (plain, _), (balanced, passes) = (measure(speeds, balance, args) for balance in (False, True))
        share = balanced / (sum(speeds) / args.pass_seconds)
        rows.append(
            [name, f"{plain:.0f}", f"{balanced:.0f}", f"{balanced / plain:.2f}", f"{share:.0%}", passes]
        )
    print_table(["speeds", "samples a second", "balanced", "gain", "of the summed speeds", "passes"], rows)


if __name__ == "__main__":
    main()
