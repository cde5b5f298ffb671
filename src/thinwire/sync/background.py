"""Exchanges that run while the training goes on, on a thread and on connections of their own.

The thread only exchanges, which changes no state. Whatever reads or changes the training's state, such as a
copy for a joiner, happens on the training thread, in `launch` or after `land`. The loop's own collectives
never meet these, so their order among each other need not be the same on all workers.
"""

import atexit
import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from thinwire._utils import system
from thinwire.comm import Group
from thinwire.comm.site import Site
from thinwire.elastic import DroppedError, MemberGroup
from thinwire.errors import ExchangeError
from thinwire.sync.replica import Outcome, Proposal
from thinwire.sync.shards import ExchangeOnce, exchange_on_all_shards, round_on_all_shards

_EXIT_SECONDS = 5.0  # for the others to receive what they still need of this worker
_CUT_SECONDS = 30.0  # for a thread to finish the arithmetic that it is in
_Job = tuple[Callable[[], Any], "Future[Any]"]
T = TypeVar("T")

_unfinished: dict["Future[Any]", "Background"] = {}
_at_work: set[threading.Thread] = set()  # until they have also freed what their last job held


class Background:
    """Of a fixed group. It has one exchange at a time."""

    def __init__(self, group: Group, site: Site) -> None:
        self._group = group
        self._twin, self.site = self._connect(), site.twin()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._last: Future[Any] | None = None
        # A daemon, since Python would wait for any other before `_finish_at_exit` could end it.
        threading.Thread(target=_serve, args=[self._jobs], name="thinwire-exchange", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def launch(self, proposal: Proposal, exchange_once: ExchangeOnce) -> "Future[Outcome]":
        return self.submit(lambda: self.fly(proposal, exchange_once))

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        self.finish()
        flight = self._last = Future[Any]()
        _unfinished[flight] = self
        flight.add_done_callback(_unfinished.pop)
        self._jobs.put((work, flight))
        return flight

    def fly(self, proposal: Proposal, exchange_once: ExchangeOnce) -> Outcome:
        """On its thread."""
        proposal.prepare(self.site)
        proposal.digest(outcome := self._exchange(exchange_once))
        return outcome

    def land(self, flight: "Future[Outcome]") -> Outcome:
        began = time.monotonic()
        try:
            self._twin.outwait(lambda seconds: bool(wait([flight], seconds).done))
            return flight.result()
        finally:
            self._group.seconds_waited += time.monotonic() - began
            if flight.done():
                self._group.bytes_sent += self._twin.bytes_sent
                self._twin.bytes_sent = 0

    def finish(self) -> None:
        """Waits for an exchange that nobody wants any more, as after a worker was dropped."""
        if self._last is not None:
            wait([self._last])
        self._last = None

    def cut(self, reason: str) -> None:
        self._twin.cut(reason)
        self.site.cut(reason)

    def _connect(self) -> Group:
        return self._group.twin(may_idle=True)

    def _exchange(self, exchange_once: ExchangeOnce) -> Outcome:
        return exchange_on_all_shards(exchange_once, self._twin, self.site)


class ElasticBackground(Background):
    """Each exchange is a round, in a sequence of their own."""

    _group: MemberGroup

    def land(self, flight: "Future[Outcome]") -> Outcome:
        return self._group.land(flight)

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        self.finish()
        self._group.note_launch()
        return super().submit(work)

    def _connect(self) -> Group:
        self._group.open_background()
        return self._group

    def _exchange(self, exchange_once: ExchangeOnce) -> Outcome:
        """One shard may be dropped a moment before another, which must then not wait for it in `digest`."""
        try:
            outcome = round_on_all_shards(exchange_once, self._group.fly)
        except Exception:
            with contextlib.suppress(ExchangeError):
                self.site.any(True)
            raise
        if self.site.any(False):
            raise DroppedError
        return outcome


@torch.no_grad()
def _serve(jobs: "SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        work, flight = job
        _at_work.add(threading.current_thread())
        try:
            flight.set_result(work())
        except BaseException as error:
            flight.set_exception(error)
        del job, work, flight  # or this thread would keep its `Background` alive
        _at_work.discard(threading.current_thread())


@atexit.register
def _finish_at_exit() -> None:
    """A thread that comes back from native code while Python shuts down aborts the process."""
    if not hasattr(sys, "last_value"):  # after an error, the others should hear of it at once
        wait(list(_unfinished), _EXIT_SECONDS)
    for background in list(_unfinished.values()):
        background.cut("this process is exiting")
    deadline = time.monotonic() + _CUT_SECONDS
    while (_unfinished or _at_work) and time.monotonic() < deadline:
        time.sleep(0.005)


system.after_fork(_unfinished.clear)  # a child has none of these threads
system.after_fork(_at_work.clear)
