"""Step time and traffic of a 10M-parameter GPT-2 on rate-limited test hosts. Needs root.

Methods take turns in one run. Traffic is what the busiest host's interface sent, by the kernel's count.
That count includes headers and acknowledgements, but one header for each offloaded segment, where Ethernet
would add about 4% to every method. The hosts share the cores, so a step's compute is that of all of them.

With --against, the vote takes turns with that of another revision instead.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from harness import revisions, slowlink
from harness.common import paired_ratio, print_table, small_gpt2
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import thinwire

VOTE = "thinwire.Lion"
# Each method's steps in a round. The quick ones take more, since noise weighs more on them.
METHODS = {
    VOTE: 4,
    "no communication": 4,
    "DDP, PowerSGD rank 4": 4,
    "DDP, fp16 hook": 1,
    "DDP, fp32": 1,
}


def build(method: str, bucket_mb: float) -> tuple[Callable[[], None], int]:
    model = small_gpt2()
    # The peers get the fastest local Lion that we have, so that only the exchange differs.
    optimizer = (thinwire.Lion if method == VOTE else thinwire.FusedLion)(model.parameters(), lr=1e-4)
    if "DDP" in method:
        # PowerSGD needs one bucket on Gloo: its callbacks start collectives in no fixed order.
        cap = 1024 if "PowerSGD" in method else bucket_mb
        model = DistributedDataParallel(
            model, bucket_cap_mb=cap, gradient_as_bucket_view=True, init_sync=False
        )
    if "fp16" in method:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if "PowerSGD" in method:
        state = powerSGD_hook.PowerSGDState(
            None, 4, start_powerSGD_iter=2, batch_tensors_with_same_shape=True
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    generator = torch.Generator().manual_seed(dist.get_rank())

    def step() -> None:
        tokens = torch.randint(8192, (2, 65), generator=generator)
        optimizer.zero_grad()
        logits = model(tokens[:, :-1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

    return step, sum(param.numel() for param in model.parameters())


def seconds_a_step(step: Callable[[], None], count: int) -> float:
    """Every host begins and ends with a barrier, so this is the time of the slowest."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        step()
    dist.barrier()
    return (time.perf_counter() - began) / count


def vote_timer(side: int) -> revisions.Timers:
    os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + side)
    dist.init_process_group("gloo")
    step, _ = build(VOTE, bucket_mb=0)
    return {VOTE: lambda: seconds_a_step(step, METHODS[VOTE])}


def compare(args: argparse.Namespace) -> None:
    rows = revisions.interleave(Path(args.against), vote_timer, args.rounds)
    if os.environ["RANK"] == "0":
        print(f"\n{args.hosts} hosts, {args.rate}")
        print_table(revisions.HEADER, rows)


def work(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    methods = {VOTE: METHODS[VOTE]} if args.vote_only else METHODS
    steps = {}
    for method in methods:
        steps[method], parameters = build(method, args.bucket_mb)
        for _ in range(4 if "PowerSGD" in method else 2):
            steps[method]()
    seconds: dict[str, list[float]] = {method: [] for method in methods}
    sent = dict.fromkeys(methods, 0)
    for number in range(args.rounds):
        for method in list(methods)[:: 1 if number % 2 else -1]:
            dist.barrier()
            before = slowlink.own_sent_bytes()
            seconds[method].append(seconds_a_step(steps[method], methods[method]))
            sent[method] += slowlink.own_sent_bytes() - before
    busiest = torch.tensor(list(sent.values()))
    dist.all_reduce(busiest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"\n{args.hosts} hosts, {args.rate}, {parameters:,} parameters, batch 2 x 64 a host")
        rows = [
            (
                method,
                f"{8 * total / parameters / args.rounds / methods[method]:.3f}",
                f"{statistics.median(seconds[method]):.3f}",
                paired_ratio(seconds[method], seconds[VOTE]),
            )
            for method, total in zip(methods, busiest.tolist(), strict=True)
        ]
        print_table(["method", "bits a parameter a step", "seconds a step", "time over the vote's"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--bucket-mb", type=float, default=25, help="of DDP")
    parser.add_argument("--vote-only", action="store_true")
    revisions.add_against(parser)
    args = parser.parse_args()
    if args.against is None:
        slowlink.run_script(args.hosts, args.rate, lambda: work(args))
    else:
        with revisions.checkout(args.against) as other:
            sys.argv += ["--against", str(other)]  # so the hosts build nothing
            slowlink.run_script(args.hosts, args.rate, lambda: compare(args))
