"""The advice on learning rates agrees with the rates that the commands choose."""

import re
from fractions import Fraction

from tests.support import ROOT
from thinwire.optim.methods import METHODS


def test_the_factors_are_those_of_the_table_of_methods():
    section = (ROOT / "docs/how-to/choose-a-method.md").read_text().partition("## Learning rates")[2]
    rows = re.findall(r"^\| `(\w+)`[^|]*\| (\S+) \| (\S+) \|$", section, re.M)
    factors = {name: Fraction(factor) for name, factor, _ in rows}
    assert all(float(rate) == 1e-3 * factors[name] for name, _, rate in rows)
    for name, method in {"StreamingMuon": "streaming", "Muon": "muon", "Lion": "vote"}.items():
        assert factors[name] == METHODS[method].rate_share
