"""Measures the figures of docs/reference/benchmarks.md, one script after another. Needs Linux and root.

The short list takes under half an hour on two cores, which must have nothing else to do. --long adds the
rest, which takes many hours, downloads models, and reads these from the folder --data:

    tinyshakespeare.txt   data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn
    python-docs.txt       the 11 MB of *.rst.txt in Debian's python3.11-doc, joined in sorted order
    gsm8k.jsonl           the test split of github.com/openai/grade-school-math
    gsm8k-pairs.jsonl     pairs made from that, as real_models.py describes
    peers/                clones of bloc97/DeMo, tplr-ai/CCLoco and facebookresearch/MuLoCo

In --out, NAME.md is what a script printed and NAME.log its errors. NAME.json has its command, exit code and
seconds, and the machine, commit and versions. A failure is reported, and the next script runs. What has
succeeded is not run again, so the same command resumes. To measure afresh, give a new --out.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("torch", "numpy", "pyzmq", "transformers", "triton", "deepspeed", "lion-pytorch", "torchft")
CLEAN_UP_SECONDS = 20


class Run(NamedTuple):
    """`section` is a heading of the page. `seconds` is a rough length on two cores, for its time limit."""

    name: str
    section: str
    command: str
    seconds: int | None = None
    threads: int | None = None


# The most important come first, in case the machine does not stay quiet.
SHORT = [
    Run("slow-link", "A step on a slow link", "slow_link.py --bucket-mb 5 --rounds 7", 130),
    Run("optimizer-step", "An optimizer step", "optimizer_step.py --rounds 21", 60),
    Run("host-time", "An optimizer step", "host_time.py --triton", 20, threads=1),
    Run("muon-step", "An optimizer step", "muon_step.py", 70),
    Run("plan", "The plan", "plan_predictions.py", 240),
    Run("pace-auto", "Streaming pace", "pace.py --tables auto host --seconds 35", 140),
    Run("overlap", "A step on a slow link", "overlap.py --rounds 11 --steps 3", 55),
    Run("scale", "Scale", "scale.py", 70),
    Run("sharding", "Sharding", "sharding.py", 90),
    Run("sharded-vote", "Sharding", "sharded_vote.py", 50),
    Run("lamb", "Sharding", "lamb.py --rounds 9", 30),
    Run("auto-choice", "Automatic strategies", "auto_choice.py --models llama --rounds 7", 100),
    Run("auto-2-hosts", "Automatic strategies", "auto_predictions.py --hosts 2 --seconds 1.5", 60),
    Run("auto-8-hosts", "Automatic strategies", "auto_predictions.py --hosts 8 --seconds 1.5", 130),
    Run("pace-given", "Streaming pace", "pace.py --tables given --seconds 45", 165),
    Run("failures", "Failures", "failures.py --heartbeats default", 180),
    Run("memory", "Memory", "memory.py", 90),
]
TEXT = "data/tinyshakespeare.txt"
LONG = [
    Run("streaming-memory", "Memory", "streaming_memory.py"),
    Run("large-model", "Memory", "large_model.py"),
    Run("pace-real", "Streaming pace", "pace.py --tables real"),
    Run("delay", "Delay", "long_link.py"),
    Run("members", "Scale", "scale_members.py"),
    Run("hub", "Scale", "hub.py"),
    Run("elastic-cost", "Failures", "elastic_cost.py"),
    Run("recovery", "Failures", "recovery.py --outages 5 --joins 1"),
    Run("failed-joins", "Failures", "failed_joins.py"),
    Run("unequal", "Unequal workers", f"unequal.py --data {TEXT} --steps 300"),
    Run("balance", "Unequal workers", "balance.py"),
    Run("faulty", "Faulty workers", f"faulty.py {TEXT} --methods muon elastic streaming"),
    Run("simulation", "Long runs with faults", "simulate.py"),
    Run("soak", "Long runs with faults", f"soak.py --data {TEXT}"),
    Run(
        "soak-streaming",
        "Long runs with faults",
        f"soak.py --data {TEXT} --nat --step-seconds 0.1 --layers 1 --events 1600 --steps-an-event 7",
    ),
    Run("quality", "The Lion vote", f"quality.py --data {TEXT}"),
    Run("momentum", "The Lion vote", f"momentum_quality.py {TEXT} --batch-size 8 --lr 2e-3"),
    Run(
        "fine-tune",
        "The Lion vote",
        f"fine_tune.py --text {TEXT} --characters 30000 --tokens 4096 --contexts 512 2048",
    ),
    Run(
        "recipes",
        "The Lion vote",
        f"real_models.py --text {TEXT} --questions data/gsm8k.jsonl --pairs data/gsm8k-pairs.jsonl",
    ),
    Run(
        "tasks",
        "Other tasks",
        f"tasks.py --prose data/python-docs.txt --plays {TEXT} --maths data/gsm8k.jsonl",
    ),
    Run("race-losses", "The race", "race_losses.py --data data/python-docs.txt --checkouts data/peers"),
    Run("race-times", "The race", "race_times.py --seconds 120"),
    Run("race", "The race", "race.py --plot docs/race.svg"),
]


def inputs_of(run: Run, data: Path) -> dict[str, Path]:
    words = shlex.split(run.command)
    return {word: data.resolve() / word.removeprefix("data/") for word in words if word.startswith("data/")}


def describe_machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    git = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "commit": git.stdout.strip() or None,
        "versions": versions,
    }


def end(process: subprocess.Popen[bytes]) -> None:
    """Ends a script and its children. On SIGTERM it first removes its test hosts."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.terminate()
        process.wait(CLEAN_UP_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def execute(run: Run, args: argparse.Namespace) -> int | str:
    """Returns the script's exit code, or why it has none."""
    script, *words = shlex.split(run.command)
    inputs = inputs_of(run, args.data)
    command = [sys.executable, "-u", ROOT / "benchmarks" / script, *(inputs.get(w, w) for w in words)]
    env = os.environ | ({"OMP_NUM_THREADS": str(run.threads)} if run.threads else {})
    with (args.out / f"{run.name}.md").open("wb") as out, (args.out / f"{run.name}.log").open("wb") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            cwd=ROOT,
            env=env,
            start_new_session=True,
        )
    try:
        return process.wait(run.seconds and args.patience * run.seconds)
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        end(process)


def measure(runs: Sequence[Run], args: argparse.Namespace) -> list[str]:
    """Returns the names of those that failed."""
    args.out.mkdir(parents=True, exist_ok=True)
    machine, failed = describe_machine(), []
    for run in runs:
        path = args.out / f"{run.name}.json"
        earlier = json.loads(path.read_text()) if path.exists() else {}
        if (earlier.get("command"), earlier.get("exit")) == (run.command, 0):
            print(f"{run.name}: kept from {earlier['began']}, at {earlier['commit']}", flush=True)
            continue
        path.unlink(missing_ok=True)  # or it would vouch for the output of a run that is interrupted
        now = datetime.now(UTC).isoformat(timespec="seconds")
        record = {"section": run.section, "command": run.command, "began": now, "load": os.getloadavg()[0]}
        began = time.monotonic()
        outcome = execute(run, args)
        seconds = round(time.monotonic() - began, 1)
        path.write_text(json.dumps({**record, "exit": outcome, "seconds": seconds, **machine}, indent=2))
        verdict = "done" if outcome == 0 else f"FAILED ({outcome}), see {path.with_suffix('.log')}"
        print(f"{run.name}: {seconds:.0f} s, {verdict}", flush=True)
        if outcome != 0:
            failed.append(run.name)
    return failed


def main(argv: Sequence[str] | None = None) -> None:
    by_name = {run.name: run for run in SHORT + LONG}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--long", action="store_true", help="run the long list after the short one")
    choice.add_argument(
        "--only", nargs="+", choices=by_name, metavar="NAME", help="run these, of either list"
    )
    parser.add_argument("--list", action="store_true", help="print names and commands, and run nothing")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder with the texts")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument(
        "--patience", type=float, default=5, help="end a short run after so many times its usual length"
    )
    args = parser.parse_args(argv)
    runs = [by_name[name] for name in args.only] if args.only else SHORT + LONG * args.long
    if args.list:
        for run in runs:
            print(f"{run.name:<18}{run.command}")
        return
    if missing := {
        str(path) for run in runs for path in inputs_of(run, args.data).values() if not path.exists()
    }:
        parser.error(f"cannot find {', '.join(sorted(missing))}: --help says what belongs in --data")
    if failed := measure(runs, args):
        sys.exit(f"These failed: {', '.join(failed)}. The same command tries them again.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running script is ended too
    main()
