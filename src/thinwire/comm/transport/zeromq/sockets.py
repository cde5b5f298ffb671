"""ZeroMQ sockets on an asyncio loop."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import socket as tcp
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from thinwire._utils import system
from thinwire.comm.transport.wire import MAX_FRAME_BYTES, Bytes, Link, Receiver

logger = logging.getLogger(__name__)

_CURVE_BYTES = 33  # that encryption adds to a frame
_HANG_UP_SECONDS = 0.5
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_monitor_numbers = itertools.count()


def new_socket(context: zmq.Context[Any], kind: int) -> zmq.Socket[Any]:
    socket: zmq.Socket[Any] = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_FRAME_BYTES + _CURVE_BYTES
    socket.sndhwm = socket.rcvhwm = 0  # no limit, at which ZeroMQ would drop or block: streams have windows
    return socket


def set_heartbeats(socket: zmq.Socket[Any], timeout: float, share: float) -> None:
    """The connection ends once a ping has gone unanswered for this `share` of `timeout`."""

    def milliseconds(seconds: float) -> int:
        return min(max(1, round(1000 * seconds)), 2**31 - 1)

    socket.heartbeat_ivl = milliseconds(min(timeout / 5, 1.0))
    socket.heartbeat_timeout = milliseconds(share * timeout)
    socket.handshake_ivl = milliseconds(handshake_seconds(timeout))


def handshake_seconds(timeout: float) -> float:
    return min(max(timeout, 2.0), 10.0)


def encode(header: Any) -> bytes:
    data = json.dumps(header, separators=(",", ":")).encode()
    if len(data) > MAX_FRAME_BYTES:
        raise ValueError(f"a message of {len(data)} bytes is above the limit of {MAX_FRAME_BYTES}")
    return data


def deliver(receiver: Receiver, link: Link, frames: Sequence[zmq.Frame]) -> None:
    try:
        header, body = frames
        receiver.on_message(link, json.loads(header.bytes), body.buffer)
    except MALFORMED as error:
        logger.warning("ignored a message that makes no sense: %r", error)


class Watched:
    """Hands a socket's messages to `on_message`. `on_idle` then hears whether it has a connection.

    ZeroMQ signals a socket's descriptor only at a change, and any call on the socket may swallow that signal.
    So every send is followed by a look at the socket.
    """

    _batch = 32  # messages from one socket before the others have a turn

    def __init__(
        self,
        socket: zmq.Socket[Any],
        on_message: Callable[[list[zmq.Frame]], None],
        on_idle: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self.socket, self._on_message, self._on_idle = socket, on_message, on_idle
        self._loop, self._descriptor = asyncio.get_running_loop(), int(socket.fileno())
        self._is_due = self._is_closed = False
        self._loop.add_reader(self._descriptor, self.drain)
        self._look_soon()

    def send(self, *frames: Bytes) -> bool:
        """Returns False if the connection has ended."""
        if self._is_closed:
            return False
        self._look_soon()
        try:
            self.socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def drain(self) -> None:
        self._is_due = False
        for _ in range(self._batch):
            if self._is_closed:
                return
            if not (events := int(self.socket.get(zmq.EVENTS))) & zmq.POLLIN:
                self._on_idle(bool(events & zmq.POLLOUT))
                return
            self._on_message(self.socket.recv_multipart(zmq.NOBLOCK, copy=False))
        self._look_soon()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._loop.remove_reader(self._descriptor)
            self.socket.close()

    def _look_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self.drain)


class Monitor(Watched):
    """Hands `on_event` each of these `events` of a socket, with its value. Close it before that socket."""

    _batch = 2**12

    def __init__(self, of: zmq.Socket[Any], events: int, on_event: Callable[[int, int], None]) -> None:
        def parse(frames: list[zmq.Frame]) -> None:
            event = parse_monitor_message([frame.bytes for frame in frames])
            on_event(event["event"], event["value"])

        self._of, address = of, f"inproc://monitor-{next(_monitor_numbers)}"
        of.monitor(address, events)
        socket = new_socket(of.context, zmq.PAIR)  # with a limit, unread events would block libzmq's thread
        socket.connect(address)
        super().__init__(socket, parse)

    def close(self) -> None:
        if not self._is_closed:
            self._of.monitor(None, 0)
        super().close()


class Descriptors:
    """The TCP sockets of a wire. libzmq may close one at any time, so a number alone names none of them."""

    def __init__(self, is_ours: Callable[[tcp.socket], bool]) -> None:
        self._is_ours = is_ours
        self._identities: dict[int, list[object]] = {}
        _all_descriptors.add(self)

    def add(self, descriptor: int) -> None:
        """The number may have been reused by now, so it counts only if it is a socket that `is_ours`."""
        with contextlib.suppress(OSError), system.borrow_socket(descriptor) as connection:
            if self._is_ours(connection):
                self._identities[descriptor] = system.identify_socket(connection.fileno())

    def discard(self, descriptor: int) -> None:
        self._identities.pop(descriptor, None)

    def holds(self, descriptor: int) -> bool:
        identity = self._identities.get(descriptor)
        return identity is not None and system.is_same_socket(descriptor, identity)

    def apply(self, descriptor: int, action: Callable[[tcp.socket], object]) -> None:
        """Unless the connection has ended."""
        with contextlib.suppress(OSError), system.borrow_socket(descriptor) as connection:
            identity = self._identities.get(descriptor)
            if identity is not None and system.is_same_socket(connection.fileno(), identity):
                action(connection)

    def shut_down(self, descriptor: int) -> None:
        """ZeroMQ has no call that ends one connection. It notices this, and closes the descriptor itself."""
        if system.MAY_SHUT_DOWN_FOR_ZEROMQ:
            self.apply(descriptor, lambda connection: connection.shutdown(tcp.SHUT_RDWR))

    def hang_up(self) -> None:
        """Ends all the connections, which must come before their ZeroMQ socket is closed.

        libzmq 4.3.5 aborts the process if a connection whose socket is closing gets a message, then an error,
        and then is due to send a heartbeat.
        """
        for descriptor in self._identities:
            self.shut_down(descriptor)
        deadline = time.monotonic() + (_HANG_UP_SECONDS if system.MAY_SHUT_DOWN_FOR_ZEROMQ else 0)
        while any(map(self.holds, self._identities)) and time.monotonic() < deadline:
            time.sleep(0.0002)
        self._identities.clear()

    def release(self) -> None:
        with open(os.devnull) as nothing:  # noqa: PTH123
            for descriptor in filter(self.holds, self._identities):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


_all_descriptors: "weakref.WeakSet[Descriptors]" = weakref.WeakSet()


def _release_in_child() -> None:
    """A forked child, such as a DataLoader's worker, would keep them open and so hide its parent's death."""
    for descriptors in list(_all_descriptors):
        descriptors.release()


system.after_fork(_release_in_child)
