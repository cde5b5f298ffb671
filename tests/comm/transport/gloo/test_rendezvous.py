"""Gloo groups that meet with no store. The elastic tests make them at every change of members."""

import subprocess
import sys

import pytest

_EXITS_WHILE_CONNECTING = """
import sys, threading, time, torch.distributed as dist
from thinwire.comm.transport import gloo
class Unanswered(dist.ProcessGroupGloo):
    def __init__(self, store, rank, size, options):
        is_connecting.set()
        dist.HashStore().wait(["a peer that has died"], options._timeout)  # in C++, as Gloo does
class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(2.5)
dist.ProcessGroupGloo, is_connecting = Unanswered, threading.Event()
options = dict(publish=None, collect=None, connect_timeout=2.2, timeout=60)
threading.Thread(target=gloo.connect, args=("127.0.0.1", 0, 2), kwargs=options, daemon=True).start()
is_connecting.wait()
sys.modules["slow"] = SlowShutdown()
"""


@pytest.mark.slow
def test_the_exit_waits_for_a_connection_that_is_about_to_time_out():
    command = [sys.executable, "-c", _EXITS_WHILE_CONNECTING]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 0 and "Gloo could not connect" in ended.stderr, ended.stderr
