"""`thinwire plan`: predicts each method's memory, traffic and step time, without training."""

import argparse
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from thinwire._utils.console import quantity, say, table
from thinwire.auto.candidates import Wishes, candidates, label, ranked
from thinwire.auto.cluster import Cluster, Link, measure_cluster, seconds_each
from thinwire.auto.cost import Prediction
from thinwire.auto.layout import Layout
from thinwire.auto.methods import DEFAULT_INTERVAL, DTYPES, INEXACT, STAGES, read_methods
from thinwire.auto.precision import default_dtype
from thinwire.auto.strategy import Strategy
from thinwire.auto.workload import Workload
from thinwire.comm.job import job_scope, join_job, own_device
from thinwire.errors import InputError

MOST_WORKERS, MOST_PARAMETERS = 2**20, 1e15
# What a described cluster is taken to be, short of flags: GPUs on PCIe 4.
_LOCAL_LINK, _LATENCY, _COPY_RATE, _STEP_SECONDS = Link(16e9, 1e-5), 1e-4, 5e11, 1.0
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_COUNTS = {**_PREFIXES, "b": 1e9}
_TIMES = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
_RATES = {p + unit: size / 8 for p, size in _PREFIXES.items() for unit in ("bit", "bit/s", "bps")}
_SIZES = {p + "b": size for p, size in _PREFIXES.items()} | {"mib": 2.0**20, "gib": 2.0**30, "tib": 2.0**40}
_INEXACT_ROWS = {
    "vote": "vote",
    "local SGD": "local_sgd",
    "local SGD, int4": ("local_sgd", {"compress": "int4"}),
    "local SGD, sparse": ("local_sgd", {"compress": "sparse"}),
}


def _amount(units: dict[str, float], example: str, least: float, text: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) ?([a-z/]*)", text.strip().lower())
    if (
        not match
        or match[2] not in units
        or not least <= float(match[1]) * units[match[2]] <= MOST_PARAMETERS
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as {example}")
    return float(match[1]) * units[match[2]]


def add_flags(parser: argparse.ArgumentParser) -> None:
    count, rate = partial(_amount, _COUNTS, "64, 7e9 or 7B", 1), partial(_amount, _RATES, "1gbit", 1)
    size = partial(_amount, _SIZES, "80GB", 1)
    flags: dict[str, tuple[Callable[[str], float], str]] = {
        "params": (count, "the model's parameters, such as 7e9"),
        "workers": (count, "describes a cluster. Without it, the machines that this runs on are measured"),
        "link": (rate, "each host's rate, such as 1gbit"),
        "latency": (partial(_amount, _TIMES, "30ms", 0), "one way, such as 30ms"),
        "per-host": (count, "workers that share a host and its link (default: 1)"),
        "local-link": (rate, "between the workers of a host (default: 128gbit)"),
        "memory": (size, "of a worker's device, such as 80GB"),
        "step-time": (partial(_amount, {**_TIMES, "": 1.0}, "1.5s", 1e-6), "a worker's compute in a step"),
        "tokens": (
            count,
            "a worker's in a step, from which a missing --step-time is estimated (default: 2048)",
        ),
        "activations": (size, "what a worker keeps for the backward pass (default: not counted)"),
        "sync-interval": (count, f"of local SGD (default: {DEFAULT_INTERVAL})"),
    }
    for name, (kind, meaning) in flags.items():
        parser.add_argument(f"--{name}", type=kind, required=name == "params", metavar="X", help=meaning)


def plan(args: argparse.Namespace) -> None:
    for name in ("workers", "per_host", "sync_interval"):
        if (getattr(args, name) or 1) % 1:
            raise InputError(f"--{name.replace('_', '-')} must be a whole number")
    if args.tokens and (args.step_time or args.workers):
        raise InputError("--tokens only serves to estimate a missing --step-time on measured machines")
    if args.workers:
        cluster, seconds, is_first = _described(args), args.step_time or _STEP_SECONDS, True
        source, compute = "Described", "given" if args.step_time else "assumed: pass --step-time"
    else:
        cluster, seconds, is_first = _measured(args)
        is_overridden = args.link or args.latency is not None or args.per_host or args.local_link
        source = "Measured, but for the flags" if is_overridden else "Measured"
        compute = "given" if args.step_time else "estimated from a timed matrix product"
    cluster = _with_flags(cluster, args)
    workload = Workload.of_transformer(int(args.params), seconds, args.activations or 0.0)
    limit = (
        f"{quantity(cluster.memory, 'B')} a worker"
        if cluster.memory < math.inf
        else "no limit: pass --memory"
    )
    activations = quantity(args.activations, "B") if args.activations else "not counted"
    lines = [
        f"{source}: {cluster}.",
        f"Memory: {limit}.",
        f"Model: {args.params:,.0f} parameters in fp32 with AdamW. Activations: {activations}.",
        f"Compute: {quantity(seconds, 's')} a step ({compute}).",
        "",
        *_report(workload, cluster, int(args.sync_interval or DEFAULT_INTERVAL)),
    ]
    for line in lines if is_first else []:
        say(line)


def _described(args: argparse.Namespace) -> Cluster:
    if args.workers > MOST_WORKERS:
        raise InputError(f"--workers is at most {MOST_WORKERS:,}")
    if args.link is None and args.workers > (args.per_host or 1):
        raise InputError("a described cluster needs --link, such as 1gbit")
    link = Link(_LOCAL_LINK.rate, _LATENCY)
    return Cluster(int(args.workers), link, 1, _LOCAL_LINK, math.inf, True, _COPY_RATE, 0.0)


def _measured(args: argparse.Namespace) -> tuple[Cluster, float, bool]:
    with job_scope():
        world = join_job(device := own_device(None))
        cluster, seconds = measure_cluster(world, device, args.memory, 10.0), args.step_time
        if seconds is None:
            side, dtype = (
                (512, torch.float32) if device.type == "cpu" else (4096, DTYPES[default_dtype(device)])
            )
            matrix = torch.ones(side, side, dtype=dtype, device=device)
            product = seconds_each(world, device, lambda: matrix @ matrix, 0.3)
            # Six operations for a parameter and a token, at half the rate of a bare product.
            seconds = 2 * 6 * args.params * (args.tokens or 2048) * product / (2 * side**3)
        return cluster, seconds, world.rank == 0


def _with_flags(cluster: Cluster, args: argparse.Namespace) -> Cluster:
    per_host = int(args.per_host or cluster.per_host)
    if cluster.workers % per_host:
        raise InputError(f"--per-host {per_host} does not divide {cluster.workers} workers")
    if args.local_link and per_host == 1:
        raise InputError("--local-link needs --per-host, since each worker is taken to be alone on its host")
    link = Link(
        args.link or cluster.link.rate, cluster.link.latency if args.latency is None else args.latency
    )
    local = replace(cluster.local_link, rate=args.local_link or cluster.local_link.rate)
    if per_host == cluster.workers:  # there is one link
        only = link if args.link or not (args.workers or args.local_link) else local
        link = local = only if args.latency is None else replace(only, latency=args.latency)
    return replace(
        cluster, link=link, per_host=per_host, local_link=local, memory=args.memory or cluster.memory
    )


def _best_of_each(
    workload: Workload, cluster: Cluster, interval: int
) -> Iterator[tuple[str, Strategy, Prediction]]:
    excluded = [] if workload.activations else ["checkpoint"]
    exact = ranked(candidates(Wishes({}, {}, excluded), workload, cluster.workers), workload, cluster)
    for name, stage in {"data parallel": None, **{name: name for name in STAGES}}.items():
        own = (entry for entry in exact if (stage in entry[0] if stage else Layout.of(entry[0]).zero == 1))
        yield from [(name, *entry) for entry in own][:1]
    for name, method in _INEXACT_ROWS.items() if cluster.workers > 1 else []:
        forced = read_methods([method])
        forced.get("local_sgd", {}).update(sync_interval=interval)
        theirs = candidates(Wishes(forced, {}, excluded), workload, cluster.workers)
        yield name, *ranked(theirs, workload, cluster)[0]


def _report(workload: Workload, cluster: Cluster, interval: int) -> Iterator[str]:
    entries = list(_best_of_each(workload, cluster, interval))
    has_two_links = 1 < cluster.per_host < cluster.workers
    rows = [
        (
            name,
            label(Strategy(method for method in strategy if method[0] not in INEXACT)),
            quantity(cost.memory, "B") + " (too much)" * (cost.memory > cluster.memory),
            quantity(cost.sent_bytes, "B"),
            *[quantity(cost.host_bytes, "B")] * has_two_links,
            quantity(cost.seconds, "s"),
        )
        for name, strategy, cost in entries
    ]
    yield "Predictions for one worker and one step, not measurements:"
    yield from table(
        ["method", "at its best as", "memory", "sent", *["a host's link"] * has_two_links, "time"], rows
    )
    yield ""
    fitting = sorted(
        (entry for entry in entries if entry[2].memory <= cluster.memory), key=lambda e: e[2].seconds
    )
    exact = next((entry for entry in fitting if entry[0] not in _INEXACT_ROWS), None)
    if not fitting:
        yield "Nothing is predicted to fit: add workers, or lower the activations."
    elif not exact:
        yield f"Only methods that change the mathematics are predicted to fit. Fastest: {fitting[0][0]}."
    else:
        yield f"Fastest with unchanged mathematics: {label(exact[1])}."
        for family in INEXACT:
            for name, _, cost in [entry for entry in fitting if family in entry[1]][:1]:
                if (gain := exact[2].seconds / cost.seconds) >= 1.1:
                    yield f"With {name}: {gain:,.1f}x as many steps a second. It changes the mathematics."
