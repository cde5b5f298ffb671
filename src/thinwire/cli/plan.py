"""`thinwire plan`: reads a model and machines from its flags, and prints how to train on them."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from thinwire._utils.console import quantity, say
from thinwire.auto.apply.precision import default_dtype
from thinwire.auto.cost.cluster import USABLE_SHARE, LinkSpeed, measure_cluster
from thinwire.auto.plan import report
from thinwire.auto.plan.question import FEWEST_TOKENS, Hardware, Machine, Question, measure_speed
from thinwire.auto.plan.ranking import rank
from thinwire.auto.plan.sizes import ModelSize, size_of_count, size_of_model
from thinwire.auto.settings import DEFAULT_INTERVAL
from thinwire.comm.job import job_scope, join_job, own_device
from thinwire.comm.transport.addresses import is_wildcard, split_address
from thinwire.errors import InputError
from thinwire.train.lm.options import DTYPES, PRETRAINED_CONTEXT

MOST_WORKERS, MOST_AMOUNT = 2**20, 1e18
_TOTAL_TOKENS = 10**9
_GPU_SPEED, _GPU_SPEED_IN_FP32, _CPU_SPEED = 100e12, 25e12, 50e9  # assumed, where no flag gives one
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_TIMES = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
_RATES = {p + unit: size / 8 for p, size in _PREFIXES.items() for unit in ("bit", "bit/s", "bps")}
_SIZES = {p + "b": size for p, size in _PREFIXES.items()} | {"mib": 2.0**20, "gib": 2.0**30, "tib": 2.0**40}
_SPEEDS = {p + unit: size for p, size in _PREFIXES.items() for unit in ("flops", "flop/s", "tokens/s")}


class Speed(NamedTuple):
    value: float
    is_in_tokens: bool = False


def _amount(units: dict[str, float], example: str, least: float, text: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) ?([a-z/]*)", text.strip().lower())
    amount = float(match[1]) * units[match[2]] if match and match[2] in units else math.nan
    if not least <= amount <= MOST_AMOUNT:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as {example}")
    return amount


_rate, _size = partial(_amount, _RATES, "1gbit", 1), partial(_amount, _SIZES, "80GB", 1)


def _count(text: str, most: float = 1e15) -> int:
    amount = _amount({**_PREFIXES, "b": 1e9}, "64, 7e9 or 7B", 1, text)
    if not math.isclose(amount, round(amount), rel_tol=1e-12):  # 1.1 times 1e9 is not exact
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    if amount > most:
        raise argparse.ArgumentTypeError(f"it is at most {most:,.0f}")
    return round(amount)


_few = partial(_count, most=MOST_WORKERS)


def _speed(text: str) -> Speed:
    return Speed(_amount(_SPEEDS, "80TFLOP/s or 9000tokens/s", 1e-3, text), "tokens" in text.lower())


_MACHINE_KEYS: dict[str, Callable[[str], Any]] = {
    "count": _few,
    "gpus": _few,
    "memory": _size,
    "speed": _speed,
    "link": _rate,
    "host-memory": _size,
}


def _machine(text: str) -> dict[str, Any]:
    values = {}
    for part in text.split(","):
        key, _, value = part.strip().partition("=")
        if key not in _MACHINE_KEYS or key in values:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a list such as gpus=2,memory=24GB. It may name each of these once: "
                + ", ".join(_MACHINE_KEYS)
            )
        values[key] = _MACHINE_KEYS[key](value)
    return values


def _text(text: str) -> str:
    if not text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} cannot be printed in a command")
    return text


def _address(text: str) -> str:
    try:
        host, _ = split_address(_text(text), needs_port=False)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if is_wildcard(host) or not re.fullmatch(r"[\w:][\w.:%-]*", host):
        raise argparse.ArgumentTypeError(f"{text!r} is not an address that others can call, such as 10.0.0.1")
    return text


def add_flags(parser: argparse.ArgumentParser) -> None:
    def add(group: Any, name: str, kind: Callable[[str], Any], meaning: str, **settings: Any) -> None:
        group.add_argument(f"--{name}", type=kind, help=meaning, **{"metavar": "X", **settings})

    model = parser.add_argument_group("the model")
    which = model.add_mutually_exclusive_group(required=True)
    add(
        which,
        "model",
        _text,
        "a Hugging Face model's name or folder; only its configuration is read",
        metavar="NAME",
    )
    add(which, "params", _count, "or the model's parameters, such as 7e9")
    model.add_argument(
        "--dtype", choices=list(DTYPES), help="of the arithmetic (default: bf16 on GPUs, or fp32)"
    )
    add(model, "lora", _few, "train adapters of this rank, and not the whole model", metavar="RANK")
    add(model, "activations", _size, "what a pass over all of --tokens would keep (default: estimated)")

    machines = parser.add_argument_group(
        "the machines", "Without --workers or --machine, these are measured."
    )
    which = machines.add_mutually_exclusive_group()
    add(which, "workers", _few, "the GPUs of machines that are alike, in all")
    example = "count=2,gpus=1,memory=24GB,speed=80TFLOP/s,link=50mbit"
    meaning = f"one kind, as {example}; repeat it for others. The flags below give what it leaves out"
    add(which, "machine", _machine, meaning, action="append")
    add(machines, "per-host", _few, "workers that share a machine and its link (default: 1)")
    add(machines, "memory", _size, "of a worker's device, such as 24GB. Tensors may take 90%% of it")
    add(machines, "host-memory", _size, "of a machine with GPUs, for streaming and offload, such as 32GB")
    which = machines.add_mutually_exclusive_group()
    add(which, "speed", _speed, "what a worker sustains, such as 80TFLOP/s or 9000tokens/s")
    add(
        which, "step-time", partial(_amount, {**_TIMES, "": 1.0}, "1.5s", 1e-6), "or its passes over --tokens"
    )
    add(machines, "link", _rate, "each machine's upstream, such as 50mbit")
    add(machines, "latency", partial(_amount, _TIMES, "30ms", 0), "one way, such as 30ms")
    add(machines, "local-link", _rate, "between the workers of a machine (default: 128gbit for GPUs)")
    machines.add_argument("--device", choices=["cuda", "cpu"], help="(default: cuda, or what is measured)")

    run = parser.add_argument_group("the run")
    add(run, "total-tokens", _count, "to train on (default: 1B)", default=_TOTAL_TOKENS)
    add(run, "tokens", partial(_count, most=2**30), "in a step of the fastest worker (default: chosen)")
    add(run, "context", _few, f"tokens in a sequence (default: {PRETRAINED_CONTEXT}, or the model's limit)")
    add(run, "sync-interval", _few, f"of local SGD (default: {DEFAULT_INTERVAL})", default=DEFAULT_INTERVAL)
    add(run, "data", _text, "for the commands; it is not read", nargs="+", metavar="PATH")
    add(run, "address", _address, "of the first machine, for the commands", metavar="HOST[:PORT]")


def plan(args: argparse.Namespace) -> None:
    question, remarks, is_first = read_question(args)
    if is_first:
        for line in [
            *report.describe(question),
            *remarks,
            *report.answer(rank(question), args.address, args.data),
        ]:
            say(line)


def read_question(args: argparse.Namespace) -> tuple[Question, list[str], bool]:
    """Also returns what was measured, assumed and chosen, and whether this process is the one that prints."""
    model = size_of_model(args.model, args.lora) if args.model else size_of_count(args.params, args.lora)
    tokens, context = args.tokens or FEWEST_TOKENS, _context(args, model)
    if args.workers or args.machine:
        hardware, is_first = Hardware.typical(args.device or "cuda"), True
        dtype = args.dtype or ("fp32" if hardware.device == "cpu" else "bf16")
        speed = (
            _CPU_SPEED if hardware.device == "cpu" else _GPU_SPEED_IN_FP32 if dtype == "fp32" else _GPU_SPEED
        )
        found: dict[str, Any] = {"workers": args.workers, "gpus": 1, "speed": Speed(speed)}
    else:
        hardware, dtype, found, is_first = _measure(args)
    speed_flag = Speed(tokens / args.step_time, is_in_tokens=True) if args.step_time else args.speed
    given = {"gpus": args.per_host, "memory": args.memory, "speed": speed_flag, "link": args.link}
    given["host-memory"] = args.host_memory
    given = {key: value for key, value in given.items() if value}
    kinds = [found | given | kind for kind in args.machine or [{}]]
    if hardware.device == "cpu" and any("host-memory" in kind for kind in kinds):
        raise InputError("workers on a CPU have no memory but the host's: give each one's share as --memory")
    machines = tuple(_read_machine(kind, model.operations(context)) for kind in kinds)
    activations = args.activations and args.activations / tokens
    run = context, tokens, args.total_tokens, args.sync_interval, activations
    question = _with_links(Question(model, machines, hardware, dtype, *run), args)

    remarks = []
    if not (args.workers or args.machine):
        is_overridden = given or args.latency is not None or args.local_link
        how = "" if speed_flag else " The speed is half that of a timed matrix product."
        remarks.append(f"These machines were measured{', but for the flags' * bool(is_overridden)}.{how}")
    elif any(kind["speed"] is found["speed"] for kind in kinds):
        remarks.append(f"A speed of {quantity(speed, 'FLOP/s')} is assumed: pass --speed or --step-time.")
    if any(machine.memory == math.inf for machine in machines):
        remarks.append("Memory is taken to have no limit: pass --memory.")
    if (args.workers or args.machine) and question.machine_count > 1 and args.latency is None:
        remarks.append("The machines are taken to be in one room. If they are not, pass --latency.")
    is_chosen = not (args.tokens or args.step_time or args.activations)
    tokens = question.enough_tokens() if is_chosen else tokens
    question = replace(question, tokens=context * max(1, round(tokens / context)))
    source = "" if args.tokens else f" ({'chosen' if is_chosen else 'assumed'}: see --tokens)"
    remarks.append(
        f"Step: {question.tokens:,} tokens on the fastest worker{source}, in sequences of {context:,}."
    )
    return question, remarks, is_first


def _context(args: argparse.Namespace, model: ModelSize) -> int:
    context: int = args.context or min(filter(None, [PRETRAINED_CONTEXT, model.positions, args.tokens]))
    if context > (model.positions or context):
        raise InputError(f"--context {context} is above the {model.positions} positions of {model.name}")
    if context > (args.tokens or (FEWEST_TOKENS if args.step_time or args.activations else context)):
        raise InputError(f"a step has at least one sequence: give --tokens of {context} or more")
    if context < 2:
        raise InputError("a sequence has at least 2 tokens: raise --context and --tokens")
    return context


def _measure(args: argparse.Namespace) -> tuple[Hardware, str, dict[str, Any], bool]:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch finds no GPU here. Describe the machines with --workers")
    with job_scope():
        world = join_job(device := own_device(args.device))
        cluster = measure_cluster(world, device, args.memory, 10.0)
        dtype = args.dtype or ("fp32" if device.type == "cpu" else default_dtype(device))
        found: dict[str, Any] = {
            "workers": cluster.workers,
            "gpus": cluster.per_host,
            "memory": cluster.memory / USABLE_SHARE,
        }
        found |= {"link": cluster.link.rate, "speed": Speed(measure_speed(world, device, DTYPES[dtype]))}
        return Hardware.measured(device.type, cluster), dtype, found, world.rank == 0


def _read_machine(kind: dict[str, Any], operations_a_token: float) -> Machine:
    gpus, speed = kind["gpus"], kind["speed"]
    count, spare = divmod(kind["workers"], gpus) if kind["workers"] else (kind.get("count", 1), 0)
    if spare:
        raise InputError(f"--per-host {gpus} does not divide {kind['workers']} workers")
    memory, host_memory = (USABLE_SHARE * kind.get(key, math.inf) for key in ("memory", "host-memory"))
    operations = speed.value * (operations_a_token if speed.is_in_tokens else 1)
    return Machine(count, gpus, memory, operations, kind.get("link", math.inf), host_memory)


def _with_links(question: Question, args: argparse.Namespace) -> Question:
    """A single machine has only one link, which is between its workers."""
    hardware, machines = question.hardware, question.machines
    if question.workers > MOST_WORKERS:
        raise InputError(f"the machines may have at most {MOST_WORKERS:,} workers in all")
    if args.local_link and question.workers == question.machine_count:
        raise InputError("--local-link needs --per-host, since each worker is alone on its machine")
    local = replace(hardware.local_link, rate=args.local_link or hardware.local_link.rate)
    if question.machine_count == 1:
        rate = args.machine[0].get("link", args.link) if args.machine else args.link
        local = LinkSpeed(rate or local.rate, local.latency if args.latency is None else args.latency)
    elif any(machine.link == math.inf for machine in machines):
        raise InputError("a described cluster needs --link, such as 1gbit, or link= in each --machine")
    latency = hardware.latency if args.latency is None else args.latency
    return replace(question, hardware=replace(hardware, latency=latency, local_link=local))
