"""The training thread's side of an elastic group: its place among the members, and its rounds."""

import contextlib
import logging
import weakref
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from thinwire.comm.agreement import describe_tensor
from thinwire.comm.groups import Group, Pending, SoloGroup
from thinwire.comm.site import Site
from thinwire.elastic.join.donor import Donor
from thinwire.elastic.join.joiner import Joiner
from thinwire.elastic.join.messages import Replicated
from thinwire.elastic.join.tracked import Tracked
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member
from thinwire.elastic.rounds import Attempt, DroppedError, Rounds, Session
from thinwire.errors import ExchangeError, InputError, MismatchError, ThinwireError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Opening = Callable[[Group], None]
_FAILED = 2  # beside 0 for a member and 1 for a worker that was dropped


@dataclass
class _Rider:
    own: Tensor
    rows: Tensor | None = None


class Seat(Group):
    """The control thread's member list may change at any moment. This one changes only with a round."""

    shards: int
    is_elastic = True

    def __init__(self, membership: Membership, site: Site) -> None:
        self._membership, self._site, self.shards = membership, site, site.size
        self._rounds, self._tracked = Rounds(membership), Tracked()
        self._donor, self._joiner = Donor(membership, self._rounds), Joiner(membership, self._rounds, site)
        self._riders: list[_Rider] = []
        self._seated: tuple[Member, ...] = ()
        self._is_seated = False
        self._claimant: Callable[[], Replicated | None] = lambda: None
        self._reserved_for: str | None = None
        membership.on_change, membership.on_review = self._rounds.follow_view, self._review

    @abstractmethod
    def close(self, reason: str = "") -> None: ...

    @property
    def members(self) -> tuple[Member, ...]:
        """Oldest first. It changes only inside a step or another call that all make, and alike on all."""
        return self._seated

    @property
    def numbers(self) -> list[int]:
        return [member.number for member in self._seated]

    @property
    def is_member(self) -> bool:  # type: ignore[override]
        """False on a worker that is new or was dropped, until its next step."""
        return self._is_seated

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This worker's place in `members`. One that is not a member gets the place that it would take."""
        ids = [member.id for member in self._seated]
        return ids.index(self._membership.id) if self._is_seated else len(ids) + self._site.index

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self._seated) + (0 if self._is_seated else self.shards)

    @property
    def data_place(self) -> tuple[int, int]:
        """`rank` and `size` for dealing batches, which the workers of a "tensor" axis share."""
        site = self._site
        return (
            self.rank // site.size * site.data_size + site.data_index,
            self.size // site.size * site.data_size,
        )

    @property
    def planned_data_size(self) -> int:
        """The size in `data_place` with which the run took its first step. It is the same on a joiner."""
        view, site = self._membership.view, self._site
        assert view is not None
        return max(view.founders // site.size, self._membership.limits.min_workers) * site.data_size

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        return self._rounds.bytes_sent

    @property
    def seconds_waited(self) -> float:  # type: ignore[override]
        return self._rounds.seconds_waited

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every member's JSON `value`. A worker that is not a member gets only its own."""
        try:
            return list(self._run(topic, lambda everyone, _: everyone.share(topic, value)))
        except DroppedError:
            return SoloGroup().share(topic, value)

    def together(self, topic: str, action: Callable[[Group], T]) -> T:
        """Starts `action` again if a member is lost. A worker that is not a member runs it alone."""
        return self._carry_out(topic, lambda everyone, _: action(everyone))

    def across_replicas(self, topic: str, action: Callable[[Group], T]) -> T:
        return self._carry_out(topic, lambda _, voters: action(voters))

    def all_gather(self, tensor: Tensor) -> Pending:
        """For a few numbers, which ride with the next step. The rows are those of its members."""
        finish = self.ride(own := tensor.detach().to("cpu", copy=True))
        return lambda: own[None] if (rows := finish(True)) is None else rows

    def ride(self, tensor: Tensor) -> Callable[[bool], Tensor | None]:
        """As `all_gather`. If no step took the numbers along, they get a round only if all members insist."""
        rider = _Rider(tensor.detach().to("cpu", copy=True))
        self._riders.append(rider)

        def finish(insists: bool) -> Tensor | None:
            if rider.rows is None and insists:
                with contextlib.suppress(DroppedError):
                    self._run_with_riders("a gather", lambda *_: None)
            self._riders = [other for other in self._riders if other is not rider]
            return rider.rows

        return finish

    def all_to_all(self, rows: Tensor, out: Tensor | None = None) -> NoReturn:
        raise TypeError("the members may change at any time: call this on the group that together() gives")

    def broadcast(self, data: Tensor, source: int = 0) -> NoReturn:
        self.all_to_all(data)

    # What follows is for optimizers.

    def claim(self, state: Replicated) -> None:
        """Raises if the state of another optimizer has claimed this group, and is still alive."""
        if self._claimant() not in (None, state):
            raise ThinwireError(
                "an ElasticGroup serves one optimizer, since a joiner could not catch up with two: give that "
                "one a parameter group for each model"
            )
        self._claimant = weakref.ref(state)

    def reserve_for(self, topic: str) -> None:
        """The collectives of the next step have begun, so no other round may come before it."""
        self._reserved_for = topic

    def step(
        self,
        topic: str,
        attempt: Attempt,
        state: Replicated | None,
        *,
        waits: bool = True,
        opening: Opening | None = None,
    ) -> Any:
        """A round at which joiners may come in, if there is a `state` for them. Raises `DroppedError`.

        Args:
            waits: for `min_workers`. Else it goes ahead with fewer.
            opening: comes first in each attempt, and evens out how far the voters have got ahead of it.
        """
        self._reserved_for = None
        donor, least = self._donor, self._membership.limits.min_workers if waits else 1

        def serve(session: Session) -> bool:
            is_waiting = len(session.view.replicas) < least
            return state is not None and donor.serve(session, self._whole(state), is_waiting=is_waiting)

        def with_readiness(everyone: Group, voters: Group) -> Any:
            pending = None
            if self.shards > 1:
                pending = everyone.all_gather(torch.tensor(donor.readiness, device="cpu"))
            return [attempt(everyone, voters), pending().tolist() if pending else []]

        result, rows = self._run_with_riders(topic, with_readiness, opening, least=least, prepare=serve)
        ours = rows[self.rank - self._site.index :][: self.shards]
        donor.agreed = ours[0] if ours and ours.count(ours[0]) == len(ours) else [-1, 0]
        return result

    def journal(self, record: Callable[[], Any]) -> None:
        """Passes a step that was applied on to the joiners that this worker serves."""
        self._donor.journal(record)

    def restart_transfers(self) -> None:
        """For when later steps can no longer be replayed on the state that joiners were sent."""
        self._donor.cancel()

    def join(self, state: Replicated) -> None:
        """Returns as a member, with the state that the others have before the step in progress."""
        self._leaving_on_error(lambda: self._joiner.join(self._whole(state)))
        self._take_seat()

    def step_out(self, reason: str) -> None:
        """Gives up the membership and keeps in touch, so as to join again."""
        with self._membership.changed:
            self._membership.wishes.farewell = reason if self._rounds.session else None
            self._membership.announce()
            self._membership.changed.wait_for(lambda: self._rounds.session is None)
        self._is_seated = False

    def _take_seat(self, *, is_dropped: bool = False) -> None:
        with self._membership.changed:
            assert self._membership.view is not None
            members, is_out = self._membership.view.members, is_dropped or self._rounds.session is None
        self._seated, self._is_seated = members, not (is_dropped or self._site.any(is_out))

    def _carry_out(self, topic: str, action: Callable[[Group, Group], T]) -> T:
        ending: list[Any] = []

        def attempt(everyone: Group, voters: Group) -> list[str | None]:
            everyone.share(topic, None)
            try:
                ending[:] = [action(everyone, voters), None]
            except ExchangeError:
                raise
            except (ThinwireError, InputError) as error:  # raised on all, so the members are still in step
                ending[:] = [None, error]
            # Whoever gets past this knows that all have their result.
            return everyone.share(topic, ending[1] and str(ending[1]))

        try:
            problems = self._run(topic, attempt)
        except DroppedError:
            return action(SoloGroup(), SoloGroup())
        if any(problems):
            raise ending[1] or MismatchError(f"on another shard: {next(filter(None, problems))}")
        return ending[0]  # type: ignore[no-any-return]

    def _run_with_riders(
        self, topic: str, attempt: Attempt, opening: Opening | None = None, **options: Any
    ) -> Any:
        def with_riders(everyone: Group, voters: Group) -> Any:
            if opening is not None:
                opening(voters)
            pending = [everyone.all_gather(rider.own) for rider in self._riders]
            return [attempt(everyone, voters), [finish() for finish in pending]]

        result, gathered = self._run(topic, with_riders, **options)
        for rider, rows in zip(self._riders, gathered, strict=True):
            rider.rows = rows
        return result

    def _run(self, topic: str, attempt: Attempt, **options: Any) -> Any:
        """Raises DroppedError on all of a replica's shards, or on none: their next collective is FSDP's."""
        if self._reserved_for is not None:
            raise ThinwireError(
                f"in an ElasticGroup, {self._reserved_for} must follow overlap() before {topic} can run"
            )
        is_dropped = not self._is_seated
        try:
            if self._membership.failure is not None or not is_dropped:
                result = self._leaving_on_error(lambda: self._rounds.run(topic, attempt, **options))
        except DroppedError:
            is_dropped = True
        except ThinwireError:
            with contextlib.suppress(ExchangeError):
                self._site.gather([_FAILED])
            raise
        [worst] = max(self._site.gather([int(is_dropped)]))
        if worst == _FAILED:
            raise ExchangeError("another shard of this worker's replica has stopped with an error")
        if worst:
            if self._is_seated:
                logger.warning("the others have dropped this worker: it joins again at its next step")
            self._take_seat(is_dropped=True)
            raise DroppedError
        self._seated = self._rounds.ledger.seated
        return result

    def _leaving_on_error(self, action: Callable[[], T]) -> T:
        """After an interruption in mid-round, nobody could tell where this worker is."""
        try:
            return action()
        except BaseException as error:
            is_in_step = isinstance(error, DroppedError | ExchangeError) and self._membership.failure is None
            if not is_in_step:
                self.close("" if isinstance(error, SystemExit) else f"it met a {type(error).__name__}")
            raise

    def _whole(self, state: Replicated) -> Replicated:
        riders = [describe_tensor(rider.own) for rider in self._riders]
        self._tracked.required["what rides with a step"] = riders
        self._tracked.optimizer = weakref.proxy(state)  # a group may outlive an optimizer
        return self._tracked

    def _review(self) -> None:
        self._donor.review()
        self._joiner.review()
