"""A member's side of a join. It goes on training, no faster than lets the joiner catch up."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from thinwire.comm.serialization import Payload
from thinwire.elastic.join.messages import Replicated
from thinwire.elastic.join.transfer import Donation, Offer
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member, View
from thinwire.elastic.rounds import POLL_SECONDS, Rounds, Session

logger = logging.getLogger(__name__)

# What steps may add to the state's bytes. The more replicas there are, the more their waiting costs.
_SHARE_FOR_A_REPLICA, _LARGEST_SHARE = 1 / 8, 1 / 2
_NOTABLE_SECONDS = 1.0


@contextlib.contextmanager
def _refusing_on_error(*donations: Donation) -> Iterator[None]:
    """The run matters more than a joiner, whatever goes wrong in copying the user's state."""
    try:
        yield
    except Exception as error:
        for donation in donations:
            donation.refuse(f"the run's state cannot be sent: {error}")


class Donor:
    """Serves the joiners that have asked this member."""

    def __init__(self, membership: Membership, rounds: Rounds) -> None:
        self._membership, self._rounds = membership, rounds
        self._donations: dict[str, Donation] = {}  # by joiner. One that is over stays until it asks anew
        self.agreed = [-1, 0]
        self._told_of: str | None = None

    @property
    def readiness(self) -> list[int]:
        """The epoch, and a number for the transfer whose joiner is close, or 0."""
        close = [int(donation.name, 16) for donation in self._active() if donation.is_close]
        return [
            self._membership.status.attempt[0] if self._membership.status.attempt else -1,
            min(close, default=0),
        ]

    def serve(self, session: Session, state: Replicated, *, is_waiting: bool) -> bool:
        """Runs inside a step, before its ballots. Returns whether a joiner is on its way."""
        membership, shards = self._membership, session.view.shards
        with membership.changed:
            asking = [(joiner, s.request) for joiner, s in membership.peers.offering() if s.request]
            requests = [
                (joiner, name)
                for joiner, (donor, name) in asking
                if donor == membership.id and len(membership.peers.joiners(name)) == shards
            ]
        for joiner, name in requests:
            known = self._donations.get(joiner.id)
            is_served = known is not None and known.name == name and not known.connection.was_never_begun
            if session.view.rank_of(joiner.id) is None and not is_served:
                self._begin(joiner, name, state, len(session.view.replicas))
        for donation in self._active():
            if donation.needs_offer:
                self._offer_copy(donation, state)
            self._slow_down_for(donation, session)
        if session is not self._rounds.session:
            return bool(asking)
        chosen = self._choose(session.view, is_waiting=is_waiting)
        if ready := next((d for d in self._active() if int(d.name, 16) == chosen), None):
            self._admit(ready, session, state)
        return bool(asking)

    def journal(self, record: Callable[[], Any]) -> None:
        if not (active := self._active()):
            return
        with _refusing_on_error(*active):
            step = Payload.of(record())
            for donation in active:
                donation.add_step(step)

    def cancel(self) -> None:
        for donation in self._active():
            donation.cancel()

    def review(self) -> None:
        """Ends the transfers that have lost their purpose. Runs on the control thread, under the lock."""
        membership = self._membership
        for id, donation in list(self._donations.items()):
            status = membership.peers.status(id)
            is_wanted = status is not None and status.request == [membership.id, donation.name]
            is_wanted &= len(membership.peers.joiners(donation.name)) == membership.shards
            if not is_wanted:
                del self._donations[id]
            if not is_wanted or self._rounds.session is None:
                donation.cancel()

    def _active(self) -> list[Donation]:
        with self._membership.changed:
            view, donations = self._membership.view, self._donations.values()
            return [d for d in donations if not d.is_over and view and view.rank_of(d.joiner.id) is None]

    def _choose(self, view: View, *, is_waiting: bool) -> int:
        """The number of the transfer to admit now, or 0. The shards of a replica must choose alike.

        So they go by `agreed`, the readiness that they all reported at the last step. While they wait for
        `min_workers` there are no steps, and they follow the first shard.
        """
        membership = self._membership
        if view.shards > 1 and not is_waiting:
            return self.agreed[1] if self.agreed[0] == view.epoch else 0
        if membership.status.shard == 0:
            return self.readiness[1]
        with membership.changed:
            for donation in self._active():
                if any(s.level_at == view.epoch for _, s in membership.peers.joiners(donation.name)):
                    return int(donation.name, 16)
        return 0

    def _begin(self, joiner: Member, name: str, state: Replicated, replicas: int) -> None:
        share = min(replicas * _SHARE_FOR_A_REPLICA, _LARGEST_SHARE)
        donation = Donation(self._membership, name, joiner, share)
        self._offer_copy(donation, state)
        with self._membership.changed:
            if earlier := self._donations.get(joiner.id):
                earlier.cancel()
            self._donations[joiner.id] = donation
        self._rounds.spawn(donation.run)

    def _offer_copy(self, donation: Donation, state: Replicated) -> None:
        with _refusing_on_error(donation):
            state.begin_transfer()
            changing, frozen = state.tensors()
            copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in changing.items()}
            rest = Payload.of([state.rest(with_own_state=True), None])
            donation.offer(Offer(state.facts(), {**copies, **frozen}, rest, live=frozen.keys()))

    def _slow_down_for(self, donation: Donation, session: Session) -> None:
        """The others wait for our ballots, and so all slow down."""
        began = time.monotonic()

        def may_step() -> bool:
            if time.monotonic() - began > _NOTABLE_SECONDS and self._told_of != donation.name:
                self._told_of = donation.name
                logger.warning("steps slow down until the worker at %s has joined", donation.joiner.address)
            return not donation.holds_steps_back

        self._wait_for(may_step, donation, session)

    def _wait_for(self, condition: Callable[[], bool], donation: Donation, session: Session) -> None:
        """Also ends with the transfer, with the epoch, or when the joiner has got no further for too long."""
        membership, began = self._membership, time.monotonic()
        with membership.changed:
            while not (condition() or donation.is_over or session is not self._rounds.session):
                if time.monotonic() - max(began, donation.progressed_at) > membership.limits.joiner_timeout:
                    logger.warning("gave up on the worker at %s, which is stuck", donation.joiner.address)
                    donation.cancel()
                membership.changed.wait(POLL_SECONDS)
        self._rounds.seconds_waited += time.monotonic() - began

    def _admit(self, donation: Donation, session: Session, state: Replicated) -> None:
        """No round can complete without our ballots, so the joiner's first round is this very step."""
        membership = self._membership
        with _refusing_on_error(donation):
            rest = Payload.of([state.rest(with_own_state=False), self._rounds.ledger.to_tree()])
            # Frozen ones too: an average of the weights changes all the same.
            changing, frozen = state.tensors()
            donation.offer(Offer(state.facts(), {**changing, **frozen}, rest, session.view.epoch))

        def level_joiners() -> list[Member]:
            joiners = membership.peers.joiners(donation.name)
            level = [joiner for joiner, status in joiners if status.level_at == session.view.epoch]
            return level if len(level) == membership.shards else []

        with membership.changed:
            self._wait_for(lambda: bool(level_joiners()), donation, session)
            began = time.monotonic()
            if session is self._rounds.session:
                # Without joiners, a new epoch still tells those who are level that they are not in.
                membership.wishes.joiners, membership.wishes.broken_since = level_joiners(), time.monotonic()
                membership.announce()
                # Once proposed, that list may be chosen at any time. The wait ends with the quorum's.
                membership.changed.wait_for(lambda: session is not self._rounds.session)
        self._rounds.seconds_waited += time.monotonic() - began
