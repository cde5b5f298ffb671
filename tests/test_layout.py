"""Tests mirror the source, and import helpers instead of each other."""

import re
from pathlib import Path

import pytest

from tests.support import ROOT

TESTS, SOURCE = ROOT / "tests", ROOT / "src" / "thinwire"
FILES = sorted(path.relative_to(TESTS) for path in TESTS.rglob("test_*.py"))
WHOLE_PROJECT = {
    "docs",
    "examples",
    "released",
    "support",
    "test_benchmarks.py",
    "test_install.py",
    "test_layout.py",
}


def mirrors_the_source(file):
    """It is test_NAME.py or test_NAME_ASPECT.py, after its source package or a module or package in that."""
    package = SOURCE / file.parent
    modules = [*package.glob("*.py"), *(init.parent for init in package.glob("*/__init__.py"))]
    names = {path.stem.strip("_") for path in (*modules, package)} if modules else ()
    return any(f"{file.stem}_".startswith(f"test_{name}_") for name in names)


def test_every_test_file_is_named_after_a_module_at_its_path():
    assert [str(f) for f in FILES if f.parts[0] not in WHOLE_PROJECT and not mirrors_the_source(f)] == []


@pytest.mark.parametrize("file", ["exchange/test_voter.py", "kernels/test_vote.py", "gone/test_gone.py"])
def test_a_stray_file_would_be_noticed(file):
    assert not mirrors_the_source(Path(file))


def test_no_test_file_imports_another():
    imports = re.compile(r"^\s*(?:from|import) tests\.(?:[\w.]*\.|[\w.]+ import )test_\w+", re.M)
    assert [str(file) for file in FILES if imports.search((TESTS / file).read_text())] == []
