"""The options that say where a run's workers are, and how they meet. A resume inherits none of them."""

import contextlib
import ipaddress
import os
from dataclasses import dataclass

import torch

from thinwire.comm.transport.addresses import split_address
from thinwire.elastic.settings import MAX_SECONDS, Limits
from thinwire.errors import InputError, warn
from thinwire.train.flags import Options, flag, option

DEFAULT_WORKERS, MAX_LOCAL_WORKERS, DEFAULT_RESTARTS = 4, 64, 5
_LIMITS = ("min_workers", "heartbeat_timeout", "straggler_timeout")
_ADDRESSES = ("join", "listen", "announce")


def leaves_this_machine(*addresses: str | None) -> bool:
    """Whether any is off loopback. A name other than localhost is taken to be, without a look-up."""

    def is_local(host: str) -> bool:
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(host).is_loopback
        return host == "localhost"

    parts = [part.strip() for address in addresses if address for part in address.split(",")]
    return not all(is_local(split_address(part, needs_port=False)[0]) for part in parts)


@dataclass(frozen=True)
class LaunchOptions(Options):
    spell, limit = staticmethod(flag), 2**31

    workers: int | None = option(
        None,
        f"processes to start on this machine (default: {DEFAULT_WORKERS}, or torchrun's; in an elastic run "
        "across machines, one for each GPU, or 1)",
        least=1,
    )
    shard: int = option(
        1, "split each copy of the model between K workers, which need fast links", least=1, metavar="K"
    )
    offload: bool = option(
        False, "keep weights, gradients and optimizer state in host memory, to save GPU memory"
    )
    device: str = option("auto", "auto takes any CUDA GPUs", choices=["auto", "cpu", "cuda", "mps"])
    # A program may pass None, which takes NCCL wherever it can serve.
    backend: str | None = option(
        "gloo", "of a run that is not elastic; nccl needs a GPU for each worker", choices=["gloo", "nccl"]
    )
    timeout: float = option(600.0, "seconds to wait for other workers before giving up", least=1)

    elastic: bool = option(False, "go on when workers die, freeze or leave, and let others join")
    join: str | None = option(
        None,
        "join the run through a reachable member or a hub; separate several addresses with commas",
        metavar="HOST:PORT",
    )
    listen: str | None = option(
        None,
        "where this machine accepts connections; 0.0.0.0 or [::] is every interface (default: loopback, or "
        "with --join the interface that leads to the run)",
        metavar="HOST[:PORT]",
    )
    announce: str | None = option(
        None,
        "the address that other machines connect to, such as your router's (default: that of --listen)",
        metavar="HOST[:PORT]",
    )
    max_restarts: int | None = option(
        None,
        f"how often this machine's workers start again after a crash (default: {DEFAULT_RESTARTS})",
        metavar="N",
    )
    min_workers: int | None = option(
        None,
        "train only while the run has this many members; a machine whose workers share one vote counts once "
        f"(default: {Limits.min_workers})",
        least=1,
        metavar="N",
    )
    heartbeat_timeout: float | None = option(
        None, f"seconds of silence after which a worker is dropped (default: {Limits.heartbeat_timeout:g})"
    )
    straggler_timeout: float | None = option(
        None,
        f"seconds after which a worker that holds up the others is dropped (default: "
        f"{Limits.straggler_timeout:g})",
    )

    shards_itself: bool = False  # whether the program splits its model without `shard`
    runs_a_script: bool = False  # under `thinwire run`

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_elastic()
        if self.device == "cuda" and not torch.cuda.is_available():
            raise InputError("--device cuda: torch finds no GPU here")
        if self.device == "mps" and not torch.backends.mps.is_available():
            raise InputError("--device mps: torch finds no Apple GPU here")
        if self.device == "mps" and self.has_mesh:
            raise InputError("FSDP cannot run on --device mps: leave out --shard and --offload")
        if self.backend == "nccl" and not self.uses_cuda:
            raise InputError("--backend nccl needs GPUs: use gloo")
        if self.backend == "nccl" and self.offload:
            raise InputError("--offload sends from host memory, which NCCL cannot: leave out --backend nccl")

    def _check_elastic(self) -> None:
        if not self.is_elastic:
            for name in ("listen", "announce", "max_restarts", *_LIMITS):
                if getattr(self, name) is not None:
                    raise InputError(f"{flag(name)} would have no effect without --elastic or --join")
            return
        if self.backend != "gloo":
            raise InputError(f"an elastic run chooses its own transport: leave out --backend {self.backend}")
        for name in _ADDRESSES:
            if getattr(self, name) == "":
                raise InputError(f"{flag(name)} is empty: give an address, such as 10.0.0.1:29501")
        if self.announce and not (self.listen or self.join):
            raise InputError("--announce needs --listen, such as 0.0.0.0:29501, or it would lead nowhere")
        for name in ("heartbeat_timeout", "straggler_timeout", "timeout"):
            if (seconds := getattr(self, name)) is not None and not 0 < seconds <= MAX_SECONDS:
                raise InputError(f"{flag(name)} must be above 0 and at most {MAX_SECONDS}, not {seconds:g}")

    def check_machine(self) -> None:
        """For a launcher, before it starts any worker."""
        count = self.local_workers
        if count > MAX_LOCAL_WORKERS:
            raise InputError(f"--workers is at most {MAX_LOCAL_WORKERS}: use torchrun for more")
        self.check_shards(count, count)
        if self.backend == "nccl" and count > (gpus := torch.cuda.device_count()):
            raise InputError(
                f"under NCCL {count} workers need a GPU each, and there are {gpus}: lower --workers"
            )
        for name, remedy in (*zip(_ADDRESSES, _ADDRESSES, strict=True), ("port", "listen")):
            if self.is_elastic and os.environ.get(variable := f"THINWIRE_{name.upper()}"):
                warn(f"{variable} has no effect on this command: use {flag(remedy)}")
        if self.max_restarts is not None and not self.is_one_voter:
            warn("--max-restarts has no effect on loopback or with --shard or --offload")

    def check_shards(self, workers: int, local_workers: int) -> None:
        if spare := workers % self.shard:
            counts = " or ".join(str(n) for n in (workers - spare, workers - spare + self.shard) if n)
            raise InputError(
                f"--shard {self.shard} makes each replica of {self.shard} workers, so their number must "
                f"be a multiple of that, and it is {workers}: start {counts}"
            )
        needed = min(self.shard, local_workers)
        if self.uses_cuda and needed > torch.cuda.device_count():
            raise InputError(
                f"--shard {self.shard} needs {needed} GPUs here, and there are {torch.cuda.device_count()}: "
                "lower it, or use --device cpu"
            )

    @property
    def is_elastic(self) -> bool:
        return self.elastic or self.join is not None

    @property
    def has_mesh(self) -> bool:
        """Whether the model goes through `thinwire.shard`, which an offloaded one does on one worker too."""
        return self.shard > 1 or self.offload

    @property
    def is_one_voter(self) -> bool:
        """Whether a launcher's workers average among themselves, and cross the network as one member."""
        spans_machines = self.is_elastic and leaves_this_machine(self.join, self.listen, self.announce)
        return self.runs_a_script or (spans_machines and not self.has_mesh)

    @property
    def restarts(self) -> int:
        return DEFAULT_RESTARTS if self.max_restarts is None else self.max_restarts

    @property
    def limits(self) -> Limits:
        given = {name: value for name in _LIMITS if (value := getattr(self, name)) is not None}
        return Limits(**given, timeout=self.timeout)

    @property
    def local_workers(self) -> int:
        """How many the launcher starts."""
        if self.is_one_voter:
            return self.workers or (torch.cuda.device_count() if self.uses_cuda else 1)
        return self.workers or (self.shard if self.join or self.offload else DEFAULT_WORKERS)

    @property
    def uses_cuda(self) -> bool:
        return self.device in ("auto", "cuda") and torch.cuda.is_available()

    @property
    def shards_on_cpu(self) -> bool:
        return (self.has_mesh or self.shards_itself) and not self.uses_cuda
