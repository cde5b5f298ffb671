"""How soon `thinwire train --join` has the reason on the screen when it cannot work. Needs root.

A host behind a router runs the command once for each mistake. The time is from the start of its process, so
it includes importing torch, until it prints a line with the reason. Exits non-zero if none comes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness import slowlink
from harness.common import print_table
from harness.host_network import PORT, Network, Place, with_port
from harness.host_workers import Log, on_hosts, preload, serve_as_hub

from thinwire.comm.transport.zeromq import listener

JOINER, RUN, OTHER_VERSION = range(3)
PLACES = [Place("router"), Place("firewall", PORT), Place()]
PATIENCE = 60


def serve_another_version(log: Log, host: int) -> None:
    listener.PROTOCOL_VERSION += 1
    serve_as_hub(log, host)


def start_train(
    network: Network, host: int, folder: Path, flags: list[str], secret: str
) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "thinwire", "train", "--out", str(folder / f"out{host}"), *flags]
    return subprocess.Popen(
        ["ip", "netns", "exec", network.hosts[host], *command],
        env={**os.environ, "THINWIRE_SECRET": secret, "XDG_STATE_HOME": str(folder / f"state{host}")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def line_with(words: str, process: subprocess.Popen[str], network: Network, host: int) -> str:
    timer, seen = threading.Timer(PATIENCE, network.kill_all_on, [host]), []
    timer.start()
    try:
        for line in process.stdout or ():
            if words in line:
                return line.strip()
            seen.append(line)
    finally:
        timer.cancel()
    raise SystemExit(f"no line had {words!r}:\n{''.join(seen)}")


def measure(network: Network, folder: Path) -> list[list[str]]:
    secret, door, vacant = network.secret, str(network.door(RUN)), network.public[OTHER_VERSION]
    mistakes = {
        "nothing listens": ([with_port(vacant, PORT + 1)], secret, "nothing listening"),
        "a firewall drops the call": ([with_port(network.public[RUN], PORT + 1)], secret, "no answer"),
        "no secret": ([door], "", "needs a shared secret"),
        "a wrong secret": ([door], secret[::-1], "another secret"),
        "another version": ([str(network.door(OTHER_VERSION))], secret, "same release"),
        "another model": ([door, "--width", "64"], secret, "--width"),
    }
    rows = []
    for mistake, (flags, own_secret, words) in mistakes.items():
        began = time.monotonic()
        joiner = start_train(network, JOINER, folder, ["--join", *flags], own_secret)
        try:
            line = line_with(words, joiner, network, JOINER)
            rows.append([mistake, f"{time.monotonic() - began:.1f}", line])
        finally:
            network.kill_all_on(JOINER)
            joiner.communicate()
    return rows


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    slowlink.clean_up_on_sigterm()
    preload()
    with on_hosts(PLACES) as controller, tempfile.TemporaryDirectory() as scratch:
        network, other = controller.network, controller.start(OTHER_VERSION, serve_another_version)
        controller.wait_until(lambda: other.records, "the other version to listen")
        # It waits for a second worker, and so leaves the processor to the joiner as another machine would.
        flags = ["--elastic", "--listen", str(network.door(RUN)), "--workers", "1", "--min-workers", "2"]
        run = start_train(network, RUN, Path(scratch), flags, network.secret)
        try:
            line_with("--join", run, network, RUN)
            rows = measure(network, Path(scratch))
        finally:
            network.kill_all_on(RUN)
            run.communicate()
    print_table(["mistake", "seconds", "what it says"], rows)


if __name__ == "__main__":
    main()
