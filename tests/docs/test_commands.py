"""The docs' command lines meet their real parsers, and the launches run on loopback."""

import json
import re

import pytest

from tests.docs.blocks import BLOCKS, example
from tests.docs.launching import run_together
from tests.docs.parsers import check
from tests.support.fleet import free_address
from thinwire.errors import InputError


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.language == "sh"], ids=str)
def test_commands_parse(block, folder):
    assert block.commands()
    if "options.json" in block.text:  # a recipe's file of flags, which is the page's last JSON block
        *_, options = (other for other in BLOCKS if (other.page, other.language) == (block.page, "json"))
        (folder / "options.json").write_text(options.text)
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


@pytest.mark.slow
@example("README.md", "In your own loop")
def test_the_readmes_script_under_torchrun(block, tmp_path):
    command = re.search(r"# (torchrun .*)", block.changed({"--nproc-per-node 4": "--nproc-per-node 2"}))[1]
    program, *words = command.split()
    (tmp_path / words[-1]).write_text(block.text)
    run_together((tmp_path, [program, f"--master-port={free_address().split(':')[1]}", *words]))
    manifest = json.loads(next(tmp_path.glob("checkpoint/*/manifest.json")).read_text())
    assert (manifest["step"], len(manifest["workers"])) == (100, 2)
