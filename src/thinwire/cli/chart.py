"""Draws runs' losses as SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import groupby

from thinwire._utils.console import printable
from thinwire.train.history import Point, RunHistory

# Okabe and Ito's colours, which stay apart for colour-blind readers, and then three more.
COLORS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#8C6D31",
    "#888888",
    "#7B52D3",
    "#B5B500",
)
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 420, 300, 46, 24, 12, 42
FAR_APART = 20  # times


def text(value: object) -> str:
    """Users' text, safe in an element or in an attribute."""
    return escape(printable(str(value)))


@dataclass(frozen=True)
class Measure:
    """What loss is drawn against."""

    title: str
    of: Callable[[Point], float]
    show: Callable[[float], str]  # writes a tick
    is_count: bool = False

    def is_in(self, point: Point) -> bool:
        return not math.isnan(self.of(point))


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float  # the pixels of the two
    end: float
    is_logarithmic: bool = False

    def place(self, value: float) -> float:
        scale: Callable[[float], float] = math.log if self.is_logarithmic else float
        share = (scale(max(value, self.low)) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        if self.is_logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            multiples = (1, 3) if self.high < 1000 * self.low else (1,)
            ticks = [m * 10.0**power for power in powers[:: 1 + len(powers) // 7] for m in multiples]
            return [tick for tick in ticks if self.low <= tick <= self.high]
        rough = (self.high - self.low) / 6
        step = min(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(rough))) >= rough)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def chart(runs: Sequence[RunHistory], measure: Measure) -> str:
    """Points that lack the measure are left out, and one at least must have it."""
    runs = [_measured(run, measure) for run in runs]
    points = [point for run in runs for point in (*run.training, *run.validation)]
    ends = [end for run in runs if (end := measure.of(run.end)) > 0] or [1.0]
    values = [*map(measure.of, points), *ends]
    is_logarithmic = max(ends) > FAR_APART * min(ends)
    low = min(filter(None, values)) if is_logarithmic else 0.0
    x = _Axis(low, max(values), LEFT, WIDTH - RIGHT, is_logarithmic)
    y = _loss_axis([point.loss for point in points])

    def at(point: Point) -> tuple[float, float]:
        return x.place(measure.of(point)), y.place(point.loss)

    parts = [*_grid(x, y, measure)]
    for run, color in zip(runs, COLORS, strict=False):
        parts += [f'<g stroke="{color}" fill="{color}">', *_marks(run, at), "</g>"]
    label = f'role="img" aria-label="loss against {measure.title}"'
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" {label}>{"".join(parts)}</svg>'


def _measured(run: RunHistory, measure: Measure) -> RunHistory:
    return replace(
        run,
        training=[point for point in run.training if measure.is_in(point)],
        validation=[point for point in run.validation if measure.is_in(point)],
        changes=[change for change in run.changes if measure.is_in(change[0])],
    )


def _loss_axis(losses: Sequence[float]) -> _Axis:
    least, most = min(losses), max(losses)
    if 0 < FAR_APART * least < most:  # or one run that diverges would flatten the others
        return _Axis(least / 1.1, most * 1.1, HEIGHT - BOTTOM, TOP, is_logarithmic=True)
    margin = 0.04 * max(most - least, 0.1 * abs(most), 1e-6)
    return _Axis(least - margin, most + margin, HEIGHT - BOTTOM, TOP)


def _grid(x: _Axis, y: _Axis, measure: Measure) -> Iterator[str]:
    for tick in y.ticks():
        yield f'<path class="grid" d="M{x.start} {y.place(tick)}H{x.end}"/>'
        yield f'<text x="{LEFT - 6}" y="{y.place(tick) + 4}" text-anchor="end">{tick:.5g}</text>'
    for tick in (tick for tick in x.ticks() if tick.is_integer() or not measure.is_count):
        yield f'<path class="grid" d="M{x.place(tick)} {y.start}V{y.end}"/>'
        yield f'<text x="{x.place(tick)}" y="{y.start + 16}" text-anchor="middle">{measure.show(tick)}</text>'
    caption = measure.title + ", on a log scale" * x.is_logarithmic
    yield f'<text x="{(x.start + x.end) / 2}" y="{HEIGHT - 6}" text-anchor="middle">{caption}</text>'


def _marks(run: RunHistory, at: Callable[[Point], tuple[float, float]]) -> Iterator[str]:
    # Marks in one place would hide each other's titles.
    for x, changes in groupby(run.changes, lambda change: at(change[0]._replace(loss=0))[0]):
        hint = "\n".join(f"step {point.step:,.0f}: {text(what)}" for point, what in changes)
        yield f'<path class="change" d="M{x} {TOP}V{HEIGHT - BOTTOM}"><title>{hint}</title></path>'
    if run.training:
        corners = " ".join(f"{x},{y}" for x, y in map(at, [run.training[0], *run.training]))
        kind = ' class="lone"' * (len(run.training) == 1)
        yield f'<polyline{kind} points="{corners}"><title>{text(run.name)}</title></polyline>'
    for point in run.validation:
        (x, y), hint = at(point), f"step {point.step:,.0f}: validation loss {point.loss:.4g}"
        yield f'<circle cx="{x}" cy="{y}" r="2.5"><title>{hint}</title></circle>'
