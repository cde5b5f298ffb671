"""Records all TCP traffic that crosses the bridge of a network of test hosts."""

import contextlib
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from harness.delay_line import enter_namespace
from harness.host_network import Network

ALL_PROTOCOLS, IPV4, TCP = 0x0003, b"\x08\x00", 6
SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 33, 263, 6
BUFFER_BYTES = 2**29  # a limit, and not an allocation. All frames wait there, so no thread has to keep up


@contextlib.contextmanager
def captured_streams(network: Network) -> Iterator[list[bytes]]:
    """After the block, the list has what each direction of each IPv4 connection carried, put in order."""
    streams: list[bytes] = []
    with ThreadPoolExecutor(1) as thread:  # which alone changes its namespace
        tap = thread.submit(_open_tap, network.bridge).result()
    with tap:
        yield streams
        if lost := struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))[1]:
            raise OSError(f"the capture lost {lost} frames")
        streams += _reassemble(_frames(tap))


def _open_tap(space: str) -> socket.socket:
    enter_namespace(space)
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
    tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_BYTES)
    tap.setblocking(False)
    return tap


def _frames(tap: socket.socket) -> Iterator[bytes]:
    with contextlib.suppress(BlockingIOError):
        while True:
            frame, (_, _, direction, *_) = tap.recvfrom(2**18)
            if direction != socket.PACKET_OUTGOING:  # or each would come twice
                yield frame


def _reassemble(frames: Iterator[bytes]) -> list[bytes]:
    segments: dict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
    for frame in frames:
        if frame[12:14] == IPV4 and (packet := frame[14:])[9] == TCP:
            segment = packet[4 * (packet[0] & 15) :]
            if payload := segment[4 * (segment[12] >> 4) :]:
                segments[packet[12:20] + segment[:4]].append((int.from_bytes(segment[4:8]), payload))
    streams = []
    for parts in segments.values():
        first, stream, end = parts[0][0], bytearray(), 0
        for offset, payload in sorted(((number - first + 2**31) % 2**32, data) for number, data in parts):
            stream += payload[max(0, end - offset) :]  # without what was sent again
            end = max(end, offset + len(payload))
        streams.append(bytes(stream))
    return streams
