"""StreamingMuon on test hosts whose links give a bit budget, for pace.py. It returns each worker's log."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import thinwire
from harness import slowlink
from harness.host_network import Network, open_places, run
from harness.host_workers import Controller, Log, Record, comes_true, elastic_group, on_hosts
from harness.race_task import prepare_process
from thinwire.elastic.settings import Limits
from thinwire.train.gpt import VOCABULARY, ByteGPT

HOSTS, DELAY_MS = 4, 30
QUEUE_SECONDS, LEAST_QUEUE_BYTES = 0.2, 20_000
MATRICES, ROWS = 32, 64
GPT, SEQUENCES = (8, 192, 6, 64), 16


@dataclass(frozen=True)
class Case:
    """`budgets` are what the links carry, one phase after another. With no `group`, each host is alone.

    `extra` is in bits a second, which the links carry beyond the budget.
    """

    group: str | None
    bits: float | str = "auto"
    budgets: Sequence[float] = (1.0,)
    hosts: int = HOSTS
    extra: float = 0.0
    heartbeat_timeout: float = Limits.heartbeat_timeout
    has_faults: bool = False


@dataclass(frozen=True)
class Sleep:
    """Stands for the forward and backward pass.

    All parameters cross the link. Only a small one is stepped, so that many workers fit on few cores.
    """

    parameters: int
    seconds: float

    def make(self) -> tuple[list, Callable[[], None]]:
        shape = ROWS, self.parameters // MATRICES // ROWS
        stepped = nn.Parameter(torch.zeros(ROWS, ROWS))
        params = [stepped, *(nn.Parameter(torch.zeros(shape)) for _ in range(MATRICES))]

        def compute() -> None:
            time.sleep(self.seconds)
            stepped.grad = torch.randn_like(stepped)

        return [{"params": params, "orthogonalize": True}], compute


class Real:
    """The built-in GPT, on random bytes."""

    @property
    def parameters(self) -> int:
        return sum(param.numel() for param in ByteGPT(*GPT).parameters())

    def make(self) -> tuple[nn.Module, Callable[[], None]]:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = ByteGPT(*GPT)

        def compute() -> None:
            model.zero_grad()
            tokens = torch.randint(VOCABULARY, (SEQUENCES, model.context + 1))
            nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()

        return model, compute


def work(log: Log, host: int, *, case: Case, load: Sleep | Real) -> None:
    """It steps until it is killed."""
    prepare_process()
    torch.manual_seed(host)
    params, compute = load.make()
    if case.group == "fixed":
        dist.init_process_group("gloo")
    elif case.group is None:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    elastic = partial(elastic_group, host, case.hosts, heartbeat_timeout=case.heartbeat_timeout)
    with elastic() if case.group == "elastic" else contextlib.nullcontext() as group:
        optimizer = thinwire.StreamingMuon(params, lr=1e-4, bits=case.bits, group=group)
        turns, flights = 0.0, 0  # of the whole model
        for step in itertools.count(1):
            compute()
            optimizer.step()
            if pace := optimizer._worker.progress.pace:
                turns, flights = turns + (pace.flights - flights) / pace.fragments, pace.flights
            if group is not None and len(group.members) != case.hosts and not case.has_faults:
                raise RuntimeError(f"the group has lost a member by step {step}")
            waited, has_landed = optimizer.stats.seconds_waited, optimizer.notes is not None
            log(step=step, sent=slowlink.own_sent_bytes(), waited=waited, has_landed=has_landed, turns=turns)


def set_rate(network: Network, bits_a_second: float) -> None:
    for rank in range(len(network.hosts)):
        set_rates_of(network, rank, bits_a_second, bits_a_second)


def set_rates_of(network: Network, rank: int, up: float, down: float) -> None:
    """With a burst of one packet: the usual one would carry several steps' bits for free."""
    for space, device, rate in ((network.hosts[rank], "eth0", up), (network.bridge, f"port{rank}", down)):
        queue = max(QUEUE_SECONDS * rate / 8, LEAST_QUEUE_BYTES)
        run(f"tc -n {space} qdisc replace dev {device} root tbf rate {rate:.0f} burst 1600 limit {queue:.0f}")


def all_step(controller: Controller, after: float) -> bool:
    return all(worker.last.get("time", 0) > after for worker in controller.workers)


def run_at_once(
    cases: Sequence[Case], load: Sleep | Real, step_seconds: float, phase_seconds: float
) -> tuple[list[float], list[list[list[Record]]]]:
    """Returns when each phase began and the last ended, and for each case each worker's records."""
    with contextlib.ExitStack() as stack:
        controllers: list[Controller] = [
            stack.enter_context(on_hosts(open_places(case.hosts, delay_ms=DELAY_MS))) for case in cases
        ]

        def set_rates(phase: int) -> None:
            for case, controller in zip(cases, controllers, strict=True):
                budget = case.budgets[min(phase, len(case.budgets) - 1)]
                set_rate(controller.network, budget * load.parameters / step_seconds + case.extra)

        set_rates(0)
        for case, controller in zip(cases, controllers, strict=True):
            for host in range(case.hosts):
                controller.start(host, work, case=case, load=load)
        for controller in controllers:
            controller.wait_until(partial(all_step, controller, 0), "the first step")
        times = [time.monotonic()]
        for phase in range(max(len(case.budgets) for case in cases)):
            set_rates(phase)
            time.sleep(phase_seconds)
            times.append(time.monotonic())
        for case, controller in zip(cases, controllers, strict=True):
            if not comes_true(partial(all_step, controller, times[-1]), 10):
                print(f"This case had stopped by the end: {case}\n{controller.report()}")
        return times, [[list(worker.records) for worker in controller.workers] for controller in controllers]
