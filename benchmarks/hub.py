"""How well a witness uses its link as the hub of 16 members, and what that costs its processor. Needs root.

Each member is behind a router of its own, and votes with Lion on 10M parameters. Its gradients are fixed
noise, so it computes nothing between steps, and the hub's link is all that should hold it up.

The kernel's counters of the hub's interface are read 20 times a second, over whole steps. In each such
interval the link is as busy as its fuller direction, and the figure is the mean of that.
"""

import argparse
import itertools
import os
import time
from pathlib import Path
from typing import NamedTuple

import torch
from harness import slowlink
from harness.common import print_table
from harness.host_network import PORT, Place
from harness.host_workers import Log, elastic_group, on_hosts, preload, start_hub

import thinwire

INTERVAL, WARMUP = 0.05, 2


class Sample(NamedTuple):
    time: float
    received: int
    sent: int
    processor_seconds: float
    memory: int


def sample(process: int) -> Sample:
    [line] = [line for line in Path(f"/proc/{process}/net/dev").read_text().splitlines() if "eth0:" in line]
    counters = line.split(":")[1].split()
    status = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(status[11]) + int(status[12])) / os.sysconf("SC_CLK_TCK")
    memory = int(status[21]) * os.sysconf("SC_PAGE_SIZE")
    return Sample(time.monotonic(), int(counters[0]), int(counters[8]), seconds, memory)


def vote(log: Log, host: int, *, members: int, parameters: int) -> None:
    weights = torch.nn.Parameter(torch.zeros(parameters))
    weights.grad = torch.empty(parameters).uniform_(-1, 1, generator=torch.Generator().manual_seed(host))
    with elastic_group(host, members, heartbeat_timeout=30) as group:  # all of them share this machine
        optimizer = thinwire.Lion([weights], group=group)
        while True:
            optimizer.step()
            log(members=group.size)


def measure(args: argparse.Namespace, mbit: int) -> list[str]:
    home = Place("router", up=args.home_up, down=args.home_down)
    with on_hosts([home] * args.members + [Place("firewall", PORT, *[f"{mbit}mbit"] * 2)]) as controller:
        hub = start_hub(controller)
        options = {"members": args.members, "parameters": args.parameters}
        first, *_ = [controller.start(host, vote, **options) for host in range(args.members)]
        controller.wait_until(lambda: len(first.records) >= WARMUP, "the run to begin", 180)
        samples = [sample(hub.process.pid)]

        def is_over() -> bool:
            if time.monotonic() - samples[-1].time >= INTERVAL:
                samples.append(sample(hub.process.pid))
            return len(first.records) >= WARMUP + args.steps

        controller.wait_until(is_over, "the steps", 600)
        samples.append(sample(hub.process.pid))
        if any(record["members"] != args.members for record in first.records):
            raise SystemExit(f"the members changed\n{controller.report()}")
    begin, end = samples[0], samples[-1]
    seconds = end.time - begin.time
    capacity = mbit * 10**6 / 8 * seconds
    fuller = sum(max(b.received - a.received, b.sent - a.sent) for a, b in itertools.pairwise(samples))
    used = (fuller, end.received - begin.received, end.sent - begin.sent)
    return [
        f"{mbit} Mbit/s",
        f"{seconds / args.steps:.2f}",
        *(f"{amount / capacity:.0%}" for amount in used),
        f"{(end.processor_seconds - begin.processor_seconds) / seconds:.0%}",
        f"{max(each.memory for each in samples) / 2**20:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--members", type=int, default=16)
    parser.add_argument("--parameters", type=int, default=10**7)
    parser.add_argument("--hub-mbit", type=int, nargs="+", default=[100], help="in each direction")
    parser.add_argument("--home-up", default="40mbit")
    parser.add_argument("--home-down", default="200mbit")
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    slowlink.clean_up_on_sigterm()
    preload()
    rows = [measure(args, mbit) for mbit in args.hub_mbit]
    links = f"{args.home_up} up and {args.home_down} down"
    print(f"\n{args.members} members with {links}, {args.parameters:,} parameters, {args.steps} steps")
    use = ["link busy", "inwards used", "outwards used"]
    print_table(["hub's link", "s a step", *use, "of a core", "resident MiB"], rows)


if __name__ == "__main__":
    main()
