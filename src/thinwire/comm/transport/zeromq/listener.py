"""The one port of a process, and the connections that others open to it."""

import contextlib
import json
import logging
import math
import socket
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import zmq
from zmq.utils import z85

from thinwire.comm.transport.wire import CONTROL, PROTOCOL_VERSION, Bytes, Link, Receiver
from thinwire.comm.transport.zeromq.keys import Keys
from thinwire.comm.transport.zeromq.sockets import (
    MALFORMED,
    Descriptors,
    Monitor,
    Watched,
    deliver,
    encode,
    new_socket,
    set_heartbeats,
)

logger = logging.getLogger(__name__)

_MAX_STRANGERS = 128  # connections that have not shown the secret. Idle ones must not use up our descriptors
_REFUSAL_LOG_SECONDS = 10.0
# Below the dialler's. So after an outage a connection is gone before its close arrives, as if from an exit.
_PATIENCE = 0.6
_LIVELY = 0.5  # of the timeout. A connection that ends so soon after a message was closed, and not lost
_FORMER_LINKS = 1024


@dataclass
class _Caller:
    link: Link
    dialled: str  # the address, since a process may know us by two
    descriptor: int
    heard: float
    has_failed: bool = False  # to take a message


def _port_of(connection: socket.socket) -> int | None:
    return connection.getsockname()[1] if connection.family in (socket.AF_INET, socket.AF_INET6) else None


def guard(context: zmq.Context[Any], keys: Keys) -> Watched:
    """Answers libzmq's question whether a caller's key is the run's, as ZAP (RFC 27) has it."""

    def judge(frames: list[zmq.Frame]) -> None:
        version, request, *_, mechanism, key = (frame.bytes for frame in frames)
        is_ours = mechanism == b"CURVE" and key == z85.decode(keys.dialler.public)
        handler.send(version, request, b"200" if is_ours else b"400", b"", b"", b"")

    answering = new_socket(context, zmq.REP)
    answering.bind("inproc://zeromq.zap.01")
    handler = Watched(answering, judge)
    return handler


class Listener:
    """Accepts connections on `port`, which stays open after `close` so that another can take over."""

    def __init__(
        self,
        context: zmq.Context[Any],
        port: socket.socket,
        keys: Keys,
        id: str,
        timeout: float,
        receiver: Receiver,
    ) -> None:
        self._id, self._timeout, self._receiver = id, timeout, receiver
        number = port.getsockname()[1]
        self._callers: dict[bytes, _Caller] = {}
        self._former: dict[bytes, Link] = {}  # a connection's last messages may be read after its end
        self._strangers: dict[int, None] = {}  # oldest first
        self._descriptors = Descriptors(lambda each: _port_of(each) == number and bool(each.getpeername()))
        self._port_descriptors, self._next_refusal_log = Descriptors(lambda _: True), 0.0
        self._ticked_at, self._stalled_at = time.time(), -math.inf

        router = new_socket(context, zmq.ROUTER)
        router.curve_secretkey, router.curve_server = keys.listener.private, True
        router.router_mandatory, router.ipv6 = True, port.family == socket.AF_INET6
        router.use_fd = copy = port.dup().detach()  # libzmq closes it
        set_heartbeats(router, timeout, _PATIENCE)
        for descriptor in (port.fileno(), copy):
            self._port_descriptors.add(descriptor)
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        self._monitor = Monitor(router, events, self._on_event)
        router.bind(f"tcp://*:{number}")  # only a name, since the socket is given
        self._router = Watched(router, self._on_message)

    def tick(self) -> None:
        self._note_stall()
        # The monitor may have told of a connection's end before we knew whose it was.
        if failed := [name for name, caller in self._callers.items() if caller.has_failed]:
            self._monitor.drain()
            for name in failed:
                self._forget(name)

    def close(self) -> None:
        self._monitor.drain()
        self._monitor.close()
        self._descriptors.hang_up()
        self._router.close()
        for name in list(self._callers):
            self._forget(name)

    def _note_stall(self) -> None:
        """After this process was stopped, old messages look new, and a timeout would pass for a hang-up.

        It goes by the date, since the monotonic clock stands still while the machine sleeps.
        """
        earlier, self._ticked_at = self._ticked_at, time.time()
        if abs(self._ticked_at - earlier) > _LIVELY * self._timeout:
            self._stalled_at = time.monotonic()

    def _on_message(self, frames: list[zmq.Frame]) -> None:
        name, message = frames[0].bytes, frames[1:]
        if caller := self._callers.get(name):
            caller.heard = time.monotonic()
            deliver(self._receiver, caller.link, message)
        elif link := self._former.get(name):
            deliver(self._receiver, link, message)
        else:
            with contextlib.suppress(*MALFORMED):
                self._greet(name, message[0])

    def _greet(self, name: bytes, frame: zmq.Frame) -> None:
        """A caller's first message says who it is."""
        self._monitor.drain()  # an earlier connection may have had the same descriptor
        hello, descriptor = json.loads(frame.bytes), int(frame.get(zmq.SRCFD))
        if not self._router.send(name, encode({"version": PROTOCOL_VERSION, "id": self._id}), b""):
            return
        if hello["version"] != PROTOCOL_VERSION:
            self._log_refusal(f"speaks version {hello['version']} of thinwire's protocol")
            return
        self._strangers.pop(descriptor, None)
        link = Link(str(hello["id"]), int(hello["lane"]), False, partial(self._send, name))
        # A caller gives up all its lanes with the one for control, and may come back with fewer.
        replaced = {
            earlier: caller.descriptor
            for earlier, caller in self._callers.items()
            if (caller.link.peer, caller.dialled) == (link.peer, hello["dialled"])
            and link.lane in (caller.link.lane, CONTROL)
        }
        if link.peer != self._id:
            self._callers[name] = _Caller(link, hello["dialled"], descriptor, time.monotonic())
            self._receiver.on_link(link)
        for earlier, its_descriptor in replaced.items():
            self._forget(earlier)
            if its_descriptor != descriptor:  # libzmq sends no ping on one that is full, so it would stay
                self._descriptors.shut_down(its_descriptor)

    def _send(self, name: bytes, header: Any, body: Bytes) -> None:
        if not self._router.send(name, encode(header), body) and name in self._callers:
            self._callers[name].has_failed = True

    def _forget(self, name: bytes, *, has_hung_up: bool = False) -> None:
        if name not in self._callers:
            return
        link = self._former[name] = self._callers.pop(name).link
        if len(self._former) > _FORMER_LINKS:
            del self._former[next(iter(self._former))]
        self._receiver.on_unlink(link, has_hung_up=has_hung_up)

    def _on_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._descriptors.add(value)
            self._strangers[value] = None
            if len(self._strangers) > _MAX_STRANGERS:
                del self._strangers[oldest := next(iter(self._strangers))]
                self._descriptors.shut_down(oldest)
        elif event == zmq.EVENT_DISCONNECTED:
            self._descriptors.discard(value)
            self._strangers.pop(value, None)
            self._note_stall()
            lately = time.monotonic() - _LIVELY * self._timeout
            for name, caller in list(self._callers.items()):
                if caller.descriptor == value:
                    self._forget(name, has_hung_up=self._stalled_at < lately < caller.heard)
        elif value == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC:
            self._log_refusal("has another secret")

    def _log_refusal(self, reason: str) -> None:
        if time.monotonic() >= self._next_refusal_log:
            self._next_refusal_log = time.monotonic() + _REFUSAL_LOG_SECONDS
            logger.warning("refused a connection from a process that %s", reason)
