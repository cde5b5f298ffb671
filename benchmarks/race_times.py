"""The race's second half: step times and traffic, on test hosts whose links give the budget. Needs root.

A sleep stands for a GPU's forward and backward pass, in proportion to the batch. The optimizers and their
exchanges are real. Hosts mostly wait, so all measurements run at once, each on four hosts of its own.

The links are slowed until the small model has the budget: 2,100, 212 and 42 kbit/s. The default sleep is that
of a model of 500M parameters at 100 TFLOP/s. At the two lower budgets DDP's step would take minutes, so its
sleep, link and delay run 2 and 10 times as fast, and the time is scaled back. Each entrant has one batch, and
PowerSGD rank 8, which were chosen by estimate for 0.2 bits.

race.py multiplies a step's time by the steps to the target. Those are interpolated between two whole
schedules, one that ended above the target and one below, or else extrapolated. From a single run that assumes
0.1 of loss for each doubling of the steps. Measured slopes were 0.14 to 0.27, so it probably favours
PowerSGD, and counts against StreamingMuon.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
import torch.distributed as dist
from harness import slowlink
from harness.host_network import Network, open_places, run
from harness.race_entrants import BUDGETS, OURS, POWER_SGD, VOTE
from harness.race_methods import Trial, make_streaming, make_vote, power_sgd_state
from harness.race_task import HOSTS, make_model, prepare_process
from race_losses import Results
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

DELAY_MS = 30
WARM_UP_STEPS = 3  # DDP's buckets, and PowerSGD's dense steps


class Noisy(nn.Module):
    """The race's model, with gradients that cost next to nothing. They are windows on some noise."""

    def __init__(self) -> None:
        super().__init__()
        self.model = make_model("full")
        torch.manual_seed(dist.get_rank())
        self._noise = 1e-3 * torch.randn(2**18)

    def forward(self) -> Tensor:
        return sum(param.flatten() @ self._window(param) for param in self.parameters())

    def fill_gradients(self) -> None:
        for param in self.parameters():
            param.grad = self._window(param).view_as(param)

    def _window(self, param: Tensor) -> Tensor:
        return self._noise.narrow(0, int(torch.randint(2**17, ())), param.numel())


def make_step(trial: Trial) -> Callable[[], None]:
    noisy = Noisy()
    if trial.entrant in (OURS, VOTE):
        optimizer = (make_streaming if trial.entrant == OURS else make_vote)(noisy.model, trial)
        backward = noisy.fill_gradients
    else:  # one bucket: PowerSGD's callbacks start collectives in no fixed order
        wrapped = DistributedDataParallel(noisy, bucket_cap_mb=1024, init_sync=False)
        if trial.entrant == POWER_SGD:
            wrapped.register_comm_hook(power_sgd_state(trial.settings["rank"]), powerSGD_hook)
        optimizer = torch.optim.AdamW(noisy.parameters(), trial.lr, fused=True)

        def backward() -> None:
            optimizer.zero_grad()
            wrapped().backward()

    return lambda: (backward(), optimizer.step())


def limit_own_link(bits_a_second: float) -> None:
    """With a burst of one packet: the usual one would carry several steps' bits for free."""
    bridge, _, rank = (host := os.environ["HOST_NAME"]).rpartition("-")
    for space, device in ((host, "eth0"), (bridge, f"port{rank}")):
        run(
            f"tc -n {space} qdisc replace dev {device} root tbf rate {bits_a_second:.0f} burst 1600 limit 1mb"
        )


def haste(trial: Trial, sent: float, args: argparse.Namespace) -> float:
    """How much faster than real time the sleep, the link and the delay are, so that a step fits."""
    return max(1, args.step_seconds * trial.batch * (1 + sent / trial.bits) / args.seconds)


def work(trial: Trial, sent: float, args: argparse.Namespace, ready: Barrier) -> dict[str, float]:
    dist.init_process_group("gloo", timeout=timedelta(minutes=15))
    step, parameters = make_step(trial), sum(param.numel() for param in make_model("full").parameters())
    for _ in range(WARM_UP_STEPS):
        step()
    speed = haste(trial, sent, args)
    seconds = args.step_seconds / speed
    ready.wait()
    limit_own_link(trial.bits * parameters / seconds)
    expected = seconds * trial.batch * (1 if trial.entrant == OURS else 1 + sent / trial.bits)
    if ready.wait() == 0:
        print("All hosts have warmed up", flush=True)
    steps, began, before = max(1, int(args.seconds / expected)), time.monotonic(), slowlink.own_sent_bytes()
    for _ in range(steps):
        time.sleep(seconds * trial.batch)
        step()
    took, bits = time.monotonic() - began, 8 * (slowlink.own_sent_bytes() - before)
    return {
        "seconds": took * speed / steps,
        "bits": bits / parameters / steps,
        "steps": steps,
        "haste": speed,
    }


def host(variables: dict[str, str], results: SimpleQueue, index: int, *arguments: object) -> None:
    slowlink.enter(variables)
    try:
        results.put((index, work(*arguments)))
    except BaseException:
        results.put((index, None))
        raise
    time.sleep(3600)  # its peers may still need its connections


def measure(runs: list[tuple[Trial, float]], args: argparse.Namespace) -> Iterator[tuple[int, dict]]:
    """Takes trials with the bits that they should send. Yields each one's place, and its slowest step."""
    context = multiprocessing.get_context("fork")
    results, ready = context.SimpleQueue(), context.Barrier(HOSTS * len(runs))
    measured: list[list[dict[str, float]]] = [[] for _ in runs]
    with ExitStack() as stack:
        for index, (trial, sent) in enumerate(runs):
            network = stack.enter_context(
                Network(open_places(HOSTS, delay_ms=DELAY_MS / haste(trial, sent, args)))
            )
            for rank in range(HOSTS):
                arguments = slowlink.host_variables(network, rank), results, index, trial, sent, args, ready
                (process := context.Process(target=host, args=arguments)).start()
                stack.callback(process.kill)
        for _ in range(HOSTS * len(runs)):
            index, result = results.get()
            if result is None:
                raise RuntimeError(f"a host of {runs[index][0]} failed")
            measured[index].append(result)
            if len(measured[index]) == HOSTS:
                yield index, {key: max(own[key] for own in measured[index]) for key in result}


def warm_up_imports() -> None:
    """A first step's imports take seconds, which each forked host would repeat."""
    model = make_model("proxy")
    model(torch.zeros(1, 1, dtype=torch.long)).sum().backward()
    for make in (make_streaming, make_vote):
        make(model, Trial("", 1, 1, 1e-3, {"betas": (0.9, 0.9)})).step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/race"), help="where race_losses.py wrote")
    parser.add_argument("--budgets", nargs="+", type=float, default=BUDGETS)
    parser.add_argument("--step-seconds", type=float, default=1, help="the compute of a step at batch 1")
    parser.add_argument("--seconds", type=float, default=150, help="about how long each measurement takes")
    args = parser.parse_args()
    slowlink.clean_up_on_sigterm()
    runs = {}
    for key, row in Results(args.out).rows["target"].items():
        trial = Trial(**row["trial"])
        for bits in args.budgets:
            if trial.entrant != OURS or bits == trial.bits:
                runs[key, bits] = replace(trial, bits=bits), row["sent"]
    if not runs:
        parser.error(f"{args.out} has no runs to the target: run race_losses.py")
    prepare_process()
    warm_up_imports()
    rows = []
    for index, result in measure(list(runs.values()), args):
        key, bits = list(runs)[index]
        print(key, "at", bits, result, flush=True)
        rows.append({"run": key, "budget": bits, **result})
        (args.out / "times.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
