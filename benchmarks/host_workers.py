"""Processes on test hosts that a controller starts, signals and restarts, and the logs that they keep."""

import contextlib
import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import slowlink
import torch
import xxhash

import thinwire

PORT = 29501
Record = dict[str, Any]
Log = Callable[..., None]

# A forked worker is up in milliseconds, where importing torch takes seconds. Optimizers import _dynamo.
_forks = multiprocessing.get_context("forkserver")


def preload(*modules: str) -> None:
    """Has workers begin with these modules too. It counts only before the first worker starts."""
    _forks.set_forkserver_preload(["torch", "torch._dynamo", "thinwire", "thinwire.elastic", *modules])


class Worker:
    """One process. It runs `work(log, host, **options)`, and each `log(**fields)` makes a record."""

    def __init__(
        self, network: slowlink.Network, host: int, stem: Path, work: Callable[..., None], options: Record
    ) -> None:
        self.host, self.name, self._stem = host, stem.name, stem
        self._records: list[Record] = []
        self._bytes_read = 0
        for suffix in (".jsonl", ".txt"):
            stem.with_suffix(suffix).write_bytes(b"")
        variables = slowlink.host_variables(host, len(network.hosts), network.secret)
        arguments = (network.hosts[host], host, variables, stem, work, options)
        self.process = _forks.Process(target=_work_on_host, args=arguments)
        self.process.start()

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
        self.process.kill()
        self.process.join()


class Controller:
    """Starts workers on the hosts of a network, and waits for what they log."""

    def __init__(self, network: slowlink.Network, folder: Path) -> None:
        self.network, self._folder = network, folder
        self.workers: list[Worker] = []  # those that have ended too

    def start(self, host: int, work: Callable[..., None], **options: Any) -> Worker:
        stem = self._folder / f"worker{len(self.workers)}-host{host}"
        self.workers.append(Worker(self.network, host, stem, work, options))
        return self.workers[-1]

    def wait_until(self, condition: Callable[[], object], what: str, seconds: float = 90) -> None:
        if not comes_true(condition, seconds):
            raise TimeoutError(f"waited {seconds:g} s for {what}\n{self.report()}")

    def report(self) -> str:
        """The last words of the workers that are running, or that failed on their own."""
        return "\n".join(
            f"--- {worker.name}, exit code {code}, last record {worker.last}\n{worker.output[-1500:]}"
            for worker in self.workers
            if (code := worker.process.exitcode) != -signal.SIGKILL
        )


@contextlib.contextmanager
def on_hosts(count: int, rate: str = "none", logs: Path | None = None) -> Iterator[Controller]:
    """Leaves no process and no namespace behind, and no logs unless they are given a folder."""
    with slowlink.Network(count, rate) as network, tempfile.TemporaryDirectory() as scratch:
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


def elastic_group(host: int, founders: int | None, **limits: Any) -> thinwire.ElasticGroup:
    """In a worker: begins a run with the first `founders` hosts, or with None joins through any host."""
    addresses = [f"{slowlink.address(rank)}:{PORT}" for rank in range(int(os.environ["WORLD_SIZE"]))]
    own = addresses[host]
    if founders:
        return thinwire.ElasticGroup(addresses[0], rank=host, world_size=founders, listen=own, **limits)
    return thinwire.ElasticGroup(",".join(other for other in addresses if other != own), listen=own, **limits)


def member_hosts(group: thinwire.ElasticGroup) -> list[int]:
    """Oldest first."""
    hosts = {f"{slowlink.address(rank)}:{PORT}": rank for rank in range(int(os.environ["WORLD_SIZE"]))}
    return [hosts[member.address] for member in group.members]


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors))


def _work_on_host(
    space: str, host: int, variables: dict[str, str], stem: Path, work: Callable[..., None], options: Record
) -> None:
    slowlink.enter(space, host)
    os.environ.update(variables, XDG_STATE_HOME=str(stem.parent / f"host{host}"))
    torch.set_num_threads(1)
    with stem.with_suffix(".txt").open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    # Unbuffered, so that a kill loses no record.
    with stem.with_suffix(".jsonl").open("ab", buffering=0) as file:

        def log(**fields: Any) -> None:
            file.write(json.dumps({"time": time.monotonic(), **fields}).encode() + b"\n")

        work(log, host, **options)
