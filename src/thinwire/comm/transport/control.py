"""The control channel: small JSON messages between all processes of a run, on a thread of its own.

A process writes only on connections that it opened. So two never race to open the same one, and
hearing from a peer shows that it can reach us at the address that we gave. Messages may be lost.
"""

import asyncio
import contextlib
import logging
import os
import socket
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

from thinwire.comm.transport import handshake
from thinwire.comm.transport.addresses import Endpoint, family_of, format_address, split_address
from thinwire.comm.transport.handshake import Reader, RefusedError, Writer
from thinwire.errors import InputError, ThinwireError

logger = logging.getLogger(__name__)

REDIAL_SECONDS = 0.25
_TICK_SECONDS = 0.05
_MAX_STRANGERS = 128  # connections in their handshake. Idle ones must not use up our descriptors
_REFUSAL_LOG_SECONDS = 10.0
_BROKEN = (OSError, EOFError, ValueError, KeyError, TypeError)  # timeouts and malformed frames too
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Receiver(Protocol):
    """Called on the channel's thread."""

    @property
    def heartbeat_timeout(self) -> float:
        """The seconds after which a silent peer counts as lost. The channel's own limits follow it."""

    def on_message(self, id: str, address: str, message: dict[str, Any]) -> None: ...

    def on_link(self, address: str) -> None:
        """The `ControlLink` to this address has changed."""

    def on_tick(self) -> None: ...

    def stop(self, failure: ThinwireError) -> None:
        """The channel has failed, and nothing must wait for it."""


@dataclass
class ControlLink:
    """Our connection to one address, redialled for as long as it is wanted."""

    peer: str | None = None  # the id of the process that last answered there
    is_vacant: bool = False  # the host answers, and nothing listens: the process has exited
    refusal: str | None = None
    writer: Writer | None = None
    opened: float = 0.0
    backlog: deque[bytes] = field(default_factory=lambda: deque(maxlen=16))
    task: "asyncio.Task[None] | None" = None


class ControlChannel:
    """`call` and `close` are for any thread, and the rest for the channel's own."""

    def __init__(self, endpoint: Endpoint, receiver: Receiver) -> None:
        self._secret, self._receiver = endpoint.secret, receiver
        try:
            place = (endpoint.host, endpoint.port)
            self._listener = socket.create_server(place, family=family_of(endpoint.host), backlog=512)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise InputError(f"cannot listen on {format_address(*place)}: {reason}") from None
        _sockets.add(self._listener)
        self.id = uuid.uuid4().hex[:12]
        self.address = format_address(endpoint.host, self._listener.getsockname()[1])
        self.links: dict[str, ControlLink] = {}
        self._strangers: dict[Writer, None] = {}
        self._next_refusal_log = 0.0
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="thinwire-control", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, action: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # closed already
            self._loop.call_soon_threadsafe(action)

    def close(self) -> None:
        self.call(self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=2.0)

    def keep_links(self, addresses: Collection[str]) -> None:
        for address in [address for address in self.links if address not in addresses]:
            if task := self.links.pop(address).task:
                task.cancel()
        for address in addresses:
            if address != self.address and address not in self.links:
                link = self.links[address] = ControlLink()
                link.task = self._loop.create_task(self._dial(address, link))

    def redial(self, address: str) -> None:
        """After a cut, TCP waits ever longer between retries on an old connection. A new one is quicker."""
        link = self.links[address]
        if link.writer is not None and time.monotonic() - link.opened > self._handshake_seconds:
            link.writer.transport.abort()

    def send(self, address: str, message: dict[str, Any], *, may_wait: bool = True) -> None:
        """With `may_wait`, a message for a link that is down is kept until it is up."""
        if (link := self.links.get(address)) is None:
            return
        if link.writer is not None and not link.writer.is_closing():
            link.writer.write(handshake.frame(message))
        elif may_wait:
            link.backlog.append(handshake.frame(message))

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        except Exception as error:
            self._receiver.stop(ThinwireError(f"the control thread failed: {error!r}"))
            raise

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._listen, sock=self._listener, backlog=512)
        try:
            while not self._closing.is_set():
                self._receiver.on_tick()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS):
                        await self._closing.wait()
        finally:
            server.close()

    async def _listen(self, reader: Reader, writer: Writer) -> None:
        _sockets.add(writer.get_extra_info("socket")._sock)
        try:
            hello = await self._admit(reader, writer)
            id, address = str(hello["id"]), format_address(*split_address(hello["address"]))
            while True:
                # The caller's heartbeats may be slower than ours, but come at least once a second.
                async with asyncio.timeout(2 * self._receiver.heartbeat_timeout + 2):
                    message = await handshake.read_frame(reader)
                self._receiver.on_message(id, address, message)
        except RefusedError as refusal:
            if time.monotonic() >= self._next_refusal_log:
                self._next_refusal_log = time.monotonic() + _REFUSAL_LOG_SECONDS
                caller = (writer.get_extra_info("peername") or ["?"])[0]
                logger.warning("refused a connection from %s, which %s", caller, refusal)
        except (*_BROKEN, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def _admit(self, reader: Reader, writer: Writer) -> dict[str, Any]:
        if len(self._strangers) >= _MAX_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.close()
        self._strangers[writer] = None
        try:
            async with asyncio.timeout(self._handshake_seconds):
                await handshake.open_as_listener(reader, writer, self._secret)
                writer.write(handshake.frame({"id": self.id}))
                return await handshake.read_frame(reader)
        finally:
            self._strangers.pop(writer, None)

    async def _dial(self, address: str, link: ControlLink) -> None:
        pause = 0.0
        while True:
            try:
                await self._connect(address, link)
                pause = 0.0  # at once, since the answer tells an exit from a broken connection
            except ConnectionRefusedError:
                link.is_vacant = True
            except RefusedError as refusal:
                link.refusal = str(refusal)
            except _BROKEN:
                link.is_vacant = False
            self._receiver.on_link(address)
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.005, REDIAL_SECONDS)

    async def _connect(self, address: str, link: ControlLink) -> None:
        """Returns when a connection that was open has ended."""
        writer: Writer | None = None
        try:
            async with asyncio.timeout(self._handshake_seconds):
                reader, writer = await asyncio.open_connection(*split_address(address))
                _sockets.add(writer.get_extra_info("socket")._sock)
                if writer.get_extra_info("sockname") == writer.get_extra_info("peername"):
                    raise ConnectionRefusedError  # TCP lets a socket connect to itself on a vacant port
                await handshake.open_as_caller(reader, writer, self._secret)
                writer.write(handshake.frame({"id": self.id, "address": self.address}))
                link.peer = str((await handshake.read_frame(reader))["id"])
            link.writer, link.refusal, link.is_vacant = writer, None, False
            link.opened = time.monotonic()
            self._receiver.on_link(address)
            while link.backlog:
                writer.write(link.backlog.popleft())
            with contextlib.suppress(OSError):
                await reader.read(1)
        finally:
            link.writer = None
            if writer is not None:
                writer.transport.abort()

    @property
    def _handshake_seconds(self) -> float:
        return max(self._receiver.heartbeat_timeout, 2.0)


def _release_sockets_in_child() -> None:
    """A forked child, such as a DataLoader's worker, would keep them open and so hide its parent's death."""
    for connection in list(_sockets):
        if (descriptor := connection.detach()) >= 0:
            os.close(descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_sockets_in_child)
