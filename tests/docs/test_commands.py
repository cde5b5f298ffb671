"""The docs' command lines meet their real parsers, and the launches run on loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from tests.docs.blocks import BLOCKS, ROOT, under
from tests.docs.parsers import check, split_variables
from tests.support.fleet import free_address
from thinwire.cli import main as cli
from thinwire.elastic.settings import arguments_from_environment
from thinwire.errors import InputError


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.language == "sh"], ids=str)
def test_commands_parse(block):
    assert block.commands()
    for words in block.commands():
        check(words)


@pytest.mark.parametrize(
    "line",
    [
        "thinwire train --step 3",
        "A=1 thinwire train --overlap --clip 1",
        "thinwire witness 10.0.0.1",
        "thinwire run --join 10.0.0.1:29501",
        "thinwire run -m thinwire.recipes.run_clm --train_file a --lion",
        "torchrun --nnodes 2 -m thinwire train --shard 4",
        "python -m thinwire.recipes.run_clm --train_file a --async_grad",
        "benchmarks/race.py --plots a",
        "sudo thinwire info",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises((InputError, AssertionError)):
        check(line.split())


def test_the_flags_on_the_command_lines_page_exist(capsys):
    for command in ("train", "run", "sample", "report", "plan", "witness"):
        with pytest.raises(SystemExit):
            cli._build_parser().parse_args([command, "--help"])
    texts = (ROOT / "docs/cli.md").read_text(), capsys.readouterr().out
    documented, real = (set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) for text in texts)
    assert documented and documented - real == set()


def test_the_variables_of_your_own_script(monkeypatch):
    found = []
    for block in under("machines.md", "Your own script", "sh"):
        exported = {}
        for variables, program in map(split_variables, block.commands()):
            if not program:
                exported |= variables
                continue
            if program[0] == "thinwire":  # which sets the variables itself
                continue
            with monkeypatch.context() as patch:
                patch.setattr(os, "environ", exported | variables)
                arguments = arguments_from_environment()
            found.append((arguments["address"], arguments.get("rank"), arguments.get("world_size")))
    assert found == [("10.0.0.1:29501", 0, 3), ("10.0.0.1:29501", 1, 3), ("10.0.0.2:40113", None, None)]


def run_together(*jobs):
    """Each job is a folder, and a command to run in it. Returns what each printed."""
    modules = {"torchrun": "torch.distributed.run", "thinwire": "thinwire"}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    with contextlib.ExitStack() as stack:
        processes = []
        for folder, (program, *words) in jobs:
            command = [sys.executable, "-m", modules[program], *words]
            log = stack.enter_context((folder / "log").open("w"))
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)  # a launcher then ends its workers
        statuses = [process.wait(200) for process in processes]
    logs = [(folder / "log").read_text() for folder, _ in jobs]
    assert not any(statuses), logs
    return logs


@pytest.mark.slow
def test_the_readmes_script_under_torchrun(tmp_path):
    (block,) = under("README.md", "In your own loop", "python")
    command = re.search(r"# (torchrun .*)", block.changed({"--nproc-per-node 4": "--nproc-per-node 2"}))[1]
    program, *words = command.split()
    (tmp_path / words[-1]).write_text(block.text)
    run_together((tmp_path, [program, f"--master-port={free_address().split(':')[1]}", *words]))
    manifest = json.loads(next(tmp_path.glob("checkpoint/*/manifest.json")).read_text())
    assert (manifest["step"], len(manifest["workers"])) == (100, 2)


@pytest.mark.slow
def test_a_fixed_run_on_two_machines_and_its_end_on_the_second(tmp_path):
    (block,) = under("machines.md", "A fixed run", "sh")
    small = ["--layers", "1", "--width", "16", "--eval-tokens", "64"]
    host, port = free_address().split(":")
    jobs = []
    for node in range(2):
        (books := tmp_path / str(node) / "books").mkdir(parents=True)
        (books / "one.txt").write_text("Once upon a time. " * 100)
        changes = {"10.0.0.1": host, "29500": port, "--node-rank 0": f"--node-rank {node}"}
        jobs.append((books.parent, [*block.commands(changes)[-1], *small, "--steps", "3"]))
    run_together(*jobs)
    first, second = (folder / "runs/books" for folder, _ in jobs)
    summary = json.loads((first / "summary.json").read_text())
    assert (summary["steps"], summary["workers"], summary["replicas_identical"]) == (3, 2, True)
    assert [path.name for path in second.iterdir()] == ["checkpoint"]

    folder, words = jobs[1]
    (log,) = run_together((folder, [*words[words.index("thinwire") :], "--workers", "1", "--steps", "5"]))
    assert "resuming at step 3/5" in log and json.loads((second / "summary.json").read_text())["finished"]
