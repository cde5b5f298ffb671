"""The race's first half: held-out loss by step, which no link changes. Hours of a core, minutes of a GPU.

1. Tuning, on one seed at equal tokens. Each entrant gets eight trials: four rates and the other value
   of its second setting at batch 16, and three rates at batch 4.
2. Its best trial runs on three other seeds. AdamW's mean there is the target.
3. A trial or two look for the shortest schedule that reaches the target, and one a little longer runs on
   the three seeds. That is at batch 16; for AdamW on dense gradients, whose steps are dear, at 64 too;
   and for local SGD, whose steps are free, at 4 instead.

The four workers of a vote or of local SGD are threads with Gloo groups. A DDP entrant is one rank with
all four batches, which is the same mathematics: PowerSGD too is linear in the gradients.
Finished trials are kept in --out, so a run that was stopped goes on.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from race_entrants import (
    BASELINE,
    BATCHES,
    CONTEXT,
    ENTRANTS,
    HOSTS,
    Runner,
    Scored,
    Text,
    Trial,
    prepare_torch,
)

from thinwire._utils.hashing import hash_tensors
from thinwire.errors import NonFiniteError

SEEDS = (1, 2, 3)
MOST_STEPS = 2  # times those of the smallest batch at equal tokens
Curve = list[tuple[int, float]]


def prepare_process() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    prepare_torch()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def run_trial(trial: Trial, data: Path, device: str) -> Curve:
    text, store = Text(data, device), dist.HashStore()
    workers = 1 if ENTRANTS[trial.entrant].averages_gradients else HOSTS
    sources = [text.batches(trial, slice(rank, None, workers)) for rank in range(workers)]
    models = [Scored(trial.seed).to(device) for _ in sources]
    if device == "cuda":  # so small a model is otherwise bound by its launches
        models = [torch.cuda.make_graphed_callables(model, (sources[0](0)[0],)) for model in models]
    else:
        models[0](sources[0](0)[0]).backward()  # compiles, which threads must not do at once
    shares = [20, 40, 60, 75, 85, 90, 95, 100] if trial.seed else [100]
    checkpoints, curve = {round(trial.steps * share / 100) for share in shares}, []

    def work(rank: int) -> None:
        group = dist.ProcessGroupGloo(store, rank, workers, timedelta(minutes=2)) if workers > 1 else None
        runner = Runner(trial, models[rank], group)
        for step in range(1, trial.steps + 1):
            runner.step(step - 1, sources[rank](step - 1))
            if step == trial.steps:
                runner.sync()
            if rank == 0 and step in checkpoints:
                curve.append((step, text.held_out_loss(models[0])))

    try:
        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(work, range(workers)))
    except NonFiniteError:
        return [(trial.steps, math.inf)]
    if len({hash_tensors(model.parameters()) for model in models}) > 1:
        raise RuntimeError(f"the replicas differ after {trial}")
    return [(step, math.inf if math.isnan(loss) else loss) for step, loss in curve]


class Lab:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._log, self._lock = args, args.out / "trials.jsonl", threading.Lock()
        self._pool = ProcessPoolExecutor(
            args.processes, multiprocessing.get_context("spawn"), prepare_process
        )
        self._trials: dict[Trial, Future[Curve]] = {}
        for line in self._log.read_text().splitlines() if self._log.exists() else []:
            record, done = json.loads(line), Future[Curve]()
            done.set_result(record.pop("curve"))
            self._trials[Trial(**record)] = done

    def curves(self, trials: list[Trial]) -> list[Curve]:
        with self._lock:
            for trial in trials:
                if trial not in self._trials:
                    self._trials[trial] = self._pool.submit(
                        run_trial, trial, self._args.data, self._args.device
                    )
                    self._trials[trial].add_done_callback(lambda done, trial=trial: self._keep(trial, done))
        return [self._trials[trial].result() for trial in trials]

    def losses(self, trials: list[Trial]) -> list[float]:
        return [curve[-1][1] for curve in self.curves(trials)]

    def best(self, trials: list[Trial]) -> Trial:
        losses = self.losses(trials)
        return trials[losses.index(min(losses))]

    def _keep(self, trial: Trial, done: Future[Curve]) -> None:
        print(trial, done.exception() or f"{done.result()[-1][1]:.4f}", flush=True)
        if not done.exception():
            with self._log.open("a") as log:
                log.write(json.dumps({**asdict(trial), "curve": done.result()}) + "\n")


def in_parallel(function: Any, items: Any) -> list[Any]:
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def best_rate(lab: Lab, tried: list[Trial], trials: int) -> Trial:
    """Doubles or halves the best rate while it is an outer one, and else tries beside it."""
    while len(tried) < trials:
        losses = lab.losses(tried)
        if (place := losses.index(min(losses))) in (0, len(tried) - 1):
            factor = 2 if place else 0.5
        else:
            factor = 2 ** (0.5 if losses[place + 1] < losses[place - 1] else -0.5)
        tried = sorted([*tried, replace(tried[place], lr=tried[place].lr * factor)], key=lambda one: one.lr)
    return lab.best(tried)


def tune(lab: Lab, name: str, tokens: int) -> dict[int, Trial]:
    """The best trial at each of the two smaller batch sizes."""
    name = ENTRANTS[name].tuned_as or name
    small, large = (
        Trial(name, size, tokens // (HOSTS * size * CONTEXT), ENTRANTS[name].lr) for size in BATCHES[:2]
    )
    large = best_rate(lab, [large, replace(large, lr=2 * large.lr)], 4)
    large = lab.best([large, replace(large, variant=1)])
    small = replace(small, lr=large.lr, variant=large.variant)
    small = best_rate(lab, [replace(small, lr=small.lr / 2), small], 3)
    return {trial.batch: trial for trial in (small, large)}


def on_all_seeds(lab: Lab, trial: Trial) -> dict[str, Any]:
    return {**asdict(trial), "curves": lab.curves([replace(trial, seed=seed) for seed in SEEDS])}


def at_equal_tokens(lab: Lab, name: str, tokens: int) -> dict[str, Any]:
    return on_all_seeds(lab, replace(lab.best(list(tune(lab, name, tokens).values())), entrant=name))


def to_target(lab: Lab, name: str, target: float, tokens: int) -> list[dict[str, Any]]:
    entrant, tuned = ENTRANTS[name], tune(lab, name, tokens)
    if "hook" in entrant.options:  # it only rounds, as its loss at equal tokens shows
        return to_target(lab, BASELINE, target, tokens)
    small, middle, large = BATCHES
    most, runs = MOST_STEPS * tuned[small].steps, []
    start = tuned[small if entrant.kind == "local" else middle]
    seen = {start.steps: lab.losses([start])[0]}
    if _next_guess(seen, target) > 1.5 * start.steps:  # nearer to the longer schedule that was tuned
        start = replace(start, lr=tuned[small].lr)
    if run := shortest_run(lab, replace(start, entrant=name), _next_guess(seen, target), target, most, seen):
        runs.append(run)
        if name == BASELINE:
            runs.append(
                shortest_run(lab, replace(start, batch=large), round(0.6 * run["steps"]), target, most, {})
            )
    return list(filter(None, runs))


def shortest_run(
    lab: Lab, trial: Trial, guess: int, target: float, most: int, seen: dict[int, float]
) -> dict[str, Any] | None:
    """None if it would take more than `most` steps."""
    for _ in range(2):
        steps = min(guess, most)
        [loss] = lab.losses([replace(trial, steps=steps)])
        seen = {**seen, steps: loss}
        guess = _next_guess(seen, target)
        if steps == most and loss > target:
            return None
        if 0.8 < guess / steps < 1.25:
            break
    run = on_all_seeds(lab, replace(trial, steps=round(1.08 * guess)))
    if (worst := max(curve[-1][1] for curve in run["curves"])) > target:
        run = on_all_seeds(
            lab, replace(trial, steps=round(1.08 * _next_guess({run["steps"]: worst}, target)))
        )
    return run if all(curve[-1][1] <= target for curve in run["curves"]) else None


def _next_guess(seen: dict[int, float], target: float) -> int:
    """Loss falls about linearly in the logarithm of the steps."""
    (steps, loss), *others = sorted(seen.items(), key=lambda item: abs(item[1] - target))
    slope = (others[0][1] - loss) / math.log2(steps / others[0][0]) if others else 0.22
    return round(steps * 2 ** max(-2, min(2, (loss - target) / max(slope, 0.1))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a text file of a megabyte or more")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--tokens", type=int, default=614_400)
    parser.add_argument("--entrants", nargs="+", default=list(ENTRANTS), choices=ENTRANTS, metavar="NAME")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    lab = Lab(args)

    def results_of(name: str) -> dict[str, Any]:
        equal, baseline = (at_equal_tokens(lab, whose, args.tokens) for whose in (name, BASELINE))
        target = statistics.mean(curve[-1][1] for curve in baseline["curves"])
        runs = to_target(lab, name, target, args.tokens)
        if all(curve[-1][1] <= target for curve in equal["curves"]):
            runs.append(equal)
        return {"equal tokens": equal, "target": target, "to target": runs}

    results = dict(zip(args.entrants, in_parallel(results_of, args.entrants), strict=True))
    (args.out / "losses.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
