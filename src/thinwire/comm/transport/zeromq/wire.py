"""The thread that has all of a process's ZeroMQ sockets."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from thinwire._utils import system
from thinwire.comm.transport.addresses import Endpoint, format_address, listen_on
from thinwire.comm.transport.wire import TICK_SECONDS, Dial, DialPlan, Receiver
from thinwire.comm.transport.zeromq.dialler import Dialler
from thinwire.comm.transport.zeromq.keys import derive_keys
from thinwire.comm.transport.zeromq.listener import Listener, guard
from thinwire.errors import ThinwireError

_MAX_SOCKETS = 8192


class ZeroMQWire:
    """See `Wire`. With an endpoint that has no host it only dials."""

    def __init__(self, endpoint: Endpoint, id: str, timeout: float, receiver: Receiver) -> None:
        self._id, self.timeout, self._receiver = id, timeout, receiver
        system.allow_many_sockets()
        self._keys = derive_keys(endpoint.secret)
        self._port = listen_on(endpoint.host, endpoint.port) if endpoint.host else None
        self.address = self._bound = ""
        if self._port is not None:
            port = self._port.getsockname()[1]
            self.address, self._bound = endpoint.address_with(port), format_address(endpoint.host, port)
        self.keeps_window = self._port is not None and system.keep_window(self._port)
        self.dials: dict[str, Dial] = {}
        self._plans: Mapping[str, DialPlan] = {}
        self._diallers: dict[str, Dialler] = {}
        self._listener: Listener | None = None
        # The default loop of Windows cannot watch a socket that is not its own.
        self._loop, self._closing = asyncio.SelectorEventLoop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="thinwire-network", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, action: Callable[[], object]) -> None:
        is_ours = threading.current_thread() is self._thread
        with contextlib.suppress(RuntimeError):  # closed already
            (self._loop.call_soon if is_ours else self._loop.call_soon_threadsafe)(action)

    def close(self) -> None:
        self.call(self._closing.set)
        if self._thread.ident is None:
            self._loop.close()
            self._close_port()
        elif threading.current_thread() is not self._thread:
            self._thread.join(timeout=2.0)

    def dial(self, plans: Mapping[str, DialPlan]) -> None:
        if self._closing.is_set():
            return
        self._plans = plans
        for address in self.dials.keys() - plans.keys():
            del self.dials[address]
            if dialler := self._diallers.pop(address, None):
                dialler.task.cancel()
        for address, plan in plans.items():
            if address == self._bound:
                self.dials[address] = Dial(self._id)
            elif dialler := self._diallers.get(address):
                dialler.follow(plan)
            else:
                dialler = Dialler(
                    self._context, address, plan, self._keys, self._id, self.timeout, self._receiver
                )
                dialler.task.add_done_callback(lambda task: task.cancelled() or task.result())
                self._diallers[address], self.dials[address] = dialler, dialler.dial

    def set_timeout(self, seconds: float) -> None:
        """A socket's heartbeats are fixed once it listens or connects."""
        self.timeout, plans = seconds, self._plans
        self.dial({})
        self._listen()
        self.dial(plans)

    def _listen(self) -> None:
        if self._listener is not None:
            self._listener.close()
        if self._port is not None and not self._closing.is_set():
            self._listener = Listener(
                self._context, self._port, self._keys, self._id, self.timeout, self._receiver
            )

    def _close_port(self) -> None:
        if self._port is not None:
            self._port.close()

    def _run(self) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._loop.set_exception_handler(
            lambda _, about: self._fail(about.get("exception", about["message"]))
        )
        try:
            self._loop.run_until_complete(self._serve())
        except Exception as error:
            self._fail(error)
        finally:
            self._close_port()
            self._context.destroy(linger=0)
            self._loop.close()

    def _fail(self, error: object) -> None:
        failure = ThinwireError(f"the network thread failed: {error!r}")
        failure.__cause__ = error if isinstance(error, BaseException) else None
        self._receiver.on_failure(failure)

    async def _serve(self) -> None:
        handler = guard(self._context, self._keys)
        try:
            self._listen()
            while not self._closing.is_set():
                if self._listener is not None:
                    self._listener.tick()
                self._receiver.on_tick()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(TICK_SECONDS):
                        await self._closing.wait()
        finally:
            self._closing.set()
            self._close_port()  # first, so that those who call again at once learn of the exit
            self._listen()
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            handler.close()
