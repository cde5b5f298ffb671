"""What an ElasticGroup costs over a fixed Gloo group while nothing fails. Needs root.

On test hosts, one 10M-parameter GPT-2 has an optimizer on each group. The same processes take a step
with each in turn, in alternating order, and the ratios are medians of those pairs with a 95% interval.

Bits are what the busiest host's interface sent, by the kernel's count. Processor time is that of a whole
process, with its compute. Heartbeats go on during the fixed group's steps too, so the last two columns have
what they cost alone, while no step is taken.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import paired_ratio, print_table, small_gpt2
from harness.host_network import open_places
from harness.host_workers import Log, Record, elastic_group, on_hosts, preload

import thinwire

SIDES = ("elastic", "fixed")
IDLE_SECONDS = 3


def cost_of(action: Callable[[], None]) -> Record:
    sent = slowlink.own_sent_bytes()
    dist.barrier()
    began, busy = time.perf_counter(), time.process_time()
    action()
    dist.barrier()
    seconds, busy = time.perf_counter() - began, time.process_time() - busy
    return {"seconds": seconds, "busy": busy, "sent": slowlink.own_sent_bytes() - sent}


def work(log: Log, host: int, *, pairs: int) -> None:
    dist.init_process_group("gloo")
    model, generator = small_gpt2(), torch.Generator().manual_seed(host)
    parameters = sum(param.numel() for param in model.parameters())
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
                cost = cost_of(lambda side=side: step(side))
                log(side=side, bits=8 * cost["sent"] / parameters, **cost)
        log(side="idle", **cost_of(lambda: time.sleep(IDLE_SECONDS)))
        if group.take_events():
            raise RuntimeError("the members changed, so this was no calm run")
        dist.barrier()
    dist.destroy_process_group()


def measure(hosts: int, rate: str, pairs: int) -> list[str]:
    with on_hosts(open_places(hosts, rate)) as controller:
        workers = [controller.start(host, work, pairs=pairs) for host in range(hosts)]
        controller.finish(workers)
        logs = [worker.records for worker in workers]

    def by_host(side: str, field: str) -> list[list[float]]:
        return [[record[field] for record in records if record["side"] == side] for records in logs]

    def by_step(side: str, field: str) -> list[float]:
        return [statistics.mean(turn) for turn in zip(*by_host(side, field), strict=True)]

    seconds = [by_step(side, "seconds") for side in SIDES]
    return [
        rate,
        *(f"{statistics.median(values):.3f}" for values in seconds),
        paired_ratio(*seconds, digits=3),
        *(f"{max(map(statistics.mean, by_host(side, 'bits'))):.3f}" for side in SIDES),
        *(f"{1000 * statistics.median(by_step(side, 'busy')):.0f}" for side in SIDES),
        f"{by_step('idle', 'sent')[0] / IDLE_SECONDS:,.0f}",
        f"{by_step('idle', 'busy')[0] / IDLE_SECONDS:.2%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rates", nargs="+", default=["100mbit", "1gbit"])
    parser.add_argument("--pairs", type=int, default=40)
    args = parser.parse_args()
    slowlink.clean_up_on_sigterm()
    preload("transformers.models.gpt2.modeling_gpt2")
    rows = [measure(args.hosts, rate, args.pairs) for rate in args.rates]
    print(f"\n{args.hosts} hosts, 10M parameters, batch 2 x 64 a host, {args.pairs} pairs of steps")
    times = ["elastic, s a step", "fixed, s a step", "time ratio"]
    costs = [f"{side}, {cost}" for cost in ("bits a parameter", "processor ms") for side in SIDES]
    print_table(["rate", *times, *costs, "idle, bytes a second", "idle, of a core"], rows)


if __name__ == "__main__":
    main()
