"""The race's first half: held-out loss by step, which no link changes. About five hours of one core in all.

1. Tuning: each entrant gets seven trials at each budget, on a smaller model. See harness/race_lab.py.
2. "equal": the tuned setting runs for 1,200 steps of 1,024 tokens. AdamW's mean loss there is the target.
3. "target": up to three runs look for the length of the schedule that ends at the target.

Trials are kept in --out, so a race that was stopped goes on, and the options below can run it in parts.

Four workers train the built-in GPT, with 1.06M parameters and a context of 64, and every twentieth block of
the text is held out. The rate warms up for a tenth of the run, and then falls linearly to zero. Weight decay
is 0.1, and gradients are clipped to 1. StreamingMuon's defaults were tuned on other text.

Tuning uses the first seed, and a model of 2 layers and width 64, with half the tokens and twice the bits. Its
trials are three rates and four changes of other settings, and for StreamingMuon only the rates. AdamW and
Muon under DDP also try three rates on the full model, and the others' rates are scaled as those of their
kind. For the published tables it chose these rates, at budgets of 2, 0.2 and 0.04 bits:

    StreamingMuon      0.019, 0.0075, 0.0063    the defaults
    Muon vote          0.0052, 0.0069, 0.0060   1, 8 and 40 steps' batches in a vote. Betas (0.7, 0.9) at 2
                                                bits, and else (0.5, 0.8)
    MuLoCo             0.012, 0.012, 0.0076     2 bits every 2, 15 and 75 steps. Outer rate and momentum
                                                (1.0, 0.3), and (0.9, 0.6) at 0.04 bits
    Streaming DiLoCo   0.0038, 0.0021, 0.0018   4 bits every 3, 30 and 150 steps. Outer (1.0, 0.3) at 2 bits,
                                                and else (0.9, 0.6)
    SparseLoCo         0.0016, 0.0017, 0.0019   the top 1,024, 128 and 128 of 4,096, every 2, 4 and 20 steps
    DeMo               0.0031, 0.0034, 0.0026   decay 0.99
    Muon, DDP          0.012                    momentum 0.8, betas (0.8, 0.95)
    AdamW, DDP         0.0032                   betas (0.7, 0.99)
    PowerSGD           0.0027                   rank 4, around the same AdamW

thinwire's optimizers run on threads with Gloo groups. The baselines are one worker with all four batches,
which is DDP's mathematics. DeMo is its authors' code at 0e48145, and SparseLoCo theirs at c01a785 of CCLoco.
MuLoCo follows its paper, with its authors' quantiser at 475bbf4, and Streaming DiLoCo follows its paper. See
harness/race_peers.py. MuLoCo, SparseLoCo and DeMo get each exchange's result at once, at no charge.

The published methods spend the whole budget on payload. StreamingMuon's payload, which includes its final
sync(), is less: `bits` also pays for packet headers, and each exchange gets a whole number of steps.
"""

import argparse
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.race_entrants import ADAMW, BUDGETS, ENTRANTS, OURS, POWER_SGD, VOTE
from harness.race_lab import Lab, at_equal_tokens, retuned, tuned
from harness.race_methods import Trial
from harness.race_peers import use_checkouts
from harness.race_task import Text, prepare_process

# An entrant, the budget that it is tuned for, a batch, a first guess at its steps, and other settings.
CHASES = [
    (OURS, 0.2, 1, 900, {}),
    (OURS, 0.04, 1, 1400, {}),
    (OURS, 2.0, 1, 700, {}),
    (ADAMW, None, 16, 300, {}),
    (POWER_SGD, None, 8, 500, {"rank": 8}),
    (VOTE, 0.2, 8, 200, {}),
    (ADAMW, None, 64, 180, {}),
    (POWER_SGD, None, 16, 400, {"rank": 4}),
    (VOTE, 0.2, 4, 280, {}),
    (VOTE, 0.2, 16, 130, {}),
]
SLOPE = 0.1  # the loss that a doubling of the steps takes off, until two runs tell better
NEAR = 0.01  # a loss this near to the target needs no further run


class Results:
    """losses.json: for each stage, the rows that have run."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "losses.json"
        self.rows: dict[str, dict[str, Any]] = {"equal": {}, "target": {}}
        if self._path.exists():
            self.rows = json.loads(self._path.read_text())

    def put(self, stage: str, key: object, trial: Trial, **figures: object) -> None:
        self.rows[stage][str(key)] = {"trial": asdict(trial), **figures}
        self._path.write_text(json.dumps(self.rows, indent=1))


def run_equal(lab: Lab, results: Results, name: str, bits: float | None, seeds: int) -> None:
    trial = tuned(lab, at_equal_tokens(name, bits))
    runs = [lab.result(replace(trial, seed=seed)) for seed in range(seeds)]
    losses = [run["loss"] for run in runs]
    if seeds >= len(results.rows["equal"].get(str((name, bits)), {}).get("losses", [])):
        results.put("equal", (name, bits), trial, losses=losses, sent=max(run["sent"] for run in runs))


def steps_to(target: float, seen: dict[int, float]) -> int:
    """Loss falls about linearly in the logarithm of the steps. The two nearest runs give the line."""
    (steps, loss), *others = sorted(seen.items(), key=lambda item: abs(item[1] - target))
    slope = (others[0][1] - loss) / math.log2(steps / others[0][0]) if others else SLOPE
    return round(steps * 2 ** ((loss - target) / max(slope, SLOPE / 4)))


def run_chase(lab: Lab, results: Results, chase: tuple, runs: int) -> None:
    """On the first seed, against AdamW's loss on that seed."""
    name, bits, batch, guess, settings = chase
    target = lab.loss(tuned(lab, at_equal_tokens(ADAMW, None)))
    equal = tuned(lab, at_equal_tokens(name, bits))
    trial = replace(equal, batch=batch, steps=guess, settings=equal.settings | settings)
    if bits is None:  # the vote was tuned at a large batch already
        trial = retuned(lab, trial)
    tried = [equal] if batch == equal.batch else []
    seen = {run.steps: lab.loss(run) for run in tried}
    while len(tried) < runs and all(abs(loss - target) > NEAR for loss in seen.values()):
        tried.append(trial)
        seen[trial.steps] = lab.loss(trial)
        trial = replace(trial, steps=steps_to(target, seen))
    trial, sent = replace(trial, steps=steps_to(target, seen)), lab.result(tried[-1])["sent"]
    results.put("target", chase, trial, runs=sorted(seen.items()), target=target, sent=sent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a text file of several megabytes")
    parser.add_argument("--checkouts", type=Path, required=True, help="a folder with the peers' repositories")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    parser.add_argument("--entrants", nargs="+", default=list(ENTRANTS), choices=ENTRANTS, metavar="NAME")
    parser.add_argument("--budgets", nargs="+", type=float, default=BUDGETS, choices=BUDGETS)
    parser.add_argument("--stages", nargs="+", default=["equal", "target"], choices=["equal", "target"])
    parser.add_argument("--batches", nargs="+", type=int, help="only these, in the runs to the target")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=int, default=3, help="the most that give one schedule's length")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    prepare_process()
    use_checkouts(args.checkouts)
    lab, results = Lab(Text(args.data), args.out / "trials.jsonl"), Results(args.out)
    for name in args.entrants if "equal" in args.stages else []:
        for bits in args.budgets if ENTRANTS[name].has_budget else [None]:
            run_equal(lab, results, name, bits, args.seeds)
    for chase in CHASES if "target" in args.stages else []:
        name, bits, batch, *_ = chase
        if name in args.entrants and bits in (None, *args.budgets) and batch in (args.batches or [batch]):
            run_chase(lab, results, chase, args.runs)


if __name__ == "__main__":
    main()
