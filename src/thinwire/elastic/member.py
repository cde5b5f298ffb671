"""One member's part in a run: its rounds and joins. An optimizer's transaction goes through it."""

import atexit
import contextlib
import functools
import logging
import operator
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from thinwire.comm.groups import Group, SoloGroup
from thinwire.comm.site import Site
from thinwire.elastic import preemption
from thinwire.elastic.join.donor import Donor
from thinwire.elastic.join.joiner import Joiner
from thinwire.elastic.join.state import Joinable, TrackedState
from thinwire.elastic.membership.lifecycle import find_run, leave_run
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Event, Member
from thinwire.elastic.report import Reporter
from thinwire.elastic.rounds import Attempt, DroppedError, RoundRunner, run_action
from thinwire.elastic.settings import Limits
from thinwire.errors import ExchangeError, ThinwireError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Result_co = TypeVar("Result_co", covariant=True)
_FAILED = 2  # what a shard reports after a round, beside 0 if it is a member and 1 if it was dropped
NO_COLLECTIVES = "the members may change at any time: call this on the group that together() gives"


def closed_error(shards: int) -> ThinwireError:
    savers = "group=thinwire.SoloGroup()"
    if shards > 1:
        savers = 'as group= all the workers of its replica, such as mesh.get_group("shard")'
    return ThinwireError(f"this worker has left the run. Its state is intact: to save it, pass {savers}")


class Flight(Protocol[Result_co]):
    """A round on another thread."""

    def result(self) -> Result_co: ...


class Parties(NamedTuple):
    """Who took part in a round."""

    members: tuple[Member, ...]
    epoch: int


@dataclass
class _Gather:
    rows: Tensor
    is_due: bool
    result: Tensor | None = None  # everyone's, once a round has carried them

    def start(self, everyone: Group, counts: list[int]) -> Callable[[], Tensor]:
        """All members must send equally many rows, so those with fewer workers add blank ones."""
        padded = self.rows.new_zeros(max(counts), *self.rows.shape[1:])
        padded[: len(self.rows)] = self.rows
        pending = everyone.all_gather(padded)
        return lambda: torch.cat([rows[:count] for rows, count in zip(pending(), counts, strict=True)])


class MemberGroup(Group):
    """The members as a group, in which a machine of several workers has one rank.

    Attributes:
        members: oldest first. It changes only inside a round or a join, and alike on all.
        rank, size: its place in `members`, and their number. One that is not a member counts itself last.
        parties: the members of the round that it concluded last. A flight may be of an older list.
    """

    is_elastic = True
    shards: int

    def __init__(self, membership: Membership, site: Site) -> None:
        """Returns once the run has begun."""
        self._membership, self._site, self._is_closing = membership, site, False
        self.address, self.shards, self._process = self._membership.address, site.size, os.getpid()
        self._gathers: dict[Tensor, _Gather] = {}  # by the first of our rows
        self._rounds, self.tracked = RoundRunner(self._membership), TrackedState(self._gathers)
        self._runners = [self._rounds]  # and that of the background, once an optimizer has asked for it
        self.donor = Donor(self._membership, self._runners, self.tracked)
        self._joiner = Joiner(self._membership, self._runners, self.tracked, site)
        self.parties: tuple[Member, ...] = ()
        self._epoch = -1  # of `members`
        self._flights = weakref.WeakKeyDictionary[Flight[Any], Parties]()  # that have landed
        self.reporter = Reporter(membership, lambda: self._rounds.seconds_waited)
        self.before_step: Callable[[], None] = lambda: None
        self._reserved_for: str | None = None
        find_run(self._membership)
        try:
            self._adopt_newest_list()
        except BaseException:
            self.close("it lost another shard of its replica")
            raise
        atexit.register(self.close)
        preemption.exit_on_sigterm(self)

    @property
    def numbers(self) -> list[int]:
        return [member.number for member in self.members]

    @property
    def own_member(self) -> Member:
        return self.members[self.rank]

    @property
    def min_replicas(self) -> int:
        return self._membership.limits.min_workers

    @property
    def planned_workers(self) -> int:
        """With how many the run took its first step. It is the same on a joiner."""
        view = self._membership.view
        assert view is not None
        members = max(view.founders, self._membership.limits.min_workers * self.shards)
        return view.founding_workers * members // view.founders

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        return sum(runner.bytes_sent for runner in self._runners)

    @property
    def seconds_waited(self) -> float:  # type: ignore[override]
        return self._rounds.seconds_waited

    @property
    def lineage(self) -> dict[str, Any]:
        """The run, the epoch of its member list, and a hash of every result that this worker has applied."""
        status = self._membership.status
        history = functools.reduce(operator.xor, (runner.ledger.history for runner in self._runners))
        return {"run": status.run, "epoch": status.epoch, "history": f"{history:016x}"}

    @property
    def limits(self) -> Limits:
        return self._membership.limits

    def require_open(self) -> None:
        if self._is_closing or self._membership.is_stopped:
            raise self._membership.failure or closed_error(self.shards)

    @property
    def is_waiting(self) -> bool:
        """Whether the training thread is held up by the others."""
        return self._membership.proposer.waiting_since is not None

    def renew_patience(self) -> None:
        """Those whom the training thread waits for are at work, and so are no stragglers."""
        with self._membership.changed:
            if self.is_waiting:
                self._membership.proposer.waiting_since = self._membership.now()

    def uplink(self) -> float:
        """In bytes a second, or 0 if it has not been measured."""
        with self._membership.changed:
            return self._membership.streams.speed()

    def take_events(self) -> list[Event]:
        """The changes of members since the last call."""
        return self._membership.take_events()

    def close(self, reason: str = "") -> None:
        """Leaves the run, once the others have this worker's last result. They see `reason`."""
        if os.getpid() != self._process:
            return
        atexit.unregister(self.close)
        self._is_closing = True
        try:
            leave_run(self._membership, str(reason) or preemption.reason_to_leave())
        finally:
            self._membership.stop(closed_error(self.shards))
            preemption.release_sigterm(self)
        self._membership.runtime.join_threads()

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every member's JSON `value`. A worker that is not a member gets only its own."""
        try:
            return list(self._run(topic, lambda everyone, _: everyone.share(topic, value)))
        except DroppedError:
            return SoloGroup().share(topic, value)

    def together(self, topic: str, action: Callable[[Group], T]) -> T:
        """Starts `action` again if a member is lost. A worker that is not a member runs it alone."""
        return run_action(self._run, topic, lambda everyone, _: action(everyone))

    def across_replicas(self, topic: str, action: Callable[[Group], T]) -> T:
        return run_action(self._run, topic, lambda _, holders: action(holders))

    def workers_of(self, members: Group) -> list[int]:
        """How many each has, for the group that an attempt was given."""
        if members.size == 1 or self.shards > 1:
            return [self._membership.status.workers] * members.size
        with self._membership.changed:  # if this list is newer than that group, the attempt fails in any case
            view = self._membership.view
        if view is None or len(view.members) != members.size:
            raise ExchangeError("the members have changed")
        return [member.workers for member in view.members]

    def gather_rows(self, rows: Tensor, *, is_due: bool) -> Callable[[], Tensor | None]:
        """`gather_with_step`, for a row from each of this member's workers.

        They travel with the step even when they are not due, because a joiner needs them.
        """
        gather = self._gathers[key := rows[0]] = _Gather(rows, is_due)

        def finish() -> Tensor | None:
            if gather.is_due and gather.result is None:
                with contextlib.suppress(DroppedError):
                    self._run_with_gathers("a gather", lambda *_: None)
            return self._gathers.pop(key).result

        return finish

    def all_to_all(self, rows: Tensor, out: Tensor | None = None) -> NoReturn:
        raise TypeError(NO_COLLECTIVES)

    def broadcast(self, data: Tensor, source: int = 0) -> NoReturn:
        self.all_to_all(data)

    def join(self, state: Joinable) -> bool:
        """Comes before each step. Returns whether this worker had to be admitted, and got new `state`."""
        self.before_step()
        self.tracked.claim(state)
        if self.is_member:
            return False
        self.require_open()  # it may have been closed on another thread, which has had this one dropped
        with self._leaving_on_error():
            self._joiner.join()
        self._adopt_newest_list()
        return True

    def reserve_for(self, topic: str) -> None:
        """The collectives of the next step have begun, so no other round may come before it."""
        self._reserved_for = topic

    def step(
        self,
        topic: str,
        attempt: Attempt,
        state: Joinable | None,
        *,
        waits: bool = True,
        opening: Callable[[Group], None] = lambda _: None,
    ) -> Any:
        """A round at which joiners may come in, if there is a `state` for them. Raises `DroppedError`.

        Args:
            waits: for `min_workers`. Else it goes ahead with fewer.
            opening: comes first in each attempt, and evens out how far the holders have got ahead of it.
        """
        self._reserved_for = None
        options: dict[str, Any] = {"min_replicas": self.min_replicas if waits else 1}
        if state is not None:
            self.tracked.claim(state)
            options["serve_joiners"] = self.donor.serve
        return self._run_with_gathers(topic, attempt, opening, **options)

    def open_background(self) -> None:
        """For rounds in three parts: `note_launch`, `fly` and `land`. All members must call it."""
        if len(self._runners) == 1:
            self._runners.append(RoundRunner(self._membership, in_background=True))

    def feed(self, state: Joinable) -> None:
        """On the training thread. It sends joiners the `state`, but only `step` lets them in."""
        if (session := self._rounds.session) is not None:
            self.tracked.claim(state)
            with self._leaving_on_error():
                self.donor.feed(session)

    def note_launch(self) -> None:
        with self._membership.changed:
            self._membership.status.launched = self._membership.status.landed + 1

    def fly(self, attempt: Attempt) -> Any:
        """On the background's thread."""
        self.note_launch()
        return self._runners[1].run("", attempt)

    @property
    def last_flight(self) -> Parties:
        return Parties(self._runners[1].ledger.members, self._runners[1].ledger.epoch)

    def follow(self, parties: Parties) -> None:
        """`members` becomes those of a round that has ended, unless it is newer."""
        self.parties = parties.members
        if parties.epoch >= self._epoch:  # a round in the background may be the older
            self._set_members(parties.members, is_member=True)
            self._epoch = parties.epoch

    def land(self, flight: Flight[T]) -> T:
        """Waits for the thread. `members` changes here."""
        membership, began = self._membership, self._membership.now()

        def wait() -> T:
            with membership.changed:
                membership.status.waits_to_land, membership.proposer.waiting_since = True, began
            try:
                return flight.result()
            finally:
                with membership.changed:
                    membership.proposer.end_wait_to_land()
                self._rounds.seconds_waited += membership.now() - began

        # It may be landed twice: before a save, and when it is due.
        return self._conclude(wait, lambda: self._flights.setdefault(flight, self.last_flight))

    def step_out(self, reason: str, *, in_background: bool = False) -> None:
        """Gives up the membership and keeps in touch, so as to join again."""
        self._rounds.step_out(reason)
        if not in_background:  # else the training thread hears of it when the flight lands
            self._set_members(self.members, is_member=False)

    def _run_with_gathers(
        self, topic: str, attempt: Attempt, opening: Callable[[Group], None] = lambda _: None, **options: Any
    ) -> Any:
        def with_gathers(everyone: Group, holders: Group) -> list[Any]:
            opening(holders)
            pending = [each.start(everyone, self.workers_of(everyone)) for each in self._gathers.values()]
            return [attempt(everyone, holders), [finish() for finish in pending]]

        # The rows count only once the round is complete, since its result may come from another member.
        result, gathered = self._run(topic, with_gathers, **options)
        for gather, rows in zip(self._gathers.values(), gathered, strict=True):
            gather.result = rows
        return result

    def _run(self, topic: str, attempt: Attempt, **options: Any) -> Any:
        if self._reserved_for is not None:
            raise ThinwireError(
                f"in an ElasticGroup, {self._reserved_for} must follow overlap() before {topic} can run"
            )
        rounds = self._rounds
        return self._conclude(
            lambda: rounds.run(topic, attempt, **options),
            lambda: Parties(rounds.ledger.members, rounds.ledger.epoch),
        )

    def _conclude(self, finish: Callable[[], T], parties_after: Callable[[], Parties]) -> T:
        """Raises DroppedError on all of a replica's shards, or on none: their next collective is FSDP's."""
        is_dropped = not self.is_member
        try:
            if self._membership.failure is not None or not is_dropped:
                with self._leaving_on_error():
                    result = finish()
        except DroppedError as error:
            # A flight holds its error, whose frames hold the flight, and with it the anchors of that time.
            is_dropped, error.__traceback__ = True, None
        except ThinwireError:
            with contextlib.suppress(ExchangeError):
                self._site.gather([_FAILED, *self.donor.readiness()])
            raise
        reports = self._site.gather([int(is_dropped), *self.donor.readiness()])
        self.donor.note_readiness([report[1:] for report in reports])
        if (worst := max(reports)[0]) == _FAILED:
            raise ExchangeError("another shard of this worker's replica has stopped with an error")
        if worst:
            if self.is_member:
                logger.warning("the others have dropped this worker: it joins again at its next step")
            self._adopt_newest_list(is_dropped=True)
            raise DroppedError
        self.follow(parties_after())
        return result

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """After an interruption in mid-round, nobody could tell where this worker is."""
        try:
            yield
        except BaseException as error:
            is_in_step = isinstance(error, DroppedError | ExchangeError) and self._membership.failure is None
            if not is_in_step:
                self.close("" if isinstance(error, SystemExit) else f"it met a {type(error).__name__}")
            raise

    def _adopt_newest_list(self, *, is_dropped: bool = False) -> None:
        """The newest list may change at any moment. Between rounds, `members` must not."""
        with self._membership.changed:
            assert self._membership.view is not None
            members, is_out = self._membership.view.members, self._rounds.session is None
            self._epoch = -1  # the next round decides, also if it is of an older list
        self._set_members(members, is_member=not (is_dropped or self._site.any(is_out)))

    def _set_members(self, members: tuple[Member, ...], *, is_member: bool) -> None:
        ids = [member.id for member in members]
        self.rank = ids.index(self._membership.id) if is_member else len(ids) + self._site.index
        self.size = len(ids) if is_member else len(ids) + self.shards
        self.members, self.is_member = members, is_member
