"""What unequal and failing members cost StreamingMuon under "auto", in an elastic group. Needs root.

    speeds   four workers train a small GPT on the same number of tokens, at equal and at unequal speeds
    links    one link of four becomes ten times slower, upstream or both ways, and then recovers
    faults   one worker of four is frozen, or cut off

Links carry 0.2 bits a parameter in a step of the fastest worker, and room for the heartbeats. A worker
sleeps for what is left of its step, so that all fit on few cores.
"""

import argparse
import itertools
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import slowlink
from harness.common import print_table
from harness.host_network import open_places
from harness.host_workers import Controller, Record, on_hosts, preload
from harness.pace_hosts import DELAY_MS, HOSTS, Case, Sleep, all_step, set_rate, set_rates_of, work
from harness.soak_checks import steps_of
from harness.soak_worker import BATCH_SIZE, CONTEXT, Job, make_model, step_alone, train
from pace import FOR_HEARTBEATS, SETTLING_SECONDS, rates

from thinwire.data.corpus import write_tokens
from thinwire.elastic.settings import Limits

BUDGET = 0.2
ADAPTING_SECONDS = 45  # two flights leave before the slices move away from a link that has slowed
SPEEDS = {
    "1, 1, 1, 1": (1, 1, 1, 1),
    "1, 1, 1, 1/3": (1, 1, 1, 1 / 3),
    "1, 1/2, 1/4, 1/8": (1, 0.5, 0.25, 0.125),
}


def rate_for(parameters: int, step_seconds: float) -> float:
    return BUDGET * parameters / step_seconds + FOR_HEARTBEATS["extra"]


def speeds(args: argparse.Namespace) -> None:
    """The summed throughput is that of the same four workers at once, each with no group."""
    parameters, rows, losses = sum(param.numel() for param in make_model().parameters()), [], []
    with tempfile.TemporaryDirectory() as folder:
        write_tokens(tokens := Path(folder, "tokens"), args.data, CONTEXT)
        for name, mix in SPEEDS.items():
            job = Job(tokens, args.steps * HOSTS * BATCH_SIZE, args.seed, 30.0, args.gpt_seconds, mix)
            with on_hosts(open_places(HOSTS)) as controller:
                alone = [controller.start(host, step_alone, job=job, seconds=10) for host in range(HOSTS)]
                controller.finish(alone)
                summed = sum(
                    (len(log) - 2) / (log[-1]["time"] - log[1]["time"]) for log in map(steps_of, alone)
                )
                set_rate(controller.network, rate_for(parameters, job.step_seconds))
                workers = [controller.start(host, train, job=job, founders=HOSTS) for host in range(HOSTS)]
                controller.finish(workers)
                logs = list(map(steps_of, workers))
                losses.append(workers[0].last["validation_loss"])
            seconds = max(log[-1]["time"] for log in logs) - min(log[0]["time"] for log in logs)
            calls = sum(len(log) - 1 for log in logs)
            share = calls / seconds / summed
            loss = f"{losses[-1]:.4f} ({losses[-1] / losses[0] - 1:+.1%})"
            rows.append([name, f"{share:.1%}", f"{(calls + HOSTS) / HOSTS / args.steps:.1%}", loss])
    print_table(["speeds", "of the summed throughput", "of the planned tokens", "validation loss"], rows)


def run_phases(
    args: argparse.Namespace, case: Case, phases: list[tuple[Callable[[Controller], object], float]]
) -> tuple[list[float], list[list[Record]]]:
    """Each phase is an action and its seconds. Returns their starts, and all logs but the last host's."""
    load = Sleep(args.parameters, args.step_seconds)
    with on_hosts(open_places(HOSTS, delay_ms=DELAY_MS / 2), args.logs) as controller:
        set_rate(controller.network, rate_for(load.parameters, load.seconds))
        for host in range(HOSTS):
            controller.start(host, work, case=case, load=load)
        controller.wait_until(partial(all_step, controller, 0), "the first step")
        times = [time.monotonic()]
        for act, seconds in phases:
            act(controller)
            time.sleep(seconds)
            times.append(time.monotonic())
        if any(worker.process.exitcode for worker in controller.workers):
            raise RuntimeError(f"a worker failed\n{controller.report()}")
        return times, [list(worker.records) for worker in controller.workers[:-1]]


def links(args: argparse.Namespace) -> None:
    rate = rate_for(args.parameters, args.step_seconds)
    shares = {"equal": (1, 1), "a tenth up": (0.1, 1), "equal again": (1, 1), "a tenth both ways": (0.1, 0.1)}

    def limit(up: float, down: float, controller: Controller) -> None:
        set_rates_of(controller.network, HOSTS - 1, up * rate, down * rate)

    phases = [(partial(limit, *each), args.seconds) for each in shares.values()]
    times, logs = run_phases(
        args, Case("elastic", heartbeat_timeout=FOR_HEARTBEATS["heartbeat_timeout"]), phases
    )
    spans = [(start + ADAPTING_SECONDS, end) for start, end in itertools.pairwise(times)]
    figures = [[min(rates(logs, field, *span)) for field in ("step", "turns")] for span in spans]
    rows = [
        [name, *(f"{figure / first:.1%}" for figure, first in zip(row, figures[0], strict=True))]
        for name, row in zip(shares, figures, strict=True)
    ]
    print_table(["the fourth link", "the others' steps a second", "turns of the model a second"], rows)


def faults(args: argparse.Namespace) -> None:
    kinds = {
        "a freeze": lambda controller: controller.workers[-1].signal(signal.SIGSTOP),
        "a cut": lambda controller: controller.network.cut([HOSTS - 1]),
    }
    seconds, rows = 3 * Limits.heartbeat_timeout, []
    for name, strike in kinds.items():
        phases = [(lambda _: None, SETTLING_SECONDS), (lambda _: None, seconds), (strike, seconds)]
        (_, *times), logs = run_phases(args, Case("elastic", has_faults=True), phases)
        steps = [(b["time"], b["time"] - a["time"]) for log in logs for a, b in itertools.pairwise(log)]
        steps += [(times[-1], times[-1] - log[-1]["time"]) for log in logs]  # one that has not ended
        calm, struck = (
            max(s for at, s in steps if start < at <= end) for start, end in itertools.pairwise(times)
        )
        turns = statistics.mean(rates(logs, "turns", times[-1] - Limits.heartbeat_timeout, times[-1]))
        rows.append([name, f"{calm:.3f}", f"{struck:.3f}", "yes" if turns else "NO"])
    print_table(["fault", "longest step before, s", "and after", "flights go on"], rows)


def main() -> None:
    tables = {table.__name__: table for table in (speeds, links, faults)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--data", nargs="+", default=[], help="by default, Python's own help topics")
    parser.add_argument("--steps", type=int, default=500, help="of the GPT, for four equal workers")
    parser.add_argument("--gpt-seconds", type=float, default=0.15, help="of its fastest step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parameters", type=int, default=4 * 2**20, help="of the model that only sleeps")
    parser.add_argument("--step-seconds", type=float, default=0.4, help="of that sleep")
    parser.add_argument("--seconds", type=float, default=75, help="for each speed of a link")
    parser.add_argument("--logs", type=Path, help="a folder for the logs of the last run of that model")
    args = parser.parse_args()
    if args.seconds <= ADAPTING_SECONDS:
        parser.error(f"--seconds must be more than the {ADAPTING_SECONDS} that are left out")
    slowlink.clean_up_on_sigterm()
    preload("harness.pace_hosts", "harness.soak_worker")
    for name in args.tables:
        print(f"\n{name}\n")
        tables[name](args)


if __name__ == "__main__":
    main()
