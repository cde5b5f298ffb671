"""Whether StreamingMuon keeps the pace of a worker alone, on links that carry just its budget. Needs root.

    given   bits is a number, and the link carries exactly that
    auto    bits is "auto", and the link's speed rises five times and then falls back
    real    as "given", with a GPT's forward and backward pass in place of the sleep
    host    the processor time that a turn costs the host, with no link to wait for

A link's rate is its budget times the parameters, over the time of a step alone. Hosts mostly sleep, so
several cases run at once, beside a worker alone. Bits are those of the busiest interface.

Hosts have 30 ms of delay each way. An elastic group's heartbeats take about 60 kbit/s from each, on top of
`bits`: 0.3% of a real link of 20 Mbit/s, but an eighth of the slowest one here. "With room" adds that.

The link idles during the host's work. For a GPU at 100 TFLOP/s with 32,768 tokens a step, a parameter's turn
takes 17 ns on a link of 0.2 bits. If "host" finds T ns, one core can keep it busy for 17 / (17 + T) of the
time. The kernels spread that work over torch's threads, which this does not time.
"""

import argparse
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import print_table
from harness.host_workers import Record, preload
from harness.pace_hosts import HOSTS, Case, Real, Sleep, run_at_once

import thinwire

GROUPS, BUDGETS = ("fixed", "elastic"), (0.2, 0.04)
SETTLING_SECONDS = 10
# Heartbeats are nothing to a real link, but 0.04 bits of a small model are only 500 kbit/s.
FOR_HEARTBEATS = {"extra": 64_000, "heartbeat_timeout": 30}

Logs = Sequence[Sequence[Record]]  # one for each worker


def rates(logs: Logs, field: str, start: float, end: float) -> list[float]:
    """How much each worker's total grows in a second."""
    columns = (([record["time"] for record in log], [record[field] for record in log]) for log in logs)
    return [float(np.diff(np.interp([start, end], *column))[0]) / (end - start) for column in columns]


def step_seconds(logs: Logs, start: float, end: float) -> float:
    return 1 / float(np.mean(rates(logs, "step", start, end)))


def over_whole_flights(logs: Logs, start: float) -> tuple[float, float]:
    """The seconds and the bits of a step, for the worst worker. Waits and bytes come with the flights."""
    steps = []
    for log in logs:
        landings = [record for record in log if record["has_landed"] and record["time"] >= start]
        if len(landings) < 2:
            raise ValueError("too few flights have landed: give more --seconds")
        first, last = landings[0], landings[-1]
        steps.append([(last[key] - first[key]) / (last["step"] - first["step"]) for key in ("time", "sent")])
    seconds, sent = np.max(steps, axis=0)
    return seconds, 8 * sent


def measure(
    cases: list[Case], load: Sleep | Real, step: float, seconds: float, args: argparse.Namespace
) -> tuple[list[float], Sequence[Logs]]:
    times, logs = run_at_once(cases, load, step, seconds)
    if args.log:
        with args.log.open("a") as file:
            print(json.dumps({"cases": list(map(vars, cases)), "times": times, "logs": logs}), file=file)
    return times, logs


def time_alone(load: Sleep | Real, hosts: int, args: argparse.Namespace) -> float:
    (start, end), [logs] = measure([Case(None, hosts=hosts)], load, 1.0, 6.0, args)
    return step_seconds(logs, start + 1, end)


def name_of(case: Case) -> str:
    return f"{case.group}, with room for heartbeats" if case.extra else f"{case.group}"


def given_row(case: Case, logs: Logs, start: float, alone: float, parameters: int) -> list:
    seconds, bits = over_whole_flights(logs, start)
    return [name_of(case), case.bits, f"{alone:.3f}", f"{seconds / alone:.3f}", f"{bits / parameters:.4f}"]


def print_given(rows: list[list]) -> None:
    print_table(
        ["group", "link and bits", "seconds alone", "a step over that", "bits on the interface"], rows
    )


def given(args: argparse.Namespace) -> None:
    load = Sleep(args.parameters, args.step_seconds)
    batches = [[Case(group, BUDGETS[0], BUDGETS[:1])] for group in GROUPS]  # together, they contend for cores
    slow = [Case(group, BUDGETS[-1], BUDGETS[-1:]) for group in GROUPS]
    batches.append([*slow, Case("elastic", BUDGETS[-1], BUDGETS[-1:], **FOR_HEARTBEATS)])
    step, rows = time_alone(load, 1, args), []
    for batch in batches:
        (start, end), [solo, *logs] = measure([Case(None, hosts=1), *batch], load, step, args.seconds, args)
        alone, settled = step_seconds(solo, start, end), start + SETTLING_SECONDS
        rows += [given_row(*run, settled, alone, load.parameters) for run in zip(batch, logs, strict=True)]
    print_given(rows)


def auto(args: argparse.Namespace) -> None:
    load, slow, rows = Sleep(args.parameters, args.step_seconds), (0.04, 0.2, 0.04), []
    cases = [Case("fixed", "auto", slow), Case("elastic", "auto", slow, **FOR_HEARTBEATS)]
    cases.append(Case("elastic", "auto", (0.2, 1.0, 0.2)))
    step = time_alone(load, 1, args)
    times, [solo, *all_logs] = measure([Case(None, hosts=1), *cases], load, step, args.seconds, args)
    for case, logs in zip(cases, all_logs, strict=True):
        for budget, start, end in zip(case.budgets, times, times[1:], strict=False):
            alone, settled = step_seconds(solo, start, end), start + SETTLING_SECONDS
            link = budget * load.parameters / step + case.extra
            used = 8 * max(rates(logs, "sent", settled, end)) / link
            after = alone * min(rates(logs, "step", settled, end))
            during = alone * min(rates(logs, "step", start, settled))
            shares = (f"{share:.1%}" for share in (used, after, during))
            rows.append([name_of(case), budget, *shares])
    header = ["group", "link", "link used", "computing", "computing, first 10 s"]
    print_table(header, rows)


def real(args: argparse.Namespace) -> None:
    """The workers share the cores. So for a step alone, as many work at once, each by itself."""
    load, rows = Real(), []
    alone = time_alone(load, HOSTS, args)
    for case in (Case("fixed", bits, [bits]) for bits in BUDGETS):
        (start, _), [logs] = measure([case], load, alone, args.seconds / 2, args)
        rows.append(given_row(case, logs, start, alone, load.parameters))
    print_given(rows)


def host(args: argparse.Namespace) -> None:
    """Workers are threads. No parameter has a gradient, and all have their turn at every step."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, warm, timed = dist.HashStore(), 4, 8

    def work(rank: int) -> float:
        group = dist.ProcessGroupGloo(store, rank, HOSTS, timedelta(minutes=2))
        optimizer = thinwire.StreamingMuon(Sleep(args.parameters, 0).make()[0], bits=2.6, group=group)
        times = [(optimizer.step(), time.process_time())[1] for _ in range(warm + timed)]
        optimizer.sync()
        return (times[-1] - times[warm - 1]) / timed / HOSTS

    with ThreadPoolExecutor(HOSTS) as threads:
        seconds = max(threads.map(work, range(HOSTS)))
    print_table(
        ["nanoseconds of a core, for a parameter's turn"], [[f"{1e9 * seconds / args.parameters:.1f}"]]
    )


def main() -> None:
    tables = {table.__name__: table for table in (given, auto, real, host)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--parameters", type=int, default=12 * 2**20, help="of the model that sleeps")
    parser.add_argument("--step-seconds", type=float, default=1.0, help="of the sleep")
    parser.add_argument("--seconds", type=float, default=50, help="for each speed of a link")
    parser.add_argument("--log", type=Path, help="a file that gets every worker's steps")
    args = parser.parse_args()
    if args.seconds <= SETTLING_SECONDS:
        parser.error(f"--seconds must be more than the {SETTLING_SECONDS} that are left out")
    slowlink.clean_up_on_sigterm()
    preload("harness.pace_hosts")
    for name in args.tables:
        print(f"\n{name}\n")
        tables[name](args)


if __name__ == "__main__":
    main()
