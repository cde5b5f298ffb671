"""Makes a Gloo group's timeout bound silence, and not the length of a transfer.

Gloo times a collective from its start, and so also counts the time that it spends behind a large transfer.
Collectives that may wait so get hours more on Gloo's timer. A thread follows the pieces of the transfers
instead, and closes the connections when none has moved for the group's timeout.
"""

import atexit
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from thinwire.comm.duplex import LEAST_ROW_BYTES, can_be_duplex
from thinwire.comm.severing import close_gloo_connections, gloo_of
from thinwire.errors import first_line

_TRANSFER_SECONDS = 6 * 3600.0  # beyond any exchange that a run could bear
_LONGEST_SECONDS = 365 * 86400.0
_SLOWEST_RATE = 2**14  # bytes a second. On a slower link, a piece for each peer outlasts the timeout
_FIRST_PIECE_BYTES = 2**16
_TICK_SECONDS, _SLOWEST_TICK_SECONDS = 0.1, 5.0
_EXIT_SECONDS = 1.0


class Watchdog:
    """One for each process group, since all of its collectives share the connections.

    Attributes:
        piece_bytes: equal on all members. Long timeouts allow large pieces, which cost less.
        is_agreed: whether the members have compared their timeouts.
        failure: why it closed the connections, once it has.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._peers = weakref.ref(group), max(1, group.size() - 1)
        self.is_duplex = can_be_duplex(group)
        self.piece_bytes, self.is_agreed = _FIRST_PIECE_BYTES, False
        self.failure: str | None = None
        # Each holds the group too, whose destructor would wait for the collective.
        self._watched: dict[dist.Work, tuple[Any, list[dist.Work], deque[dist.Work]]] = {}
        self._moved_at = 0.0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def seconds(self) -> float:
        """The group's timeout on this member."""
        gloo = gloo_of(self._group())
        return math.inf if gloo is None else float(gloo.options._timeout.total_seconds())

    @property
    def last_resort(self) -> timedelta:
        """For Gloo's timer, which alone frees the group of a collective that was cut in mid-message."""
        return timedelta(seconds=self.seconds + _TRANSFER_SECONDS)

    @property
    def is_busy(self) -> bool:
        return bool(self._watched)

    def agree(self, timeouts: Iterable[float]) -> None:
        """Every member calls it with the same values, between the same two collectives."""
        allowed = min(*timeouts, _LONGEST_SECONDS) * _SLOWEST_RATE / self._peers
        self.piece_bytes, self.is_agreed = max(LEAST_ROW_BYTES, int(allowed)), True

    def watch(self, work: dist.Work, pieces: list[dist.Work]) -> None:
        with self._lock:
            if not self._watched:
                self._moved_at = time.monotonic()
            self._watched[work] = (self._group(), pieces, deque(pieces))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="thinwire-watchdog", daemon=True)
                self._thread.start()

    def release(self, work: dist.Work) -> None:
        """Forgets it, if it has ended."""
        if work.is_completed():
            with self._lock:
                entry = self._watched.pop(work, None)
            if entry is not None:
                entry[2].clear()
                self._moved_at = time.monotonic()

    def _run(self) -> None:
        pause = _TICK_SECONDS
        while True:
            time.sleep(pause)
            self._check()
            pause = min(2 * pause, _SLOWEST_TICK_SECONDS) if self.failure else _TICK_SECONDS
            with self._lock:
                if not self._watched:
                    self._thread = None
                    return

    def _check(self) -> None:
        with self._lock:
            watched = dict(self._watched)
        for work, (_, _, waiting) in watched.items():
            self.release(work)
            while not self.failure and (piece := _take_first(waiting)) is not None:
                try:
                    piece.wait(timedelta(seconds=self.seconds))  # once only: a second would be for more data
                except RuntimeError as error:
                    self.cut(first_line(error))
                self._moved_at = time.monotonic()
        if self._watched and not self.failure and time.monotonic() - self._moved_at > self.seconds:
            self.cut(f"timed out after {self.seconds:g} s of silence")

    def cut(self, failure: str) -> None:
        self.failure = failure
        close_gloo_connections(self._group())
        with self._lock:
            for _, pieces, waiting in self._watched.values():  # they hold the large buffers
                pieces.clear()
                waiting.clear()

    def outlasts(self, deadline: float) -> bool:
        """Waits for its thread to end, and returns whether that still runs."""
        if (thread := self._thread) is not None:
            thread.join(max(0.0, deadline - time.monotonic()))
        return thread is not None and thread.is_alive()


def _take_first(waiting: deque[dist.Work]) -> dist.Work | None:
    try:
        return waiting.popleft()
    except IndexError:  # another thread may have emptied it
        return None


_watchdogs: "weakref.WeakKeyDictionary[Any, Watchdog]" = weakref.WeakKeyDictionary()


def watchdog_of(group: Any) -> Watchdog:
    if group not in _watchdogs:
        _watchdogs[group] = Watchdog(group)
    return _watchdogs[group]


@atexit.register
def _finish_all() -> None:
    """A thread that comes back from Gloo while Python shuts down aborts the process.

    They share the deadlines, since each outage may have left one.
    """
    deadline = time.monotonic() + _EXIT_SECONDS
    running = [dog for dog in list(_watchdogs.values()) if not dog.failure and dog.outlasts(deadline)]
    for watchdog in running:
        watchdog.cut("this process is exiting")
    deadline = time.monotonic() + 3 * _TICK_SECONDS
    for watchdog in running:
        watchdog.outlasts(deadline)
