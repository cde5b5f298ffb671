"""The tutorial's script, diff and commands, as a reader would use them."""

import re
import shutil

import pytest
import torch

from tests.docs.blocks import example, under
from tests.docs.launching import run_together
from tests.support.fleet import free_address

PAGE = "tutorials/own-loop.md"
START, RUN = "Start from a DDP script", "Run it on two machines"


def patched(script, diff):
    """Each paragraph of the diff is a hunk."""
    for hunk in diff.strip().split("\n\n"):
        old, new = ("".join(f"{x[1:]}\n" for x in hunk.splitlines() if x[0] != sign) for sign in "+-")
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    return script


def assert_learns(log, block):
    """It prints the lines that the page shows, and learns."""
    pattern = r"epoch (\d): loss (\S+) over (\d+) batches"
    found, shown = re.findall(pattern, log), re.findall(pattern, block.text)
    assert [epoch for epoch, *_ in found] == [epoch for epoch, *_ in shown], log
    assert float(found[-1][1]) < 0.7, log  # a guess scores 2.3
    return sum(int(batches) for *_, batches in found)


@example(PAGE, "Change four lines", "diff")
def test_four_lines_change(block):
    before = under(PAGE, START, "python")[0].text
    after = patched(before, block.text).splitlines()
    assert len([line for line in after if line not in before.splitlines()]) == 4
    assert len(after) == len(before.splitlines()) + 1  # so none was only removed


@pytest.mark.slow
@example(PAGE, START)
def test_the_script_learns_under_torchrun(block, tmp_path):
    (tmp_path / "train.py").write_text(block.text)
    [[program, *words]] = under(PAGE, START, "sh")[0].commands()
    [log] = run_together((tmp_path, [program, f"--master-port={free_address().split(':')[1]}", *words]))
    assert_learns(log, *under(PAGE, START, "text"))


@pytest.mark.slow
@example(PAGE, "Check the result")
def test_the_moved_script_learns_on_two_machines(block, folder, monkeypatch, capsys):
    script = patched(under(PAGE, START, "python")[0].text, under(PAGE, "Change four lines", "diff")[0].text)
    (folder / "train.py").write_text(script)
    monkeypatch.delenv("THINWIRE_SECRET", raising=False)
    address, jobs = free_address(), []
    for name, commands in zip(("first", "second"), under(PAGE, RUN, "sh"), strict=True):
        (folder / name).mkdir()
        shutil.copy("train.py", name)
        jobs.append((folder / name, commands.commands({"127.0.0.1:29501": address})[-1]))
    logs = run_together(*jobs)
    assert sum(assert_learns(log, *under(PAGE, RUN, "text")) for log in logs) > 0.5 * 5 * 4096 / 32
    assert not any("Warning" in log for log in logs), logs
    block.run()
    assert capsys.readouterr().out == "True\n" and torch.load("first/model.pt")
