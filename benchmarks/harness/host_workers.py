"""Processes on test hosts that a controller starts, signals and restarts, and the logs that they keep."""

import contextlib
import faulthandler
import functools
import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash

import thinwire
from harness import slowlink
from harness.host_network import PORT, Network, Place, with_port
from thinwire.elastic import Witness

Record = dict[str, Any]
Log = Callable[..., None]

# A forked worker is up in milliseconds, where importing torch takes seconds. Optimizers import _dynamo.
_forks = multiprocessing.get_context("forkserver")


def preload(*modules: str) -> None:
    """Has workers begin with these modules too. It counts only before the first worker starts."""
    if any(module.startswith("harness.") for module in modules):
        # Python 3.11's fork server ignores our sys.path, and silently skips a module that it cannot find.
        paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    _forks.set_forkserver_preload(["torch", "torch._dynamo", "thinwire", "thinwire.elastic", *modules])


class Worker:
    """One process. It runs `work(log, host, **options)`, and each `log(**fields)` makes a record."""

    def __init__(
        self, network: Network, host: int, stem: Path, work: Callable[..., None], options: Record
    ) -> None:
        self.host, self.name, self._stem = host, stem.name, stem
        self._records: list[Record] = []
        self._bytes_read = 0
        for suffix in (".jsonl", ".txt"):
            stem.with_suffix(suffix).write_bytes(b"")
        arguments = (host, slowlink.host_variables(network, host), stem, work, options)
        self.process = _forks.Process(target=_work_on_host, args=arguments)
        self.process.start()
        self.started_at, self.killed_at = time.monotonic(), 0.0

    @property
    def records(self) -> list[Record]:
        """All so far. Each has its "time", by a clock that all hosts share."""
        with self._stem.with_suffix(".jsonl").open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                if not line.endswith(b"\n"):  # it is being written, and its rest would come as a line
                    break
                self._records.append(json.loads(line))
                self._bytes_read += len(line)
        return self._records

    @property
    def last(self) -> Record:
        return records[-1] if (records := self.records) else {}

    @property
    def output(self) -> str:
        return self._stem.with_suffix(".txt").read_text(errors="replace")

    def signal(self, number: signal.Signals) -> None:
        if self.process.pid is not None and self.process.is_alive():
            os.kill(self.process.pid, number)

    def kill(self) -> None:
        if self.process.is_alive():
            self.killed_at = time.monotonic()
        self.process.kill()
        self.process.join()


class Controller:
    """Starts workers on the hosts of a network, and waits for what they log."""

    def __init__(self, network: Network, folder: Path) -> None:
        self.network, self._folder = network, folder
        self.workers: list[Worker] = []  # those that have ended too

    def start(self, host: int, work: Callable[..., None], **options: Any) -> Worker:
        stem = self._folder / f"worker{len(self.workers)}-host{host}"
        self.workers.append(Worker(self.network, host, stem, work, options))
        return self.workers[-1]

    def wait_until(self, condition: Callable[[], object], what: str, seconds: float = 90) -> None:
        if not comes_true(condition, seconds):
            raise TimeoutError(f"waited {seconds:g} s for {what}\n{self.report()}")

    def finish(self, workers: Sequence[Worker], seconds: float = 900) -> None:
        """Waits until these workers have ended, and raises as soon as one has failed."""

        def codes() -> list[int | None]:
            return [worker.process.exitcode for worker in workers]

        self.wait_until(lambda: any(codes()) or None not in codes(), "the workers to end", seconds)
        if any(codes()):
            raise RuntimeError(f"a worker failed\n{self.report()}")

    def report(self) -> str:
        """The last words of the workers that are running, or that failed on their own."""
        return "\n".join(
            f"--- {worker.name}, exit code {code}, last record {worker.last}\n{worker.output[-1500:]}"
            for worker in self.workers
            if (code := worker.process.exitcode) != -signal.SIGKILL
        )


@contextlib.contextmanager
def on_hosts(
    places: Sequence[Place], logs: Path | None = None, *, ipv6: bool = False
) -> Iterator[Controller]:
    """Leaves no process and no namespace behind, and no logs unless they are given a folder."""
    with Network(places, ipv6=ipv6) as network, tempfile.TemporaryDirectory() as scratch:
        folder = logs or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        controller = Controller(network, folder)
        try:
            yield controller
        finally:
            for worker in controller.workers:
                worker.kill()


def comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def own_addresses(host: int) -> dict[str, Any]:
    """In a worker: where it listens, and what it announces if that is a forwarded port."""
    own, door = with_port(os.environ["HOST_ADDR"], PORT), os.environ["HOST_DOORS"].split(",")[host]
    return {"listen": own, "announce": door} if door not in ("", own) else {"listen": own}


def elastic_group(host: int, founders: int | None, **options: Any) -> thinwire.ElasticGroup:
    """In a worker: begins a run with the first `founders` hosts, at the first host that can be called.

    With None it joins, through any other that can be.
    """
    doors, options = os.environ["HOST_DOORS"].split(","), {**own_addresses(host), **options}
    if founders:
        group = thinwire.ElasticGroup(next(filter(None, doors)), rank=host, world_size=founders, **options)
    else:
        group = thinwire.ElasticGroup(",".join(filter(None, doors[:host] + doors[host + 1 :])), **options)
    _host_file(group._membership.id).write_text(str(host))
    return group


def member_hosts(group: thinwire.ElasticGroup) -> list[int]:
    """After a step, oldest first. Addresses would not tell, since all homes have the same."""
    return [_host_of(member.id) for member in group.members]


def serve_as_hub(log: Log, host: int, **options: Any) -> None:
    with Witness(**own_addresses(host), **options) as witness:
        log(address=witness.address)
        while not witness.wait(0.1):
            if witness.is_voter:
                log(is_voter=True)
                witness.wait()


def start_hub(controller: Controller, **options: Any) -> Worker:
    """On the last host. It returns once the hub listens."""
    hub = controller.start(len(controller.network.hosts) - 1, serve_as_hub, **options)
    controller.wait_until(lambda: hub.records, "the hub to listen")
    return hub


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors))


def _host_file(member_id: str) -> Path:
    return Path(os.environ["XDG_STATE_HOME"]).with_name(f"{member_id}.host")


@functools.cache
def _host_of(member_id: str) -> int:
    return int(_host_file(member_id).read_text())


def _work_on_host(
    host: int, variables: dict[str, str], stem: Path, work: Callable[..., None], options: Record
) -> None:
    slowlink.enter({**variables, "XDG_STATE_HOME": str(stem.parent / f"host{host}")})
    torch.set_num_threads(1)
    with stem.with_suffix(".txt").open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    faulthandler.register(signal.SIGUSR1)  # to show where a worker hangs
    # Unbuffered, so that a kill loses no record.
    with stem.with_suffix(".jsonl").open("ab", buffering=0) as file:

        def log(**fields: Any) -> None:
            file.write(json.dumps({"time": time.monotonic(), **fields}).encode() + b"\n")

        work(log, host, **options)
