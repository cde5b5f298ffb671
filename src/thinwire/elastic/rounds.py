"""Rounds: exchanges that every surviving member completes exactly once, with the same result.

A round cannot complete anywhere until every member has begun it, so members are at most one round apart.
When the member list changes, each member recovers in four stages:

1. `_follow_view` aborts the old epoch's connections, so that no late result counts.
2. `_recover` begins on a thread of its own.
3. `_catch_up` compares how far they got. If any completed the round in progress, it hands over the result.
4. `run`, which has waited, returns that result, or else tries the round again.

There are two sequences of rounds, which never wait for each other: those of the training thread, and those
that an optimizer runs in the background.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from thinwire._utils.hashing import hash_json
from thinwire.comm.groups import Group, SoloGroup
from thinwire.comm.serialization import Payload
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member
from thinwire.elastic.session import Session
from thinwire.elastic.settings import POLL_SECONDS
from thinwire.errors import ExchangeError, InputError, MismatchError, ThinwireError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_TO_SAY_WHY = 5.0  # that it waits for members
_FREE_ATTEMPTS = 3  # failed ones, before `timeout` begins to count


class DroppedError(Exception):
    """The others have gone on without this worker."""


@dataclass(frozen=True)
class Ledger:
    """How far a member has got."""

    rounds: int = 0
    history: int = 0  # a hash of all results so far
    result: Payload = field(default_factory=lambda: Payload.of(None))  # of the last round
    members: tuple[Member, ...] = ()  # who took part in it
    epoch: int = -1  # of that list

    def after(self, result: Payload, members: tuple[Member, ...], epoch: int) -> "Ledger":
        return Ledger(self.rounds + 1, hash_json([self.history, result.fingerprint]), result, members, epoch)

    def to_tree(self) -> list[Any]:
        return [self.rounds, self.history, self.result.open(), list(map(vars, self.members)), self.epoch]

    @classmethod
    def from_tree(cls, tree: list[Any]) -> "Ledger":
        rounds, history, result, members, epoch = tree
        members = tuple(Member(**member) for member in members)
        return cls(rounds, history, Payload.of(result, copy=False), members, epoch)


Attempt = Callable[[Group, Group], Any]
"""Takes the group of all members, and that of those who hold our shard. Without shards they are one."""


def run_action(run: Callable[[str, Attempt], Any], topic: str, action: Callable[[Group, Group], T]) -> T:
    """Has `run` make a round of an `action` whose result is each member's own, and cannot be handed over."""
    ending: list[Any] = []

    def attempt(everyone: Group, holders: Group) -> list[str | None]:
        everyone.share(topic, None)
        try:
            ending[:] = [action(everyone, holders), None]
        except ExchangeError:
            raise
        except (ThinwireError, InputError) as error:  # raised on all, so the members are still in step
            ending[:] = [None, error]
        # Whoever gets past this knows that all have their result.
        return everyone.share(topic, ending[1] and str(ending[1]))

    try:
        problems = run(topic, attempt)
    except DroppedError:
        return action(SoloGroup(), SoloGroup())
    if any(problems):
        raise ending[1] or MismatchError(f"on another shard: {next(filter(None, problems))}")
    return ending[0]  # type: ignore[no-any-return]


class RoundRunner:
    """Runs one sequence of this member's rounds. The membership's lock guards `ledger` and `session`."""

    def __init__(self, membership: Membership, *, in_background: bool = False) -> None:
        self._membership, self._changed, self._now = membership, membership.changed, membership.now
        self._in_background = in_background
        self.ledger = Ledger()
        self.session: Session | None = None  # None while we are not a member
        self.bytes_sent, self.seconds_waited = 0, 0.0
        self._last_problem = ""
        with self._changed:
            membership.followers.append(self._follow_view)
            self._follow_view()

    def run(
        self,
        topic: str,
        attempt: Attempt,
        *,
        min_replicas: int = 1,
        serve_joiners: Callable[[Session, bool], bool] = lambda *_: False,
    ) -> Any:
        """Returns what `attempt` returned, here or on another member.

        Args:
            attempt: gives the same result on all members, and only once all have begun it. It must be
                safe to repeat.
            min_replicas: waits for this many replicas.
            serve_joiners: runs before each attempt, and while waiting for members. It is told whether there
                are enough, and returns whether a worker is on its way.
        """
        membership, number = self._membership, self.ledger.rounds
        members, failures, troubled_since, has_said_why = None, 0, None, False
        while True:
            with self._changed:
                if self.ledger.rounds > number:
                    break
                if membership.failure is not None:
                    raise membership.failure
                if (session := self.session) is None:
                    raise DroppedError
                if session.view.members != members:
                    members, failures, troubled_since = session.view.members, 0, None
                group, is_enough = session.group, len(session.view.replicas) >= min_replicas
                if group is not None and is_enough and not self._in_background:
                    membership.status.attempt = [session.view.epoch, number, 0]
                    membership.status.topic = topic
            if group is not None and serve_joiners(session, is_enough):
                troubled_since = None
            if group is not None and is_enough and session is self.session:
                self._attempt(session, group, attempt)
                # A flight may wait for as long as the members evaluate, if one has yet to launch it.
                failures += not self._in_background or membership.status.waits_to_land
                if failures < _FREE_ATTEMPTS:  # its time may have gone into waiting for a slow member
                    troubled_since = None
                continue
            troubled_since = troubled_since or self._now()
            waited, present = self._now() - troubled_since, len(session.view.replicas)
            if waited > membership.limits.timeout:
                self._give_up(present, min_replicas)
            if not (is_enough or has_said_why) and waited > _SECONDS_TO_SAY_WHY:
                has_said_why = True
                text = "training waits for up to %g s: it has %d of the min_workers=%d"
                logger.warning(text, membership.limits.timeout, present, min_replicas)
            self._pause(session, group)
        return self.ledger.result.open()

    def record(self, ledger: Ledger) -> None:
        self.ledger, status = ledger, self._membership.status
        if self._in_background:
            status.landed = ledger.rounds
        else:
            status.rounds = ledger.rounds

    def step_out(self, reason: str) -> None:
        """Returns once this worker is out of the member list."""
        with self._changed:
            self._membership.proposer.leave_reason = reason if self.session else None
            self._membership.announce()
            self._membership.runtime.wait_for(lambda: self.session is None)

    def _attempt(self, session: Session, group: Group, attempt: Attempt) -> None:
        self._note_waiting(self._now(), session)
        try:
            result = Payload.of(attempt(group, session.holders))
            ledger = self.ledger.after(result, session.view.members, session.view.epoch)
            with self._changed:
                if session is self.session:
                    self.record(ledger)
        except ExchangeError as error:
            self._note_broken(session, error)
        except MismatchError as error:  # in the topics. The heartbeats show which side is to leave
            membership = self._membership
            membership.runtime.wait_for(lambda: session is not self.session, membership.limits.timeout)
            self._note_broken(session, error)
        finally:
            self._note_waiting(None, session)
            for used in (group, session.holders):  # what was sent ahead of the round counts too
                self.bytes_sent += used.bytes_sent
                self.seconds_waited += used.seconds_waited
                used.bytes_sent, used.seconds_waited = 0, 0.0

    def _note_waiting(self, since: float | None, session: Session) -> None:
        """Only a member that holds the training up is a straggler."""
        with self._changed:
            if not self._in_background:
                self._membership.proposer.waiting_since = since if session is self.session else None

    def _note_progress(self) -> None:
        """Within a round of several parts, such as a save, a straggler is one that is at an earlier part."""
        with self._changed:
            status, proposer = self._membership.status, self._membership.proposer
            if status.attempt is not None and proposer.waiting_since is not None and not self._in_background:
                status.attempt = [*status.attempt[:2], status.attempt[2] + 1]
                proposer.waiting_since = self._now()

    def _pause(self, session: Session, group: Group | None) -> None:
        began = self._now()
        with self._changed:
            if session is self.session and session.group is group:
                self._changed.wait(POLL_SECONDS)
        self.seconds_waited += self._now() - began

    def _give_up(self, members: int, min_replicas: int) -> None:
        membership, seconds = self._membership, self._membership.limits.timeout
        with self._changed:
            if self.session is not None and self.session.group is not None and members < min_replicas:
                raise ExchangeError(
                    f"{members} of the min_workers={min_replicas} are left, and none joined within "
                    f"{seconds:g} s. This worker's state is intact"
                )
            problem = membership.lack_of_quorum() or ExchangeError(
                f"the members hear each other, but could not exchange tensors for {seconds:g} s. "
                f"The last error: {self._last_problem}"
            )
        membership.stop(problem)

    def _note_broken(self, session: Session, error: ThinwireError) -> None:
        with self._changed:
            self._last_problem = first_line(error.__cause__ or error)
            if session is self.session:
                session.group, self._membership.proposer.broken_since = None, self._now()

    def _follow_view(self) -> None:
        """Runs under the lock that guards `ledger`, so no round of the old epoch can complete after it."""
        membership, view = self._membership, self._membership.view
        if self.session is not None:
            self.session.abort()
            self.session = None
        if view is None or view.rank_of(membership.id) is None or membership.is_stopped:
            return
        self.session = Session(membership, view, in_background=self._in_background)
        membership.runtime.spawn(partial(self._recover, self.session))

    def _recover(self, session: Session) -> None:
        """On a thread of its own, so that a member that is busy computing holds nobody up."""
        try:
            group = session.open(self._note_progress)
            ledger = self._catch_up(group)
            group.bytes_sent, group.seconds_waited = 0, 0.0  # no step waited for this thread
        except (ExchangeError, MismatchError) as error:
            self._note_broken(session, error)
            return
        with self._changed:
            if session is not self.session:
                return
            if ledger is None:
                self._membership.proposer.leave_reason = "its history differs from that of the others"
                self._membership.announce()
            else:
                self.record(ledger)
                session.group = group
            self._changed.notify_all()

    def _catch_up(self, group: Group) -> Ledger | None:
        """Returns the ledger of those who got furthest, or None if ours does not lead there."""
        ours = self.ledger
        reports = group.share("recovery", [ours.rounds, ours.history])
        source = max(range(group.size), key=lambda rank: reports[rank][0])
        if any(rounds < reports[source][0] for rounds, _ in reports):
            if group.rank == source:
                Payload.of(ours.to_tree(), copy=False).send(group)
            else:
                theirs = Ledger.from_tree(Payload.receive(group, source).open())
                if ours.rounds < theirs.rounds:
                    ours = ours.after(theirs.result, theirs.members, theirs.epoch)
        return ours if [ours.rounds, ours.history] == reports[source] else None
