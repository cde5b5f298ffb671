"""What each process reports in its heartbeats, and which processes count as lost or late."""

import math
import time
from collections import Counter
from dataclasses import dataclass

from thinwire.comm.transport.control import ControlLink
from thinwire.elastic.membership.view import Member, View
from thinwire.elastic.settings import Limits

_MISSED_HEARTBEATS = 2.5  # well below the timeout, so that an outage shows before it has cost any one member


@dataclass
class Status:
    """A heartbeat holds all of it, so a lost message does no harm."""

    run: str | None = None
    epoch: int = -1
    founder: list[int] | None = None  # its rank and the world size, until the run starts
    rounds: int = 0  # completed
    attempt: list[int] | None = None  # the epoch and the round that it last began, and its shares in that
    topic: str = ""  # of that round
    leaving: str | None = None  # why
    request: list[str] | None = None  # a joiner's donor, and a name for the transfer
    ended_transfer: str | None = None  # the name of its last one
    shard: int = 0
    caught_up_in: int | None = None  # the epoch in which a joiner has taken its donor's last offer
    offers_to_witness: bool = False
    has_quorum: bool = False  # as far as it can tell, its run can go on
    welcomes_you: bool = False  # it hears the receiver, and knows that it is not in the list


@dataclass
class Peer:
    address: str
    heard: float
    status: Status | None = None  # None for a member that we know of, and have not heard


class FailureDetector:
    """The failure detector. It may be wrong, which costs time and never correctness.

    Attributes:
        out_of_touch_at: when we last had no recent word from a quorum. The fault was then perhaps in
            our own link or in the whole network, so a voter's silence counts against it only from there.
        had_outage: a voter has been silent for the whole timeout in this epoch.
    """

    def __init__(self, limits: Limits, links: dict[str, ControlLink]) -> None:
        self._limits, self._links = limits, links
        self.known: dict[str, Peer] = {}
        self._last_tick = time.monotonic()
        self.out_of_touch_at, self.had_outage = -math.inf, False

    def tick(self, view: View | None, own_id: str) -> None:
        now = time.monotonic()
        # While we were frozen ourselves, the others' silence means nothing.
        stalled = now - self._last_tick > self._limits.heartbeat_timeout / 2
        self._last_tick = now
        for id, peer in list(self.known.items()):
            if stalled:
                peer.heard = now
            elif not self.is_alive(id) and not (view and view.has_voter(id)):
                del self.known[id]
        if view is not None and view.has_voter(own_id):
            if not view.is_quorum([own_id, *filter(self.is_in_touch, self.known)]):
                self.out_of_touch_at = now
            self.had_outage |= any(not self.is_alive(voter.id) for voter in view.voters if voter.id != own_id)

    def begin_epoch(self, view: View, own_id: str) -> None:
        self.had_outage = False
        for voter in view.voters:
            if voter.id != own_id:
                self.known.setdefault(voter.id, Peer(voter.address, time.monotonic()))

    def has_ended(self, id: str) -> bool:
        """Whether its host says that nothing, or another process, now listens at its address."""
        link = self._links.get(self.known[id].address) if id in self.known else None
        return link is not None and (link.is_vacant or (link.writer is not None and link.peer != id))

    def why_lost(self, id: str) -> str | None:
        if (peer := self.known.get(id)) is None:
            return "it is not known"
        if self.has_ended(id):
            return "its process has ended"
        if time.monotonic() - peer.heard > self._limits.heartbeat_timeout:
            return f"no heartbeat for {self._limits.heartbeat_timeout:g} s"
        return None

    def is_alive(self, id: str) -> bool:
        """Whether it was heard lately, whatever a link that is still dialling says."""
        peer = self.known.get(id)
        return peer is not None and time.monotonic() - peer.heard <= self._limits.heartbeat_timeout

    def is_in_touch(self, id: str) -> bool:
        """Stricter than `is_alive`: whether hardly a heartbeat of it is missing."""
        since = time.monotonic() - _MISSED_HEARTBEATS * self._limits.heartbeat_interval
        return id in self.known and self.known[id].heard > since

    def status(self, id: str) -> Status | None:
        """None if the peer is lost, or has not spoken yet."""
        return None if self.why_lost(id) else self.known[id].status

    def not_in_touch(self, view: View) -> list[Member]:
        """The members with which we, from outside the list, are not yet in touch both ways."""
        return [m for m in view.members if not ((status := self.status(m.id)) and status.welcomes_you)]

    def healthy(self) -> list[tuple[Member, Status]]:
        """Every peer that has spoken and is not lost."""
        statuses = ((Member(id, peer.address), self.status(id)) for id, peer in self.known.items())
        return [(member, status) for member, status in statuses if status]

    def joiners(self, transfer: str) -> list[tuple[Member, Status]]:
        """Those who ask for this transfer, by shard."""
        asking = [
            (peer, status)
            for peer, status in self.healthy()
            if status.request and status.request[1] == transfer
        ]
        return sorted(asking, key=lambda entry: entry[1].shard)

    def awaits_return(self, view: View, own_id: str) -> bool:
        """Whether some voters are still silent after an outage. Links come back one by one."""
        if time.monotonic() - self.out_of_touch_at > self._limits.heartbeat_timeout:
            return False
        others = (voter.id for voter in view.voters if voter.id != own_id)
        return any(not self.is_alive(id) and not self.has_ended(id) for id in others)

    def departures(self, view: View, own_id: str) -> dict[str, tuple[str, str]]:
        found = {}
        for voter in view.voters:
            if voter.id == own_id:
                continue
            status = self.known[voter.id].status
            if status and status.leaving is not None:
                found[voter.id] = ("left", status.leaving)
            elif reason := self.why_lost(voter.id):
                found[voter.id] = ("lost", reason)
        return found

    def absent_from(self, attempt: list[int], view: View, heard_after: float) -> list[Member]:
        """The members that have said, since `heard_after`, that they have not begun this attempt."""
        peers = ((member, self.known.get(member.id)) for member in view.members)
        return [
            member
            for member, peer in peers
            if peer and peer.status and peer.heard > heard_after and (peer.status.attempt or []) < attempt
        ]

    def prevailing_topic(self, own: Status, view: View, own_id: str) -> str:
        """The topic of our round according to most members, or with a tie the oldest. Ours until certain."""
        statuses = [own if member.id == own_id else self.known[member.id].status for member in view.members]
        current = (own.attempt or [])[:2]
        topics = [status.topic for status in statuses if status and (status.attempt or [])[:2] == current]
        [(topic, count)] = Counter(topics).most_common(1)
        return topic if 2 * count > len(statuses) or len(topics) == len(statuses) else own.topic
