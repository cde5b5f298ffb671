"""Links with delay and loss, for kernels without netem: pairs of TAP devices, and a process between them.

    delay_line.py BRIDGE HOST,PORT,SECONDS,LOSS...

It makes eth0 in each HOST's namespace and PORT in the BRIDGE's, prints a line, and runs until its input ends.
A frame is held on its way to the bridge, and so once between any two hosts.

A link without loss carries frames of up to 64 KiB, as a veth does, so that Python keeps up with 1 Gbit/s. One
with loss carries real packets of up to 1,500 bytes, and loses each with the chance LOSS, in both directions.
That is 40 times the work, so keep such links to tens of Mbit/s.
"""

import ctypes
import fcntl
import heapq
import itertools
import os
import random
import select
import struct
import sys
import time
from pathlib import Path
from typing import NamedTuple

CLONE_NEWNET = 0x40000000
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR
CHECKSUM_AND_SEGMENTS = 0x01 | 0x02
LARGEST_FRAME = 2**17


class Route(NamedTuple):
    tap: int
    seconds: float
    loss: float


def enter_namespace(space: str) -> None:
    """Moves the calling thread."""
    with Path("/run/netns", space).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):  # os.setns needs Python 3.12
            raise OSError(ctypes.get_errno(), f"cannot enter {space}")


def open_tap(space: str, name: str, *, has_large_frames: bool) -> int:
    enter_namespace(space)
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUM_AND_SEGMENTS if has_large_frames else 0)
    return tap


def deliver(tap: int, frame: bytes) -> None:
    try:
        os.write(tap, frame)
    except OSError:  # the device is down, and loses frames as a real one would
        return


def relay(routes: dict[int, Route]) -> None:
    held: list[tuple[float, int, int, bytes]] = []
    order, generator = itertools.count(), random.Random(0)
    while True:
        patience = max(0.0, held[0][0] - time.monotonic()) if held else None
        for source in select.select([0, *routes], [], [], patience)[0]:
            if source == 0:
                return
            frame, route = os.read(source, LARGEST_FRAME), routes[source]
            if generator.random() >= route.loss:
                heapq.heappush(held, (time.monotonic() + route.seconds, next(order), route.tap, frame))
        while held and held[0][0] <= time.monotonic():
            deliver(*heapq.heappop(held)[2:])


def main(bridge: str, *links: str) -> None:
    routes = {}
    for host, port, seconds, loss in (link.split(",") for link in links):
        near = open_tap(host, "eth0", has_large_frames=not float(loss))
        far = open_tap(bridge, port, has_large_frames=not float(loss))
        routes[near], routes[far] = Route(far, float(seconds), float(loss)), Route(near, 0, float(loss))
    os.nice(-10)  # the hosts' work must not add to the delay
    print("ready", flush=True)
    relay(routes)


if __name__ == "__main__":
    main(*sys.argv[1:])
