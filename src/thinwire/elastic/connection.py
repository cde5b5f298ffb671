"""Carries tensors between some members of a run. Only this module knows which transport does that."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from thinwire.comm.groups import FixedGroup, Group, SoloGroup, TorchGroup
from thinwire.comm.transport import gloo
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member, View
from thinwire.errors import ExchangeError

REQUIREMENT = gloo.REQUIREMENT  # what users should check when connections fail
_CHANGED = "the members have changed"
_GRACE_SECONDS = 0.2


class _ConnectedGroup(FixedGroup):
    def __init__(self, process_group: TorchGroup, on_share: Callable[[], None]) -> None:
        super().__init__(process_group)
        self._on_share = on_share
        self._held = None  # or an optimizer would keep the transport's threads alive after `abort`

    def share(self, topic: str, value: Any) -> list[Any]:
        self._on_share()
        return super().share(topic, value)


class Connection:
    """A group of `members`, who all use the same `name` for it, and meet over the control channel."""

    def __init__(self, membership: Membership, name: str, members: Sequence[Member]) -> None:
        self._membership, self._name, self._size = membership, name, len(members)
        self._rank = [member.id for member in members].index(membership.id)
        self._peers = [member for member in members if member.id != membership.id]
        self._seconds_to_open = 2 * membership.limits.heartbeat_timeout + 2
        self._aborted_at, self._has_published = math.inf, False
        self._lock = threading.Lock()
        self._process_group: TorchGroup | None = None

    @property
    def is_aborted(self) -> bool:
        return self._aborted_at < math.inf

    @property
    def is_expected(self) -> bool:
        """Whether another member has begun to connect."""
        return bool(self._membership.mailbox.read(self._name))

    @property
    def is_abandoned(self) -> bool:
        """Whether it is open, and another member has begun to connect anew. An outage can hide a hang-up."""
        return self._process_group is not None and self.is_expected

    @property
    def was_never_begun(self) -> bool:
        """Whether it was aborted before the others could learn of it."""
        return self.is_aborted and not self._has_published

    def open(self, on_share: Callable[[], None] = lambda: None) -> Group:
        """Blocks until all have connected, and `abort` may not end that wait."""
        if self._size == 1:
            return SoloGroup()
        try:
            process_group = gloo.connect(
                self._membership.endpoint.host,
                self._rank,
                self._size,
                publish=self._publish,
                collect=self._collect,
                connect_timeout=self._seconds_to_open,
                timeout=self._membership.limits.longest_wait,
            )
        finally:
            self._membership.mailbox.discard(self._name)
        with self._lock:
            if self.is_aborted:
                raise ExchangeError(_CHANGED)
            self._process_group = process_group
            return _ConnectedGroup(process_group, on_share)

    def abort(self) -> None:
        """Makes every collective on the group fail at once, also one that waits for a frozen peer."""
        with self._lock:
            self._aborted_at = min(self._aborted_at, time.monotonic())
            process_group, self._process_group = self._process_group, None
        if process_group is not None:
            gloo.cut(process_group, _CHANGED)

    def _publish(self, key: str, value: bytes) -> None:
        if self.is_aborted:
            raise RuntimeError(_CHANGED)
        self._has_published = True
        self._membership.mailbox.post(self._name, key, value, [peer.address for peer in self._peers])

    def _collect(self) -> dict[str, bytes]:
        """It goes on for a moment after an abort, since those who have our address wait for us to connect."""
        membership, deadline = self._membership, time.monotonic() + self._seconds_to_open
        with membership.changed:
            while len(addresses := membership.mailbox.read(self._name)) < self._size:
                if time.monotonic() > min(deadline, self._aborted_at + _GRACE_SECONDS):
                    raise RuntimeError("a member did not send its address")
                membership.changed.wait(0.05)
        return addresses


class Session:
    """One epoch's connections.

    Attributes:
        group: all members. It is set once they are at the same round, and None again if it fails.
        holders: those of them that hold the same shard as this one.
    """

    holders: Group

    def __init__(self, membership: Membership, view: View) -> None:
        name, shard = f"{view.run}/{view.epoch}", membership.status.shard
        self.view, self.connection = view, Connection(membership, name, view.members)
        self._to_holders = self.connection
        if view.shards > 1:
            self._to_holders = Connection(membership, f"{name}.{shard}", view.members[shard :: view.shards])
        self.group: Group | None = None

    def open(self, on_share: Callable[[], None]) -> Group:
        group = self.connection.open(on_share)
        self.holders = group if self._to_holders is self.connection else self._to_holders.open()
        return group

    def abort(self) -> None:
        self.connection.abort()
        self._to_holders.abort()
        self.group = None
