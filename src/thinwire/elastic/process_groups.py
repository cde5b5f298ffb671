"""Gloo groups that meet over the control channel, and can be cut from another thread."""

import atexit
import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from thinwire.comm.groups import FixedGroup, Group, SoloGroup
from thinwire.comm.severing import close_connections
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member
from thinwire.elastic.threads import start_thread
from thinwire.errors import ExchangeError

_GRACE_SECONDS = 0.2
_SHUTDOWN_SECONDS = 3.0  # ample for Python's own
_LATENESS_SECONDS = 1.0


class _Store(dist.Store):
    """Sends each key straight to the peers, so that no process holds a store whose loss ends the run.

    Gloo sets one key for each member. Once it has read one, it waits for that member's connection,
    and nothing interrupts it. So no key is given out before all have come, and a member that has
    sent its own tries a little longer to connect even if the group is no longer wanted.
    """

    def __init__(self, membership: Membership, name: str, peers: Sequence[Member], seconds: float) -> None:
        super().__init__()
        self._membership, self._prefix, self._peers, self._seconds = membership, f"{name}/", peers, seconds
        self.cancelled_at, self._read_at = math.inf, time.monotonic()
        self.has_posted = False

    def set(self, key: str, value: Any) -> None:
        if self.cancelled_at < math.inf:
            raise RuntimeError("the members have changed")
        with self._membership.changed:
            self._membership.mailbox[self._prefix + key] = (time.monotonic(), bytes(value))
        self.has_posted = True
        for peer in self._peers:
            self._membership.post(peer.address, self._prefix + key, bytes(value))

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + self._seconds
        with self._membership.changed:
            while len(self.arrived()) <= len(self._peers):
                if time.monotonic() > min(deadline, self.cancelled_at + _GRACE_SECONDS):
                    raise RuntimeError("a member did not send its address")
                self._membership.changed.wait(0.05)
            self._read_at = time.monotonic()
            return self._membership.mailbox[self._prefix + key][1]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def last_timeout_before(self, moment: float) -> float:
        """Gloo waits for a connection a few times over, and gives up at the end of one of those waits."""
        return moment - (moment - self._read_at) % self._seconds

    def arrived(self) -> list[str]:
        with self._membership.changed:
            return [name for name in self._membership.mailbox if name.startswith(self._prefix)]

    def discard_keys(self) -> None:
        with self._membership.changed:
            for name in self.arrived():
                del self._membership.mailbox[name]


_connecting: dict[threading.Thread, _Store] = {}


@atexit.register
def _outwait_timeouts() -> None:
    """A thread that comes back from Gloo while Python shuts down aborts the process.

    One whose peer died while they connected can stay there for a minute. So the exit waits only for a
    timeout that is about to come.
    """
    for thread, store in list(_connecting.items()):
        due = store.last_timeout_before(time.monotonic() + _SHUTDOWN_SECONDS)
        thread.join(max(0.0, due + _LATENESS_SECONDS - time.monotonic()))


class _SeverableGroup(FixedGroup):
    _wait_slice = timedelta(milliseconds=50)

    def __init__(self, gloo: Any, on_share: Callable[[], None]) -> None:
        super().__init__(gloo)
        self._on_share, self._lock, self._is_severed = on_share, threading.Lock(), False
        self._works: list[dist.Work] = []

    def share(self, topic: str, value: Any) -> list[Any]:
        self._on_share()
        return super().share(topic, value)

    def sever(self) -> None:
        """Ends every wait on the group, and closes its sockets."""
        with self._lock:
            self._is_severed = True
        close_connections(self.process_group)
        if not all(work.is_completed() for work in self._works):
            start_thread("thinwire-reaper", self._reap)

    def _reap(self) -> None:
        """Gloo never wakes a collective whose last message was half sent when the socket closed.

        It lasts until its timeout, and so would the group's destructor. So this thread keeps the group.
        """
        pause = 0.01
        while not all(work.is_completed() for work in self._works):
            time.sleep(pause := min(2 * pause, 5.0))

    def _start(self, collective: Callable[[Any], dist.Work]) -> dist.Work:
        with self._lock:
            self._still_waiting()
            self._works.append(super()._start(collective))
            return self._works[-1]

    def _wait(self, work: dist.Work) -> None:
        super()._wait(work)
        with self._lock:
            self._works = [other for other in self._works if other is not work]

    def _still_waiting(self) -> None:
        if self._is_severed:
            raise ExchangeError("the members have changed")


class Connection:
    """One Gloo group among `members`, who all use the same `name` for it."""

    def __init__(self, membership: Membership, name: str, members: Sequence[Member]) -> None:
        self._host, self._limits = membership.endpoint.host, membership.limits
        self._rank, self._size = [member.id for member in members].index(membership.id), len(members)
        self._seconds_to_open = 2 * self._limits.heartbeat_timeout + 2
        peers = [member for member in members if member.id != membership.id]
        self._store = _Store(membership, name, peers, self._seconds_to_open)
        self._lock = threading.Lock()
        self._group: _SeverableGroup | None = None

    @property
    def is_severed(self) -> bool:
        return self._store.cancelled_at < math.inf

    @property
    def is_expected(self) -> bool:
        """Whether another member has begun to connect."""
        return bool(self._store.arrived())

    @property
    def is_abandoned(self) -> bool:
        """Whether it is open, and another member has begun to connect anew. An outage can hide a hang-up."""
        return self._group is not None and self.is_expected

    @property
    def was_never_begun(self) -> bool:
        """Whether it was severed before the others could learn of it."""
        return self.is_severed and not self._store.has_posted

    def open(self, on_share: Callable[[], None] = lambda: None) -> Group:
        """Blocks until all have connected. Nothing interrupts Gloo in that, so call it on a spare thread."""
        if self._size == 1:
            return SoloGroup()
        backend: Any = dist.ProcessGroupGloo
        try:
            _connecting[threading.current_thread()] = self._store
            options = backend._Options()
            options._devices = [backend.create_device(hostname=self._host, lazy_init=False)]
            options._timeout = timedelta(seconds=self._seconds_to_open)
            gloo = backend(self._store, self._rank, self._size, options)
        except RuntimeError as error:
            raise ExchangeError(f"Gloo could not connect: {str(error).splitlines()[0]}") from None
        finally:
            self._store.discard_keys()
            _connecting.pop(threading.current_thread(), None)
        gloo.set_timeout(timedelta(seconds=self._limits.longest_wait))
        with self._lock:
            if self.is_severed:
                raise ExchangeError("the members changed while Gloo was connecting")
            self._group = _SeverableGroup(gloo, on_share)
            return self._group

    def sever(self) -> None:
        """Makes every collective on the group fail now, also one that waits for a frozen peer."""
        with self._lock:
            self._store.cancelled_at = min(self._store.cancelled_at, time.monotonic())
            group, self._group = self._group, None
        if group is not None:
            group.sever()
