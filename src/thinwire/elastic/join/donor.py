"""A member's side of a join. It goes on training, but slows down if the joiner could not catch up."""

import logging
from collections.abc import Callable
from typing import Any

from thinwire.comm.serialization import Payload
from thinwire.elastic.join.state import TrackedState
from thinwire.elastic.join.transfer import Transfer, refusing_on_error
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member, View
from thinwire.elastic.rounds import RoundRunner
from thinwire.elastic.session import Session
from thinwire.elastic.settings import POLL_SECONDS

logger = logging.getLogger(__name__)

# What steps may add to the state's bytes. The more replicas there are, the more their waiting costs.
_SHARE_FOR_A_REPLICA, _LARGEST_SHARE = 1 / 8, 1 / 2
_NOTABLE_SECONDS = 1.0


class Donor:
    """Serves the joiners that have asked this member."""

    def __init__(self, membership: Membership, runners: list[RoundRunner], state: TrackedState) -> None:
        """The first of `runners` is the training thread's."""
        self._membership, self._runners, self._rounds, self._state = membership, runners, runners[0], state
        self._transfers: dict[str, Transfer] = {}  # by joiner. One that is over stays until it asks anew
        self._agreed = [-1, 0]  # the `readiness` that all shards of this replica reported last
        self._told_of: str | None = None
        membership.reviewers.append(self._review)

    def serve(self, session: Session, has_min_workers: bool) -> bool:
        """Runs inside a step, before its ballots. Returns whether a joiner is on its way."""
        is_asked = self.feed(session)
        if session is self._rounds.session:
            chosen = self._choose(session.view, is_waiting=not has_min_workers)
            if ready := next((t for t in self._active() if t.number == chosen), None):
                self._admit(ready, session)
        return is_asked

    def feed(self, session: Session) -> bool:
        """`serve`, but it admits nobody."""
        membership, shards = self._membership, session.view.shards
        with membership.changed:
            asking = [(joiner, s.request) for joiner, s in membership.peers.healthy() if s.request]
            requests = [
                (joiner, name)
                for joiner, (donor, name) in asking
                if donor == membership.id and len(membership.peers.joiners(name)) == shards
            ]
        for joiner, name in requests:
            known = self._transfers.get(joiner.id)
            is_served = known is not None and known.name == name
            if session.view.rank_of(joiner.id) is None and not is_served:
                self._begin(joiner, name, len(session.view.replicas))
        for transfer in self._active():
            if transfer.needs_offer:
                transfer.offer_copy(self._state)
            self._slow_down_for(transfer, session)
        return bool(asking)

    def journal(self, record: Any) -> None:
        """Passes a step that was applied on to the joiners."""
        if not (active := self._active()):
            return
        with refusing_on_error(*active):
            step = Payload.of(record, spool=active[0].spool_for_steps())
            for transfer in active:
                transfer.add_step(step)

    def restart_transfers(self) -> None:
        """For when later steps can no longer be replayed on the state that joiners were sent."""
        for transfer in self._active():
            transfer.cancel()

    def readiness(self) -> list[int]:
        """The epoch, and the number of a transfer whose joiner is close, or 0."""
        close = (transfer.number for transfer in self._active() if transfer.is_nearly_done)
        return [self._membership.status.epoch, min(close, default=0)]

    def note_readiness(self, rows: list[list[int]]) -> None:
        """Takes that of each shard of this replica, after each round. See `_choose`."""
        self._agreed = rows[0] if rows.count(rows[0]) == len(rows) else [-1, 0]

    def _review(self) -> None:
        """Ends the transfers that have lost their purpose. Runs on the wire's thread, under the lock."""
        membership = self._membership
        for id, transfer in list(self._transfers.items()):
            status = membership.peers.status(id)
            is_wanted = status is not None and status.request == [membership.id, transfer.name]
            is_wanted &= len(membership.peers.joiners(transfer.name)) == membership.shards
            if not is_wanted:
                del self._transfers[id]
            if not is_wanted or self._rounds.session is None:
                transfer.cancel()

    def _active(self) -> list[Transfer]:
        with self._membership.changed:
            view, transfers = self._membership.view, self._transfers.values()
            return [t for t in transfers if not t.is_over and view and view.rank_of(t.joiner.id) is None]

    def _choose(self, view: View, *, is_waiting: bool) -> int:
        """The number of the transfer to admit now, or 0. The shards of a replica must choose alike.

        So they go by the readiness that they all reported after the last round. While they wait for
        `min_workers` there are no steps, and they follow the first shard.
        """
        membership = self._membership
        if view.shards > 1 and not is_waiting:
            return self._agreed[1] if self._agreed[0] == view.epoch else 0
        if membership.status.shard == 0:
            return self.readiness()[1]
        with membership.changed:
            for transfer in self._active():
                if any(s.caught_up_in == view.epoch for _, s in membership.peers.joiners(transfer.name)):
                    return transfer.number
        return 0

    def _begin(self, joiner: Member, name: str, replicas: int) -> None:
        share = min(replicas * _SHARE_FOR_A_REPLICA, _LARGEST_SHARE)
        transfer = Transfer(self._membership, name, joiner, share)
        transfer.offer_copy(self._state)
        with self._membership.changed:
            if earlier := self._transfers.get(joiner.id):
                earlier.cancel()
            self._transfers[joiner.id] = transfer
        self._membership.runtime.spawn(transfer.run)

    def _slow_down_for(self, transfer: Transfer, session: Session) -> None:
        """The others wait for our ballots, and so all slow down."""
        began = self._membership.now()

        def may_step() -> bool:
            if self._membership.now() - began > _NOTABLE_SECONDS and self._told_of != transfer.name:
                self._told_of = transfer.name
                logger.warning("steps slow down until the worker at %s has joined", transfer.joiner.address)
            return not transfer.holds_steps_back

        self._wait_for(may_step, transfer, session)

    def _wait_for(self, condition: Callable[[], bool], transfer: Transfer, session: Session) -> None:
        """Also ends with the transfer, with the epoch, or when the joiner has got no further for too long."""
        membership, began = self._membership, self._membership.now()
        with membership.changed:
            while not (condition() or transfer.is_over or session is not self._rounds.session):
                if (
                    self._membership.now() - max(began, transfer.progressed_at)
                    > membership.limits.joiner_timeout
                ):
                    logger.warning("gave up on the worker at %s, which is stuck", transfer.joiner.address)
                    transfer.cancel()
                membership.changed.wait(POLL_SECONDS)
        self._rounds.seconds_waited += self._membership.now() - began

    def _admit(self, transfer: Transfer, session: Session) -> None:
        """No round can complete without our ballots, so the joiner's first round is this very step."""
        membership = self._membership
        transfer.offer_last(self._state, [runner.ledger for runner in self._runners], session.view.epoch)

        def caught_up() -> list[Member]:
            joiners = membership.peers.joiners(transfer.name)
            ready = [joiner for joiner, status in joiners if status.caught_up_in == session.view.epoch]
            return ready if len(ready) == membership.shards else []

        with membership.changed:
            self._wait_for(lambda: bool(caught_up()), transfer, session)
            began = self._membership.now()
            if session is self._rounds.session:
                # There is a new epoch even if nobody is admitted, so that waiting joiners learn of that.
                membership.proposer.joiners, membership.proposer.broken_since = (
                    caught_up(),
                    self._membership.now(),
                )
                membership.announce()
                # Once proposed, that list may be chosen at any time. The wait ends with the quorum's.
                membership.runtime.wait_for(lambda: session is not self._rounds.session)
        self._rounds.seconds_waited += self._membership.now() - began
