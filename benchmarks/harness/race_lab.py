"""Runs trials one after another, keeps them on disk so that a race resumes, and tunes the entrants."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from harness.race_entrants import ADAMW, ENTRANTS, MUON, VOTE, Settings, run_trial, vote_batch
from harness.race_methods import Trial
from harness.race_task import Text

STEPS = 1200


class Lab:
    def __init__(self, text: Text, log: Path) -> None:
        self._text, self._log = text, log
        lines = log.read_text().splitlines() if log.exists() else []
        self._results = {_key(record["trial"]): record["result"] for record in map(json.loads, lines)}

    def result(self, trial: Trial) -> dict[str, float]:
        if (key := _key(asdict(trial))) not in self._results:
            began = time.monotonic()
            self._results[key] = result = run_trial(trial, self._text)
            print(*asdict(trial).values(), *(f"{x:.4f}" for x in result.values()), end=" ")
            print(f"in {time.monotonic() - began:.0f} s", flush=True)
            with self._log.open("a") as log:
                print(json.dumps({"trial": asdict(trial), "result": result}), file=log)
        return self._results[key]

    def loss(self, trial: Trial) -> float:
        return self.result(trial)["loss"]


def _key(trial: dict) -> str:
    return json.dumps(trial, sort_keys=True)


def with_rate(trial: Trial, factor: float) -> Trial:
    return replace(trial, lr=float(f"{trial.lr * factor:.3g}"))


def three_rates(lab: Lab, trial: Trial) -> list[Trial]:
    """Each is twice the last. The third lies beyond the better of the first two."""
    double = with_rate(trial, 2)
    if lab.loss(double) < lab.loss(trial):
        return [trial, double, with_rate(trial, 4)]
    return [with_rate(trial, 0.5), trial, double]


def best_rate(lab: Lab, trials: list[Trial]) -> float:
    """The lowest point of the parabola through three rates, at most half an octave outside them."""
    low, middle, high = (min(lab.loss(trial), 9) for trial in trials)
    octaves = (low - high) / 2 / max(low - 2 * middle + high, 1e-9)
    return trials[1].lr * 2 ** max(-1.5, min(1.5, octaves))


def at_equal_tokens(name: str, bits: float | None) -> Trial:
    entrant, batch = ENTRANTS[name], vote_batch(bits) if name == VOTE else 1
    lr = entrant.lr * (2 if batch > 8 else 1)
    return Trial(name, bits, STEPS // batch, lr, entrant.settings, batch)


def as_proxy(trial: Trial) -> Trial:
    """A smaller model and half the tokens. It has twice the budget, and so as many exchanges."""
    half = {"batch": math.ceil(trial.batch / 2)} if trial.batch > 1 else {"steps": trial.steps // 2}
    return replace(trial, size="proxy", bits=trial.bits and 2 * trial.bits, **half)


def on_proxy(lab: Lab, trial: Trial, changes: Sequence[Settings] = ()) -> Trial:
    """Seven trials on the proxy: three rates, and the entrant's four changes at the best of them."""
    rates = three_rates(lab, as_proxy(trial))
    best = min(rates, key=lab.loss)
    for change in changes or ENTRANTS[trial.entrant].changes:
        best = min(best, replace(best, settings=best.settings | change), key=lab.loss)
    return replace(trial, lr=best_rate(lab, rates), settings=best.settings)


def baseline_rates(lab: Lab, name: str) -> list[Trial]:
    """The two baselines also try three rates on the full model."""
    return three_rates(lab, with_rate(with_rate(on_proxy(lab, at_equal_tokens(name, None)), 0.5), 0.5))


def on_full_model(lab: Lab, trial: Trial) -> Trial:
    """It wants a lower rate than the proxy, by the factor that AdamW or Muon under DDP showed."""
    like = MUON if ENTRANTS[trial.entrant].orthogonalizes else ADAMW
    factor = best_rate(lab, baseline_rates(lab, like)) / on_proxy(lab, at_equal_tokens(like, None)).lr
    return with_rate(trial, factor)


def tuned(lab: Lab, trial: Trial) -> Trial:
    if trial.entrant in (ADAMW, MUON):
        return min(baseline_rates(lab, trial.entrant), key=lab.loss)
    return on_full_model(lab, on_proxy(lab, trial))


def retuned(lab: Lab, trial: Trial) -> Trial:
    """AdamW at a larger batch: three rates on the proxy, and the usual betas at the best of them."""
    start = replace(trial, lr=2 * ENTRANTS[trial.entrant].lr)
    return on_full_model(lab, on_proxy(lab, start, [{"betas": (0.9, 0.95)}]))
