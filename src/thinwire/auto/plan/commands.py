"""The command that starts a planned run on each machine."""

import contextlib
import ipaddress
import math
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from thinwire.auto.plan.question import Machine
from thinwire.auto.plan.run import LOCAL, Run, Step
from thinwire.auto.plan.token_cost import STREAMING
from thinwire.comm.transport.addresses import format_address, split_address

ADDRESS, DATA, MODEL, RANK = "ADDRESS", "DATA", "MODEL", "RANK"  # for the user to fill in
PORT = 29501
_MOST_LISTED = 16  # machines of a fixed run, each of which has a line of its own
_MOST_STEPS = 2**31 - 1
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

Words = list[object]


class Command(NamedTuple):
    """For the machines from `first` to `last`, counted from 1."""

    first: int
    last: int
    line: str


def commands(run: Run, address: str | None, data: list[str] | None) -> Iterator[Command]:
    """`address` is the first machine's, with or without a port."""
    host, port = split_address(address or ADDRESS, needs_port=False)
    paths, first = list(map(_as_value, data or [DATA])), 1
    for machine, step in run.by_machine:
        end = first + machine.count
        while first < end:
            is_single = first == 1 or (not run.is_elastic and run.question.machine_count <= _MOST_LISTED)
            last = first if is_single else end - 1
            start = _launcher(run, machine, first - 1 if first == last else RANK, host, port or PORT)
            is_joiner = run.is_elastic and first > 1
            if run.layout.program == "train":
                flags = _train_flags(run, step, paths, is_joiner=is_joiner)
            else:
                flags = _recipe_flags(run, step, paths)
            yield Command(
                first, last, "THINWIRE_SECRET=... " * is_joiner + shlex.join(map(str, start + flags))
            )
            first = last + 1


def total_steps(run: Run) -> int:
    """Members at their own pace count in steps of a fixed size.

    It is a batch from each worker of the first machine, which begins the run alone. `--min-workers`, which
    the recipes lack, scales it up to so many machines like the first.
    """
    tokens: float = sum(m.count * m.workers * run.tokens(step) for m, step in run.by_machine)
    if run.has_own_pace:
        machine, step = run.by_machine[0]
        workers = machine.workers
        if run.layout.program == "train":
            workers = _min_workers(run) * (workers if run.is_one_voter else 1)
        tokens = workers * run.tokens(step)
    return min(math.ceil(run.question.total_tokens / tokens), _MOST_STEPS)


def _min_workers(run: Run) -> int:
    return run.question.machine_count if run.is_one_voter else run.question.workers


def _as_value(path: str) -> str:
    """So that no parser takes it for a flag."""
    return "./" * path.startswith("-") + path


def _launcher(run: Run, machine: Machine, rank: int | str, host: str, port: int) -> Words:
    is_train, count = run.layout.program == "train", run.question.machine_count
    program: Words = (
        ["-m", "thinwire", "train"] if is_train else ["-m", f"thinwire.recipes.{run.layout.program}"]
    )
    workers: Words = ["--workers", machine.workers]
    if run.is_elastic:
        meeting = _listening(host, port) if rank == 0 else ["--join", format_address(host, port)]
        if not is_train:
            return ["thinwire", "run", *meeting, *workers, *program]
        founding = ["--elastic", *meeting, "--min-workers", _min_workers(run)]
        return ["thinwire", "train", *(founding if rank == 0 else meeting), *workers]
    if count == 1 and is_train:
        return ["thinwire", "train", *workers]
    nodes = ["--nnodes", count, "--node-rank", rank, "--master-addr", host, "--master-port", port]
    return ["torchrun", *nodes * (count > 1), "--nproc-per-node", machine.workers, *program]


def _listening(host: str, port: int) -> Words:
    """A private address is the machine's own. A name or a public one may be that of its router."""
    with contextlib.suppress(ValueError):
        if not ipaddress.ip_address(host).is_global:  # unlike is_private, also a VPN's 100.64.0.0/10
            return ["--listen", format_address(host, port)]
    everywhere = "::" if ":" in host else "0.0.0.0"
    return ["--listen", format_address(everywhere, port), "--announce", format_address(host, port)]


def _train_flags(run: Run, step: Step, data: list[str], *, is_joiner: bool) -> Words:
    """A joiner takes the rest from the run."""
    question, model = run.question, run.question.model
    words: Words = ["--model", _as_value(model.name)] if model.name else []
    words += ["--data", *data, "--batch-size", step.batch_size, "--accumulation", step.accumulation]
    words += ["--device", "cpu"] * (question.hardware.device == "cpu")
    words += ["--offload"] * run.layout.offloads
    if is_joiner:
        return words
    if not model.name:
        heads = model.width // 64 if model.width % 64 == 0 else 1
        words += ["--layers", model.layers, "--width", model.width, "--heads", heads]
    words += ["--context", question.context, "--steps", total_steps(run), "--dtype", question.dtype]
    words += ["--optimizer", run.method.name]
    if run.method.name == LOCAL:
        words += ["--sync-interval", question.sync_interval, "--compress", run.compress or "none"]
    words += ["--shard", run.layout.shard] * (run.layout.shard > 1)
    can_use_nccl = question.hardware.uses_nccl and not (run.is_elastic or run.layout.offloads)
    return words + ["--backend", "nccl"] * (can_use_nccl and run.replicas > 1)


def _recipe_flags(run: Run, step: Step, data: list[str]) -> Words:
    question, layout, rank = run.question, run.layout, run.question.model.lora_rank
    words: Words = ["--model_name_or_path", _as_value(question.model.name or MODEL), "--train_file", *data]
    words += ["--output_dir", f"runs/{layout.program}", "--max_steps", total_steps(run)]
    words += [
        "--per_device_train_batch_size",
        step.batch_size,
        "--gradient_accumulation_steps",
        step.accumulation,
    ]
    if rank:
        words += ["--seq_length", question.context, "--lora_r", rank, "--lora_alpha", 2 * rank]
        words += ["--load_in_4bit", layout.is_quantized]
    else:
        words += ["--block_size", question.context, "--do_train"]
    words += ["--dtype", _DTYPE_NAMES[question.dtype if rank or run.weight_bytes == 2 else "fp32"]]
    words += ["--bf16", question.dtype == "bf16", *["--fp16"] * (question.dtype == "fp16")]
    words += ["--gradient_checkpointing", layout.recomputes]
    words += ["--use_cpu"] * (question.hardware.device == "cpu")
    return words + _recipes_method(run)


def _recipes_method(run: Run) -> Words:
    method = run.method
    if method.name == STREAMING:
        return ["--streaming_muon"]
    if method.name == LOCAL:
        compression: Words = ["--optim_args", f"compress={run.compress}"] if run.compress else []
        return ["--local_sgd", run.question.sync_interval, *compression]
    if method.alias == "lion":
        return ["--lion", "--async_grad"]
    return [f"--{method.alias or method.name}"] if method.votes else []
