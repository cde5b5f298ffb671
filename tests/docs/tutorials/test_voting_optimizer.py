"""The tutorial's two files, its command and its deliberate mistake."""

import contextlib
import io
import re
import runpy
import sys

import pytest
import torch

import thinwire
from tests.docs.blocks import example, under

PAGE = "tutorials/voting-optimizer.md"
[DIRECTION] = under(PAGE, "Write the direction", "python")


def run_script(path):
    sys.path.insert(0, str(path.parent))
    with contextlib.redirect_stdout(text := io.StringIO()):
        runpy.run_path(str(path), run_name="__main__")
    return text.getvalue()


@pytest.mark.slow
@example(PAGE, "Train with it")
def test_three_workers_print_what_the_page_shows(block, crowd, tmp_path):
    (tmp_path / "signum.py").write_text(DIRECTION.text)
    (tmp_path / "train.py").write_text(block.text)
    [[*_, workers, script]] = under(PAGE, block.heading, "sh")[0].commands()
    crowd.found(int(workers), run_script, tmp_path / script)
    log = "".join(crowd.results())
    [shown] = under(PAGE, block.heading, "text")
    for pattern in (r"loss (\d\.\d\d)", r"(\d\.\d) bits"):
        found, expected = (list(map(float, re.findall(pattern, text))) for text in (log, shown.text))
        assert expected and found == pytest.approx(expected, abs=0.02)
    sums = re.findall(r"sum of weights (\S+),", log)
    assert sums == [sums[0]] * 3


@example(PAGE, "See why there are two methods", "diff")
def test_the_mistake_raises_the_error_that_is_shown(block):
    old, new = (line[1:] for line in block.text.splitlines())
    weight = torch.nn.Parameter(torch.zeros(4))
    optimizer = thinwire.VotingOptimizer([weight], DIRECTION.run({old: new})["Signum"](), beta=0.9)
    weight.grad = torch.ones(4)
    with pytest.raises(RuntimeError) as raised:
        optimizer.step()
    assert f"RuntimeError: {raised.value}".split() == under(PAGE, block.heading, "text")[0].text.split()
