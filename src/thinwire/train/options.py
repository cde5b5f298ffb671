"""The options of `thinwire train`. The dataclass is the source of the flags."""

import argparse
import math
from dataclasses import Field, dataclass, field, fields
from typing import Any

import torch

from thinwire.data import Columns
from thinwire.elastic.settings import MAX_SECONDS, Limits
from thinwire.errors import InputError
from thinwire.kernels import available_kernels

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
VOTING = ("vote", "average", "muon")
WITHOUT_DDP = (*VOTING, "local")
LOCAL_SGD_OPTIONS = ("sync_interval", "compress", "outer_lr", "outer_momentum", "fragments", "delay")
DEFAULT_WORKERS = 4
MAX_LOCAL_WORKERS = 64
PRETRAINED_CONTEXT = 512
_FROM_THE_MODEL = ("context", "batch_size", "steps", "lr", "weight_decay")
_LIMITS = ("min_workers", "heartbeat_timeout", "straggler_timeout")


def _option(default: Any, help: str, *, least: float = 0, **argument: Any) -> Any:
    kind = {"action": "store_true"} if default is False else {"type": type(default)}
    argument = {**kind, "help": help, **argument}
    return field(default=default, metadata={"argument": argument, "least": least})


@dataclass(frozen=True)
class TrainOptions:
    data: tuple[str, ...] = _option(
        (),
        "files, folders or globs of text or tables (default: Python's help topics)",
        type=str,
        nargs="+",
        metavar="PATH",
    )
    out: str = _option("runs/train", "the folder for results; a run that is there resumes", metavar="DIR")
    workers: int | None = _option(
        None,
        f"local worker processes (default: {DEFAULT_WORKERS}, one replica with --join, or torchrun's)",
        type=int,
        least=1,
    )
    shard: int = _option(1, "workers that split one replica of the model between them", least=1, metavar="K")
    steps: int = _option(
        600, "optimizer steps in all (default: 600; with --model, one pass over the data at most)", least=1
    )
    batch_size: int = _option(
        8,
        f"sequences in one forward pass of one worker (default: 8; with --model, up to {PRETRAINED_CONTEXT} "
        "tokens)",
        least=1,
    )
    accumulation: int = _option(1, "forward passes in one step", least=1)
    seed: int = _option(0, "for the weights and the batches")

    text_column: str | None = _option(None, "of a table (default: found by name)", type=str, metavar="NAME")
    prompt_column: str | None = _option(None, "likewise", type=str, metavar="NAME")
    completion_column: str | None = _option(None, "likewise", type=str, metavar="NAME")
    messages_column: str | None = _option(None, "likewise", type=str, metavar="NAME")
    chosen_column: str | None = _option(None, "likewise", type=str, metavar="NAME")

    model: str | None = _option(
        None, "a Hugging Face model, by name or folder (default: the built-in one)", type=str, metavar="NAME"
    )
    layers: int = _option(2, "transformer blocks", least=1)
    width: int = _option(96, "the hidden size", least=1)
    heads: int = _option(4, "attention heads", least=1)
    context: int = _option(
        32,
        f"tokens in a sequence (default: 32; with --model, its positions up to {PRETRAINED_CONTEXT})",
        least=1,
    )
    dtype: str = _option("fp32", "of the weights with a vote, and else of autocast", choices=list(DTYPES))

    optimizer: str = _option(
        "vote",
        "muon, vote and average send signs, and muon learns fastest; local syncs AdamW now and then; "
        "lion and adamw all-reduce gradients under DDP",
        choices=[*WITHOUT_DDP, "lion", "adamw"],
    )
    lr: float | None = _option(
        None,
        "the peak learning rate (default: 0.002, or 0.008 for adamw and local; with --model, measured on it)",
        type=float,
    )
    betas: tuple[float, float] = _option((0.9, 0.95), "the optimizer's", type=float, nargs=2, metavar="BETA")
    weight_decay: float = _option(0.1, "on matrices only (default: 0.1; with --model, 0)")
    warmup: float = _option(0.1, "the share of steps before the cosine decay")
    clip: float | None = _option(
        None, "the largest gradient norm; 0 for none (default: 1, or 0 with --overlap)", type=float
    )
    overlap: bool = _option(False, "send signs during the backward pass")
    vote_rounds: int = _option(2, "1 saves a round trip, and sends N - 1 bits a parameter", choices=[1, 2])
    momentum_bits: int = _option(32, "of Lion's and Muon's momentum", choices=[8, 32])

    sync_interval: int = _option(50, "with --optimizer local: the steps in a round", least=1)
    compress: str = _option("none", "of what a round sends", choices=["none", "int8", "int4", "sparse"])
    outer_lr: float = _option(1.0, "the share of the workers' mean move that a round takes")
    outer_momentum: float = _option(0.5, "Nesterov's, from round to round; 0 for none")
    fragments: int = _option(1, "parts of the model that sync in turn", least=1)
    delay: int = _option(0, "steps to take while a fragment is in flight")

    eval_every: int = _option(100, "steps between validations", least=1)
    eval_tokens: int = _option(2**16, "the most held-out tokens that a validation reads", least=1)
    save_every: int = _option(100, "steps between checkpoints", least=1)
    device: str = _option("auto", "auto is cuda if there is one", choices=["auto", "cpu", "cuda"])
    backend: str = _option("gloo", "nccl needs a GPU for each worker", choices=["gloo", "nccl"])
    kernel: str = _option("auto", "the CPU kernels", choices=["auto", *available_kernels()])
    timeout: float = _option(600.0, "seconds to wait for another worker", least=1)

    elastic: bool = _option(False, "go on when workers die, freeze or leave, and let others join")
    join: str | None = _option(
        None, "join the elastic run that has a member there", type=str, metavar="HOST:PORT"
    )
    listen: str | None = _option(
        None,
        "where others reach this machine; off loopback, set THINWIRE_SECRET (default: loopback, or the "
        "interface that leads to the run)",
        type=str,
        metavar="HOST[:PORT]",
    )
    min_workers: int | None = _option(
        None, f"with fewer, steps wait for joiners (default: {Limits.min_workers})", type=int, least=1
    )
    heartbeat_timeout: float | None = _option(
        None,
        f"seconds of silence after which a worker is dropped (default: {Limits.heartbeat_timeout:g})",
        type=float,
    )
    straggler_timeout: float | None = _option(
        None,
        f"seconds for which a live worker may hold up the others (default: {Limits.straggler_timeout:g})",
        type=float,
    )

    # With --model, the options that got no flag. Their values are stand-ins until the run settles them.
    left_open: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for option in self._flags():
            value, least = getattr(self, option.name), option.metadata["least"]
            if isinstance(value, int | float) and not least <= value < 2**31:
                raise InputError(f"{flag(option.name)} must be from {least} to {2**31 - 1}, not {value}")
        if self.clip is None:
            object.__setattr__(self, "clip", 0.0 if self.overlap else 1.0)
        self._check_optimizer()
        self._check_elastic()
        if not self.out:
            raise InputError("--out is empty: name a folder")
        if self.lr == 0:
            raise InputError("--lr must be above 0")
        if self.warmup > 1:
            raise InputError(f"--warmup is a share of the steps, from 0 to 1, not {self.warmup}")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"--betas must be at least 0 and below 1, not {self.betas}")
        for name in ("layers", "width", "heads") if self.model is not None else ():
            if getattr(self, name) != getattr(TrainOptions, name):
                raise InputError(
                    f"{flag(name)} sizes the built-in model, and would have no effect on --model"
                )
        if self.columns != Columns() and not self.data:
            raise InputError("a column is named, but there is no --data")
        if self.width % self.heads:
            raise InputError(f"--width {self.width} must be a multiple of --heads {self.heads}")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise InputError("--device cuda: torch finds no GPU here")
        if self.backend == "nccl" and not self.uses_cuda:
            raise InputError("--backend nccl needs GPUs: use gloo")

    def _check_optimizer(self) -> None:
        takers = {
            **dict.fromkeys(("kernel", "momentum_bits"), (*VOTING, "lion")),
            **dict.fromkeys(("overlap", "vote_rounds"), VOTING),
            **dict.fromkeys(LOCAL_SGD_OPTIONS, ("local",)),
        }
        for name, optimizers in takers.items():
            if getattr(self, name) != getattr(TrainOptions, name) and self.optimizer not in optimizers:
                raise InputError(
                    f"{flag(name)} is for --optimizer {', '.join(optimizers)}, and would have no effect on "
                    f"{self.optimizer}"
                )
        if self.overlap and (self.clip or self.dtype == "fp16"):
            cause = "--clip" if self.clip else "the loss scaling of --dtype fp16"
            raise InputError(f"--overlap sends signs during the backward pass, so it cannot go with {cause}")
        if self.outer_lr == 0 or self.outer_momentum >= 1:
            raise InputError("--outer-lr must be above 0, and --outer-momentum below 1")
        if self.fragments * max(self.delay, 1) > self.sync_interval:
            raise InputError(
                f"--sync-interval {self.sync_interval} has no room for --fragments {self.fragments} with "
                f"--delay {self.delay}: each needs a step, and ends before the next begins"
            )

    def _check_elastic(self) -> None:
        if not self.is_elastic:
            for name in ("listen", *_LIMITS):
                if getattr(self, name) is not None:
                    raise InputError(f"{flag(name)} would have no effect without --elastic or --join")
            return
        mode = "--elastic" if self.join is None else "--join"
        if self.optimizer not in WITHOUT_DDP:
            raise InputError(
                f"{mode} needs --optimizer vote, average, muon or local: DDP cannot lose a worker"
            )
        if self.backend != "gloo":
            raise InputError(f"{mode} always uses Gloo, on GPUs too: leave out --backend {self.backend}")
        for name in ("join", "listen"):
            if getattr(self, name) == "":
                raise InputError(f"{flag(name)} is empty: give an address, such as 10.0.0.1:29501")
        for name in ("heartbeat_timeout", "straggler_timeout", "timeout"):
            if (seconds := getattr(self, name)) is not None and not 0 < seconds <= MAX_SECONDS:
                raise InputError(f"{flag(name)} must be above 0 and at most {MAX_SECONDS}, not {seconds:g}")

    @property
    def is_elastic(self) -> bool:
        return self.elastic or self.join is not None

    @property
    def limits(self) -> Limits:
        given = {name: value for name in _LIMITS if (value := getattr(self, name)) is not None}
        return Limits(**given, timeout=self.timeout)

    @property
    def local_workers(self) -> int:
        """How many a launcher starts."""
        return self.workers or (self.shard if self.join else DEFAULT_WORKERS)

    @property
    def columns(self) -> Columns:
        return Columns.named_by(self)

    @property
    def uses_cuda(self) -> bool:
        return self.device != "cpu" and torch.cuda.is_available()

    @property
    def shards_on_cpu(self) -> bool:
        return self.shard > 1 and not self.uses_cuda

    @property
    def rate_factor(self) -> int:
        """On noisy gradients AdamW's steps are shorter than its rate, and sign steps are not."""
        return 4 if self.optimizer in ("adamw", "local") else 1

    def learning_rate(self, step: int) -> float:
        """Linear warm-up, then a cosine down to a tenth. `step` counts from 0."""
        peak = self.lr or 2e-3 * self.rate_factor
        warmup = round(self.warmup * self.steps)
        if step < warmup:
            return peak * (step + 1) / warmup
        return peak * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (self.steps - warmup)))

    @classmethod
    def _flags(cls) -> list[Field[Any]]:
        return [option for option in fields(cls) if option.metadata]

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        for option in cls._flags():
            argument = dict(option.metadata["argument"])
            if "default" not in argument["help"] and option.default is not None and "type" in argument:
                argument["help"] += " (default: %(default)s)"
            default = None if option.name in _FROM_THE_MODEL else option.default
            parser.add_argument(flag(option.name), default=default, **argument)

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "TrainOptions":
        """From parsed flags or JSON, both of which give lists."""
        chosen: dict[str, Any] = {f.name: v for f in fields(cls) if (v := values.get(f.name)) is not None}
        if "model" in chosen:
            chosen.setdefault("left_open", [name for name in _FROM_THE_MODEL if name not in chosen])
        chosen |= {name: tuple(value) for name, value in chosen.items() if isinstance(value, list)}
        return cls(**chosen)


def weight_dtype(optimizer: str, dtype: str) -> torch.dtype:
    """AdamW and the DDP baselines get their usual best: fp32 weights, and autocast for the low precision."""
    return DTYPES[dtype] if optimizer in VOTING else torch.float32


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
