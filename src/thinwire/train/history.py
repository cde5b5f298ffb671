"""Reads the losses and totals in any run's folder, for a report."""

import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from thinwire.data.files import expand_user
from thinwire.errors import InputError, warn
from thinwire.optim.methods import voting_methods
from thinwire.train.folder import METRICS, SUMMARY
from thinwire.train.run_record import (
    TRAINER_STATE,
    RunRecord,
    read_checkpoints_record,
    read_json,
    read_record,
    read_trainer_state,
)

MOST_POINTS = 400
_LONGEST_LINE = 2**20
_LARGEST = 1e30  # no real figure is near it, and sums of them stay finite
_WITNESS = -1  # its number as a member


class Point(NamedTuple):
    """A total that the run did not count is NaN."""

    step: float
    seconds: float
    bytes_sent: float
    loss: float


_START = Point(0, 0, 0, math.nan)


@dataclass
class RunHistory:
    """`changes` are those of the workers, each with its description."""

    name: str
    optimizer: str
    is_finished: bool
    training: list[Point] = field(default_factory=list)
    validation: list[Point] = field(default_factory=list)
    changes: list[tuple[Point, str]] = field(default_factory=list)
    end: Point = _START
    first_validation: float | None = None  # before the first step
    last_validation: float | None = None
    steps_without_loss: list[float] = field(default_factory=list)


def read_history(name: str) -> RunHistory:
    """A run that has only just begun, or that was never finite, has no points."""
    folder = expand_user(name)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder: give the --out or --output_dir of a run")
    record, state = read_record(folder), read_trainer_state(folder)
    rows = list(_logged_rows(folder / METRICS)) if (folder / METRICS).is_file() else []
    # A run that began without a metrics.jsonl has its earlier losses in other files.
    began = rows[0]["step"] if rows else math.inf
    try:
        others = [*_trainers_rows(folder, state), *_held_out_rows(folder)]
        rows = [*(row for row in others if row["step"] < began), *rows]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} has a damaged {TRAINER_STATE} or results.json: {error!r}") from None
    if not (rows or record or state or (folder / METRICS).is_file()):
        raise InputError(f"{folder} has no {METRICS}: give the --out or --output_dir of a run")

    optimizer = _optimizer_of(record or read_checkpoints_record(folder / "checkpoint"))
    history = RunHistory(name, optimizer, _is_finished(folder, state))
    history.first_validation, members = record.initial_loss if record else None, None
    for row in rows:
        if not row["step"]:
            history.first_validation = _number(row.get("val_loss"))
            continue
        history.end = point = Point(*(_number(row.get(key)) for key in Point._fields))
        if math.isfinite(point.loss):
            history.training.append(point)
        elif "loss" in row:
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
    history.training = _averaged(history.training)
    history.validation = history.validation[:: -_stride(history.validation)][::-1]  # the last one stays
    if math.isfinite(loss := _number(history.first_validation)):
        history.validation.insert(0, Point(0, 0 * history.end.seconds, 0 * history.end.bytes_sent, loss))
    return history


def _logged_rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (b"\xff\xfe", b"\xfe\xff")  # as PowerShell copies text
    has_rows, unread = False, []
    with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise InputError(f"{path} has a line of over {_LONGEST_LINE:,} characters")
            if row := _row_of(line):
                has_rows = True
                yield row
            elif line.strip():
                unread.append(number)
    if unread:
        fault = f"line {unread[0]} is not a JSON object with numbers for step, seconds and bytes_sent"
        if not has_rows:
            raise InputError(f"{path}: {fault}, nor is any other")
        warn(f"{path}: left out {len(unread):,} of its lines: {fault}")


def _row_of(line: str) -> dict[str, Any] | None:
    try:
        row: dict[str, Any] = json.loads(line)
        totals = row["step"], row.get("seconds", 0), row.get("bytes_sent", 0)
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    return row if all(_number(total) >= 0 for total in totals) else None


def _trainers_rows(folder: Path, state: dict[str, Any]) -> list[dict[str, Any]]:
    """The Trainer logs no time, and its count of bytes starts again with each resume."""
    logs = list(state.get("log_history", ()))
    if _trainer_has_ended(folder, state):
        logs.append({"step": state["global_step"], **read_json(folder / "eval_results.json")})
    rows: dict[int, dict[str, Any]] = {}
    totals: dict[str, int] = {}
    counted = 0
    for log in logs:
        if (sent := log.get("bytes_sent")) is not None:
            added, counted = sent if sent < counted else sent - counted, sent
            totals["bytes_sent"] = totals.get("bytes_sent", 0) + added
        losses = {ours: log[key] for key, ours in (("loss", "loss"), ("eval_loss", "val_loss")) if key in log}
        rows[log["step"]] = {**rows.get(log["step"], {}), "step": log["step"], **totals, **losses}
    return list(rows.values())


def _held_out_rows(folder: Path) -> list[dict[str, Any]]:
    """Those of finetune_neox."""
    results = read_json(folder / "results.json")
    rows = [{"step": entry["step"], "val_loss": entry["loss"]} for entry in results.get("held_out", ())]
    return [*rows, {"step": results["step"]}] if rows and results["step"] else rows


def _trainer_has_ended(folder: Path, state: dict[str, Any]) -> bool:
    """It writes its state into the folder itself only then."""
    return bool(state) and read_json(folder / TRAINER_STATE).get("global_step") == state.get("global_step")


def _is_finished(folder: Path, state: dict[str, Any]) -> bool:
    if (folder / METRICS).exists():
        return bool(read_json(folder / SUMMARY).get("finished"))
    return _trainer_has_ended(folder, state) or (folder / "model").is_dir()


def _optimizer_of(record: RunRecord | None) -> str:
    """By the names of `thinwire train`, or else by a recipe's --optim."""
    options = record.options if record else {}
    names = [
        options.get("optimizer"),
        *(name for name in voting_methods() if name != "lion" and options.get(name)),
        (options.get("local_sgd") or options.get("use_local_sgd")) and "local",
        options.get("lion") and ("vote" if options.get("async_grad") else "lion"),
        options.get("optim"),
        record and record.program in ("finetune_neox", "auto_train") and "adamw",  # they have no other
    ]
    return str(next(filter(None, names), ""))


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
