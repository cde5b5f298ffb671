"""Runs flight after flight in the background, whether or not its member has taken a step in between.

The training thread offers copies of fragments, and collects what has landed. A flight for which there is no
offer goes without one: the member still owns its slice and follows the anchors, and its move waits in its
weights. So no flight waits for a slow member. The courier steps copies of the shared state, and changes
nothing that the training uses.

Flights end on all members with the first that gives a `Reason`.
"""

import copy
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from thinwire._utils.shards import largest_part, local
from thinwire._utils.side_stream import await_downloads
from thinwire.comm import Group
from thinwire.comm.site import Site
from thinwire.exchange import Activity, Standing
from thinwire.exchange.levels import Levels
from thinwire.exchange.slices import Sent
from thinwire.optim.local_sgd.rounds.fragment import Cargo, StreamedFragment
from thinwire.optim.local_sgd.rounds.proposal import MeanExchange
from thinwire.optim.local_sgd.rounds.weighing import History
from thinwire.optim.local_sgd.state.flat import Flat, deal
from thinwire.optim.local_sgd.streaming import riders
from thinwire.optim.local_sgd.streaming.meeting import Meeting
from thinwire.optim.local_sgd.streaming.riders import Reason, Report, Rider
from thinwire.optim.local_sgd.unequal.handover import Arrears, Count, Landed, Post, Shared
from thinwire.optim.local_sgd.unequal.pace import UnequalPace
from thinwire.sync import Aggregate, ElasticReplicaGroup, Outcome, Proposal

if TYPE_CHECKING:
    from thinwire.optim.local_sgd.replica import LocalReplica

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25  # between two flights while no member has anything to send
_TURNS_ON_RECORD = 16  # of the whole model. A joiner whose donor is further behind starts again


class Courier:
    """Hold `changed` to use its attributes. Parameters are known by their index in the optimizer.

    Attributes:
        offers: a parameter's weights, without the `arrears`, and the count at which they were copied.
        sent_at: that count, for the offer that left last.
        reported: the samples that flights have told of. The last of them left at `reported_at`.
        awaits_offer: no flight is under way.
        ending: the reasons of the last flight, and the step of the meeting that it calls for.
    """

    def __init__(self, replica: "LocalReplica", post: Post, sent_at: dict[int, Count], reported: int) -> None:
        worker, anchors = replica.worker, replica.worker.anchors
        assert isinstance(worker.progress.pace, UnequalPace) and isinstance(
            replica.replicas, ElasticReplicaGroup
        )
        self._replica, self._group, self._options = replica, replica.replicas.group, worker.options
        self._number = self._group.numbers[self._group.rank - replica.replicas.site.index]  # of shard 0
        self.changed, self.post, self.sent_at, self.reported = threading.Condition(), post, sent_at, reported
        self.pace, self.settings = copy.deepcopy(worker.progress.pace), anchors.settings
        self.params = dict(zip(worker.indices_of(worker.synced), worker.synced, strict=True))
        self._templates = {index: anchors.of[param] for index, param in self.params.items()}
        # Aliases, since a landing points the worker's own tensors at other memory.
        self.shared = {
            index: Shared(_alias(anchors.of[p]), None if v is None else _alias(v), worker.errors.get(p))
            for index, p in self.params.items()
            for v in [anchors.velocity(p)]
        }
        hidden = worker.inner.orthogonalized()
        self._hidden = {self._templates[index] for index, param in self.params.items() if param in hidden}
        self._sizes = list(map(largest_part, self._templates.values()))
        self.histories, self.arrears = dict(worker.histories), Arrears()
        self.offers: dict[int, tuple[Tensor, Count]] = {}
        self.meeting, self.awaits_offer = Meeting(worker.progress.next_step), True
        self.ending: tuple[Reason, int] | None = None
        self.landed_at, self.flight_seconds = time.monotonic(), math.inf
        self._fragments: list[list[int]] = []
        self._steps_before, self._missed_at, self._is_idle = post.count.steps, -1, False
        self._sends: dict[int, int] = {}  # of each fragment, so that a slow link's chunks take turns
        self._has_warned = False
        self.reported_at = self._loaded_at = self._excused_at = self.landed_at

    def fragment(self, turn: int) -> list[int]:
        if len(self._fragments) != (count := min(self.pace.fragments, len(self.params))):
            owners = deal([template.numel() for template in self._templates.values()], count)
            self._fragments = [[] for _ in range(count)]
            for index, owner in zip(self.params, owners, strict=True):
                self._fragments[owner].append(index)
        return self._fragments[turn % count]

    @property
    def is_slow(self) -> bool:
        """Whether its steps are too long for a flight to wait for one."""
        return self._replica.clock.step_seconds > self.pace.grace

    def run(self, fly: Callable[[Proposal], Outcome], site: Site) -> None:
        """On the background's thread."""
        while self.ending is None and not site.any(self._replica.optimizer is None):
            self._await_offer()
            site.all_or_none(Activity.STEP, self._group.require_open)
            own, count = self._load(site)
            outcome = fly(_Flight(own, self.meeting))
            self._keep(own, outcome, count, max(site.gather([outcome.get("meeting", 0)]))[0])

    def rewind(self) -> None:
        """So that `run` goes on where it ended."""
        self.ending, self.post.reasons = None, self.post.reasons & Reason.URGENT  # its note still is
        self.meeting.call_off()

    def _await_offer(self) -> None:
        """For the step under way, if that is about to end. Who has missed one flight is not waited for."""
        with self.changed:
            is_late = self.is_slow or self._missed_at == self.post.count.steps
            seconds = max(0.0 if is_late else self.pace.grace, _IDLE_SECONDS * self._is_idle)
            if not self.changed.wait_for(
                lambda: self._has_offer() or self.post.reasons & Reason.CALL, seconds
            ):
                self._missed_at = self.post.count.steps
            self.changed.wait_for(lambda: not self.post.is_feeding)

    def _has_offer(self) -> bool:
        return self.offers.keys() >= set(self.fragment(self.pace.turn))

    def _load(self, site: Site) -> tuple[StreamedFragment, Count]:
        """The next contribution, and the count that it reports."""
        with self.changed:
            indices, post, self.awaits_offer = self.fragment(self.pace.turn), copy.copy(self.post), False
            offers = [self.offers.pop(index) for index in indices] if self._has_offer() else []
            owed = [self.arrears.changes.get(index) for index in indices]
        self._loaded_at = time.monotonic()
        report, timing = self._report(post, indices, offers)
        reports, timings, entries = zip(*site.share(Activity.STEP, [report, timing, post.entry]), strict=True)
        report = Report.of_shards([Report(*theirs) for theirs in reports])
        weights = [self.shared[index].anchor for index in indices]  # which is no move
        if report.samples:
            await_downloads()
            weights = [
                local(w) if c is None else local(w) - local(c) for (w, _), c in zip(offers, owed, strict=True)
            ]
            with self.changed:
                self.sent_at.update(zip(indices, (count for _, count in offers), strict=True))
        own = self._contribution(indices, weights, report)
        own.rider = Rider(riders.Timing(*timings[0]), report, entries).encode()
        self._mind_the_loop(post, is_hung=site.any(self._is_hung(post)))
        return own, post.count

    def _report(
        self, post: Post, indices: list[int], offers: list[tuple[Tensor, Count]]
    ) -> tuple[Report, riders.Timing]:
        timing = self._replica.clock.timing(post.count.steps - self._steps_before)
        since, until = (self.sent_at.get(indices[0], Count()), offers[0][1]) if offers else (Count(), Count())
        is_paused = (
            post.waits_in or time.monotonic() - post.stepped_at > 3 * timing.step_seconds + _IDLE_SECONDS
        )
        batch = post.count.samples / max(post.count.steps, 1)
        report = Report(
            run_steps=post.run_steps,
            fresh=post.count.samples - self.reported,
            rate=0.0 if is_paused or not timing.step_seconds else batch / timing.step_seconds,
            samples=until.samples - since.samples,
            steps=until.steps - since.steps,
            uplink=self._group.uplink(),
            reasons=post.reasons | (Reason.WAITING if post.waits_in else 0),
            check_turn=post.check[0],
            check_hash=post.check[1],
        )
        return report, timing

    def _contribution(self, indices: list[int], weights: list[Tensor], report: Report) -> StreamedFragment:
        pace, options, fragment = self.pace, self._options, self.pace.turn % len(self._fragments)
        anchors, velocities, errors = zip(*(self.shared[index] for index in indices), strict=True)
        templates = [self._templates[index] for index in indices]
        plan = {"fragment": fragment, "params": indices, "step": self.post.run_steps, "is_regular": True}
        plan |= pace.plan_flight(pace.flight_steps * len(self._fragments), is_timed=True)
        nbytes, is_absent = (
            Levels(pace.width).bytes_for(sum(map(largest_part, templates))),
            not report.samples,
        )
        stride = pace.stride_of(self._number, report.uplink, nbytes)
        self._sends[indices[0]] = self._sends.get(indices[0], pace.flights) + (not is_absent)
        cargo = Cargo(
            plan=plan,
            flat=Flat(templates, Levels.chunk),
            weights=weights,
            anchors=list(anchors),
            shared=[t for pair in zip(anchors, velocities, strict=True) for t in pair if t is not None],
            errors=list(errors),
            is_absent=is_absent,
            history=self.histories.get(fragment, History()),
            report=self._replica.transaction.judge.report._replace(steps=report.steps * stride),
            velocities=list(velocities),
            templates=templates,
            outer=self.settings,
            hidden=self._hidden,
            members=pace.members,
            for_gpu=any(local(self.params[index]).is_cuda for index in indices),
            shares=pace.division.shares,
            sent=Sent(self._sends[indices[0]] % stride, 0 if is_absent else stride),
        )
        own = StreamedFragment(cargo, options, {"the fragment": indices}, fingerprint=0)
        own.weigh_by_samples()
        return own

    def _is_hung(self, post: Post) -> bool:
        if self._is_idle or post.waits_in or self._group.is_waiting:
            self._excused_at = time.monotonic()
        return (
            time.monotonic() - max(post.stepped_at, self._excused_at) > self._group.limits.straggler_timeout
        )

    def _mind_the_loop(self, post: Post, *, is_hung: bool) -> None:
        """Nobody else would notice that it has got stuck, or waits for a call that the others never make."""
        if is_hung:
            reason = f"it took no step for {self._group.limits.straggler_timeout:g} s"
            self._group.step_out(reason, in_background=True)
        is_stray = post.waits_in not in (None, Activity.SYNC, Activity.FINISH, Activity.STEP)
        if is_stray and self.pace.run_steps > post.run_steps and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "this worker waits in %s at step %d, which the others have passed. Members have speeds of "
                "their own, so make such calls under `if optimizer.every(n):`",
                *(post.waits_in, post.run_steps),
            )

    def _keep(self, own: StreamedFragment, outcome: Outcome, count: Count, meeting: int) -> None:
        now = time.monotonic()
        with self.changed:
            if "standings" in outcome:
                self._keep_result(own)
                self._replica.clock.note_flight(own.seconds, self.pace.bytes_for(own.sizes), own.latency)
                senders, before, has_moved = (
                    riders.riders_in(outcome),
                    self.pace.fragments,
                    "result" in outcome,
                )
                self.pace.follow(self._sizes, senders, has_moved=has_moved)
                self.histories = self.histories if self.pace.fragments == before else {}
                self._note_landed(own, outcome)
                self.reported, self._steps_before, self._is_idle = count.samples, count.steps, not has_moved
                self.reported_at = self._loaded_at
                if self.post.waits_in and any(sender.report.fresh for sender in senders):
                    self._group.renew_patience()
            self.flight_seconds, self.landed_at, self.awaits_offer = now - self.landed_at, now, True
            if reasons := riders.reasons_to_meet(outcome):
                self.ending = reasons, meeting
            else:
                self.meeting.call_off()  # after a try that was not the last
            self.changed.notify_all()

    def _note_landed(self, own: StreamedFragment, outcome: Outcome) -> None:
        arrears, told = self.arrears, outcome.copy()
        if "result" in outcome:
            told["result"] = Aggregate(tensors=[], details=None)
        if arrears.flights and set(arrears.flights[-1].outcome["standings"]) == {Standing.ABSENT}:
            arrears.flights.pop()
        arrears.count += 1
        parties = self._group.last_flight
        arrears.flights.append(Landed(own.name, told, parties, own.header.standing, own.plan["params"]))

    def _keep_result(self, own: StreamedFragment) -> None:
        plan, landing, arrears = own.plan, own.landing, self.arrears
        if own.header.standing in (Standing.SOUND, Standing.ANOMALOUS):
            history = self.histories.get(plan["fragment"], History())
            self.histories = self.histories | {plan["fragment"]: history.after(own.header.norm)}
        if landing is None:
            return
        self.settings = landing.record["settings"]
        parts = zip(
            plan["params"], landing.anchors, landing.velocities, landing.errors, landing.unsent, strict=True
        )
        for index, anchor, velocity, error, change in parts:
            self.shared[index] = Shared(
                anchor, self.shared[index].velocity if velocity is None else velocity, error
            )
            if index in arrears.changes:
                local(change).add_(local(arrears.changes[index]))
            arrears.changes[index] = change
        if arrears.records is not None:
            arrears.records.append((plan["params"], self.settings, landing.record))
            if len(arrears.records) > _TURNS_ON_RECORD * len(self._fragments):
                arrears.records = None


class _Flight(MeanExchange):
    def __init__(self, own: StreamedFragment, meeting: Meeting) -> None:
        super().__init__(own)
        self._meeting = meeting

    def conclude(self, group: Group, outcome: Outcome) -> None:
        if riders.reasons_to_meet(outcome):
            outcome["meeting"] = self._meeting.propose(group)


def _alias(tensor: Tensor) -> Tensor:
    return local(tensor).detach()
