"""`thinwire status`: asks one process of an elastic run how the run is going."""

import argparse
import contextlib
import json
import math
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

from thinwire._utils.console import complain, printable, quantity, table
from thinwire.elastic import inquire
from thinwire.errors import ExchangeError, InputError, MismatchError
from thinwire.train.launcher.meeting import secrets_to_try

Report = dict[str, Any]

_INTERVAL_SECONDS = 2.0
_PATIENCE_SECONDS = 60.0  # of --watch, while nobody answers
_EVENTS_SHOWN = 10
_UNKNOWN = "-"
_CLEAR = "\x1b[H\x1b[J"
_COLUMNS = ("worker", "name", "device", "step", "samples/s", "link", "round trip", "waiting", "reachable")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="HOST:PORT", help="a reachable member of the run, or its hub")
    parser.add_argument(
        "--watch", action="store_true", help=f"ask again every {_INTERVAL_SECONDS:g} seconds, until Ctrl-C"
    )
    parser.add_argument("--json", action="store_true", help="print each answer as one line of JSON")
    parser.add_argument(
        "--timeout", type=float, default=6.0, help="seconds to wait for an answer (default: 6)"
    )


def status(args: argparse.Namespace) -> None:
    if not 0 < args.timeout < math.inf:
        raise InputError(f"--timeout must be a number of seconds above 0, not {args.timeout:g}")
    report, secret = _first_answer(args.address, args.timeout)
    while True:
        _show(report, as_json=args.json, is_repeated=args.watch)
        if not args.watch or _has_ended(report):
            return
        report = _next_answer(args.address, report, secret, args.timeout)


def _first_answer(address: str, timeout: float) -> tuple[Report, str | None]:
    """The answer, and the secret that got it."""
    *earlier, last = secrets_to_try(address)
    for secret in earlier:
        with contextlib.suppress(MismatchError, InputError):  # off loopback, having none is refused
            return inquire(address, secret=secret, timeout=timeout), secret
    return inquire(address, secret=last, timeout=timeout), last


def _next_answer(address: str, last: Report, secret: str | None, timeout: float) -> Report:
    """The run may outlive the process at `address`, so its other reachable members are asked too."""
    others = ",".join(member["address"] for member in last["members"] if member["is_reachable"])
    deadline, has_told = time.monotonic() + _PATIENCE_SECONDS, False
    while True:
        time.sleep(_INTERVAL_SECONDS)
        try:
            return inquire(address, secret=secret, timeout=timeout)
        except (ExchangeError, InputError) as error:  # a name cannot be looked up during an outage
            with contextlib.suppress(ExchangeError, MismatchError, InputError):
                if others:
                    return inquire(others, secret=secret, timeout=timeout)
            if time.monotonic() >= deadline:
                raise ExchangeError(f"the run has ended, or is out of reach: {error}") from None
            if not has_told:
                has_told = True
                complain(f"nobody answers, so the run may have ended. Trying for {_PATIENCE_SECONDS:g} s")


def _show(report: Report, *, as_json: bool, is_repeated: bool) -> None:
    if as_json:
        # JSON has no NaN or Infinity, so they become strings.
        print(json.dumps(json.loads(json.dumps(report), parse_constant=str)), flush=True)
        return
    lines = list(map(printable, describe(report)))
    if is_repeated and sys.stdout.isatty():
        print(_CLEAR + "\n".join(lines[: shutil.get_terminal_size().lines - 1]), flush=True)
    else:
        print("\n".join(lines), end="\n\n" if is_repeated else "\n", flush=True)


def describe(report: Report) -> list[str]:
    lines = [_headline(report)]
    if rows := [_row(entry, report) for entry in (*report["members"], *report["joining"])]:
        lines += ["", *table((*_COLUMNS, "address", ""), rows)]
    if report["run"] is not None:
        events = [{"time": report["began"], "text": "the run began"}, *report["events"]][-_EVENTS_SHOWN:]
        lines += ["", *table(("time", "event"), [(_known(e["time"], _date), e["text"]) for e in events])]
    return lines


def _has_ended(report: Report) -> bool:
    return report["run"] is not None and all(member["number"] < 0 for member in report["members"])


def _headline(report: Report) -> str:
    if report["run"] is None:
        return "no run has begun: " + (
            "this hub waits for its first workers" if report["is_hub"] else "some workers have yet to come"
        )
    if _has_ended(report):
        return f"run {report['run']} has ended"
    workers = [member["workers"] for member in report["members"] if member["number"] >= 0]
    parts = [
        f"step {_known(report['step'], str)}",
        f"loss {_known(report['loss'], '{:.5g}'.format)}",
        f"{sum(workers)} worker{'s' * (sum(workers) != 1)}",
    ]
    if len(workers) < report["min_workers"]:
        parts.append(f"waiting for more to join (min_workers is {report['min_workers']})")
    return f"run {report['run']}: {', '.join(parts)}"


def _row(entry: Report, report: Report) -> list[str]:
    number, device = entry["number"], _known(entry["device"], str)
    return [
        "joining" if number is None else "witness" if number < 0 else str(number),
        _known(entry["name"], str),
        f"{entry['workers']} x {device}" if entry["workers"] > 1 and entry["device"] else device,
        _known(entry["step"], str),
        _known(entry["samples_per_second"], lambda rate: f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"),
        _known(entry["bytes_per_second"], lambda speed: quantity(8 * speed, "bit/s")),
        _known(entry["round_trip"], lambda seconds: quantity(seconds, "s")),
        _known(entry["waiting"], "{:.0%}".format),
        _known(entry["is_reachable"], lambda is_reachable: "yes" if is_reachable else "no"),
        entry["address"],
        _remark(entry, report),
    ]


def _remark(entry: Report, report: Report) -> str:
    if entry["is_lost"]:
        return "lost"
    if entry["silent_for"] is not None:
        return f"silent for {entry['silent_for']:.0f} s"
    if entry["number"] is not None:
        return f"left out: {entry['fault']}" if entry.get("fault") else ""
    if report["run"] is None:
        return "waits for the run to begin"
    return "receives the run's state" if entry["is_receiving"] else "joins at its next step"


def _known(value: Any, show: Callable[[Any], str]) -> str:
    return _UNKNOWN if value is None else show(value)


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
