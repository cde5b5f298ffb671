"""`thinwire plan`: prints each method's predicted memory, traffic and step time."""

import argparse
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from thinwire._utils.console import quantity, say, table
from thinwire.auto.cost.cluster import Cluster, measure_cluster
from thinwire.auto.cost.workload import Workload
from thinwire.auto.plan import PlanRow, best_of_each, estimate_step_seconds, typical_cluster, with_links
from thinwire.auto.search.candidates import label
from thinwire.auto.settings import DEFAULT_INTERVAL, INEXACT
from thinwire.comm.job import job_scope, join_job, own_device
from thinwire.errors import InputError

MOST_WORKERS, MOST_PARAMETERS = 2**20, 1e15
_STEP_SECONDS, _TOKENS = 1.0, 2048
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_COUNTS = {**_PREFIXES, "b": 1e9}
_TIMES = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
_RATES = {p + unit: size / 8 for p, size in _PREFIXES.items() for unit in ("bit", "bit/s", "bps")}
_SIZES = {p + "b": size for p, size in _PREFIXES.items()} | {"mib": 2.0**20, "gib": 2.0**30, "tib": 2.0**40}


def _amount(units: dict[str, float], example: str, least: float, text: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) ?([a-z/]*)", text.strip().lower())
    amount = float(match[1]) * units[match[2]] if match and match[2] in units else math.nan
    if not least <= amount <= MOST_PARAMETERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as {example}")
    return amount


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
        "tokens": (count, f"a worker's in a step, to estimate a missing --step-time (default: {_TOKENS})"),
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
    has_limit = cluster.memory < math.inf
    limit = f"{quantity(cluster.memory, 'B')} a worker" if has_limit else "no limit: pass --memory"
    activations = quantity(args.activations, "B") if args.activations else "not counted"
    lines = [
        f"{source}: {cluster}.",
        f"Memory: {limit}.",
        f"Model: {args.params:,.0f} parameters in fp32 with AdamW. Activations: {activations}.",
        f"Compute: {quantity(seconds, 's')} a step ({compute}).",
        "",
        *_report(best_of_each(workload, cluster, int(args.sync_interval or DEFAULT_INTERVAL)), cluster),
    ]
    for line in lines if is_first else []:
        say(line)


def _described(args: argparse.Namespace) -> Cluster:
    if args.workers > MOST_WORKERS:
        raise InputError(f"--workers is at most {MOST_WORKERS:,}")
    if args.link is None and args.workers > (args.per_host or 1):
        raise InputError("a described cluster needs --link, such as 1gbit")
    return typical_cluster(int(args.workers))


def _measured(args: argparse.Namespace) -> tuple[Cluster, float, bool]:
    with job_scope():
        world = join_job(device := own_device(None))
        cluster = measure_cluster(world, device, args.memory, 10.0)
        seconds = args.step_time or estimate_step_seconds(world, device, args.params, args.tokens or _TOKENS)
        return cluster, seconds, world.rank == 0


def _with_flags(cluster: Cluster, args: argparse.Namespace) -> Cluster:
    per_host = int(args.per_host or cluster.per_host)
    if cluster.workers % per_host:
        raise InputError(f"--per-host {per_host} does not divide {cluster.workers} workers")
    if args.local_link and per_host == 1:
        raise InputError("--local-link needs --per-host, since each worker is taken to be alone on its host")
    cluster = replace(cluster, per_host=per_host, memory=args.memory or cluster.memory)
    return with_links(cluster, args.link, args.latency, args.local_link)


def _report(entries: list[PlanRow], cluster: Cluster) -> Iterator[str]:
    has_two_links = 1 < cluster.per_host < cluster.workers
    rows = [
        (
            name,
            label(strategy.without(INEXACT)),
            quantity(cost.memory, "B") + " (too much)" * (cost.memory > cluster.memory),
            quantity(cost.sent_bytes, "B"),
            *[quantity(cost.host_bytes, "B")] * has_two_links,
            quantity(cost.seconds, "s"),
        )
        for name, strategy, cost in entries
    ]
    yield "Predictions for one worker and one step, not measurements:"
    titles = ["method", "at its best as", "memory", "sent", *["a host's link"] * has_two_links, "time"]
    yield from table(titles, rows)
    yield ""
    by_time = sorted(entries, key=lambda row: row.cost.seconds)
    fitting = [row for row in by_time if row.cost.memory <= cluster.memory]
    exact = next((row for row in fitting if not row.strategy.one_of(INEXACT)), None)
    if not fitting:
        yield "Nothing is predicted to fit: add workers, or lower the activations."
    elif not exact:
        yield f"Only methods that change the mathematics are predicted to fit. Fastest: {fitting[0].name}."
    else:
        yield f"Fastest with unchanged mathematics: {label(exact.strategy)}."
        for family in INEXACT:
            for name, _, cost in [row for row in fitting if family in row.strategy][:1]:
                if (gain := exact.cost.seconds / cost.seconds) >= 1.1:
                    yield f"With {name}: {gain:,.1f}x as many steps a second. It changes the mathematics."
