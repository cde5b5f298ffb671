"""`thinwire plan` against runs on test hosts, in under four minutes. Needs root.

The plan gets only the flags that a user would give. Each host then trains with the planned batch, in the kind
of group that the plan's command makes. A sleep stands for the passes and the orthogonalisation, at the
machine's speed. The optimizers and their exchanges are real. Time to a loss is the measured time, times the
race's token cost.
"""

import argparse
import contextlib
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import print_table
from harness.host_network import open_places
from harness.host_workers import Log, Record, elastic_group, on_hosts, preload
from harness.pace_hosts import set_rates_of
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from thinwire.auto.plan.ranking import rank
from thinwire.auto.plan.run import Run
from thinwire.cli import plan
from thinwire.optim.methods import METHODS

MATRICES, ROWS, COLUMNS = 16, 8, 8192  # so narrow that orthogonalising them leaves the cores free
CONTEXT, TOKENS = 64, 8192
FAST, HALF, THIRD = (f"speed={speed}tokens/s" for speed in (8192, 4096, 2730))
COMMON = f"--params {MATRICES * ROWS * COLUMNS} --device cpu --context {CONTEXT} --tokens {TOKENS}"
# A fast worker's step computes for a second, so a link of 1 Mbit/s is a budget of about 1 bit.
CASES = {
    "4 hosts, 100 Mbit/s": f"--machine count=4,{FAST} --link 100mbit",
    "4 hosts, 20 Mbit/s, 30 ms": f"--machine count=4,{FAST} --link 20mbit --latency 30ms",
    "4 hosts, 4 Mbit/s, 30 ms": f"--machine count=4,{FAST} --link 4mbit --latency 30ms",
    "4 hosts, 500 kbit/s, 30 ms": f"--machine count=4,{FAST} --link 500kbit --latency 30ms",
    "2 hosts, 2 Mbit/s": f"--machine count=2,{FAST} --link 2mbit",
    "speeds 1, 1/2, 1/3, 50 Mbit/s": f"--machine {FAST} --machine {HALF} --machine {THIRD} --link 50mbit",
    "speeds 1, 1, 1/3, 1/3, 2 Mbit/s": f"--machine count=2,{FAST} --machine count=2,{THIRD} --link 2mbit",
    "3 at 20 Mbit/s, and 1 at 2 and half the speed": (
        f"--machine count=3,{FAST},link=20mbit --machine {HALF},link=2mbit"
    ),
}
LONG_STEP, MOST_SECONDS = 10, 200


class Sleeping(torch.autograd.Function):
    """A layer whose gradient is noise, and is ready after its share of the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, noise: Tensor, ready: Any) -> Tensor:
        ctx.noise, ctx.ready = noise, ready
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        time.sleep(max(0, ctx.ready - time.monotonic()))
        return gradient, ctx.noise.clone(), None, None


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(ROWS, COLUMNS) for _ in range(MATRICES))
        self._noise = torch.randn(2 * ROWS * COLUMNS)

    def forward(self, seconds: float) -> Tensor:
        """A third of the time is this pass, and the rest is the backward one."""
        x, end = torch.zeros(()), time.monotonic() + seconds
        for layer, weight in enumerate(self.weights):
            noise = self._noise.narrow(0, int(torch.randint(ROWS * COLUMNS, ())), weight.numel())
            x = Sleeping.apply(x, weight, noise.view_as(weight), end - 2 / 3 * seconds * layer / MATRICES)
        time.sleep(seconds / 3)
        return x


def work(
    log: Log, host: int, *, name: str, hosts: int, passes: int, seconds: float, direction: float
) -> None:
    """It logs the start of each step, until it is killed."""
    torch.manual_seed(host)
    model, method, group = Model(), METHODS[name], None
    params = [{"params": list(model.parameters()), "orthogonalize": True}]
    if method.uses_ddp:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(model, init_sync=False)
    else:
        group = elastic_group(host, hosts)
    optimizer = method.build(params, group)
    for step in itertools.count():
        log(step=step)
        optimizer.zero_grad()
        for later in reversed(range(passes)):
            with model.no_sync() if later and method.uses_ddp else contextlib.nullcontext():
                model(seconds).backward()
        time.sleep(direction)
        optimizer.step()


def planned_runs(flags: str) -> list[Run]:
    """Those that the plan ranks, with its recommendation first."""
    plan.add_flags(parser := argparse.ArgumentParser())
    question, _, _ = plan.read_question(parser.parse_args(f"{COMMON} {flags}".split()))
    return [run for run in rank(question) if run.token_cost]


def measure(run: Run, seconds: float, has_begun: threading.Event, has_ended: threading.Event) -> float:
    """The tokens that all hosts train on in a second. Two first steps are left out, unless they are long."""
    question = run.question
    hosts = [(machine, step) for machine, step in run.by_machine for _ in range(machine.count)]
    skipped, delay_ms = 2 * (run.step_seconds < LONG_STEP), round(1000 * question.hardware.latency)

    def has_enough(log: list[Record]) -> bool:
        return len(log) > skipped + 1 and log[-1]["time"] - log[skipped]["time"] >= seconds

    with on_hosts(open_places(len(hosts), delay_ms=delay_ms)) as controller:
        for host, (machine, _) in enumerate(hosts):
            set_rates_of(controller.network, host, 8 * machine.link, 8 * machine.link)
        for host, (machine, step) in enumerate(hosts):
            one_pass = step.batch_size * CONTEXT * question.model.operations(CONTEXT) / machine.speed
            options = {"name": run.name, "hosts": len(hosts), "passes": step.accumulation}
            direction = question.model.orthogonalizing / machine.speed * (not run.method.uses_ddp)
            controller.start(host, work, seconds=one_pass, direction=direction, **options)
        workers, deadline = controller.workers, time.monotonic() + MOST_SECONDS
        while not all(has_enough(worker.records) for worker in workers):
            if all(worker.records for worker in workers):
                has_begun.set()
            has_failed = time.monotonic() > deadline or any(worker.process.exitcode for worker in workers)
            if has_ended.wait(0.25) or has_failed:
                raise RuntimeError(f"{run.name} did not finish\n{controller.report()}")
        logs = [worker.records[skipped:] for worker in workers]
    print(f"measured {run.name} on {len(hosts)} hosts", file=sys.stderr)
    rates = [(len(log) - 1) / (log[-1]["time"] - log[0]["time"]) for log in logs]
    return sum(rate * run.tokens(step) for rate, (_, step) in zip(rates, hosts, strict=True))


def report(cases: dict[str, list[Run]], measured: dict[tuple[str, str], float]) -> None:
    rows, errors, regrets = [], [], []
    for case, runs in cases.items():
        by_name = {run.name: (run.tokens_a_second, measured[case, run.name]) for run in runs}
        cells = []
        for predicted, real in (by_name[name] for name in ("streaming", "muon", "adamw")):
            errors.append(real / predicted - 1)
            cells.append(f"{1e5 / real:.3g} ({errors[-1]:+.0%})")
        to_loss = [run.token_cost / measured[case, run.name] for run in runs]
        regrets.append(to_loss[0] / min(to_loss))
        rows.append([case, *cells, runs[0].name, f"{regrets[-1]:.2f}"])
    print("Measured seconds for 100,000 tokens, with the error of the prediction:\n")
    print_table(["machines", "streaming", "muon", "adamw", "recommended", "over the quickest"], rows)
    print(f"\n{sum(abs(error) <= 0.2 for error in errors)} of {len(errors)} times are within 20%.")
    print(
        f"{sum(r <= 1.1 for r in regrets)} of {len(regrets)} recommendations are within 10% of the quickest."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", type=int, choices=range(len(CASES)), help="by number, from 0")
    parser.add_argument("--seconds", type=float, default=8, help="to measure each run over, at least")
    parser.add_argument("--at-once", type=int, default=3, help="runs, besides those whose steps are long")
    args = parser.parse_args()
    slowlink.clean_up_on_sigterm()
    preload("thinwire.cli.plan", "thinwire.train.lm", "harness.pace_hosts")
    chosen = [list(CASES)[number] for number in args.cases or range(len(CASES))]
    cases = {case: planned_runs(CASES[case]) for case in chosen}
    # A run with long steps only waits for its link, so all of those go on beside the others.
    waiting, busy = ThreadPoolExecutor(3 * len(cases)), ThreadPoolExecutor(args.at_once)
    futures, has_ended = {}, threading.Event()
    try:
        for pool in (waiting, busy):
            for case, run in ((case, run) for case, runs in cases.items() for run in runs):
                if (run.step_seconds >= LONG_STEP) == (pool is waiting):
                    has_begun = threading.Event()
                    future = pool.submit(measure, run, args.seconds, has_begun, has_ended)
                    futures[case, run.name] = future
                    # Starting hosts takes both cores, which would slow the first runs with short steps.
                    while pool is waiting and not (has_begun.wait(0.1) or future.done()):
                        pass
        report(cases, {key: future.result() for key, future in futures.items()})
    finally:
        has_ended.set()
        for pool in (busy, waiting):
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
