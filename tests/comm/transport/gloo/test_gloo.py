"""Only this package knows Gloo's classes, variables, private options and messages."""

import re
from pathlib import Path

import thinwire
from thinwire.comm.transport import gloo

PECULIAR = re.compile(
    r"ProcessGroupGloo|GLOO_|\._devices\b|gloo/transport|Timed out waiting|Operation timed out"
    r"|transport\.gloo\.|[\"']gloo[\"'] (not )?in str\("
)


def test_no_other_source_file_knows_what_is_peculiar_to_gloo():
    sources = Path(thinwire.__file__).parent.rglob("*.py")
    folders = {path.parent for path in sources if PECULIAR.search(path.read_text(encoding="utf-8"))}
    assert folders == {Path(gloo.__file__).parent}
