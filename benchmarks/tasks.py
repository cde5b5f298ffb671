"""StreamingMuon beside AdamW and Muon under DDP, at equal tokens, on tasks that it was not tuned on.

Only AdamW's rate is searched for: it doubles or halves while the held-out loss falls. StreamingMuon gets
twice that, which is the rule that the docs give, and Muon under DDP the better of the two. Then the rule is
checked against its neighbours. Finished runs are kept, so the script resumes.

The default lengths suit one CPU core, and are short: on a GPU, try --device cuda --length 10 --batch 8. The
fine-tunes download their model.

Workers are threads, four unless the task says 16. The rate warms up for a tenth of the run and then falls to
zero. Gradients are clipped to 1, betas are (0.9, 0.95), and there is no weight decay. The GPTs read bytes.

    digits       a convolutional classifier of 88k parameters on scikit-learn's digits, 300 steps of 64
    prose        a GPT of 388k on --prose, 600 steps of 1,024 tokens
    16 workers   the same, so that each worker has one sequence of 64 tokens a step
    four kinds   a GPT of 136k with one kind of text for each worker, 600 steps of 1,024 tokens
    long         a GPT of 136k on --prose, 1,330 steps of 2,048 tokens, at one rate
    large        a GPT of 10.4M on --prose, 60 steps of 512 tokens, at one rate
    fine-tune    --pretrained on --maths, 60 steps of 256 tokens
    LoRA         the same with rank 16 on its blocks' linear layers, 100 steps
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from harness.common import print_table
from harness.race_task import prepare_process
from harness.task_suite import Task, add_options, make_tasks
from harness.task_trials import ADAMW, MUON, STREAMING, VOTE, Trial, Trials

RULE, MULTIPLES = 2, (0.5, 1, 2, 4)  # of AdamW's best rate
BUDGETS = (0.2, 0.04)
VOTE_RATES = (1e-4, 5e-4, 1e-3, 2e-3)
MISSING = "not run"


def scaled(trial: Trial, factor: float) -> Trial:
    return trial._replace(lr=trial.lr * factor)


def best_adamw(trials: Trials, name: str, tasks: dict[str, Task]) -> Trial:
    task = tasks[name := tasks[name].baseline or name]
    best = Trial(name, task.steps, task.batch, ADAMW, task.lr)
    for factor in (2, 0.5):
        while trials(best)["loss"] > trials(scaled(best, factor))["loss"]:
            best = scaled(best, factor)
    return best


def streaming(name: str, task: Task, lr: float, bits: float) -> Trial:
    return Trial(name, task.steps, task.batch, STREAMING, lr, bits)


def cell(name: str, result: dict[str, float], adamw: dict[str, float] | None = None) -> str:
    if math.isnan(result["loss"]):
        return MISSING
    if name == "digits":
        return f"{result['loss']:.3f}, {result['accuracy']:.1%} right"
    return f"{result['loss']:.3f}" + (f" ({result['loss'] / adamw['loss'] - 1:+.1%})" if adamw else "")


def quality_row(trials: Trials, name: str, task: Task, adamw: Trial) -> list[str]:
    baseline, lr = trials(adamw), RULE * adamw.lr
    ours = [
        cell(name, trials(streaming(name, task, lr, bits)), baseline) if bits in task.budgets else MISSING
        for bits in BUDGETS
    ]
    muons = [trials(adamw._replace(method=MUON, lr=rate)) for rate in (adamw.lr, lr)]
    muon = cell(name, min(muons, key=lambda run: (math.isnan(run["loss"]), run["loss"])), baseline)
    size = f"{baseline['parameters']:,}" if "parameters" in baseline else ""
    return [name, size, f"{task.steps:,}", f"{adamw.lr:g}", cell(name, baseline), muon, *ours]


def rule_row(trials: Trials, name: str, task: Task, adamw: Trial) -> list[str]:
    runs = (streaming(name, task, multiple * adamw.lr, BUDGETS[0]) for multiple in MULTIPLES)
    return [name, *(cell(name, trials(run)) for run in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--tasks", nargs="+", help="default: all")
    parser.add_argument("--length", type=float, default=1, help="a factor on each task's steps")
    parser.add_argument("--batch", type=int, default=1, help="a factor on each task's batch")
    parser.add_argument("--device", default="cpu", help="such as cuda. All workers share it")
    parser.add_argument(
        "--log", type=Path, default=Path("runs/tasks.jsonl"), help="a new one for other files or models"
    )
    parser.add_argument("--only-stored", action="store_true", help="print the tables, and run nothing")
    args = parser.parse_args()
    tasks = {
        name: replace(task, steps=math.ceil(task.steps * args.length), batch=task.batch * args.batch)
        for name, task in make_tasks(args).items()
    }
    if unknown := set(args.tasks or ()) - set(tasks):
        parser.error(f"there is no task {sorted(unknown)}: choose from {list(tasks)}")
    prepare_process()
    trials = Trials(tasks, args.log, args.device, only_stored=args.only_stored)
    runs = [(name, tasks[name], best_adamw(trials, name, tasks)) for name in args.tasks or tasks]
    header = [
        "task",
        "trained parameters",
        "steps",
        "AdamW's rate",
        ADAMW,
        MUON,
        *(f"{b} bits" for b in BUDGETS),
    ]
    print_table(header, [quality_row(trials, *run) for run in runs])
    print()
    rows = [rule_row(trials, name, task, adamw) for name, task, adamw in runs if not task.is_dear]
    print_table(["StreamingMuon's rate over AdamW's", *map(str, MULTIPLES)], rows)
    if "digits" in (args.tasks or tasks):
        vote = Trial("digits", tasks["digits"].steps, tasks["digits"].batch, VOTE, 0, is_scheduled=False)
        row = [VOTE, *(cell("digits", trials(vote._replace(lr=lr))) for lr in VOTE_RATES)]
        print()
        print_table(["digits, at a constant rate", *map(str, VOTE_RATES)], [row])


if __name__ == "__main__":
    main()
