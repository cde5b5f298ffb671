"""Reads a run's metrics.jsonl for a report."""

import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from thinwire.errors import InputError, warn
from thinwire.train.run_folder import RunFolder

MOST_POINTS = 400
_LONGEST_LINE = 2**20
_LARGEST = 1e30  # no real figure is near it, and sums of them stay finite
_WITNESS = -1  # its number as a member


class Point(NamedTuple):
    step: float
    seconds: float
    bytes_sent: float
    loss: float


_START = Point(0, 0, 0, math.nan)


@dataclass
class History:
    """`changes` are those of the workers, each with its description."""

    name: str
    optimizer: str
    training: list[Point] = field(default_factory=list)
    validation: list[Point] = field(default_factory=list)
    changes: list[tuple[Point, str]] = field(default_factory=list)
    end: Point = _START
    last_validation: float | None = None
    steps_without_loss: list[float] = field(default_factory=list)


def read_history(name: str) -> History:
    """A run that has only just begun, or that was never finite, has no points."""
    folder = RunFolder(name)
    if not folder.metrics.is_file():
        fault = "has no metrics.jsonl" if folder.path.is_dir() else "is not a folder"
        raise InputError(f"{folder.path} {fault}: give the --out of `thinwire train`")
    history = History(name, str(folder.read_identity()["optimizer"]) if folder.config.exists() else "")
    members, unread = None, []
    for line, row in _rows(folder):
        point = Point(*(_number(row.get(key)) for key in Point._fields))
        if not all(value >= 0 for value in point[:3]):
            unread.append(line)
            continue
        history.end = point
        if math.isfinite(point.loss):
            history.training.append(point)
        else:
            history.steps_without_loss.append(point.step)
        if "val_loss" in row:
            history.last_validation = loss = _number(row["val_loss"])
            if math.isfinite(loss):
                history.validation.append(point._replace(loss=loss))
        changes = list(_changes(row))
        if not changes and members not in (None, row.get("members", members)):  # as after a restart
            changes = [f"from {members} members to {row['members']}"]
        history.changes += [(point, change) for change in changes]
        members = row.get("members", members)
    if unread:
        fault = f"line {unread[0]} is not a JSON object with the numbers step, seconds and bytes_sent"
        if history.end is _START:
            raise InputError(f"{folder.metrics}: {fault}, nor is any other")
        warn(f"{folder.metrics}: left out {len(unread):,} of its lines: {fault}")
    history.training = _averaged(history.training)
    history.validation = history.validation[:: -_stride(history.validation)][::-1]  # the last one stays
    return history


def _rows(folder: RunFolder) -> Iterator[tuple[int, dict[str, Any]]]:
    """With the number of its line. A line that is not a row gives an empty one."""
    with folder.metrics.open("rb") as file:
        is_utf16 = file.read(2) in (b"\xff\xfe", b"\xfe\xff")  # as PowerShell copies text
    with folder.metrics.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise InputError(f"{folder.metrics} has a line of over {_LONGEST_LINE:,} characters")
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if line.strip():
                yield number, row if isinstance(row, dict) else {}


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def _changes(row: dict[str, Any]) -> Iterator[str]:
    """Not those of a witness, which does not train, and which every local launcher brings."""
    for event in row["events"] if isinstance(row.get("events"), list) else []:
        if not isinstance(event, dict):
            continue
        member = event["member"] if isinstance(event.get("member"), dict) else {}
        if member.get("number") != _WITNESS:
            what = "was lost" if event.get("kind") == "lost" else event.get("kind") or "changed"
            text = f"worker {member.get('number', '?')} at {member.get('address', '?')} {what}"
            yield f"{text}: {event['reason']}" if event.get("reason") else text


def _stride(points: list[Point]) -> int:
    return max(1, math.ceil(len(points) / MOST_POINTS))


def _averaged(points: list[Point]) -> list[Point]:
    size = _stride(points)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [Point(*map(statistics.fmean, zip(*group, strict=True))) for group in groups]
