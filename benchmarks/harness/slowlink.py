"""Run one command on N test hosts whose links are rate-limited, and count their bytes.

    PYTHONPATH=benchmarks python -m harness.slowlink --hosts 4 --rate 100mbit -- python train.py

Each host is a network namespace on a private bridge, limited to RATE in each direction
(`--rate none` for no limit). --delay-ms is one way, so a round trip takes twice that. The command gets
torchrun's variables (RANK, WORLD_SIZE, MASTER_ADDR, ...), GLOO_SOCKET_IFNAME=eth0, a THINWIRE_SECRET and
HOST_ADDR, its own address. It can read its own counters from /proc/net/dev. The last line printed is JSON:
exit codes, seconds, and the bytes each host sent, as the kernel counted them. Needs root and iproute2.

A script that needs routers or faults uses host_network.py, which makes the hosts, and host_workers.py, which
starts, signals and restarts processes on them.
"""

import argparse
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.delay_line import enter_namespace
from harness.host_network import Network, limit, open_places, sent_bytes

CLONE_NEWUTS = 0x04000000


def host_variables(network: Network, rank: int) -> dict[str, str]:
    world = len(network.hosts)
    return {
        **{"RANK": str(rank), "WORLD_SIZE": str(world), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"},
        **{"MASTER_ADDR": network.public[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "eth0"},
        **{"HOST_ADDR": network.private[rank], "HOST_NAME": network.hosts[rank]},
        "HOST_DOORS": ",".join(network.door(other) or "" for other in range(world)),
        "THINWIRE_SECRET": os.environ.get("THINWIRE_SECRET") or network.secret,
    }


def enter(variables: dict[str, str]) -> None:
    """Moves this process, which must have no other thread yet, onto the host that has these variables."""
    enter_namespace(variables["HOST_NAME"])
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUTS):
        raise OSError(ctypes.get_errno(), "cannot give the host a name of its own")
    socket.sethostname(variables["HOST_ADDR"])  # for programs that tell their peers to call them by name
    os.environ.update(variables)


def start(network: Network, rank: int, command: list[str]) -> subprocess.Popen[bytes]:
    env = {"OMP_NUM_THREADS": "1", **os.environ, **host_variables(network, rank)}
    command = ["ip", "netns", "exec", network.hosts[rank], *command]
    return subprocess.Popen(command, env=env, start_new_session=True)


def clean_up_on_sigterm() -> None:
    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # timeout(1) sends a second one, into the clean-up
        sys.exit(143)

    signal.signal(signal.SIGTERM, stop)


def run_hosts(
    count: int, rate: str, command: list[str], timeout: float = 600, delay_ms: float = 0
) -> dict[str, Any]:
    """Returns the exit codes, the seconds taken and the bytes that each host sent."""
    clean_up_on_sigterm()
    workers: list[subprocess.Popen[bytes]] = []
    with Network(open_places(count, rate, delay_ms)) as network:
        try:
            began = time.monotonic()
            for rank in range(count):
                workers.append(start(network, rank, command))
            while any(w.poll() is None for w in workers) and time.monotonic() - began < timeout:
                time.sleep(0.1)
            return {
                "exit": [w.poll() for w in workers],
                "seconds": round(time.monotonic() - began, 2),
                "sent_bytes": [sent_bytes(host) for host in network.hosts],
            }
        finally:
            for worker in workers:
                if worker.poll() is None:
                    os.killpg(worker.pid, signal.SIGKILL)


def run_script(count: int, rate: str, work: Callable[[], None], delay_ms: float = 0) -> None:
    """Starts the running script again on each host, where this call then does `work`."""
    if "HOST_ADDR" in os.environ:
        work()
    else:
        result = run_hosts(count, rate, [sys.executable, *sys.argv], timeout=1800, delay_ms=delay_ms)
        sys.exit(any(code != 0 for code in result["exit"]))


def own_sent_bytes() -> int:
    """From inside a host: the bytes that its interface has sent, headers and acknowledgements included."""
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if "eth0:" in line]
    return int(line.split(":")[1].split()[8])


def set_own_rate(rate: str) -> None:
    """From inside a host: changes the limit of its link."""
    bridge, _, rank = (host := os.environ["HOST_NAME"]).rpartition("-")
    limit(host, "eth0", rate)
    limit(bridge, f"port{rank}", rate)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--delay-ms", type=float, default=0)
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    result = run_hosts(args.hosts, args.rate, args.command, args.timeout, args.delay_ms)
    print(json.dumps(result))
    return int(any(code != 0 for code in result["exit"]))


if __name__ == "__main__":
    sys.exit(main())
