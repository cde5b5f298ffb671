import json
import os

import pytest

from tests.docs.blocks import example, under
from tests.docs.launching import run_together
from tests.docs.parsers import split_variables
from tests.support.fleet import free_address
from thinwire.elastic.settings import arguments_from_environment

PAGE = "how-to/machines.md"


@example(PAGE, "Run your own script")
def test_the_elastic_loop_ends_with_its_data(block, launched_alone):
    """tests/elastic/test_preemption.py runs it whole, on processes that are killed and join."""
    names = block.run({"epochs=1000": "epochs=0.125"})
    with names["group"]:
        assert names["optimizer"].steps == names["scheduler"].last_epoch == 4096 / 8 / 8


def test_the_variables_of_your_own_script(monkeypatch):
    (exported, _), *workers = map(split_variables, under(PAGE, "Run your own script", "sh")[-1].commands())
    found = []
    for variables, _ in workers:
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", exported | variables)
            arguments = arguments_from_environment()
        found.append((arguments["address"], arguments.get("rank"), arguments.get("world_size")))
    assert found == [("10.0.0.1:29501", 0, 2), ("10.0.0.1:29501", 1, 2), ("10.0.0.1:29501", None, None)]


@pytest.mark.slow
def test_a_fixed_run_leaves_a_checkpoint_on_each_machine(tmp_path):
    (block,) = under(PAGE, "Use torchrun on a private network", "sh")
    small = ["--layers", "1", "--width", "16", "--eval-tokens", "64", "--steps", "3"]
    host, port = free_address().split(":")
    jobs = []
    for node in range(2):
        (books := tmp_path / str(node) / "books").mkdir(parents=True)
        (books / "one.txt").write_text("Once upon a time. " * 100)
        changes = {"10.0.0.1": host, "29500": port, "--node-rank 0": f"--node-rank {node}"}
        jobs.append((books.parent, [*block.commands(changes)[-1], *small]))
    run_together(*jobs)
    first, second = (folder / "runs/books" for folder, _ in jobs)
    summary = json.loads((first / "summary.json").read_text())
    assert (summary["steps"], summary["workers"], summary["replicas_identical"]) == (3, 2, True)
    assert [path.name for path in second.iterdir()] == ["checkpoint"]
