"""Makes a Gloo group with no shared store, so that there is no process whose loss ends the run."""

import atexit
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from thinwire.errors import ExchangeError, first_line

_SHUTDOWN_SECONDS = 3.0  # ample for Python's own
_LATENESS_SECONDS = 1.0


class _Store(dist.Store):
    """Gloo sets one key for each member, and reads the others'.

    Once it has read one, it waits for that member's connection, and nothing interrupts it. So no key is
    given out before all have come.
    """

    def __init__(
        self,
        publish: Callable[[str, bytes], None],
        collect: Callable[[], Mapping[str, bytes]],
        seconds: float,
    ) -> None:
        super().__init__()
        self._publish, self._collect, self._seconds = publish, collect, seconds
        self._read_at = time.monotonic()

    def set(self, key: str, value: Any) -> None:
        self._publish(key, bytes(value))

    def get(self, key: str) -> bytes:
        value, self._read_at = self._collect()[key], time.monotonic()
        return value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def last_timeout_before(self, moment: float) -> float:
        """Gloo waits for a connection a few times over, and gives up at the end of one of those waits."""
        return moment - (moment - self._read_at) % self._seconds


_connecting: dict[threading.Thread, _Store] = {}


def connect(
    host: str,
    rank: int,
    size: int,
    *,
    publish: Callable[[str, bytes], None],
    collect: Callable[[], Mapping[str, bytes]],
    connect_timeout: float,
    timeout: float,
) -> dist.ProcessGroupGloo:
    """Blocks until all members have connected. Nothing interrupts that, so call it on a spare thread.

    Args:
        publish: sends this member's one key and value to all.
        collect: waits for every member's, and raises RuntimeError to give up.
    """
    backend: Any = dist.ProcessGroupGloo
    store = _connecting[threading.current_thread()] = _Store(publish, collect, connect_timeout)
    try:
        options = backend._Options()
        options._devices = [backend.create_device(hostname=host, lazy_init=False)]
        options._timeout = timedelta(seconds=connect_timeout)
        group: dist.ProcessGroupGloo = backend(store, rank, size, options)
    except RuntimeError as error:
        raise ExchangeError(f"Gloo could not connect: {first_line(error)}") from None
    finally:
        del _connecting[threading.current_thread()]
    group.set_timeout(timedelta(seconds=timeout))
    return group


@atexit.register
def _outwait_timeouts() -> None:
    """A thread that comes back from Gloo while Python shuts down aborts the process.

    One whose peer died while they connected can stay there for a minute. So the exit waits only for a
    timeout that is about to come.
    """
    for thread, store in list(_connecting.items()):
        due = store.last_timeout_before(time.monotonic() + _SHUTDOWN_SECONDS)
        thread.join(max(0.0, due + _LATENESS_SECONDS - time.monotonic()))
