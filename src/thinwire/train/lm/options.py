"""The options of `thinwire train`. The dataclass is the source of the flags."""

import argparse
import math
from collections import ChainMap
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch

from thinwire.checkpoint import INDEX_FILE
from thinwire.data import Columns
from thinwire.errors import InputError
from thinwire.kernels import available_kernels
from thinwire.optim.methods import METHODS, Method
from thinwire.train.flags import flag, option, options_of
from thinwire.train.folder import Program, RunFolder
from thinwire.train.launcher import LaunchOptions
from thinwire.train.lm.choice import AUTO, STREAMING, Choice, choose_by_options
from thinwire.train.lm.models import WEIGHTS
from thinwire.train.lm.optimizers import CHOSEN_BY_BITS, methods_that_take
from thinwire.train.trackers import TRACKERS

PROGRAM = "thinwire train"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRETRAINED_CONTEXT = 512
DATA_OPTIONS = ("data", *(f"{entry.name}_column" for entry in fields(Columns)))
# These may differ by machine.
OWN_OPTIONS = (*DATA_OPTIONS, "momentum_bits", "batch_size", "accumulation", "dtype", "report_to")
_SIZES = ("layers", "width", "heads")
_FIXED = ("model", *_SIZES, "context", "optimizer", "seed")
_FROM_THE_MODEL = ("context", "batch_size", "steps", "lr", "weight_decay")
_LAUNCH_OPTIONS = [entry.name for entry in fields(LaunchOptions)]
_DEFAULT_RATES = ", ".join(f"{method.lr:g} for {name}" for name, method in METHODS.items())
_BETAS, _STREAMING_BETAS = (0.9, 0.95), (0.9, METHODS[STREAMING].beta2)
_METHODS_HELP = "; ".join(f"{method.name} {method.help}" for method in METHODS.values())


def _read_bits(text: str) -> float | str:
    try:
        return text if text == AUTO else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"it is a number such as 0.2, or auto, not {text!r}") from None


@dataclass(frozen=True)
class TrainOptions(LaunchOptions):
    of_one_start = (
        *("out", "kernel", "overlap", "vote_rounds", "compute_dtype", "left_open", "reason"),
        *_LAUNCH_OPTIONS,
    )

    data: tuple[str, ...] = option(
        (),
        "files, folders or globs of text or tables. The last tenth, up to 65,536 tokens, is held out for "
        "validation (default: the help topics that ship with Python)",
        nargs="+",
        metavar="PATH",
    )
    own_data: bool = option(
        False, "let each machine train on different --data; the first machine's held-out part is sent to all"
    )
    out: str = option("runs/train", "the folder for results; a run that is there resumes", metavar="DIR")
    steps: int = option(
        600, "optimizer steps (default: 600; with --model, one pass over the data if that is less)", least=1
    )
    batch_size: int = option(
        8,
        f"sequences in one forward pass of one worker (default: 8; with --model, up to {PRETRAINED_CONTEXT} "
        "tokens)",
        least=1,
    )
    accumulation: int = option(1, "forward passes whose gradients add up to one step", least=1)
    balance: bool = option(
        False, "under a vote with --accumulation, move forward passes from slow workers to fast ones"
    )
    seed: int = option(0, "for the initial weights and the batches")

    text_column: str | None = option(None, "the column of plain text", metavar="NAME")
    prompt_column: str | None = option(None, "the column of prompts", metavar="NAME")
    completion_column: str | None = option(None, "the column of answers", metavar="NAME")
    messages_column: str | None = option(None, "the column of chats", metavar="NAME")
    chosen_column: str | None = option(None, "the column of preferred answers", metavar="NAME")

    model: str | None = option(
        None, "the name or folder of a Hugging Face causal model (default: a small byte-level GPT)"
    )
    layers: int = option(2, "transformer blocks of that GPT", least=1)
    width: int = option(96, "its hidden size", least=1)
    heads: int = option(4, "its attention heads", least=1)
    context: int = option(
        32,
        f"tokens in a sequence (default: 32; with --model, at most {PRETRAINED_CONTEXT})",
        least=1,
    )
    dtype: str = option(
        "fp32",
        "under a vote, the dtype of the weights; other optimizers keep fp32 weights and compute in it",
        choices=list(DTYPES),
    )
    compute_dtype: str | None = option(
        None,
        "the dtype that this machine computes in, if the weights are fp32 (default: --dtype)",
        choices=list(DTYPES),
    )

    optimizer: str = option(
        AUTO,
        f"{_METHODS_HELP}. The default, auto, takes streaming in an elastic run or with one replica. "
        "Otherwise it times the link, and takes muon if a vote would add at most a fifth to a step",
        choices=ChainMap[str, Any]({AUTO: None}, METHODS),
    )
    bits: float | str | None = option(
        None,
        "for streaming and local, the bits that a worker may send for each parameter and step. With auto it "
        "sends what the link carries, so the run is not exactly repeatable (default: auto for streaming)",
        positive=True,
        type=_read_bits,
    )
    lr: float | None = option(
        None,
        f"the peak learning rate (default: {_DEFAULT_RATES}; with --model, derived from the size of its "
        "hidden states, and at most 0.0001)",
        positive=True,
    )
    betas: tuple[float, float] | None = option(
        None,
        f"decay rates of the momenta (default: {_STREAMING_BETAS} for streaming, and otherwise {_BETAS})",
        type=float,
        nargs=2,
        metavar="BETA",
    )
    weight_decay: float = option(0.1, "applies to matrices only (default: 0.1; with --model, 0)")
    warmup: float = option(0.1, "the share of steps that warm up; a cosine then falls to a tenth of --lr")
    clip: float | None = option(None, "the largest gradient norm; 0 for none (default: 1, 0 with --overlap)")
    overlap: bool = option(False, "under a vote, send during the backward pass; excludes --clip and fp16")
    vote_rounds: int = option(
        2, "1 saves a round trip, but each of N workers sends N - 1 bits a parameter", choices=[1, 2]
    )
    momentum_bits: int = option(32, "8 saves memory under a vote or --optimizer lion", choices=[8, 32])
    kernel: str = option("auto", "which CPU kernels to use", choices=["auto", *available_kernels()])

    sync_interval: int = option(50, "steps between two syncs", least=1)
    compress: str = option("none", "how a sync is encoded", choices=["none", "int8", "int4", "sparse"])
    outer_lr: float = option(1.0, "the learning rate of the outer step at each sync", positive=True)
    outer_momentum: float = option(0.5, "the Nesterov momentum of the outer step; 0 for none")
    fragments: int = option(1, "parts of the model that sync in turn", least=1)
    delay: int = option(0, "steps to take while a fragment is being sent")

    eval_every: int = option(100, "steps between validations", least=1)
    eval_tokens: int = option(2**16, "the most held-out tokens that a validation reads", least=1)
    save_every: int = option(100, "steps between checkpoints", least=1)
    report_to: tuple[str, ...] = option(
        (),
        "tensorboard, wandb or both get the metrics too, if this machine writes them (default: none)",
        nargs="+",
        choices=[*TRACKERS, "none"],
        metavar="TRACKER",
    )

    # With --model, the options that got no flag. Their values are stand-ins until the run settles them.
    left_open: tuple[str, ...] = ()
    reason: str = ""  # for the optimizer, if this start has chosen it

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> Self:
        """An option that is not among `flags` comes from the run that resumes, or else is the default."""
        given = {entry.name: flags[entry.name] for entry in options_of(cls) if entry.name in flags}
        if given.get("optimizer") == AUTO:  # a run chooses only once
            del given["optimizer"]
        values = (folder := run_folder(given.get("out", cls.out), None)).resume_options(given)
        if saved := folder.resumed():
            _require_same_state(folder, saved.options, values)
        values = {name: v for name, v in values.items() if name in given or _has_effect(name, values)}
        if values.get("overlap") and "clip" not in given:
            values.pop("clip", None)
        if values.get("model") is not None:
            values["left_open"] = [name for name in _FROM_THE_MODEL if name not in given]
        return cls.from_values(values)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "none" in self.report_to and len(set(self.report_to)) > 1:
            raise InputError("--report-to none excludes a tracker: give one or the other")
        object.__setattr__(self, "report_to", tuple(name for name in TRACKERS if name in self.report_to))
        if self.clip is None:
            object.__setattr__(self, "clip", 0.0 if self.overlap else 1.0)
        if self.optimizer == AUTO and (
            choice := choose_by_options(self._changed, is_elastic=self.is_elastic)
        ):
            vars(self).update(choice._asdict())
        if self.optimizer == STREAMING and self.bits is None:
            object.__setattr__(self, "bits", AUTO)
        if self.optimizer != AUTO:  # or else the workers choose, and `with_choice` comes here again
            object.__setattr__(self, "lr", self.lr or self.method.lr)
            if self.betas is None and self.method.beta2 is not None:
                object.__setattr__(self, "betas", _STREAMING_BETAS if self.optimizer == STREAMING else _BETAS)
            self._check_optimizer()
        if self.warmup > 1:
            raise InputError(f"--warmup is a share of the steps, from 0 to 1, not {self.warmup}")
        if not all(0 <= beta < 1 for beta in self.betas or ()):
            raise InputError(f"--betas must be at least 0 and below 1, not {self.betas}")
        for name in _SIZES if self.model is not None else ():
            if getattr(self, name) != getattr(TrainOptions, name):
                raise InputError(
                    f"{flag(name)} sizes the built-in model, and would have no effect on --model"
                )
        if self.columns != Columns() and not self.data:
            raise InputError("a column is named, but there is no --data")
        if self.width % self.heads:
            raise InputError(f"--width {self.width} must be a multiple of --heads {self.heads}")

    def _check_optimizer(self) -> None:
        for name in self._changed:
            if (takers := methods_that_take(name)) and self.optimizer not in takers:
                raise InputError(
                    f"{flag(name)} is for --optimizer {', '.join(takers)}, and would have no effect "
                    f"on {self.optimizer}"
                )
            if self.bits is not None and name in CHOSEN_BY_BITS:
                raise InputError(
                    f"--bits chooses the schedule, the encoding and the outer step: leave out {flag(name)}"
                )
        names = ", ".join(name for name, method in METHODS.items() if not method.uses_ddp)
        if self.is_elastic and self.method.uses_ddp:
            raise InputError(f"an elastic run needs --optimizer {names}: DDP cannot lose a worker")
        if self.device == "mps" and self.method.uses_ddp:
            raise InputError(f"--device mps needs --optimizer {names}: DDP cannot send its tensors")
        if self.method.votes and self.dtype not in ("fp32", self.arithmetic):
            raise InputError(
                f"under a vote --dtype {self.dtype} is that of the weights, so --compute-dtype "
                f"{self.compute_dtype} is not possible: it needs a run with --dtype fp32"
            )
        if self.overlap and (self.clip or self.arithmetic == "fp16"):
            cause = "--clip" if self.clip else "the loss scaling of --dtype fp16"
            raise InputError(f"--overlap sends signs during the backward pass, so it cannot go with {cause}")
        if self.outer_momentum >= 1:
            raise InputError(f"--outer-momentum must be below 1, not {self.outer_momentum}")
        if self.fragments * max(self.delay, 1) > self.sync_interval:
            raise InputError(
                f"--sync-interval {self.sync_interval} has no room for --fragments {self.fragments} with "
                f"--delay {self.delay}: each needs a step, and ends before the next begins"
            )

    def with_choice(self, choice: Choice) -> Self:
        return replace(self, optimizer=choice.optimizer, reason=choice.reason)

    @property
    def _changed(self) -> list[str]:
        """The options that differ from their defaults."""
        return [entry.name for entry in options_of(self) if getattr(self, entry.name) != entry.default]

    @property
    def recorded(self) -> dict[str, Any]:
        return {name: value for name, value in super().recorded.items() if _has_effect(name, vars(self))}

    @property
    def method(self) -> Method:
        return METHODS[self.optimizer]

    @property
    def arithmetic(self) -> str:
        """The dtype in which this machine computes."""
        return self.compute_dtype or self.dtype

    @property
    def columns(self) -> Columns:
        return Columns.named_by(self)

    def learning_rate(self, step: int) -> float:
        """Linear warm-up, then a cosine down to a tenth. `step` counts from 0."""
        assert self.lr is not None
        warmup = round(self.warmup * self.steps)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (self.steps - warmup)))


def _require_same_state(folder: RunFolder, saved: dict[str, Any], values: dict[str, Any]) -> None:
    """For a resume. Unlike the fixed options, one depends on the optimizer, and a record may lack one."""
    method = METHODS.get(saved.get("optimizer", ""))
    if method and method.votes and saved.get("dtype") != values.get("dtype"):
        raise folder.refusal(
            f"{folder.path} holds a run with --dtype {saved['dtype']}, not {values['dtype']}"
        )
    if (had := saved.get("own_data", False)) != values.get("own_data", False):
        raise folder.refusal(f"{folder.path} holds a run {'with' if had else 'without'} --own-data")


def _has_effect(name: str, values: dict[str, Any]) -> bool:
    """An option without one is left out of the record, since only its default would be accepted."""
    if name in _SIZES:
        return values.get("model") is None
    if name in ("own_data", "balance", "report_to"):
        return bool(values.get(name))
    if name == "bits":
        return values.get(name) is not None
    if name in CHOSEN_BY_BITS and values.get("bits") is not None:
        return False
    return values["optimizer"] in (methods_that_take(name) or [AUTO, *METHODS])


def run_folder(out: str, model: str | None) -> RunFolder:
    results = (WEIGHTS, INDEX_FILE, *(() if model is None else ("config.json", "tokenizer.json")))
    program = Program(PROGRAM, _FIXED, results, DATA_OPTIONS, flag, "out", overwrite_option=None)
    return RunFolder(out, program)


def weight_dtype(optimizer: str, dtype: str) -> torch.dtype:
    """AdamW and the DDP baselines get their usual best: fp32 weights, and autocast for the low precision."""
    return DTYPES[dtype] if METHODS[optimizer].votes else torch.float32
