"""The benchmarks take too long to run here, but a renamed module or class must not break them unseen."""

import ast
import pkgutil

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_what_a_benchmark_imports_from_thinwire_exists(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "thinwire":
            for alias in node.names:
                pkgutil.resolve_name(f"{node.module}.{alias.name}")
