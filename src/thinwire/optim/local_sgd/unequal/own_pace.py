"""Under "auto" in an elastic group, each member steps at its own pace. This is the training thread's side.

The run's steps count samples. Each member estimates them from the last flight and from its own steps since,
so a call may add none or many. The count stops at each of the loop's `Marks` and at each meeting, and so all
members come to those in the same order.
"""

import contextlib
import copy
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from thinwire.elastic import DroppedError, uninterrupted
from thinwire.exchange import Activity, Standing
from thinwire.optim.local_sgd.rounds.landing import return_to_anchors
from thinwire.optim.local_sgd.rounds.proposal import own_standing
from thinwire.optim.local_sgd.streaming import pace, riders, stream
from thinwire.optim.local_sgd.streaming.riders import Reason, Report, Rider
from thinwire.optim.local_sgd.unequal.courier import Courier
from thinwire.optim.local_sgd.unequal.handover import Arrears, Count, Post
from thinwire.optim.local_sgd.unequal.pace import UnequalPace
from thinwire.sync import ElasticReplicaGroup

if TYPE_CHECKING:
    from thinwire.optim.local_sgd.replica import LocalReplica

logger = logging.getLogger(__name__)

_MEET, _ADMIT = ["meet"], ["admit"]  # tasks
_MEETING = "optimizer.step(), optimizer.sync() or thinwire.save()"
_HEARTBEAT_TIMEOUTS = 3  # for which a member goes on without a flight, however short its steps
_MOST_PREFETCHED = 256  # batches. A loop that goes on for longer after its sampler's end has other data
_STEPS_TO_FINISH = 16  # below `min_workers`. Those who have left may have reached the run's end


@dataclass(eq=False)
class _Wait:
    """A `Flight` for the group, which so knows that the training is held up."""

    result: Callable[[], Any]


class OwnPace:
    """It belongs to its replica. The shards of a replica make each call together, and decide alike."""

    def __init__(self, replica: "LocalReplica", replicas: ElasticReplicaGroup) -> None:
        self._replica, self._replicas, self._worker = replica, replicas, replica.worker
        self._group = replicas.group
        self._post, self._reported = Post(), 0
        self._sent_at: dict[int, Count] = {}
        self._courier: Courier | None = None
        self._flights: Future[None] | None = None  # the courier's work, until its end has been collected
        self._progress = self._worker.progress  # that it began from. A load replaces it
        self._meeting: tuple[Reason, int] | None = None
        self._told: list[Rider] = []  # those of the last flight
        self._steps_alone, self._too_few_until, self._is_first_step = 0, math.inf, False
        self._own_rate = self._others_rate = self._reported_at = 0.0
        self._calls_held = 0
        self._has_flown = False  # since the members last met
        self._stride = 0.0  # the steps that a call adds on the slowest member

    def begin(self, batch_sizes: list[list[int]]) -> None:
        """After an agreement, with each replica's batch, and the run's if it has that from a checkpoint."""
        progress, (own, loaded) = self._worker.progress, zip(*batch_sizes, strict=True)
        planned = self._group.planned_workers / sum(member.workers for member in self._group.members)
        total = max(loaded) or round(sum(own) * max(planned, 1))
        progress.global_batch_size = self._replicas.site.gather([total])[0][0]
        self.forget()
        self._is_first_step = True
        if progress.pace is not None:  # else they are in the warm-up
            self._pace.samples = progress.steps * progress.global_batch_size

    def forget(self) -> None:
        """Its state is no longer that which the flights were for."""
        self._courier = self._flights = self._meeting = None
        self._is_first_step = self._has_flown = False
        self._post, self._reported, self._sent_at, self._too_few_until = Post(), 0, {}, math.inf

    @property
    def _pace(self) -> UnequalPace:
        """As of the last flight that the training has collected."""
        assert isinstance(self._worker.progress.pace, UnequalPace)
        return self._worker.progress.pace

    @property
    def batch_size(self) -> int:
        """Of the whole replica."""
        workers = self._group.own_member.workers * self._replicas.site.data_size
        return int(self._replica.optimizer.batch_size * workers)

    def count_step(self) -> list[list[Any]]:
        """After the inner step. It sets how far this call advances the run, and returns the tasks."""
        progress, count = self._worker.progress, self._post.count
        self._post.count = Count(count.steps + 1, count.samples + self.batch_size)
        self._post.stepped_at, self._steps_alone = time.monotonic(), self._steps_alone + 1
        if self._is_first_step:  # it adds one, since the loop has yet to ask for its marks
            self._is_first_step = False
            are_enough = self._group.size >= self._replicas.least * self._group.shards
            return [stream.STREAM] if are_enough else [_ADMIT, stream.STREAM]
        if self._flights is not None:
            self._collect_in_step()
        step = min(self._replicas.site.gather([self._next_step()]))[0]
        progress.advance = step - progress.steps
        is_meeting = self._meeting is not None and step == self._meeting[1]
        return [_MEET, stream.STREAM] if is_meeting else [stream.STREAM]

    def meet_in_step(self) -> list[list[Any]]:
        """Returns the tasks that follow, of which a joiner is to know."""
        assert self._meeting is not None
        (reasons, _), progress = self._meeting, self._worker.progress
        are_all_here = self._convene(Activity.STEP)
        self._meeting, self._too_few_until = None, math.inf
        if reasons & Reason.URGENT:
            self._replica.notes = riders.notes_in(riders.entries_of(self._told))
        if not are_all_here:
            if reasons & Reason.REPAIR:
                logger.warning(
                    "a change or a drift is dealt with once all make the call that one member waits in"
                )
            return []
        if reasons & Reason.REPAIR:  # a flight that the step waits for finds out what is wrong
            fragment = self._pace.turn % len(self._worker.fragments)
            return [["take", fragment, progress.next_step, True], ["land"]]
        return [_ADMIT] if reasons & (Reason.JOINER | Reason.TOO_FEW) else []

    def meet(self, activity: Activity) -> None:
        """Waits for the others to make this call, while the flights go on. Then all have the same steps."""
        self._post.waits_in = activity
        try:
            while not self._convene(activity):
                pass
        finally:
            self._post.waits_in = None
        if self._meeting is not None:  # or a save after every step would put it off for ever
            self._meeting = self._meeting[0], self._worker.progress.steps + 1

    @property
    def disputed_turn(self) -> int:
        """Of the checks of the tensors that are not trained."""
        return riders.disputed_turn(self._told) or 0

    def report_on(self, indices: list[int]) -> Report:
        """For a flight that the training waits for. With no samples anywhere, all count alike."""
        count, since = self._post.count, self._sent_at.get(indices[0], Count())
        self._sent_at.update(dict.fromkeys(indices, count))
        samples, steps = self._replicas.site.gather(
            [count.samples - since.samples, count.steps - since.steps]
        )[0]
        return Report(samples=max(samples, 1), steps=steps)

    def offer(self) -> None:
        """At the end of each step. It starts the flights, if they have ended."""
        replica, worker, post, site = self._replica, self._worker, self._post, self._replicas.site
        self._feed_joiners()
        if post.check[0] != (turn := self._pace.flights // stream.FLIGHTS_BETWEEN_CHECKS):
            post.check = turn, replica.untrained.fingerprint(turn) % 2**riders.HASH_BITS
        if self._meeting is not None:
            return
        courier = self._courier if self._flights and self._courier else self._new_courier()
        # Looking ahead takes all shards, whose couriers may be a flight apart.
        due = site.share(
            Activity.STEP, [] if replica.has_just_joined else self._due_before_next_step(courier)
        )[0]
        is_edited = bool(due) and site.any(any(map(worker.edits.has_jumped, worker.synced)))
        offers = self._copies(courier, due) if due and not is_edited else {}
        flags = {
            Reason.REPAIR: is_edited or post.reasons & Reason.REPAIR or not replica.untrained.is_agreed,
            Reason.URGENT: replica.optimizer.note_is_urgent,
            Reason.JOINER: self._replicas.has_joiner,
            Reason.TOO_FEW: worker.progress.next_step >= self._too_few_until,
        }
        with courier.changed:  # or an urgent note could leave as an ordinary one
            post.entry, post.run_steps = (
                [self._replicas.number, *replica.optimizer.note],
                worker.progress.next_step,
            )
            post.reasons = Reason(sum(reason for reason, holds in flags.items() if holds))
            courier.offers.update(offers)
            courier.changed.notify_all()
        if self._flights is None:
            self._start(courier)

    def _feed_joiners(self) -> None:
        self._post.is_feeding = True
        try:
            self._replica.transaction.feed_joiners()
        finally:
            self._post.is_feeding = False
            self._wake()

    def _wake(self, _: object = None) -> None:
        if courier := self._courier:
            with courier.changed:
                courier.changed.notify_all()

    def _new_courier(self) -> Courier:
        post, self._progress, self._steps_alone = self._post, self._worker.progress, 0
        post.reasons, post.entry = Reason.NONE, [self._replicas.number, *riders.padded(())]
        post.stepped_at = self._reported_at = time.monotonic()
        self._courier = Courier(self._replica, post, self._sent_at, self._reported)
        return self._courier

    def _start(self, courier: Courier) -> None:
        self._flights, self._has_flown = self._replica.transaction.keep_flying(courier.run), True
        self._flights.add_done_callback(self._wake)

    def _due_before_next_step(self, courier: Courier) -> list[tuple[int, int]]:
        """The parameters of the flights that will not wait for another step, with their intervals."""
        with courier.changed:
            ahead = self._replica.clock.step_seconds / courier.flight_seconds if courier.is_slow else 0
            first = courier.pace.turn + (not courier.awaits_offer)
            count = min(courier.awaits_offer + math.ceil(ahead), courier.pace.fragments)
            indices = [index for turn in range(first, first + count) for index in courier.fragment(turn)]
            steps, has_others = self._post.count.steps, courier.pace.members > 1
            return [(i, has_others * (steps - self._sent_at.get(i, Count()).steps)) for i in indices]

    def _copies(self, courier: Courier, due: list[tuple[int, int]]) -> dict[int, tuple[Tensor, Count]]:
        """Those that look equally far ahead go together, since Muon works on them in batches."""
        worker, copies = self._worker, dict[Tensor, Tensor]()
        ahead = {courier.params[index]: stream.steps_ahead(interval) for index, interval in due}
        worker.take_back_unsent(list(ahead))
        worker.edits.settle(ahead)
        for steps in sorted(set(ahead.values())):
            copies |= worker.copies_of_weights([param for param in ahead if ahead[param] == steps], steps)
        return {index: (copies[courier.params[index]], self._post.count) for index, _ in due}

    def _samples(self) -> float:
        """The run's. The others' latest are guessed from the time and from our own, and the lower counts."""
        own = self._post.count.samples - self._reported
        seconds = min(time.monotonic() - self._reported_at, own / self._own_rate if self._own_rate else 0.0)
        return self._pace.samples + own + self._others_rate * seconds

    def _next_step(self) -> int:
        progress, marks = self._worker.progress, self._replica.optimizer.marks
        step = max(progress.steps, self._pace.run_steps, int(self._samples() / progress.global_batch_size))
        if self._meeting is not None:
            # A loop may end at the step before, and one that has not said so must be shown that step.
            last, has_end = self._meeting[1] - 1, any(end > progress.steps for end in marks.ends)
            step = self._meeting[1] if has_end or progress.steps >= last else last
        step = int(min(step, marks.next_after(progress.steps), max(self._last_step(), progress.steps)))
        may_pass = not (self._flights and self._courier) or self._courier.meeting.may_pass(step)
        return step if may_pass else progress.steps

    def _last_step(self) -> float:
        """A sampler's. The batches that a loader has fetched ahead must add no step."""
        last = self._replica.optimizer.group_argument.work.last_step
        is_held = last is not None and self._worker.progress.steps >= last
        self._calls_held = self._calls_held + 1 if is_held else 0
        return math.inf if last is None or self._calls_held > _MOST_PREFETCHED else float(last)

    def _collect_in_step(self) -> None:
        courier, flights = self._courier, self._flights
        assert courier is not None and flights is not None
        seconds = time.monotonic() - courier.landed_at
        is_far = self._steps_alone > pace.LONGEST_LEAD and not courier.ending
        is_far &= seconds > _HEARTBEAT_TIMEOUTS * self._group.limits.heartbeat_timeout
        with contextlib.ExitStack() as whole:
            with courier.changed:  # so that no flight lands between the shards' agreement and its use
                own = [courier.arrears.count, int(courier.ending is not None), int(is_far)]
                rows = self._replicas.site.gather([*own, int(flights.done() and not courier.ending)])
                counts, endings, are_far, have_failed = zip(*rows, strict=True)
                whole.enter_context(uninterrupted())
                is_agreed = len(set(counts)) == len(set(endings)) == 1
                arrears = self._take_arrears(courier) if is_agreed else Arrears()
            self._apply(courier, arrears, moves_weights=True)
        if any(have_failed) or all(endings):
            self._await_ending(moves_weights=True)
        elif any(are_far) and not any(counts):
            self._replicas.group.land(_Wait(lambda: self._await_flight(courier, flights)))

    def _await_flight(self, courier: Courier, flights: "Future[None]") -> None:
        with courier.changed:
            courier.changed.wait_for(lambda: courier.arrears.flights or flights.done())

    def _await_ending(self, *, moves_weights: bool) -> None:
        courier, flights, self._flights = self._courier, self._flights, None
        if courier is None or flights is None:
            return
        self._replicas.group.land(flights)
        assert courier.ending is not None
        if self._progress is self._worker.progress:
            with uninterrupted():
                self._apply(courier, self._take_arrears(courier), moves_weights=moves_weights)
            reasons, step = courier.ending
            self._meeting = (reasons & ~Reason.CALL, step) if reasons & ~Reason.CALL else None

    def _take_arrears(self, courier: Courier) -> Arrears:
        """With the courier's lock. It does only what takes no time."""
        worker, arrears, courier.arrears = self._worker, courier.arrears, Arrears()
        if not arrears.flights:
            return arrears
        for index, change in arrears.changes.items():
            courier.offers.pop(index, None)
            stream.take_step(worker, courier.params[index], *courier.shared[index], change)
        worker.anchors.settings, worker.histories = courier.settings, dict(courier.histories)
        worker.progress.pace, self._reported = copy.deepcopy(courier.pace), courier.reported
        self._reported_at = courier.reported_at
        return arrears

    def _apply(self, courier: Courier, arrears: Arrears, *, moves_weights: bool) -> None:
        replica, worker = self._replica, self._worker
        if not arrears.flights:
            return
        if moves_weights:
            worker.take_back_unsent([courier.params[index] for index in arrears.changes])
        if worker.fragment_count != len(worker.fragments):
            worker.split()
        if arrears.records is None:
            self._group.donor.restart_transfers()
        for record in arrears.records or ():
            self._replicas.journal(record)
        for flight in arrears.flights:
            self._group.follow(flight.parties)
            standing = own_standing(flight.standing, flight.outcome, self._replicas.rank)
            if standing not in (Standing.SOUND, Standing.ABSENT):
                with courier.changed:
                    courier.offers.clear()
                params = [courier.params[index] for index in flight.params]
                return_to_anchors(replica, params, 0, standing)
            replica.transaction.note_skips(flight.name, flight.outcome, is_news=True)
        self._hear(riders.riders_in(arrears.flights[-1].outcome))

    def _hear(self, senders: list[Rider]) -> None:
        progress, self._told, self._steps_alone = self._worker.progress, senders, 0
        if not riders.reasons_of(senders) & Reason.URGENT:
            self._replica.notes = riders.notes_in(riders.entries_of(senders))
        rate = math.fsum(sender.report.rate for sender in senders)
        own = senders[self._replicas.rank].report.rate
        self._own_rate, self._others_rate = own or self._own_rate, rate - own
        if len(senders) < self._replicas.least:
            self._too_few_until = min(self._too_few_until, progress.steps + self._stride + _STEPS_TO_FINISH)
        else:
            longest = max(sender.timing.step_seconds for sender in senders)
            self._too_few_until, self._stride = math.inf, longest * rate / progress.global_batch_size

    def _convene(self, activity: Activity) -> bool:
        """Ends the flights once all are here. Returns False if that was for different calls."""
        progress, group = self._worker.progress, self._replicas.group
        own = [activity, progress.steps, self._has_flown, bool(progress.stale)]
        activities, steps, have_flown, are_stale = zip(*group.share(_MEETING, own), strict=True)
        if not group.is_member:
            raise DroppedError
        if any(are_stale):
            progress.stale = list(range(len(self._worker.fragments)))
        if any(have_flown) and not self._has_flown and self._worker.is_agreed:  # it has taken no step since
            self._start(self._new_courier())
        courier, self._post.reasons = self._courier, self._post.reasons | Reason.CALL
        self._wake()
        self._await_ending(moves_weights=activity is Activity.STEP)
        self._has_flown = False
        if Activity.STEP not in activities and len(set(activities)) > 1:
            self._replicas.settle_calls(list(activities[:: group.shards]))
        elif len(set(activities)) > 1:
            self._meeting = None  # those in a step go on, and the others wait for them
            if activity is not Activity.STEP and courier is not None:
                courier.rewind()
                self._start(courier)
        elif activity is not Activity.STEP and (courier is None or self._progress is progress):
            progress.steps = max(steps)
        return len(set(activities)) == 1
