"""The vote inside `overlap()` against the same loop with no communication, on test hosts. Needs root.

The 10M GPT-2, batch 2 x 64 a host. Methods take turns in one run.

Expect little gain on few cores. The tied embedding's gradient is final only at the end of the backward pass,
and the hooks, the checks and the sockets compete with every host's backward pass.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import paired_ratio, print_table, small_gpt2

import thinwire
from thinwire._utils.hashing import hash_tensors

ALONE, PLAIN, OVERLAPPED = "no communication, FusedLion", "the vote", "the vote with overlap"


def build(method: str) -> tuple[torch.nn.Module, Callable[[], None]]:
    model = small_gpt2()
    if method == ALONE:
        optimizer = thinwire.FusedLion(model.parameters(), lr=1e-4)
    else:  # two optimizers in one group would check each other's turn at every step
        optimizer = thinwire.Lion(model.parameters(), lr=1e-4, group=dist.new_group())
    steps = iter(range(10**6))

    def step() -> None:
        torch.manual_seed(next(steps) * dist.get_world_size() + dist.get_rank())  # of dropout too
        tokens = torch.randint(8192, (2, 65))
        optimizer.zero_grad()
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        with optimizer.overlap() if method == OVERLAPPED else contextlib.nullcontext():
            loss.backward()
        optimizer.step()

    return model, step


def work(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    methods = {method: build(method) for method in (ALONE, PLAIN, OVERLAPPED)}
    seconds: dict[str, list[float]] = {method: [] for method in methods}
    for number in range(args.rounds + 1):
        for method in list(methods)[:: 1 if number % 2 else -1]:
            dist.barrier()
            began = time.perf_counter()
            for _ in range(args.steps):
                methods[method][1]()
            dist.barrier()
            if number:  # the first round warms up
                seconds[method].append((time.perf_counter() - began) / args.steps)
    if hash_tensors(methods[PLAIN][0].parameters()) != hash_tensors(methods[OVERLAPPED][0].parameters()):
        raise SystemExit("the weights differ with and without overlap")
    if dist.get_rank() == 0:
        print(f"\n{args.hosts} hosts, {args.rate}. The weights are identical with and without overlap.")
        rows = [
            (m, f"{statistics.median(s):.3f}", paired_ratio(s, seconds[ALONE])) for m, s in seconds.items()
        ]
        print_table(["method", "seconds a step", "time over no communication"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=4, help="of each method in a round")
    args = parser.parse_args()
    slowlink.run_script(args.hosts, args.rate, lambda: work(args))
