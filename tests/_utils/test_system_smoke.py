"""The check that every wheel must pass still suits the package."""

import runpy

import pytest

from tests.support import ROOT
from tests.support.interpreters import forked


@pytest.mark.slow
@forked()
def test_it_passes_here():
    runpy.run_path(str(ROOT / "tests" / "smoke.py"), run_name="__main__")
