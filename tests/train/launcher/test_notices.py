"""Lines that a launcher and its workers show once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from thinwire.train.launcher.notices import Notices


def test_what_a_launcher_has_said_its_workers_do_not_repeat(tmp_path, capsys):
    launcher, first, second = Notices(tmp_path), Notices(tmp_path), Notices(tmp_path, show=False)
    for process, text in [(launcher, "a"), (first, "a"), (second, "b"), (first, "b"), (first, "b")]:
        process.complain(text)
    assert capsys.readouterr().err == "thinwire: a\nthinwire: b\nthinwire: b\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_on_a_full_disk_does_not_change_the_exit_status():
    program = "from thinwire._utils.console import *; route_notices(show=True); say('a'); complain('b')"
    with Path("/dev/full").open("w") as full:
        environment = {**os.environ, "PYTHONUNBUFFERED": ""}
        done = subprocess.run([sys.executable, "-c", program], stdout=full, stderr=full, env=environment)
    assert done.returncode == 0
