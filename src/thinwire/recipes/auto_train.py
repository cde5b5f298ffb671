"""Trains a small model on synthetic data through `auto_accelerate`, alone or under torchrun.

    python -m thinwire.recipes.auto_train --model_type toy
    torchrun --nproc-per-node 2 -m thinwire.recipes.auto_train --model_type llama --distributed \\
        --load_strategy --use_fsdp --use_amp --use_module_replace

With --output_dir it saves after each epoch and on Ctrl-C, and the same command resumes.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from thinwire._utils.console import route_notices
from thinwire._utils.processes import exit_status, is_first_on_host
from thinwire.auto import Result, Strategy, auto_accelerate
from thinwire.errors import InputError, ThinwireError, warn
from thinwire.recipes.auto_models import Example, ExampleOptions, example_for
from thinwire.recipes.help_screen import HelpScreen
from thinwire.train.flags import option
from thinwire.train.folder import Program, RunFolder
from thinwire.train.job import Job
from thinwire.train.launcher import LaunchOptions, Worker, launch, under_torchrun
from thinwire.train.loop import TrainingLoop
from thinwire.train.run_record import RunRecord

_OUTER_SGD = {
    "outer_optim_class": "SGD",
    "outer_optim_kwargs": {"lr": 0.7, "momentum": 0.8, "nesterov": True},
}
_NEEDS = {
    "emulate_fp8": "use_fp8",
    "overwrite_output_dir": "output_dir",
    "outer_optim_class": "use_local_sgd",
    "local_sgd_sync_interval": "use_local_sgd",
    "local_sgd_warmup_steps": "use_local_sgd",
    "bits": "use_streaming",
}
_SCREEN = HelpScreen(
    "auto_train",
    "Trains a small model on synthetic data through auto_accelerate, alone or under torchrun. It searches "
    "for the fastest strategy that includes the --use_ methods.",
    {
        "Model and data": [
            "model_type",
            "hidden_size",
            "layer_num",
            "datasize",
            "batchsize",
            "epoch",
            "output_dir",
        ],
        "Strategy": [
            *("load_strategy", "time_limit", "use_fsdp", "use_offload", "use_amp", "use_fp8"),
            *("use_checkpointing", "use_module_replace", "use_local_sgd", "local_sgd_sync_interval"),
            *("use_streaming", "bits"),
        ],
    },
    "the model's other sizes, the options of local SGD, and variants of the loop",
)


@dataclass(frozen=True)
class AutoOptions(ExampleOptions):
    of_one_start = ("distributed", "time_limit", "output_dir", "overwrite_output_dir")

    epoch: int = option(2, "passes over the examples", least=1)
    log_interval: int = option(10, "steps between lines", least=1)
    distributed: bool = option(False, "insist on torchrun, which is used either way")
    user_created_dataloader: bool = option(False, "make the loader here, not in auto_accelerate")
    optim_grouped_params: bool = option(False, "decay weights at 0.01, and biases at 0")
    load_strategy: bool = option(False, "apply the --use_ methods and no others, with no search")
    time_limit: float | None = option(None, "seconds for the search (default: 60)")
    use_fsdp: bool = option(False, "shard the model")
    use_offload: bool = option(False, "keep weights, gradients and optimizer state in host memory")
    use_amp: bool = option(False, "compute in 16 bits")
    use_fp8: bool = option(False, "multiply in 8 bits")
    emulate_fp8: bool = option(False, "with --use_fp8, on hardware that has none")
    use_checkpointing: bool = option(False, "recompute activations")
    use_module_replace: bool = option(False, "fuse attention and norms")
    use_local_sgd: bool = option(False, "sync only every few steps; with --use_fsdp, 2 replicas")
    local_sgd_sync_interval: int = option(1, "steps between syncs", least=1)
    local_sgd_warmup_steps: int = option(0, "first steps, which average gradients")
    outer_optim_class: str = option("none", "of local SGD", choices=["none", "sgd"])
    use_streaming: bool = option(False, "Muon that syncs in the background; with --use_fsdp, 2 replicas")
    bits: float | None = option(
        None, "bits to stream for a parameter and step (default: auto)", positive=True
    )
    output_dir: str | None = option(None, "for checkpoints and metrics (default: none are kept)")
    overwrite_output_dir: bool = option(False, "start again, in place of resuming")

    strategy: str | None = None  # the JSON of the one that the run began with


_MAY_CHANGE = ("epoch", "log_interval", "strategy", *AutoOptions.of_one_start)
_FIXED = [entry.name for entry in fields(AutoOptions) if entry.name not in _MAY_CHANGE]
PROGRAM = Program("auto_train", _FIXED, results=())


def parse(argv: Sequence[str]) -> AutoOptions:
    """A flag that is not given comes from the run that resumes, or else is the default."""
    given = AutoOptions.read_flags(argv, _SCREEN.parser())
    folder = _folder_of(given)
    args = AutoOptions.from_values(folder.resume_options(given) if folder else given)
    if args.datasize < args.batchsize:
        raise InputError(f"--datasize {args.datasize} is less than one batch of {args.batchsize}")
    for name, switch in _NEEDS.items():
        if getattr(args, name) != getattr(AutoOptions, name) and not getattr(args, switch):
            warn(f"--{name} has no effect without --{switch}")
    return args


def _folder_of(flags: dict[str, Any]) -> RunFolder | None:
    path, overwrite = flags.get("output_dir"), flags.get("overwrite_output_dir", False)
    return None if path is None else RunFolder(path, PROGRAM, overwrite=overwrite)


def methods_for(args: AutoOptions, ranks: int) -> list[Any]:
    local = {"sync_interval": args.local_sgd_sync_interval, "warmup_steps": args.local_sgd_warmup_steps}
    is_hybrid = args.use_fsdp and (args.use_local_sgd or args.use_streaming) and ranks > 1
    if is_hybrid and ranks % 2:
        other = "--use_local_sgd" if args.use_local_sgd else "--use_streaming"
        raise InputError(f"--use_fsdp with {other} makes 2 replicas, which {ranks} ranks cannot form")
    wanted = [
        (is_hybrid, ("parallel_mode", ([("zero", ranks // 2), ("data", 2)], None))),
        (args.use_fsdp, "fsdp"),
        (args.use_offload, "offload"),
        (args.use_amp, "amp_native"),
        (args.use_fp8, ("fp8", {"emulate": args.emulate_fp8, "exclude": ["lm_head"]})),
        (args.use_checkpointing, "checkpoint"),
        (args.use_module_replace, "module_replace"),
        (args.use_local_sgd, ("local_sgd", local | (_OUTER_SGD if args.outer_optim_class == "sgd" else {}))),
        (args.use_streaming, ("streaming", {"bits": args.bits})),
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


def accelerate(args: AutoOptions, example: Example, ranks: int) -> tuple[Result, Strategy]:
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

    def __init__(self, args: AutoOptions, worker: Worker) -> None:
        super().__init__(worker)
        self.folder, self.log_every = _folder_of(vars(args)), args.log_interval
        self.require_agreement({"--epoch": args.epoch, "giving --output_dir": self.folder is not None})
        torch.manual_seed(0)
        self._example = example_for(args)
        result, self.strategy = accelerate(args, self._example, self.group.size)
        assert result.optim is not None and result.dataloader is not None and result.loss_func is not None
        self.model, self.optimizer, self.scaler = result.model, result.optim, result.args["grad_scaler"]
        self._loader, self._loss_func = result.dataloader, result.loss_func
        self._prepare = result.prepare_input
        self._batches: Iterator[Any] | None = None

        self.eval_every = self.save_every = self._steps_an_epoch = len(self._loader)
        self.steps = args.epoch * self._steps_an_epoch
        tokens_an_example = 1 if args.model_type == "toy" else args.seq_length
        self.tokens_a_step = args.batchsize // self.group.size * tokens_an_example
        self.local_steps = args.local_sgd_sync_interval if "local_sgd" in self.strategy else 0
        self.counts_bytes = (
            self.local_steps > 0 or "streaming" in self.strategy
        )  # DDP and FSDP do not tell theirs
        recorded = {**args.recorded, "strategy": args.strategy or self.strategy.to_json()}
        self.record = RunRecord(PROGRAM.name, recorded, {})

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


def main(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    route_notices(show=is_first_on_host())
    return exit_status(lambda: _launch(parse(argv)))


def _launch(args: AutoOptions) -> int:
    if args.distributed and not under_torchrun():
        raise InputError(
            "--distributed needs a launcher: torchrun --nproc-per-node 2 -m thinwire.recipes.auto_train"
        )
    options = LaunchOptions(backend=None, timeout=dist.default_pg_timeout.total_seconds())
    return launch(options, None, lambda worker: TrainingLoop(AutoJob(args, worker)).run())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
