"""How an optimizer's costs grow with parameters, tensors and hosts. Needs root.

Hosts share this machine's cores, so times are the processor's, for the worst host, and links have no limit.
Gradients are noise. Memory is the rise in the resident peak over the steps, less the optimizer's state.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import status_bytes

import thinwire
from thinwire.comm import resolve_group

CASES = [  # parameters, tensors, hosts
    (10_000_000, 100, 4),
    (100_000_000, 100, 4),
    (10_000_000, 500, 4),
    (10_000_000, 5000, 4),
    (10_000_000, 100, 16),
]


def processor_ms(action: Callable[[], object]) -> float:
    began = time.process_time()
    action()
    return 1000 * (time.process_time() - began)


def work(args: argparse.Namespace) -> None:
    parameters, tensors, hosts = CASES[args.case]
    group = thinwire.ElasticGroup.from_env(heartbeat_timeout=60) if args.elastic else None
    if group is None:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.rand(parameters // tensors) for _ in range(tensors))
    torch.manual_seed(1 + int(os.environ["RANK"]))
    for param in model:
        param.grad = torch.rand_like(param).sub_(0.5)
    optimizer = thinwire.Lion(model.parameters(), group=group)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    first, *steps = (processor_ms(optimizer.step) for _ in range(12))
    memory = (status_bytes("VmHWM") - before - 4 * parameters) / 1e6
    saving = processor_ms(lambda: thinwire.save(args.folder, model, optimizer))
    loading = processor_ms(lambda: thinwire.load(args.folder, model, optimizer))
    members = resolve_group(group)
    reports = members.share("figures", [first, statistics.median(steps), saving, loading, memory])
    if members.rank == 0:
        figures = (f"{max(column):,.0f}" for column in zip(*reports, strict=True))
        print(f"| {parameters // 10**6}M | {tensors:,} | {hosts} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elastic", action="store_true")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    parser.add_argument("--case", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case is not None:
        work(args)
        sys.exit()
    print("| parameters | tensors | hosts | first step, ms | step, ms | save, ms | load, ms | extra MB |")
    for case in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *sys.argv, "--case", str(case), "--folder", folder]
            if any(slowlink.run_hosts(CASES[case][2], "none", command)["exit"]):
                sys.exit(1)
