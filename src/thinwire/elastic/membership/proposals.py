"""Builds this process's proposal for the next member list. Paxos then chooses one of the proposals."""

import time
import uuid

from thinwire.elastic.membership.heartbeats import FailureDetector, Status
from thinwire.elastic.membership.view import Member, View
from thinwire.elastic.settings import Limits
from thinwire.errors import ExchangeError, MismatchError, ThinwireError

# A dead peer breaks the tensors' connection a moment before the control channel can name it.
_BROKEN_GRACE_SECONDS = 0.25
_UNREACHABLE = "it could not connect to all members"


class Proposer:
    """The training thread sets the attributes, and the control thread reads them.

    Attributes:
        waiting_since: when this worker began the attempt that it is in.
        broken_since: when this epoch's connection failed.
        joiners: the workers of a replica that has caught up, and is to be in the next list.
        leave_reason: why this process wants to leave.
        failure: set with `leave_reason` when the reason is an error of this worker.
    """

    def __init__(self, id: str, status: Status, peers: FailureDetector, limits: Limits) -> None:
        self._id, self._status, self._peers, self._limits = id, status, peers, limits
        self.waiting_since: float | None = None
        self.broken_since: float | None = None
        self.joiners: list[Member] = []
        self.leave_reason: str | None = None
        self.failure: ThinwireError | None = None
        self.needs_news = False  # heartbeats are too slow for what we are waiting to hear
        # Since the last round that completed:
        self._rounds_at_last_epoch, self._was_broken = 0, False
        self._newcomers: set[str] = set()

    def begin_epoch(self, view: View) -> None:
        if self._rounds_at_last_epoch != self._status.rounds:
            self._rounds_at_last_epoch, self._newcomers, self._was_broken = self._status.rounds, set(), False
        elif self.broken_since and not view.events and not self._peers.had_outage:
            self._was_broken = True
        self._newcomers |= {event.member.id for event in view.events if event.kind == "joined"}
        self.waiting_since = self.broken_since = None
        self.joiners, self.needs_news = [], False
        if not view.has_voter(self._id):
            self.leave_reason = self._status.leaving = None
        if any(event.member.id == self._id and event.reason == _UNREACHABLE for event in view.events):
            self.failure = ThinwireError(f"this worker cannot join: {_UNREACHABLE}. Are all TCP ports open?")

    def first_view(self, own_address: str, shards: int) -> View | None:
        """On the first worker: the first list, once everyone is there."""
        if self._status.founder is None or self._status.founder[0] != 0:
            return None
        world_size = self._status.founder[1]
        found = {0: Member(self._id, own_address, 0)}
        for member, status in self._peers.healthy():
            if status.founder and status.founder[1] == world_size:
                found.setdefault(status.founder[0], Member(member.id, member.address, status.founder[0]))
        if len(found) < world_size:
            return None
        return View(
            run=uuid.uuid4().hex[:12],
            epoch=0,
            members=tuple(found[rank] for rank in range(world_size)),
            numbered=world_size,
            origin=own_address,
            limits=self._limits.common,
            shards=shards,
            founders=world_size,
            began=time.time(),
        )

    def next_view(self, view: View) -> View | None:
        self.needs_news = False
        if self._peers.awaits_return(view, self._id):
            return None
        departures = self._peers.departures(view, self._id)
        if self.waiting_since is not None and self.leave_reason is None:
            self._check_topic(view)
            since = max(self.waiting_since, self._peers.out_of_touch_at)
            departures = {**self._stragglers(view, since), **departures}
        if self.leave_reason is not None and self._may_leave(view):
            self._status.leaving = self.leave_reason
            departures[self._id] = ("left", self.leave_reason)
        witnesses = [
            member
            for member, status in self._peers.healthy()
            if status.offers_to_witness and not view.has_voter(member.id)
        ]
        is_broken = self.broken_since and time.monotonic() - self.broken_since > _BROKEN_GRACE_SECONDS
        # Twice, and it worked before they came.
        if is_broken and self._was_broken and not departures and not self._peers.had_outage:
            suspects = [member.id for member in view.members if member.id in self._newcomers]
            departures = dict.fromkeys(suspects, ("lost", _UNREACHABLE))
        # After an outage TCP would wait about as long again to resend on the old connections.
        if not (departures or witnesses or self.joiners or is_broken or self._peers.had_outage):
            return None
        return view.successor(departures, self.joiners, witnesses)

    def _may_leave(self, view: View) -> bool:
        """Not before the others have our last result. They would vote that step again, and end elsewhere."""
        statuses = (self._peers.status(member.id) for member in view.members)
        self.needs_news = any(status and status.rounds < self._status.rounds for status in statuses)
        return not self.needs_news

    def _check_topic(self, view: View) -> None:
        topic = self._peers.prevailing_topic(self._status, view, self._id)
        if topic != self._status.topic:
            self.leave_reason = f"it was in {self._status.topic} while the others were in {topic}"
            self.failure = MismatchError(
                f"this worker is in {self._status.topic} while the others are in {topic}, so it has left "
                "the run. Every worker must make the same calls in the same order: has one run out of "
                "batches, or is a call inside `if rank == 0`?"
            )

    def _stragglers(self, view: View, since: float) -> dict[str, tuple[str, str]]:
        seconds = self._limits.straggler_timeout
        overdue = time.monotonic() - since - seconds
        if overdue < 0 or self._status.attempt is None:
            return {}
        self.needs_news = overdue < self._limits.heartbeat_interval
        absent = self._peers.absent_from(self._status.attempt, view, heard_after=since + seconds)
        # Before everyone has answered, a slow majority would pass for a few stragglers.
        unheard = self._peers.absent_from(self._status.attempt, view, heard_after=0.0)
        if not absent or len(absent) < len(unheard):
            return {}
        remaining = sum(not set(replica) & set(absent) for replica in view.replicas)
        if remaining >= max(len(view.replicas) - remaining, self._limits.min_workers):
            return {member.id: ("lost", f"it kept the others waiting for {seconds:g} s") for member in absent}
        if overdue > self._limits.timeout:
            self.leave_reason = "it gave up waiting for the others"
            self.failure = ExchangeError(
                f"{', '.join(map(str, absent))} did not come to {self._status.topic} within "
                f"{seconds + self._limits.timeout:g} s, and too few would remain without them"
            )
        return {}
