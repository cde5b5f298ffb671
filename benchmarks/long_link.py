"""What delay costs a step in a fixed and in an elastic group, on test hosts. Needs root.

Round trips are counted by the clock: a step of so few parameters that it only waits, over the time of one
round trip. The 10M parameters show what bytes and TCP add, under each of TCP's settings. Gradients are noise,
and a sleep stands in for the second of compute before each step, during which TCP may shrink its window.

The settings are the hosts' defaults. An elastic group asks for BBR by itself, which "reno-only" denies it, as
a machine without BBR would. "tuned" is Reno without slow start after idle. A test host can only have a
default that is in its machine's net.ipv4.tcp_allowed_congestion_control. The table says where one is not.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import print_table
from harness.host_network import open_places
from harness.host_workers import Log, elastic_group, on_hosts, preload

import thinwire
from thinwire._utils import system

METHODS = ["the vote", "the vote, rounds=1", "LocalSGD, a sync", "all-reduce, fp32"]
SIDES = ["fixed", "elastic"]
TCP_SETTINGS = {
    **{name: {"tcp_congestion_control": name} for name in ("cubic", "reno", "bbr")},
    "reno-only": {"tcp_congestion_control": "reno"},
    "tuned": {"tcp_congestion_control": "reno", "tcp_slow_start_after_idle": "0"},
}
WARMUP, STEPS = 6, 5  # BBR takes that many steps to find the rate


def seconds_of(method: str, parameters: int, pause: float, group: thinwire.ElasticGroup | None) -> float:
    param = torch.nn.Parameter(torch.zeros(parameters))
    param.grad = torch.randn(parameters)
    if "all-reduce" in method:
        step = lambda: dist.all_reduce(param.grad)  # noqa: E731
    elif "LocalSGD" in method:
        step = thinwire.LocalSGD(torch.optim.SGD([param]), sync_interval=1, compress="int4", group=group).step
    else:
        step = thinwire.Lion([param], rounds=1 if "rounds=1" in method else 2, group=group).step
    seconds = []
    for number in range(WARMUP + STEPS):
        time.sleep(pause * (number >= WARMUP - 1))
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[WARMUP:])


def work(
    log: Log, host: int, *, methods: Sequence[str], parameters: int, pause: float, tcp: str | None
) -> None:
    try:
        for name, value in (TCP_SETTINGS[tcp] if tcp else {}).items():  # of this host alone
            Path("/proc/sys/net/ipv4", name).write_text(value)
    except (PermissionError, FileNotFoundError):
        return
    if tcp == "reno-only":
        system._ALGORITHM = b"unknown"
    dist.init_process_group("gloo")
    for method in methods:
        for side in SIDES[: 1 if "all-reduce" in method else 2]:
            hosts = int(os.environ["WORLD_SIZE"])
            with elastic_group(host, hosts) if side == "elastic" else contextlib.nullcontext() as group:
                log(method=method, side=side, seconds=seconds_of(method, parameters, pause, group))
            dist.barrier()  # the next group has the same ports
    dist.destroy_process_group()


def measure(args: argparse.Namespace, **options: object) -> dict[tuple[str, str], float]:
    with on_hosts(open_places(args.hosts, args.rate, args.delay_ms)) as controller:
        workers = [controller.start(host, work, **options) for host in range(args.hosts)]
        controller.finish(workers)
        return {
            (turn[0]["method"], turn[0]["side"]): statistics.mean(record["seconds"] for record in turn)
            for turn in zip(*(worker.records for worker in workers), strict=True)
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--tcp", nargs="*", choices=TCP_SETTINGS, default=list(TCP_SETTINGS))
    parser.add_argument("--one-round", action="store_true", help="also time 10M parameters with rounds=1")
    args = parser.parse_args()
    slowlink.clean_up_on_sigterm()
    preload()
    print(f"{args.hosts} hosts, {args.rate}, {args.delay_ms:g} ms each way\n")
    seconds = measure(args, methods=METHODS, parameters=1000, pause=0, tcp=None)
    trips = {case: f"{value / (args.delay_ms / 500):.1f}" for case, value in seconds.items()}
    rows = [[method, *(trips.get((method, side), "") for side in SIDES)] for method in METHODS]
    print_table(["exchange", *(f"{side}, round trips" for side in SIDES)], rows)
    rows, methods = [], METHODS[: 1 + args.one_round]
    for name in args.tcp:
        seconds = measure(args, methods=methods, parameters=10**7, pause=1, tcp=name)
        for method in methods:
            cells = (f"{1000 * seconds[method, side]:.0f}" if seconds else "not allowed" for side in SIDES)
            rows.append([name, method, *cells])
    print()
    print_table(["TCP", "10M parameters", *(f"{side}, ms" for side in SIDES)], rows)


if __name__ == "__main__":
    main()
