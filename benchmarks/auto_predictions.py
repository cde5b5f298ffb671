"""The cost model's predictions against real steps on test hosts. Needs root.

A prediction uses only what a search measures before any dry run. Bytes are the busiest interface's.

Two errors at 20 Mbit/s are expected. A pair's whole vote fits in the rate limiter's burst, and so is faster
than the link. In a dense round of 8 hosts, 7 send to each at once, and extra bytes point to lost packets.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import print_table

import thinwire
from thinwire.auto.batches import Batches
from thinwire.auto.cost.cluster import measure_cluster
from thinwire.auto.cost.model import predict
from thinwire.auto.search.candidates import SearchSpace
from thinwire.auto.search.profile import profile
from thinwire.auto.task import Task
from thinwire.comm import resolve_group
from thinwire.train.gpt import ByteGPT

INTERVAL, CONTEXT = 5, 64
METHODS = {
    "DDP": [],
    "zero1": ["zero1"],
    "fsdp": ["fsdp"],
    "vote": ["vote"],
    "local SGD": [("local_sgd", {"sync_interval": INTERVAL})],
}


def loss_func(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def stepper(
    model: torch.nn.Module, batch: torch.Tensor, methods: list[Any]
) -> tuple[Callable[[], None], Any]:
    _, result, strategy = thinwire.auto_accelerate(model, torch.optim.AdamW, load_strategy=methods)

    def step() -> None:
        result.optim.zero_grad()
        loss_func(batch, result.model(batch)).backward()
        result.optim.step()

    return step, strategy


def measure(step: Callable[[], None], steps: int) -> list[float]:
    dist.barrier()
    began, before = time.perf_counter(), slowlink.own_sent_bytes()
    for _ in range(steps):
        step()
    dist.barrier()
    totals = torch.tensor(
        [time.perf_counter() - began, slowlink.own_sent_bytes() - before], dtype=torch.float64
    )
    dist.all_reduce(totals, dist.ReduceOp.MAX)
    return (totals / steps).tolist()


def work(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    world, cpu, rows = resolve_group(None), torch.device("cpu"), []
    batch = torch.randint(256, (args.batch, CONTEXT), generator=torch.Generator().manual_seed(world.rank))

    def build() -> torch.nn.Module:
        torch.manual_seed(0)
        return ByteGPT(layers=5, width=args.width, heads=4, context=CONTEXT)

    steppers = {name: stepper(build(), batch, methods) for name, methods in METHODS.items()}
    for step, _ in steppers.values():
        measure(step, INTERVAL)
    task = Task(cpu, Batches(sample_batch=batch), torch.optim.AdamW, loss_func=loss_func)
    for rate in args.rates:
        slowlink.set_own_rate(rate)
        cluster = measure_cluster(world, cpu, None, 15.0)
        workload = profile(
            build(), task, world, SearchSpace({}, {}, ["module_replace", "amp_native"]), 2.0
        ).workload
        if args.verbose and world.rank == 0:
            print(repr(cluster), workload)
        for name, (step, strategy) in steppers.items():
            cost, unit = predict(strategy, workload, cluster), INTERVAL if "local_sgd" in strategy else 1
            seconds, sent = measure(step, unit * max(1, round(args.seconds / cost.seconds / unit)))
            errors = f"{cost.seconds / seconds - 1:+.0%}", f"{cost.sent_bytes / sent - 1:+.1%}"
            rows.append((world.size, rate, name, f"{cost.seconds:.3f}", f"{seconds:.3f}", *errors))
    if world.rank == 0:
        print_table(
            ["hosts", "link", "method", "predicted, s", "measured, s", "error", "error in bytes"], rows
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rates", nargs="+", default=["1gbit", "100mbit", "20mbit"])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--batch", type=int, default=4, help="a host's sequences")
    parser.add_argument("--seconds", type=float, default=2.0, help="to measure each cell over")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    slowlink.run_script(args.hosts, "10gbit", lambda: work(args))
