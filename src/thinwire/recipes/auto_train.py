"""Trains a small model on synthetic data through `auto_accelerate`, alone or under torchrun.

    python -m thinwire.recipes.auto_train --model_type toy
    torchrun --nproc-per-node 2 -m thinwire.recipes.auto_train --model_type llama --distributed \\
        --load_strategy --use_fsdp --use_amp --use_module_replace
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from thinwire._utils.console import complain, route_notices, say
from thinwire._utils.processes import is_first_on_host
from thinwire.auto import Result, Strategy, auto_accelerate
from thinwire.comm import resolve_group
from thinwire.comm.job import job_scope
from thinwire.errors import InputError, ThinwireError, warn
from thinwire.optim import LocalSGD
from thinwire.recipes.auto_models import MODEL_TYPES, example_for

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
}
_OUTER_SGD = {
    "outer_optim_class": "SGD",
    "outer_optim_kwargs": {"lr": 0.7, "momentum": 0.8, "nesterov": True},
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "thinwire.recipes.auto_train", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model_type", required=True, choices=MODEL_TYPES)
    for name, (default, meaning) in _NUMBERS.items():
        parser.add_argument(
            f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} ({default})"
        )
    for name, meaning in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    parser.add_argument("--outer_optim_class", default="none", choices=["none", "sgd"])
    parser.add_argument("--time_limit", type=float, metavar="SECONDS", help="for the search (60)")
    args = parser.parse_args(argv)
    for name, (default, _) in _NUMBERS.items():
        if getattr(args, name) < min(default, 1):
            raise InputError(f"--{name} must be at least {min(default, 1)}")
    if args.datasize < args.batchsize:
        raise InputError(f"--datasize {args.datasize} is less than one batch of {args.batchsize}")
    needs = {"emulate_fp8": "use_fp8", "outer_optim_class": "use_local_sgd"}
    needs |= {name: "use_local_sgd" for name in _NUMBERS if name.startswith("local_sgd")}
    for name, switch in needs.items():
        if getattr(args, name) != parser.get_default(name) and not getattr(args, switch):
            warn(f"--{name} has no effect without --{switch}")
    return args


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


def accelerate(args: argparse.Namespace) -> tuple[Result, Strategy]:
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE") or 1)
    if args.distributed and not (dist.is_initialized() or "RANK" in os.environ):
        raise InputError(
            "--distributed needs a launcher: torchrun --nproc-per-node 2 -m thinwire.recipes.auto_train"
        )
    if args.batchsize % ranks:
        raise InputError(f"--batchsize {args.batchsize} does not divide among {ranks} ranks")
    torch.manual_seed(0)
    example, methods = example_for(args), methods_for(args, ranks)
    data: dict[str, Any] = {
        "dataloader_args": {"batch_size": args.batchsize, "shuffle": True, "drop_last": True}
    }
    if args.user_created_dataloader:
        data = {"sample_batch": example.dataset[: args.batchsize // ranks], "batch_size": args.batchsize}
    _, result, strategy = auto_accelerate(
        example.model,
        torch.optim.AdamW,
        None if args.user_created_dataloader else example.dataset,
        example.loss,
        model_input_format=example.input_format,
        optim_args={"lr": 1e-3},
        optim_param_func=grouped_parameters if args.optim_grouped_params else None,
        included=None if args.load_strategy else methods,
        load_strategy=methods if args.load_strategy else None,
        time_limit=args.time_limit,
        verbose=True,
        **data,
    )
    if result is None:
        raise ThinwireError("no strategy works")
    if args.user_created_dataloader:
        sampler: Any = DistributedSampler(example.dataset, result.args["data_size"], result.args["data_rank"])
        loader: Any = DataLoader(example.dataset, args.batchsize // ranks, sampler=sampler, drop_last=True)
        loader.set_epoch = sampler.set_epoch
        result = result._replace(dataloader=loader)
    return result, strategy


def train(args: argparse.Namespace, result: Result, after_step: Callable[[int], None] | None = None) -> None:
    model, optimizer, loader, loss_func, prepare_input, _, facts = result
    assert optimizer is not None and loader is not None and loss_func is not None
    world, step, losses, began = resolve_group(None), 0, [], time.perf_counter()
    for epoch in range(args.epoch):
        loader.set_epoch(epoch)
        for batch in loader:
            batch = prepare_input(batch, facts["device"])
            optimizer.zero_grad()
            loss = loss_func(batch, model(**batch) if args.model_type != "toy" else model(batch))
            loss.backward()
            optimizer.step()
            step += 1
            losses.append(loss.detach())
            if after_step:
                after_step(step)
            if step % args.log_interval == 0 or step == args.epoch * len(loader):
                mean = sum(world.share("the loss", torch.stack(losses).float().mean().item())) / world.size
                milliseconds = 1000 * (time.perf_counter() - began) / len(losses)
                if world.rank == 0:
                    say(f"epoch {epoch}  step {step}  loss {mean:.4f}  {milliseconds:.1f} ms a step")
                losses, began = [], time.perf_counter()
    if isinstance(optimizer, LocalSGD):
        optimizer.sync()


def main(argv: Sequence[str] | None = None) -> int:
    is_first = is_first_on_host()
    route_notices(show=is_first)
    try:
        with job_scope():
            args = parse(argv)
            train(args, accelerate(args)[0])
    except (ValueError, ThinwireError, ConnectionError) as error:
        if is_first or not isinstance(error, ValueError):  # a bad flag is the same on every rank
            complain(f"error: {error}")
        return 2 if isinstance(error, ValueError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
