"""Keeps connections open to one address, and finds out why that fails."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator
from typing import Any

import zmq

from thinwire._utils import system
from thinwire.comm.transport.addresses import format_address, split_address
from thinwire.comm.transport.wire import (
    CONTROL,
    PROTOCOL_VERSION,
    REDIAL_SECONDS,
    Bytes,
    Dial,
    DialPlan,
    Link,
    Receiver,
)
from thinwire.comm.transport.zeromq.keys import Keys
from thinwire.comm.transport.zeromq.sockets import (
    Descriptors,
    Monitor,
    Watched,
    deliver,
    encode,
    handshake_seconds,
    new_socket,
    set_heartbeats,
)

_CONNECT_SECONDS = 2.0 + system.SECONDS_TO_BE_REFUSED  # TCP asks a second time after one second
_RAREST_SECONDS = 10.0
_TRIES = 3  # of a handshake that is broken off, before the secret is blamed. An exit breaks one off too
_PATIENCE, _PATIENCE_UNDER_LOAD = 0.8, 4.0  # shares of the timeout, on the control lane and on the others
_UPGRADE = "install the same release of thinwire on all machines"
_ZEROMQ_GREETING, _EARLIER_GREETING = b"\xff", b"thinwire"


class _RefusedError(Exception):
    """The message completes a sentence that starts with the address."""


class _BrokenOffError(Exception):
    """The other side closed the connection during the handshake."""


class Dialler:
    """It redials until `close`. ZeroMQ could do that too, but would hide that messages were lost."""

    def __init__(
        self,
        context: zmq.Context[Any],
        address: str,
        plan: DialPlan,
        keys: Keys,
        id: str,
        timeout: float,
        receiver: Receiver,
    ) -> None:
        self._context, self._address, self._keys, self._id = context, address, keys, id
        self._timeout, self._receiver, self._plan = timeout, receiver, plan
        self.dial = Dial()
        self._lanes: dict[int, asyncio.Task[None]] = {}
        self._target: str | None = None  # the numeric address, while the control lane is up
        self.task = asyncio.create_task(self._keep_calling())

    def follow(self, plan: DialPlan) -> None:
        self._plan = plan
        for lane in range(1, plan.lanes + 1):
            if self._target and lane not in self._lanes:
                self._lanes[lane] = asyncio.create_task(self._keep_lane(self._target, lane))

    async def _keep_calling(self) -> None:
        dial, pause, broken_off = self.dial, 0.0, 0
        while dial.peer != self._id:
            problem, is_vacant, is_refused, earlier, broken_off = None, False, False, broken_off, 0
            try:
                await self._call()
                pause = 0.0  # at once, since the answer tells an exit from a broken connection
                continue
            except ConnectionRefusedError:
                is_vacant = True
                problem = "has nothing listening: start the run there, or check the port and its forwarding"
            except _RefusedError as refusal:
                problem, is_refused = str(refusal), True
            except _BrokenOffError:
                if (broken_off := earlier + 1) >= _TRIES:
                    problem, is_refused = await self._explain_refusal()
            except (OSError, UnicodeError) as error:
                problem = _describe(error)
            if problem:
                dial.problem, dial.is_vacant, dial.is_refused = problem, is_vacant, is_refused
                self._receiver.on_dial(self._address)
            await asyncio.sleep(pause)
            is_eager = (self._plan.is_eager or dial.peer) and not is_refused
            pause = min(2 * pause + 0.005, REDIAL_SECONDS if is_eager else _RAREST_SECONDS)

    async def _call(self) -> None:
        """Returns when a connection that was open has ended."""
        async with self._probe() as (_, target):
            pass
        try:
            async with self._connection(target, CONTROL) as (link, ended):
                self.dial.peer, self.dial.problem = link.peer, None
                self.dial.is_vacant = self.dial.is_refused = False
                self._receiver.on_dial(self._address)
                if link.peer != self._id:
                    self._target = target
                    self.follow(self._plan)
                    await ended.wait()
        finally:
            self._target, lanes, self._lanes = None, self._lanes, {}
            for task in lanes.values():
                task.cancel()

    async def _keep_lane(self, target: str, lane: int) -> None:
        while True:
            with contextlib.suppress(TimeoutError, _BrokenOffError, _RefusedError):
                async with self._connection(target, lane) as (_, ended):
                    await ended.wait()
            await asyncio.sleep(REDIAL_SECONDS / 5)

    @contextlib.asynccontextmanager
    async def _probe(self) -> AsyncIterator[tuple[socket.socket, str]]:
        """A plain connection: ZeroMQ does not say why one fails, and stalls while it looks up a name."""
        loop, (host, port) = asyncio.get_running_loop(), split_address(self._address)
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:
            try:
                found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except RuntimeError as error:  # it takes a thread, and Python starts none while it exits
                raise socket.gaierror from error
        errors: list[OSError] = []
        for family, kind, _, _, place in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
            with contextlib.ExitStack() as stack:
                try:
                    probe = stack.enter_context(socket.socket(family, kind))
                    probe.setblocking(False)
                    async with asyncio.timeout(_CONNECT_SECONDS):
                        await loop.sock_connect(probe, place)
                    if probe.getsockname() == probe.getpeername():
                        raise ConnectionRefusedError  # TCP lets a socket connect to itself on a vacant port
                except OSError as error:
                    errors.append(error)
                    continue
                yield probe, format_address(str(place[0]), port)
                return
        raise errors[0]

    async def _explain_refusal(self) -> tuple[str, bool]:
        """A listener tells a stranger nothing, so only its first bytes show what it is."""
        greeting = b""
        with contextlib.suppress(OSError):
            async with self._probe() as (probe, _), asyncio.timeout(_CONNECT_SECONDS):
                greeting = await asyncio.get_running_loop().sock_recv(probe, len(_EARLIER_GREETING))
        if greeting.startswith(_ZEROMQ_GREETING):
            return "has another secret: set THINWIRE_SECRET to the one that the run began with", True
        if greeting == _EARLIER_GREETING:
            return f"runs an earlier version of thinwire: {_UPGRADE}", True
        # A tunnel or a container's proxy does so too, until the process behind it has started.
        return "accepts connections, but no thinwire process answers: check the port", False

    @contextlib.asynccontextmanager
    async def _connection(self, target: str, lane: int) -> AsyncIterator[tuple[Link, asyncio.Event]]:
        """The link, of which the receiver hears, and an event for its end."""
        greeted, ended = asyncio.Event(), asyncio.Event()
        link, reply, has_connected = None, None, False
        descriptors = Descriptors(lambda each: each.getpeername()[1:2] == split_address(target)[1:])

        def send(header: Any, body: Bytes) -> None:
            dealer.send(encode(header), body)

        def on_message(frames: list[zmq.Frame]) -> None:
            nonlocal link, reply
            if link is not None:
                deliver(self._receiver, link, frames)
            elif reply is None:
                reply = json.loads(frames[0].bytes)
                descriptors.add(descriptor := int(frames[0].get(zmq.SRCFD)))
                descriptors.apply(descriptor, system.keep_window)
                if reply["version"] == PROTOCOL_VERSION:
                    link = Link(str(reply["id"]), lane, True, send)
                    if link.peer != self._id:
                        self._receiver.on_link(link)
                greeted.set()

        def on_idle(is_connected: bool) -> None:
            nonlocal has_connected
            if is_connected and not has_connected:
                has_connected = True
                send(
                    {"version": PROTOCOL_VERSION, "id": self._id, "lane": lane, "dialled": self._address}, b""
                )
            elif has_connected and not is_connected:
                greeted.set()
                ended.set()

        calling = self._new_dealer(target, lane)
        failures = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        monitor = Monitor(calling, failures, lambda *_: greeted.set())
        calling.connect(f"tcp://{target}")
        dealer = Watched(calling, on_message, on_idle)
        try:
            async with asyncio.timeout(handshake_seconds(self._timeout)):
                await greeted.wait()
            monitor.close()
            dealer.drain()
            if reply is None:
                raise _BrokenOffError
            if link is None:
                raise _RefusedError(
                    f"speaks version {reply['version']} of thinwire's protocol, and this machine version "
                    f"{PROTOCOL_VERSION}: {_UPGRADE}"
                )
            yield link, ended
        finally:
            monitor.close()
            descriptors.hang_up()
            dealer.close()
            if link is not None and link.peer != self._id:
                self._receiver.on_unlink(link, has_hung_up=False)

    def _new_dealer(self, target: str, lane: int) -> zmq.Socket[Any]:
        dealer = new_socket(self._context, zmq.DEALER)
        dealer.curve_publickey, dealer.curve_secretkey = self._keys.dialler
        dealer.curve_serverkey = self._keys.listener.public
        dealer.ipv6, dealer.reconnect_ivl = target.startswith("["), -1
        dealer.immediate = True  # it is then writable exactly while it is connected
        set_heartbeats(dealer, self._timeout, _PATIENCE if lane == CONTROL else _PATIENCE_UNDER_LOAD)
        return dealer


def _describe(error: Exception) -> str:
    if isinstance(error, socket.gaierror | UnicodeError):
        return "has a name that cannot be looked up: check its spelling, and this machine's connection"
    number = getattr(error, "errno", None)
    detail = f" ({system.describe_error(number)})" if number else ""
    return (
        f"gives no answer{detail}: check the address, and that its firewall and router let that TCP port in"
    )
