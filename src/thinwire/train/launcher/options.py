"""The options that say where a run's workers are, and how they meet. A resume inherits none of them."""

from dataclasses import dataclass

import torch

from thinwire.elastic.settings import MAX_SECONDS, Limits
from thinwire.errors import InputError
from thinwire.train.flags import Options, flag, option

DEFAULT_WORKERS = 4
_LIMITS = ("min_workers", "heartbeat_timeout", "straggler_timeout")


@dataclass(frozen=True)
class LaunchOptions(Options):
    spell, limit = staticmethod(flag), 2**31

    workers: int | None = option(
        None, f"local processes (default: {DEFAULT_WORKERS}, one replica with --join, or torchrun's)", least=1
    )
    shard: int = option(1, "workers that split one replica of the model between them", least=1, metavar="K")
    device: str = option("auto", "auto is cuda if there is one", choices=["auto", "cpu", "cuda"])
    # A program may pass None, which takes NCCL wherever it can serve.
    backend: str | None = option("gloo", "nccl needs a GPU for each worker", choices=["gloo", "nccl"])
    timeout: float = option(600.0, "seconds to wait for another worker", least=1)

    elastic: bool = option(False, "go on when workers die, freeze or leave, and let others join")
    join: str | None = option(None, "join the elastic run that has a member there", metavar="HOST:PORT")
    listen: str | None = option(
        None,
        "where others reach this machine; off loopback, set THINWIRE_SECRET (default: loopback, or the "
        "interface that leads to the run)",
        metavar="HOST[:PORT]",
    )
    min_workers: int | None = option(
        None, f"with fewer, steps wait for joiners (default: {Limits.min_workers})", least=1
    )
    heartbeat_timeout: float | None = option(
        None, f"seconds of silence after which a worker is dropped (default: {Limits.heartbeat_timeout:g})"
    )
    straggler_timeout: float | None = option(
        None, f"seconds that a live worker may hold up the others (default: {Limits.straggler_timeout:g})"
    )

    shards_itself: bool = False  # whether the program splits its model without `shard`

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_elastic()
        if self.device == "cuda" and not torch.cuda.is_available():
            raise InputError("--device cuda: torch finds no GPU here")
        if self.backend == "nccl" and not self.uses_cuda:
            raise InputError("--backend nccl needs GPUs: use gloo")

    def _check_elastic(self) -> None:
        if not self.is_elastic:
            for name in ("listen", *_LIMITS):
                if getattr(self, name) is not None:
                    raise InputError(f"{flag(name)} would have no effect without --elastic or --join")
            return
        if self.backend != "gloo":
            raise InputError(
                f"an elastic run always uses Gloo, on GPUs too: leave out --backend {self.backend}"
            )
        for name in ("join", "listen"):
            if getattr(self, name) == "":
                raise InputError(f"{flag(name)} is empty: give an address, such as 10.0.0.1:29501")
        for name in ("heartbeat_timeout", "straggler_timeout", "timeout"):
            if (seconds := getattr(self, name)) is not None and not 0 < seconds <= MAX_SECONDS:
                raise InputError(f"{flag(name)} must be above 0 and at most {MAX_SECONDS}, not {seconds:g}")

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
    def limits(self) -> Limits:
        given = {name: value for name in _LIMITS if (value := getattr(self, name)) is not None}
        return Limits(**given, timeout=self.timeout)

    @property
    def local_workers(self) -> int:
        """How many the launcher starts."""
        return self.workers or (self.shard if self.join else DEFAULT_WORKERS)

    @property
    def uses_cuda(self) -> bool:
        return self.device != "cpu" and torch.cuda.is_available()

    @property
    def shards_on_cpu(self) -> bool:
        return (self.shard > 1 or self.shards_itself) and not self.uses_cuda
