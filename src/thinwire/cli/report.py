"""`thinwire report`: one HTML file that needs nothing else."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from thinwire._utils.console import quantity, say
from thinwire.checkpoint.durable import write_atomically
from thinwire.cli.chart import COLORS, Measure, chart, text
from thinwire.data.files import expand_user
from thinwire.errors import InputError, warn
from thinwire.train.history import RunHistory, read_history

_OPENING = '<!doctype html>\n<meta name="generator" content="thinwire report">\n'
_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>thinwire report</title>
<style>
:root { color-scheme: light dark; font: 14px/1.5 system-ui, sans-serif; }
body { max-width: 90rem; margin: 2rem auto; padding: 0 1rem; }
figure { display: flex; flex-wrap: wrap; margin: 1.5rem 0; }
svg { flex: 1 1 20rem; max-width: 40rem; }
figcaption { width: 100%; opacity: .7; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem 1.5rem .25rem 0; text-align: left; border-bottom: 1px solid #8884; }
td { overflow-wrap: anywhere; }
text { font-size: 11px; fill: currentColor; }
polyline { fill: none; stroke-width: 1.3; stroke-linejoin: round; stroke-linecap: round; opacity: .75; }
.lone { stroke-width: 4; }
.grid { stroke: #8883; }
.change { stroke-dasharray: 3 3; }
</style>
"""
_UNCOUNTED = "not counted"
_UNITS_OF_TIME = {"days": 86400, "hours": 3600, "minutes": 60}


def report(folders: Sequence[str], out: str) -> None:
    if len(folders) > len(COLORS):
        raise InputError(f"a report has at most {len(COLORS)} runs, not {len(folders)}")
    path = _destination(out)
    runs = [read_history(folder) for folder in folders]
    gaps = [f"{run.name}: {gap}" for run in runs if (gap := _gap(run))]
    if not any(run.training or run.validation for run in runs):
        raise InputError(f"there is nothing to draw. {'. '.join(gaps)}")
    for gap in gaps:
        warn(gap)
    content = page(runs).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, lambda draft: draft.write_bytes(content))
    say(f"wrote {expand_user(out)}")


def _destination(out: str) -> Path:
    """The file to replace, which for a link is its target."""
    path = expand_user(out)
    if path.is_dir() or out.endswith("/"):
        raise InputError(f"--out {out or path} is a folder: name a file, such as {path / 'report.html'}")
    if path.exists() and not (path.is_file() and _may_replace(path)):
        raise InputError(f"{path} is not a report, and would be overwritten: choose another --out")
    return Path(os.path.realpath(path))


def _may_replace(path: Path) -> bool:
    with path.open("rb") as file:
        opening = file.read(len(_OPENING))
    # An empty file is from mktemp, or else is the log of a run that has just begun.
    return opening == _OPENING.encode() or (not opening and path.suffix != ".jsonl")


def page(runs: Sequence[RunHistory]) -> str:
    names = [
        f'<span style="color:{color}">&#9632;</span> {text(run.name)}'
        for run, color in zip(runs, COLORS, strict=False)
    ]
    header = "run", "optimizer", "finished", "steps", "time", "sent", "first validation loss", "last"
    parts = [
        "<h1>Loss</h1>",
        _table(header, ((name, *_totals(run)) for name, run in zip(names, runs, strict=True))),
        *(f"<p>{name}: {gap}.</p>" for name, run in zip(names, runs, strict=True) if (gap := _gap(run))),
        f"<figure>{''.join(chart(runs, measure) for measure in _measures(runs))}<figcaption>Lines are "
        "training loss, and dots are validation loss. Dashed lines mark changes of members.</figcaption>"
        "</figure>",
    ]
    changes = [
        (name, f"{point.step:,.0f}", _duration(point.seconds), text(what))
        for name, run in zip(names, runs, strict=True)
        for point, what in run.changes
    ]
    if changes:
        parts += ["<h2>Changes of members</h2>", _table(("run", "step", "time", "change"), changes)]
    return _OPENING + _HEAD + "\n".join(parts) + "\n"


def _measures(runs: Sequence[RunHistory]) -> list[Measure]:
    """Those that some run has counted."""
    unit, seconds = _unit_of_time(
        max(0, *(run.end.seconds for run in runs))
    )  # 0 first, which a NaN never beats
    size = partial(quantity, unit="B")
    measures = (
        Measure("steps", lambda point: point.step, lambda n: quantity(n, "").replace(" ", ""), is_count=True),
        Measure(f"time in {unit}", lambda point: point.seconds / seconds, "{:g}".format),
        Measure("bytes that a replica sent", lambda point: point.bytes_sent, size, is_count=True),
    )
    points = [point for run in runs for point in (*run.training, *run.validation)]
    return [measure for measure in measures if any(map(measure.is_in, points))]


def _gap(run: RunHistory) -> str:
    """What its line leaves out, if anything."""
    if steps := run.steps_without_loss:
        return f"the loss is not finite in {len(steps):,} of its steps, first in step {steps[0]:,.0f}"
    return "" if run.end.step else "it has taken no step yet"


def _totals(run: RunHistory) -> tuple[str, ...]:
    losses = (
        "" if loss is None else f"{loss:.4g}" if math.isfinite(loss) else "not finite"
        for loss in (run.first_validation, run.last_validation)
    )
    sent = _UNCOUNTED if math.isnan(run.end.bytes_sent) else quantity(run.end.bytes_sent, "B")
    progress = "yes" if run.is_finished else "no", f"{run.end.step:,.0f}", _duration(run.end.seconds)
    return text(run.optimizer), *progress, sent, *losses


def _unit_of_time(seconds: float) -> tuple[str, int]:
    return next(
        ((unit, size) for unit, size in _UNITS_OF_TIME.items() if seconds >= 3 * size), ("seconds", 1)
    )


def _duration(seconds: float) -> str:
    if math.isnan(seconds):
        return _UNCOUNTED
    unit, size = _unit_of_time(seconds)
    return quantity(seconds, "s") if size == 1 else f"{seconds / size:.3g} {unit}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    lines = [[f"<th>{cell}</th>" for cell in header], *([f"<td>{cell}</td>" for cell in row] for row in rows)]
    return "<table>" + "".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"
