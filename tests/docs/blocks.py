"""The fenced blocks of the README, CONTRIBUTING.md and docs/, and which of them the tests have taken."""

import re
import shlex
from dataclasses import dataclass

import pytest
import torch

import thinwire
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


@dataclass(frozen=True)
class Block:
    page: str
    heading: str
    language: str
    text: str
    line: int

    def __str__(self):
        return f"{self.page}:{self.line}"

    def changed(self, changes):
        """Its text, with what only a cluster could run replaced."""
        text = self.text
        for old, new in changes.items():
            assert old in text, f"{self} no longer has {old}"
            text = text.replace(old, new)
        return text

    def run(self, changes=None, /, **names):
        """Returns the names that it leaves. Those given stand in for the reader's model and data."""
        names = {"torch": torch, "thinwire": thinwire, **names}
        exec(compile("\n" * self.line + self.changed(changes or {}), self.page, "exec"), names)
        return names

    def commands(self, changes=None):
        lines = self.changed(changes or {}).replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def _blocks_of(page):
    text, heading, name = page.read_text(), "", page.relative_to(ROOT).as_posix().removeprefix("docs/")
    for found in re.finditer(r"^#+ ([^\n]*)|^ *```(\w*)\n(.*?)^ *```$", text, re.M | re.S):
        if found[1]:
            heading = found[1]
        else:
            yield Block(name, heading, found[2], found[3], text.count("\n", 0, found.start()) + 1)


BLOCKS = [block for page in PAGES for block in _blocks_of(page)]
TAKEN = set()


def under(page, heading, language):
    place = page, heading, language
    return [b for b in BLOCKS if (b.page, b.heading, b.language) == place]


def example(page, heading, language="python"):
    """Gives a test, as `block`, each example under that heading."""
    blocks = under(page, heading, language)
    assert blocks, f"{page} has no {language} example under {heading!r}"
    TAKEN.update(blocks)
    return pytest.mark.parametrize("block", blocks, ids=str)
