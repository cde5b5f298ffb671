"""The token costs against the race's tables, as docs/reference/benchmarks.md prints them."""

import math
import re

import pytest

from tests.support import ROOT
from thinwire.auto.plan.token_cost import token_cost

PAGE = (ROOT / "docs/reference/benchmarks.md").read_text().replace("**", "")


def figure(pattern):
    return float(re.search(pattern, PAGE)[1].replace(",", ""))


def streaming_steps(budget):
    return figure(rf"\| {budget} \| StreamingMuon \| 1,024 \| ([\d,]+)")


@pytest.mark.parametrize("budget", [2, 0.2, 0.04])
def test_streamings_are_its_steps_to_adamws_loss(budget):
    assert token_cost("streaming", budget) == pytest.approx(
        streaming_steps(budget) / figure(r"Each run has ([\d,]+) steps of 1,024")
    )


def test_muons_lie_on_the_line_through_streamings_two_runs():
    target = figure(r"AdamW's loss on the first seed, ([\d.]+),")
    gains = [
        target - figure(rf"\| {entrant} \| {bits} \| ([\d.]+)")
        for entrant, bits in (("StreamingMuon", 0.81), ("Muon vote", 1.5), ("Muon, DDP", 48))
    ]
    expected = [(streaming_steps(2) / 1200) ** (gain / gains[0]) for gain in gains[1:]]
    assert [token_cost("muon", 1), token_cost("streaming", math.inf)] == pytest.approx(expected)


def test_a_slower_link_costs_more_and_a_method_outside_the_race_has_no_figure():
    costs = [token_cost("streaming", budget) for budget in (0.001, 0.04, 0.1, 0.2, 1, 2)]
    assert costs == sorted(set(costs), reverse=True) and token_cost("streaming", 100) == costs[-1]
    assert token_cost("adamw", 1) == 1 and token_cost("vote", 1) is token_cost("local", 1) is None
