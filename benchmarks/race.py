"""Combines race_losses.py and race_times.py into the race's tables and its plot."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from harness.common import print_table
from harness.race_entrants import ADAMW, BUDGETS, ENTRANTS, MUON, OURS, POWER_SGD, VOTE
from race_losses import Results

COLORS = {
    ADAMW: "#222222",
    MUON: "#888888",
    POWER_SGD: "#CC79A7",
    OURS: "#D55E00",
    VOTE: "#E69F00",
    "MuLoCo": "#0072B2",
    "SparseLoCo": "#009E73",
    "DeMo": "#7B4EA3",
    "Streaming DiLoCo": "#56B4E9",
}
Json = dict[str, Any]


def rows_of(rows: Json, name: str) -> list[Json]:
    own = [row for row in rows.values() if row["trial"]["entrant"] == name]
    return sorted(own, key=lambda row: -(row["trial"]["bits"] or 0))


def against(row: Json, baseline: Json) -> str:
    """On the seeds that both have."""
    pairs = list(zip(row["losses"], baseline["losses"], strict=False))
    return f"{sum(own for own, _ in pairs) / sum(other for _, other in pairs) - 1:+.1%}"


def print_losses(equal: Json) -> None:
    [adamw], [muon], lines = rows_of(equal, ADAMW), rows_of(equal, MUON), []
    for bits in (None, *sorted(BUDGETS, reverse=True)):
        rows = [row for row in equal.values() if row["trial"]["bits"] == bits]
        for row in sorted(rows, key=lambda row: row["losses"][0]):
            trial, losses = row["trial"], row["losses"]
            spread = f" ({min(losses):.3f} to {max(losses):.3f})" * (len(losses) > 1)
            loss = (
                len(losses),
                f"{statistics.mean(losses):.3f}{spread}",
                against(row, adamw),
                against(row, muon),
            )
            settings = {"lr": trial["lr"], **({"batch": trial["batch"]} if trial["batch"] > 1 else {})}
            words = ", ".join(f"{key} {value}" for key, value in (settings | trial["settings"]).items())
            lines.append((bits or "", trial["entrant"], f"{row['sent']:.3g}", *loss, words))
    header = "budget", "entrant", "payload", "seeds", "loss: mean (range)", "against AdamW", "against Muon"
    print_table([*header, "settings"], lines)


def timed_runs(target: Json, times: list[Json]) -> list[Json]:
    """Each entrant's steps to the target, times its step at each budget."""
    runs = [{**target[step["run"]]["trial"], "step": step, "budget": step["budget"]} for step in times]
    return [{**run, "seconds": run["steps"] * run["step"]["seconds"]} for run in runs]


def print_times(runs: list[Json]) -> None:
    ours, lines = {run["budget"]: run["seconds"] for run in runs if run["entrant"] == OURS}, []
    for run in sorted(runs, key=lambda run: (-run["budget"], run["seconds"])):
        name = run["entrant"] + (f" rank {rank}" if (rank := run["settings"].get("rank")) else "")
        ratio = f"{run['seconds'] / ours[run['budget']]:.1f}" if run["budget"] in ours else ""
        step = f"{run['step']['bits']:.3g}", f"{run['step']['seconds']:,.2f}"
        lines.append(
            (run["budget"], name, run["batch"], run["steps"], *step, f"{run['seconds']:,.0f}", ratio)
        )
    header = "budget", "entrant", "batch", "steps", "bits a step", "seconds a step", "seconds", "over ours"
    print_table(header, lines)


def draw_losses(axis: Any, equal: Json) -> None:
    for name in ENTRANTS:
        rows = rows_of(equal, name)
        losses = [row["losses"][0] for row in rows]
        if name in (ADAMW, MUON):
            axis.axhline(losses[0], color=COLORS[name], linestyle="--", linewidth=1, label=f"{name}, 48 bits")
        elif rows and ENTRANTS[name].has_budget:
            look = {"color": COLORS[name], "linewidth": 2.6 if name == OURS else 1.3, "markersize": 5}
            axis.plot([row["trial"]["bits"] for row in rows], losses, "o-", label=name, **look)
    axis.set(xscale="log", xlabel="budget: bits a parameter a step", ylabel="held-out loss, first seed")
    budgets = sorted({row["trial"]["bits"] for row in equal.values()} - {None})
    axis.set_xticks(budgets, [f"{bits:g}" for bits in budgets])
    axis.set_xticks([], minor=True)
    axis.set_title("At equal tokens")
    axis.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def draw_times(axis: Any, runs: list[Json], budget: float) -> None:
    best: dict[str, float] = {}
    for run in sorted(runs, key=lambda run: run["seconds"]):
        if run["budget"] == budget:
            best.setdefault(run["entrant"], run["seconds"] / 3600)
    bars = axis.barh(list(best), list(best.values()), 0.6, color=[COLORS[name] for name in best])
    axis.bar_label(bars, [f"{hours:.{1 + (hours < 1)}f} h" for hours in best.values()], padding=3)
    axis.set(xlabel="hours, at a second of compute a step", title=f"To AdamW's final loss, at {budget} bits")
    axis.margins(x=0.15)
    axis.invert_yaxis()


def plot(equal: Json, runs: list[Json], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "race"})
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    draw_losses(axes[0], equal)
    draw_times(axes[1], runs, BUDGETS[0])
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/race"), help="where the two halves wrote")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    rows = Results(args.out).rows
    if not (rows_of(rows["equal"], ADAMW) and rows_of(rows["equal"], MUON)):
        parser.error(f"{args.out} lacks the two baselines: run race_losses.py")
    print_losses(rows["equal"])
    if not (times := args.out / "times.json").exists():
        parser.exit(1, f"{args.out} has no step times: run race_times.py\n")
    timed = timed_runs(rows["target"], json.loads(times.read_text()))
    print()
    print_times(timed)
    if args.plot:
        plot(rows["equal"], timed, args.plot)
