"""Trains a small model on synthetic data through `auto_accelerate`, alone or under torchrun.

    python -m thinwire.recipes.auto_train --model_type toy
    torchrun --nproc-per-node 2 -m thinwire.recipes.auto_train --model_type llama --distributed \\
        --load_strategy --use_fsdp --use_amp --use_module_replace

With --output_dir it saves after each epoch and on Ctrl-C, and the same command resumes.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from thinwire._utils.console import route_notices
from thinwire._utils.processes import exit_status, is_first_on_host
from thinwire.auto import Result, Strategy, auto_accelerate
from thinwire.errors import InputError, ThinwireError, warn
from thinwire.optim import LocalSGD
from thinwire.recipes.auto_models import MODEL_TYPES, Example, example_for
from thinwire.train.folder import Program, RunFolder
from thinwire.train.job import Job
from thinwire.train.launcher import LaunchOptions, Worker, launch, under_torchrun
from thinwire.train.loop import TrainingLoop
from thinwire.train.run_record import RunRecord

_NUMBERS = {
    "datasize": (200, "examples"),
    "epoch": (2, "passes over them"),
    "hidden_size": (32, "the model's width"),
    "head_num": (4, "attention heads"),
    "layer_num": (3, "blocks"),
    "seq_length": (16, "tokens in an example"),
    "batchsize": (8, "examples in a step, over all ranks"),
    "in_size": (16, "the toy's inputs"),
    "out_size": (8, "the toy's outputs"),
    "log_interval": (10, "steps between lines"),
    "local_sgd_sync_interval": (1, "steps between syncs"),
    "local_sgd_warmup_steps": (0, "first steps, which average gradients"),
}
_SWITCHES = {
    "distributed": "insist on torchrun, which is used either way",
    "user_created_dataloader": "make the loader here, not in auto_accelerate",
    "load_strategy": "apply the --use_ methods and no others, with no search",
    "optim_grouped_params": "decay weights at 0.01, and biases at 0",
    "use_fsdp": "shard the model",
    "use_amp": "compute in 16 bits",
    "use_fp8": "multiply in 8 bits",
    "emulate_fp8": "with --use_fp8, on hardware that has none",
    "use_checkpointing": "recompute activations",
    "use_module_replace": "fuse attention and norms",
    "use_local_sgd": "with --use_fsdp, the ranks form 2 replicas",
    "overwrite_output_dir": "start again, in place of resuming",
}
_OUTER_SGD = {
    "outer_optim_class": "SGD",
    "outer_optim_kwargs": {"lr": 0.7, "momentum": 0.8, "nesterov": True},
}
_DEFAULTS = {name: default for name, (default, _) in _NUMBERS.items()} | dict.fromkeys(_SWITCHES, False)
_OF_ONE_START = ("distributed", "time_limit", "output_dir", "overwrite_output_dir")
_MAY_CHANGE = ("epoch", "log_interval")
_FIXED = [
    name
    for name in ("model_type", "outer_optim_class", *_DEFAULTS)
    if name not in _OF_ONE_START + _MAY_CHANGE
]
PROGRAM = Program("auto_train", _FIXED, results=())


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """A flag that is not given comes from the run that resumes, or else is the default."""
    parser = argparse.ArgumentParser(
        "thinwire.recipes.auto_train",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--model_type", required=True, choices=MODEL_TYPES)
    for name, (default, meaning) in _NUMBERS.items():
        parser.add_argument(f"--{name}", type=int, metavar="N", help=f"{meaning} ({default})")
    for name, meaning in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    parser.add_argument("--outer_optim_class", choices=["none", "sgd"])
    parser.add_argument("--time_limit", type=float, metavar="SECONDS", help="for the search (60)")
    parser.add_argument("--output_dir", metavar="DIR", help="for checkpoints and metrics (none are kept)")
    given = vars(parser.parse_args(argv))
    folder = _folder_of(given)
    # `strategy` has no flag: it is the JSON of the one that the run began with.
    defaults = {
        **_DEFAULTS,
        "outer_optim_class": "none",
        "time_limit": None,
        "output_dir": None,
        "strategy": None,
    }
    args = argparse.Namespace(**defaults | (folder.resume_options(given) if folder else given))
    for name, (default, _) in _NUMBERS.items():
        if getattr(args, name) < min(default, 1):
            raise InputError(f"--{name} must be at least {min(default, 1)}")
    if args.datasize < args.batchsize:
        raise InputError(f"--datasize {args.datasize} is less than one batch of {args.batchsize}")
    if args.output_dir == "":
        raise InputError("--output_dir is empty: name a folder")
    needs = {
        "emulate_fp8": "use_fp8",
        "outer_optim_class": "use_local_sgd",
        "overwrite_output_dir": "output_dir",
    }
    needs |= {name: "use_local_sgd" for name in _NUMBERS if name.startswith("local_sgd")}
    for name, switch in needs.items():
        if getattr(args, name) != defaults[name] and not getattr(args, switch):
            warn(f"--{name} has no effect without --{switch}")
    return args


def _folder_of(flags: dict[str, Any]) -> RunFolder | None:
    path = flags.get("output_dir")
    return RunFolder(path, PROGRAM, overwrite=flags.get("overwrite_output_dir", False)) if path else None


def methods_for(args: argparse.Namespace, ranks: int) -> list[Any]:
    local = {"sync_interval": args.local_sgd_sync_interval, "warmup_steps": args.local_sgd_warmup_steps}
    is_hybrid = args.use_fsdp and args.use_local_sgd and ranks > 1
    if is_hybrid and ranks % 2:
        raise InputError(f"--use_fsdp with --use_local_sgd makes 2 replicas, which {ranks} ranks cannot form")
    wanted = [
        (is_hybrid, ("parallel_mode", ([("zero", ranks // 2), ("data", 2)], None))),
        (args.use_fsdp, "fsdp"),
        (args.use_amp, "amp_native"),
        (args.use_fp8, ("fp8", {"emulate": args.emulate_fp8, "exclude": ["lm_head"]})),
        (args.use_checkpointing, "checkpoint"),
        (args.use_module_replace, "module_replace"),
        (args.use_local_sgd, ("local_sgd", local | (_OUTER_SGD if args.outer_optim_class == "sgd" else {}))),
    ]
    return [method for is_used, method in wanted if is_used]


def grouped_parameters(model: nn.Module) -> list[dict[str, Any]]:
    named = list(model.named_parameters())
    return [
        {
            "params": [param for name, param in named if name.endswith("bias") == is_bias],
            "weight_decay": decay,
        }
        for is_bias, decay in ((False, 0.01), (True, 0.0))
    ]


def accelerate(args: argparse.Namespace, example: Example, ranks: int) -> tuple[Result, Strategy]:
    if args.batchsize % ranks:
        raise InputError(f"--batchsize {args.batchsize} does not divide among {ranks} ranks")
    data: dict[str, Any] = {
        "dataloader_args": {"batch_size": args.batchsize, "shuffle": True, "drop_last": True}
    }
    if args.user_created_dataloader:
        data = {"sample_batch": example.dataset[: args.batchsize // ranks], "batch_size": args.batchsize}
    choice: dict[str, Any] = {"load_strategy" if args.load_strategy else "included": methods_for(args, ranks)}
    if args.strategy and not args.load_strategy:  # another search might end elsewhere
        choice = {"load_strategy": Strategy.from_json(args.strategy)}
    try:
        _, result, strategy = auto_accelerate(
            example.model,
            torch.optim.AdamW,
            None if args.user_created_dataloader else example.dataset,
            example.loss,
            model_input_format=example.input_format,
            optim_args={"lr": 1e-3},
            optim_param_func=grouped_parameters if args.optim_grouped_params else None,
            time_limit=args.time_limit,
            verbose=True,
            **choice,
            **data,
        )
    except ValueError as error:  # its arguments come from the flags
        raise InputError(str(error)) from error
    if result is None:
        raise ThinwireError("no strategy works")
    if args.user_created_dataloader:
        sampler: Any = DistributedSampler(example.dataset, result.args["data_size"], result.args["data_rank"])
        loader: Any = DataLoader(example.dataset, args.batchsize // ranks, sampler=sampler, drop_last=True)
        loader.set_epoch = sampler.set_epoch
        result = result._replace(dataloader=loader)
    return result, strategy


class AutoJob(Job):
    """The usual loop around what `auto_accelerate` returns. It evaluates and saves after each epoch."""

    steps_flag = "--epoch"

    def __init__(self, args: argparse.Namespace, worker: Worker) -> None:
        super().__init__(worker)
        self._args, self.folder, self.log_every = args, _folder_of(vars(args)), args.log_interval
        self.require_agreement({"--epoch": args.epoch, "giving --output_dir": self.folder is not None})
        torch.manual_seed(0)
        self._example = example_for(args)
        result, self.strategy = accelerate(args, self._example, self.group.size)
        assert result.optim is not None and result.dataloader is not None and result.loss_func is not None
        self.model, self.optimizer, self.scaler = result.model, result.optim, result.args["grad_scaler"]
        self._loader, self._loss_func, self._prepare = (
            result.dataloader,
            result.loss_func,
            result.prepare_input,
        )
        self.eval_every = self.save_every = self._steps_an_epoch = len(self._loader)
        self._batches: Iterator[Any] | None = None

    @property
    def steps(self) -> int:
        return int(self._args.epoch * self._steps_an_epoch)

    @property
    def tokens_a_step(self) -> int:
        """Each example of the toy counts as one."""
        args = self._args
        return int(args.batchsize // self.group.size * (1 if args.model_type == "toy" else args.seq_length))

    @property
    def local_steps(self) -> int:
        return int(self._args.local_sgd_sync_interval) if isinstance(self.optimizer, LocalSGD) else 0

    def record(self) -> RunRecord:
        options = {name: value for name, value in vars(self._args).items() if name not in _OF_ONE_START}
        options["strategy"] = self._args.strategy or self.strategy.to_json()
        return RunRecord(PROGRAM.name, options, {}, self.initial_loss)

    def backward(self) -> float:
        epoch, taken = divmod(self.totals.step, self._steps_an_epoch)
        if self._batches is None or not taken:
            self._loader.set_epoch(epoch)
            # A loader draws a random number as it starts, which a resume in mid-epoch has drawn already.
            with torch.random.fork_rng([], enabled=taken > 0):
                self._batches = itertools.islice(iter(self._loader), taken, None)
        self.optimizer.zero_grad()
        loss = self._loss(next(self._batches))
        loss.backward()
        return loss.item()

    def update(self) -> None:
        self.optimizer.step()

    def evaluate(self, *, briefly: bool) -> float:
        self.model.eval()
        loss = self._loss(self._example.held_out).item()
        self.model.train()
        return float(sum(self.group.share("validation", loss)) / self.group.size)

    def _loss(self, batch: Any) -> Tensor:
        batch = self._prepare(batch, self.device)
        output = self.model(**batch) if self._example.input_format else self.model(batch)
        loss: Tensor = self._loss_func(batch, output)
        return loss

    def describe_step(self, row: dict[str, Any], seconds: float) -> str:
        epoch = (row["step"] - 1) // self._steps_an_epoch
        return f"epoch {epoch}  loss {row['loss']:.4f}  {1000 * seconds:.1f} ms a step"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    route_notices(show=is_first_on_host())
    return exit_status(lambda: _launch(parse(argv)))


def _launch(args: argparse.Namespace) -> int:
    if args.distributed and not under_torchrun():
        raise InputError(
            "--distributed needs a launcher: torchrun --nproc-per-node 2 -m thinwire.recipes.auto_train"
        )
    options = LaunchOptions(backend=None, timeout=dist.default_pg_timeout.total_seconds())
    return launch(options, None, lambda worker: TrainingLoop(AutoJob(args, worker), worker).run())


if __name__ == "__main__":
    sys.exit(main())
