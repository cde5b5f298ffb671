"""What an ElasticGroup costs over a fixed Gloo group while nothing fails. Needs root.

On test hosts, one 10M-parameter GPT-2 has an optimizer on each group. The same processes take a step
with each in turn, in alternating order, and the ratios are medians of those pairs with a 95% interval.

Bytes are what the interfaces of all hosts sent, by the kernel's count. Heartbeats go on during the fixed
group's steps too, so a firewall counter on the control port takes them off that side. Their thread's
processor time cannot be taken off in that way, and is shown apart.
"""

import argparse
import json
import os
import statistics
import subprocess
import threading
import time

import slowlink
import torch
import torch.distributed as dist
from common import paired_ratio, print_table, small_gpt2
from host_workers import PORT, Log, Record, elastic_group, on_hosts, preload

import thinwire

SIDES = ("elastic", "fixed")
ETHERNET_HEADER = 14  # which the interface counts, and the firewall does not
COUNT_CONTROL = f"""
table ip traffic {{
    counter control {{}}
    chain output {{
        type filter hook output priority 0;
        tcp sport {PORT} counter name control return
        tcp dport {PORT} counter name control
    }}
}}
"""


def control_bytes() -> int:
    """From inside a host: what it has sent on the control channel, acknowledgements included."""
    listing = subprocess.run(["nft", "-j", "list", "counters"], check=True, capture_output=True).stdout
    [counter] = [item["counter"] for item in json.loads(listing)["nftables"] if "counter" in item]
    return counter["bytes"] + ETHERNET_HEADER * counter["packets"]


def control_seconds() -> float:
    [thread] = [thread for thread in threading.enumerate() if thread.name == "thinwire-control"]
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def work(log: Log, host: int, *, pairs: int) -> None:
    dist.init_process_group("gloo")
    model, generator = small_gpt2(), torch.Generator().manual_seed(host)
    with elastic_group(host, int(os.environ["WORLD_SIZE"])) as group:
        optimizers = {
            "elastic": thinwire.Lion(model.parameters(), lr=1e-4, group=group),
            "fixed": thinwire.Lion(model.parameters(), lr=1e-4),
        }

        def step(side: str) -> None:
            tokens = torch.randint(8192, (2, 65), generator=generator)
            optimizers[side].zero_grad()
            logits = model(tokens[:, :-1]).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
            optimizers[side].step()

        for side in SIDES * 2:
            step(side)
        for number in range(pairs):
            for side in SIDES[:: 1 if number % 2 else -1]:
                control, sent = control_bytes(), slowlink.own_sent_bytes()
                dist.barrier()
                began, busy = time.perf_counter(), control_seconds()
                step(side)
                dist.barrier()
                seconds, busy = time.perf_counter() - began, control_seconds() - busy
                control, sent = control_bytes() - control, slowlink.own_sent_bytes() - sent
                sent -= control if side == "fixed" else 0
                log(side=side, seconds=seconds, sent=sent, control=control, busy=busy)
        if group.take_events():
            raise RuntimeError("the members changed, so this was no calm run")
        dist.barrier()
    dist.destroy_process_group()


def measure(hosts: int, rate: str, pairs: int) -> list[str]:
    with on_hosts(hosts, rate) as controller:
        for space in controller.network.hosts:
            slowlink.nft(space, COUNT_CONTROL)
        workers = [controller.start(host, work, pairs=pairs) for host in range(hosts)]

        def is_over() -> bool:
            codes = [worker.process.exitcode for worker in workers]
            return any(codes) or None not in codes

        while not is_over():
            time.sleep(0.5)
        if any(worker.process.exitcode for worker in workers):
            raise SystemExit(controller.report())
        turns: list[tuple[Record, ...]] = list(zip(*(worker.records for worker in workers), strict=True))

    def means(side: str, field: str) -> list[float]:
        """Over the hosts, for each step."""
        return [statistics.mean(r[field] for r in turn) for turn in turns if turn[0]["side"] == side]

    seconds, sent = ([means(side, field) for side in SIDES] for field in ("seconds", "sent"))
    return [
        rate,
        *(f"{statistics.median(values):.3f}" for values in seconds),
        paired_ratio(*seconds, digits=3),
        *(f"{statistics.mean(values):,.0f}" for values in sent),
        paired_ratio(*sent, digits=4),
        f"{sum(means('elastic', 'control')) / sum(seconds[0]):,.0f}",
        f"{sum(means('elastic', 'busy')) / sum(seconds[0]):.2%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rates", nargs="+", default=["100mbit", "none"])
    parser.add_argument("--pairs", type=int, default=40)
    args = parser.parse_args()
    slowlink.clean_up_on_sigterm()
    preload("transformers.models.gpt2.modeling_gpt2")
    rows = [measure(args.hosts, rate, args.pairs) for rate in args.rates]
    print(f"\n{args.hosts} hosts, 10M parameters, batch 2 x 64 a host, {args.pairs} pairs of steps")
    times = ["elastic, s a step", "fixed, s a step", "time ratio"]
    traffic = ["elastic, bytes a host a step", "fixed, bytes a host a step", "byte ratio"]
    print_table(["rate", *times, *traffic, "heartbeat bytes a second", "their thread, of a core"], rows)


if __name__ == "__main__":
    main()
