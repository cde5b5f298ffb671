"""The protocol's only source of time, threads, chance and sockets, so that a test can replace them all."""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable

from thinwire._utils import system
from thinwire.comm.transport.addresses import Endpoint
from thinwire.comm.transport.wire import Receiver, Wire
from thinwire.comm.transport.zeromq import ZeroMQWire

_POLL_SECONDS = 0.05
_LONGEST_GAP_SECONDS = 0.25  # the wire looks at the clock far more often


class Runtime:
    """One process's.

    Attributes:
        changed: the one lock, which guards all of the protocol's state.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.random: random.Random = random.SystemRandom()  # the global generator belongs to the training
        self._threads: list[threading.Thread] = []
        self._clock_lock, self._looked_at, self._asleep = threading.RLock(), time.monotonic(), 0.0

    def now(self) -> float:
        """Seconds that leave out the time for which this process slept, in which no deadline should pass."""
        with self._clock_lock:
            earlier, self._looked_at = self._looked_at, time.monotonic()
            self._asleep += max(0.0, self._looked_at - earlier - _LONGEST_GAP_SECONDS)
            return self._looked_at - self._asleep

    def date(self) -> float:
        """Seconds since 1970."""
        return time.time()

    def new_id(self) -> str:
        return f"{self.random.getrandbits(48):012x}"

    def wait_for(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Returns whether `condition`, which is called under the lock, came true in time."""
        with self.changed:
            deadline = self.now() + seconds
            while not condition():
                if (left := deadline - self.now()) <= 0:
                    return False
                self.changed.wait(min(left, _POLL_SECONDS))
        return True

    def open_wire(self, endpoint: Endpoint, id: str, timeout: float, receiver: Receiver) -> Wire:
        return ZeroMQWire(endpoint, id, timeout, receiver)

    def spawn(self, work: Callable[[], None]) -> None:
        """Runs a recovery or a transfer on a thread that `join_threads` waits for."""

        def run() -> None:
            work()
            system.return_freed_memory()  # or the state's copies would stay

        thread = threading.Thread(target=run, name="thinwire-connection", daemon=True)
        with self.changed, contextlib.suppress(RuntimeError):  # some Pythons start none while they exit
            thread.start()
            self._threads = list(filter(threading.Thread.is_alive, [*self._threads, thread]))

    def join_threads(self) -> None:
        """A thread that comes back from native code while Python shuts down aborts the process."""
        deadline = time.monotonic() + 0.5
        for thread in self._threads:
            thread.join(timeout=max(0.0, deadline - time.monotonic()))
