import re

import pytest

from tests.support import ROOT
from thinwire.cli.main import main

PAGE = (ROOT / "docs/reference/cli.md").read_text()


def test_it_shows_the_help_of_every_command(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.findall(r"^    (\w+)", capsys.readouterr().out, re.M)
    assert commands == re.findall(r"<!-- help: thinwire (\w+) -->", PAGE)


def test_it_names_every_variable_that_users_may_set():
    source = "".join(path.read_text() for path in ROOT.glob("src/thinwire/**/*.py"))
    internal = {"THINWIRE_BEGIN", "THINWIRE_LAUNCHER", "THINWIRE_MACHINE"}
    assert set(re.findall(r'"(THINWIRE_\w+)"', source)) - internal == set(re.findall(r"THINWIRE_\w+", PAGE))
