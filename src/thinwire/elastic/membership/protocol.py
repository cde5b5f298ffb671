"""One process's part in keeping the member list. It runs on the control thread, beside the training."""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from thinwire.comm.transport.addresses import Endpoint, is_loopback
from thinwire.comm.transport.control import REDIAL_SECONDS, ControlChannel
from thinwire.elastic.membership.heartbeats import FailureDetector, Peer, Status
from thinwire.elastic.membership.last_run import LastRun
from thinwire.elastic.membership.mailbox import Mailbox
from thinwire.elastic.membership.paxos import Message, Paxos
from thinwire.elastic.membership.proposals import Proposer
from thinwire.elastic.membership.view import Event, Member, View
from thinwire.elastic.settings import Limits
from thinwire.errors import ExchangeError, ThinwireError

logger = logging.getLogger(__name__)

_TURN_SECONDS = 0.05  # between one member's chance to propose and the next one's
_RETRY_SECONDS = 0.2
_LISTEN_SECONDS = 2 * REDIAL_SECONDS  # for the survivors of a run that began here, before beginning another
_jitter = random.SystemRandom()  # the global generator belongs to the training


class Membership:
    """Heartbeats, and the agreement on each next list. Hold `changed` to read or write anything in it.

    Attributes:
        view: the newest list that we know of. We may not be in it.
        failure: why this process has stopped taking part, or is about to.
        on_change: called, with `changed` held, after a new view and at the end.
        reviewers: called likewise after each message, several times a second, and at the end.
        shards: the workers to a replica. A witness has None.
        other_shards: the processes with the other shards of this replica.
        last_run: only on rank 0, and only where others can be cut off from it.
    """

    def __init__(
        self, endpoint: Endpoint, limits: Limits, founder: list[int] | None = None, shards: int | None = 1
    ) -> None:
        self.endpoint, self.limits, self.changed = endpoint, limits, threading.Condition()
        self.channel = ControlChannel(endpoint, self)
        self.id, self.address = self.channel.id, self.channel.address
        self.peers, self.status = FailureDetector(limits, self.channel.links), Status(founder=founder)
        self.proposer = Proposer(self.id, self.status, self.peers, limits)
        self.shards = shards
        self.other_shards: list[Member] = []
        self.view: View | None = None
        self.last_run: LastRun | None = None
        if founder and founder[0] == 0 and not is_loopback(endpoint.host):
            self.last_run = LastRun(self.address, endpoint.secret)
        self.failure: ThinwireError | None = None
        self.is_stopped = False
        self.on_change: Callable[[], None] = lambda: None
        self.reviewers: list[Callable[[], None]] = []
        self._events: deque[Event] = deque(maxlen=1024)
        self.mailbox = Mailbox(self.channel, self.changed)
        self._paxos: Paxos | None = None
        self._next_heartbeat = self._next_proposal = 0.0
        self._proposals = 0
        self._other_run: str | None = None
        self._strays: dict[str, float] = {}  # addresses in a later run that began here, and when each spoke
        self._may_begin_at = time.monotonic() + _LISTEN_SECONDS * (1 if is_loopback(endpoint.host) else 4)
        self._undecided_since: float | None = None

    @property
    def heartbeat_timeout(self) -> float:
        return self.limits.heartbeat_timeout

    @property
    def is_voter(self) -> bool:
        return self.view is not None and self.view.has_voter(self.id) and not self.is_stopped

    @property
    def survivors(self) -> list[Member]:
        """Those who may be training on in a run that began here, and have not answered yet."""
        is_due = self.last_run is not None and time.monotonic() >= self._may_begin_at
        return self.last_run.survivors(self.channel.links) if self.last_run and is_due else []

    def lack_of_quorum(self) -> ExchangeError | None:
        """The error to stop with, if too few voters can be reached to choose a new list."""
        if (view := self.view) is None:
            return None
        lost = [voter for voter in view.voters if voter.id != self.id and self.peers.why_lost(voter.id)]
        if view.is_quorum([voter.id for voter in view.voters if voter not in lost]):
            return None
        return ExchangeError(
            f"no quorum for {self.limits.timeout:g} s: {len(lost)} of {len(view.voters)} cannot be reached, "
            f"and may be training on without this worker: {', '.join(map(str, lost))}. Its state is intact"
        )

    def announce(self) -> None:
        """Acts on a change of `status` or `proposer` now. For any thread, and safe in a signal handler."""

        def act() -> None:
            self._next_heartbeat = 0.0
            self.on_tick()

        self.channel.call(act)

    def take_events(self) -> list[Event]:
        with self.changed:
            return [self._events.popleft() for _ in range(len(self._events))]

    def stop(self, failure: ThinwireError) -> None:
        """Falls silent at once, as a crash would."""
        with self.changed:
            was_stopped, self.is_stopped, self.failure = self.is_stopped, True, self.failure or failure
            if not was_stopped:
                self.on_change()
                self._call_reviewers()
            self.changed.notify_all()
        self.channel.close()

    # The rest runs on the control thread.

    def on_message(self, id: str, address: str, message: dict[str, Any]) -> None:
        with self.changed:
            if self.is_stopped:
                return
            if "status" in message:
                self._hear(id, address, message)
            elif "key" in message:
                self.mailbox.receive(message)
            elif self.view and [self.view.run, self.view.epoch] == message["instance"]:
                self._vote(id, message)
            self._review()
            self.changed.notify_all()

    def on_link(self, address: str) -> None:
        with self.changed:
            self._send_status(address)
            self._review()
            self.changed.notify_all()

    def on_tick(self) -> None:
        with self.changed:
            now = time.monotonic()
            self.peers.tick(self.view, self.id)
            self._review()
            if now >= self._next_heartbeat or self.proposer.needs_news:
                self._next_heartbeat = now + self.limits.heartbeat_interval
                self._keep_links()
                for address, link in self.channel.links.items():
                    if not self.peers.is_alive(link.peer or ""):
                        self.channel.redial(address)
                    self._send_status(address, wants_reply=self.proposer.needs_news)
                self.mailbox.discard(before=now - self.limits.timeout)

    def _keep_links(self) -> None:
        # The origin stays, so that a first worker that restarts there hears of the run.
        addresses = {*self.endpoint.contacts, *(peer.address for peer in self.peers.known.values())}
        addresses |= {shard.address for shard in self.other_shards}
        since = time.monotonic() - self.limits.heartbeat_timeout
        addresses |= {address for address, heard in self._strays.items() if heard > since}
        addresses |= self.last_run.addresses if self.last_run else set()
        self.channel.keep_links(addresses | {self.view.origin} if self.view else addresses)

    def _send_status(self, address: str, *, wants_reply: bool = False) -> None:
        if (link := self.channel.links.get(address)) is None:
            return
        id = link.peer or ""
        is_welcome = self.view is not None and not self.view.has_voter(id) and self.peers.is_alive(id)
        has_quorum = self.view is not None and self.lack_of_quorum() is None
        fields = asdict(replace(self.status, welcomes_you=is_welcome, has_quorum=has_quorum))
        message: dict[str, Any] = {"status": {name: v for name, v in fields.items() if v is not None}}
        theirs = peer.status if (peer := self.peers.known.get(id)) else None
        if self.view and (not theirs or theirs.run != self.view.run or theirs.epoch < self.view.epoch):
            message["view"] = self.view.to_json()
        if wants_reply:
            message["reply"] = True
        self.channel.send(address, message, may_wait=False)

    def _hear(self, id: str, address: str, message: dict[str, Any]) -> None:
        status, is_new = Status(**message["status"]), id not in self.peers.known
        if self.view and status.run not in (None, self.view.run):
            if "view" in message:
                self._hear_other_run(address, View.from_json(message["view"]), status.has_quorum)
            return
        self.peers.known[id] = Peer(address, time.monotonic(), status)
        if is_new:
            self._keep_links()
        if "view" in message and message["view"]["epoch"] > self.status.epoch:
            view = View.from_json(message["view"])
            if self.view or view.members:  # a run that has ended must not capture the next one
                self._install(view)
        elif "reply" in message or (is_new and self.view):
            self._send_status(address)

    def _hear_other_run(self, address: str, theirs: View, has_quorum: bool) -> None:
        """Of two runs that began at one address, the members of the later one go over to the earlier."""
        assert self.view is not None
        if theirs.repeats(self.view):
            self._strays[address] = time.monotonic()
        elif self.view.repeats(theirs) and has_quorum and theirs.members:  # a witness may outlast its run
            logger.warning(
                "the run that began earlier at %s has gone on out of reach. This worker drops the steps "
                "that it took apart from that run, and joins it",
                theirs.origin,
            )
            self._install(theirs)
        elif theirs.origin != self.view.origin and self._other_run != theirs.run:
            self._other_run = theirs.run
            logger.warning("the worker at %s is in another run: the two train separately", address)

    def _install(self, view: View) -> None:
        was_voter, self.view = self.is_voter and self.status.run == view.run, view
        self.limits.adopt(dict(view.limits))
        self.status.run, self.status.epoch, self.status.founder = view.run, view.epoch, None
        self._paxos = Paxos(self.id, view.is_quorum) if self.is_voter else None
        self._undecided_since, self._proposals, self._next_proposal = None, 0, 0.0
        self.proposer.begin_epoch(view)
        self.failure = self.failure or self.proposer.failure
        self.peers.begin_epoch(view, self.id)
        if was_voter or self.is_voter:
            self._events.extend(view.events)
            for event in view.events:  # a run that ends well is no news
                is_news = event.kind != "left" or event.reason
                logger.log(logging.WARNING if is_news else logging.INFO, "%s", event)
        if self.last_run is not None:
            self.last_run.record(view, self.id)
        self._keep_links()
        for address in self.channel.links:
            self._send_status(address)
        self.on_change()
        self.changed.notify_all()

    def _review(self) -> None:
        if not self.is_stopped:
            self._call_reviewers()
        if self.is_stopped:
            return
        if self.view is None:
            self._begin_run()
            return
        if self._paxos is None:
            return
        must_wait = self.lack_of_quorum() is not None or self.peers.awaits_return(self.view, self.id)
        wanted, now = self._wanted_view(), time.monotonic()
        if wanted is None and self._paxos.accepted is None and not must_wait:
            self._undecided_since = None
            return
        if must_wait:
            self._proposals, self._next_proposal = 0, 0.0
        if must_wait or self._undecided_since is None:
            # Oldest first, so that proposers seldom collide. Paxos is safe when they do.
            voters = [voter.id for voter in self.view.voters]
            turn = sum(not self.peers.why_lost(id) for id in voters[: voters.index(self.id)])
            self._next_proposal = max(self._next_proposal, now + turn * _TURN_SECONDS)
        self._undecided_since = self._undecided_since or now
        if now - self._undecided_since > self.limits.timeout:
            self.stop(self.lack_of_quorum() or ExchangeError("the members could not agree on a new list"))
        elif now >= self._next_proposal and not must_wait:
            self._proposals += 1
            self._back_off()
            self._tell_voters(self._paxos.propose(lambda: (view := self._wanted_view()) and view.to_json()))

    def _call_reviewers(self) -> None:
        for review in self.reviewers:
            review()

    def _begin_run(self) -> None:
        if time.monotonic() < self._may_begin_at or self.survivors:
            return
        if view := self.proposer.first_view(self.address, self.shards or 1):
            self._install(view)

    def _wanted_view(self) -> View | None:
        assert self.view is not None
        wanted = self.proposer.next_view(self.view)
        self.failure = self.failure or self.proposer.failure
        return wanted

    def _back_off(self) -> None:
        """Doubles until a ballot has time for its two round trips, however long the link."""
        pause = min(_RETRY_SECONDS * 2 ** min(self._proposals, 8), 2 * self.limits.heartbeat_timeout)
        self._next_proposal = time.monotonic() + pause * _jitter.uniform(0.5, 1)

    def _tell_voters(self, message: Message, only: str | None = None) -> None:
        assert self.view is not None
        message = {**message, "instance": [self.view.run, self.view.epoch]}
        for voter in self.view.voters:
            if only in (None, voter.id) and voter.id != self.id:
                self.channel.send(voter.address, message)
        if only in (None, self.id):
            self._vote(self.id, message)

    def _vote(self, sender: str, message: Message) -> None:
        if (paxos := self._paxos) is None:
            return
        reply, to_all = paxos.receive(sender, message)
        if sender != self.id and reply and reply["phase"] != "outbid":
            self._back_off()  # let the other finish
        if reply or to_all:
            self._tell_voters(reply or to_all or {}, only=sender if reply else None)
        if paxos.chosen is not None and paxos is self._paxos:
            self._install(View.from_json(paxos.chosen))
