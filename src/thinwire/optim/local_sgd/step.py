"""What a step of LocalSGD does, and when.

A call writes its tasks on an agenda, and removes each once it is done. So a call that failed can be
finished by the next, and a joiner, who is given the agenda, enters the very call that the members are in.

    average    in the warm-up: take the mean of the gradients, and step
    stream     under `bits`: put before itself whichever of the next three are due
    meet       at a member's own pace: wait for the others, and put before the rest what they have met for
    admit      let joiners in
    take       set a fragment aside
    send       start its exchange in the background, which changes no state
    land       wait for it, step the anchors, and return to them. If the loop had set some of the weights, it
               is done once more for those, with the mean of the weights as their anchors
    count      the step is over
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.hashing import hash_tensors
from thinwire._utils.shards import local
from thinwire.exchange import Activity, Standing
from thinwire.optim.local_sgd.replica import LocalReplica
from thinwire.optim.local_sgd.rounds import warmup
from thinwire.optim.local_sgd.rounds.fragment import Cargo, Fragment, StreamedFragment
from thinwire.optim.local_sgd.rounds.landing import land
from thinwire.optim.local_sgd.rounds.proposal import (
    OVERWRITTEN,
    TO_COMPARE,
    Contribution,
    MeanProposal,
    is_ordinary,
)
from thinwire.optim.local_sgd.state.worker import COUNT
from thinwire.optim.local_sgd.streaming import riders, stream
from thinwire.optim.local_sgd.streaming.meeting import Meeting
from thinwire.optim.local_sgd.streaming.pace import BoundedPace
from thinwire.optim.loss_scale import Scaling
from thinwire.sync import Outcome

STEP, SYNC = Activity.STEP, Activity.SYNC


class Step:
    """One call of `step()` or `sync()`. `is_skipped` says whether this worker's own step was not taken."""

    def __init__(self, replica: LocalReplica, scaling: Scaling) -> None:
        self.is_skipped = False
        self._replica, self._scaling = replica, scaling
        self.worker, self._site = replica.worker, replica.replicas.site

    def take(self, closure: Callable[[], Any] | None) -> Any:
        """`closure` is for an inner optimizer that calls it itself."""
        loss, self._replica.notes = None, None

        def work() -> None:
            nonlocal loss
            if COUNT not in self.worker.progress.agenda:
                self._work()  # what is left of a sync() that failed
                loss = self._begin_step(closure)
            self._work()

        self._replica.transaction.run(work)
        return loss

    def sync(self) -> bool:
        """Returns False on a worker that is not a member."""
        if not (self.worker.anchors.of or self.worker.is_alone):
            self.worker.forget_agreement()  # the next one makes the weights equal
        return self._replica.transaction.run_if_member(self._end_round)

    def _end_round(self) -> None:
        worker, progress = self.worker, self.worker.progress
        if not worker.anchors.of:
            return
        self._replica.transaction.meet(SYNC)
        self._work()
        progress.agenda += [["land"]] if progress.flight else []
        self._work()  # which may change the fragments
        for fragment in progress.stale:
            progress.agenda += [["take", fragment, progress.steps, False], ["land"]]
        self._work()
        if indices := self._set_differently():
            flight = {"fragment": 0, "params": indices, "step": progress.steps, "is_regular": False}
            progress.flight, progress.agenda = {**flight, "is_reset": True}, [["land"]]
            worker.is_absent = False
            self._work()

    def _set_differently(self) -> list[int]:
        """The parameters that a loop has set since their last round, unless all loops did the same."""
        worker = self.worker
        changed = [param for param in worker.synced if worker.edits.has_changed(param)]
        own = [worker.indices_of(changed), hash_tensors([local(param) for param in changed])]
        shards = self._site.share(SYNC, own)
        replicas = self._replica.replicas.group.across_replicas(SYNC, lambda group: group.share(SYNC, shards))
        if all(theirs == replicas[0] for theirs in replicas):
            return []
        return sorted({index for theirs in replicas for indices, _ in theirs for index in indices})

    def _begin_step(self, closure: Callable[[], Any] | None) -> Any:
        scaling = self._scaling
        worker, progress = self.worker, self.worker.progress
        progress.advance = 1
        step = None if self._replica.own_pace else progress.steps
        self._replica.transaction.observe_gradients(step, scaling.factor)
        if worker.is_warming_up:
            progress.agenda = [["average"], COUNT]
            return None
        overflowed = scaling.is_active and self._site.any(scaling.overflowed)
        scaling.report(overflowed=overflowed)
        if worker.is_alone and not worker.inner.needs_closure:  # it has no anchors to return to
            overflowed = overflowed or self._site.any(not _are_finite(worker.synced))
            self._note_own_skip(is_skipped=overflowed)
        worker.take_back_unsent(list(worker.unsent))
        skipped = worker.inner.skipped
        loss = None if overflowed else worker.inner.step(scaling.factor, closure)
        if overflowed or worker.inner.skipped > skipped:
            self._skip()
        progress.stale = [] if worker.is_alone else list(range(len(worker.fragments)))
        self._replica.clock.tick(self._replica.replicas.group.seconds_waited)
        own_pace = self._replica.own_pace
        progress.agenda = [
            *(own_pace.count_step() if own_pace else self._tasks_after(progress.steps + 1)),
            COUNT,
        ]
        return loss

    def _note_own_skip(self, *, is_skipped: bool) -> None:
        progress, transaction = self.worker.progress, self._replica.transaction
        if is_skipped:
            outcome = Outcome(standings=[Standing.NON_FINITE])
            transaction.note_skips(f"step {progress.steps + 1}", outcome, is_news=not self._scaling.is_active)
        else:
            progress.skipped_in_a_row = 0

    def _tasks_after(self, step: int) -> list[list[Any]]:
        options, flight, tasks = self.worker.options, self.worker.progress.flight, list[list[Any]]()
        if options.bits is not None:
            return [] if self.worker.is_alone else [stream.STREAM]
        fragment = options.fragment_due(step)
        if flight is not None:  # after a load it has yet to be sent
            tasks.append(
                ["land" if step - flight["step"] >= options.delay or fragment is not None else "send"]
            )
        if fragment is not None:
            tasks += [["take", fragment, step, True], ["send" if options.delay else "land"]]
        return tasks

    def _work(self) -> None:
        replica, progress = self._replica, self.worker.progress
        replica.undone = set()
        while progress.agenda:
            match progress.agenda[0]:
                case ["average"]:
                    self._commit(self._contribute_gradients, self._take_mean_gradients)
                case ["land"]:
                    self._commit(self._contribute_fragment, self._land)
                case ["send" | "relay"]:  # the second is in checkpoints of release 0.1.0
                    if replica.in_background:
                        replica.transaction.launch(self._propose(self._contribute_fragment))
                    self._finish_task()
                case ["meet"] if replica.own_pace:
                    progress.agenda[:1] = replica.own_pace.meet_in_step()
                case ["admit"]:
                    self._finish_task()
                    replica.transaction.admit()
                case ["stream"] if replica.own_pace:
                    replica.own_pace.offer()
                    self._finish_task()
                case ["stream"]:
                    tasks = stream.next_tasks(
                        self.worker, replica.contribution, has_arrived=self._has_arrived()
                    )
                    progress.agenda[:1] = [*tasks, stream.STREAM] if tasks else []
                case ["take", fragment, step, is_regular]:
                    self._take(fragment, step, is_regular)
                    # With no steps of its own to show, it would only water the mean down.
                    self.worker.is_absent = replica.has_just_joined or fragment in replica.undone
                    self._finish_task()
                case _:
                    progress.steps, progress.agenda, replica.has_just_joined = progress.next_step, [], False
                    replica.last_step = progress.steps
                    self._deliver_news()

    def _has_arrived(self) -> bool:
        """Under "auto", whether the flight can land before it is due. A meeting brings that step forward.

        All shards get the same answer.
        """
        replica, own, progress = self._replica, self._replica.contribution, self.worker.progress
        if own is None or own.meeting is None or own.flight is None or progress.flight is None:
            return False
        flight, step = own.flight, progress.steps + 1
        if step >= progress.flight["due"]:
            return False
        has_outcome = flight.done() and flight.exception() is None
        is_ready = has_outcome and is_ordinary(own, flight.result())
        are_ready, may_pass = zip(
            *self._site.gather([int(is_ready), int(own.meeting.may_pass(step))]), strict=True
        )
        if not all(may_pass):
            meeting = replica.transaction.outcome_of(MeanProposal(replica)).get("meeting", 0)
            if meeting := max(self._site.gather([meeting]))[0]:
                progress.flight["due"] = min(progress.flight["due"], meeting)
        return all(are_ready)

    def _deliver_news(self) -> None:
        replica, progress, pace = self._replica, self.worker.progress, self.worker.progress.pace
        if replica.replicas.is_alone and self.worker.options.in_background:
            own = [replica.replicas.number, *replica.optimizer.note]
            replica.notes = riders.notes_in(self._site.share(STEP, own))
        if not isinstance(pace, BoundedPace):
            return
        if due := [entries for step, entries in pace.news if step <= progress.steps]:
            replica.notes, pace.news = riders.notes_in(due[-1]), pace.news[len(due) :]

    def _finish_task(self) -> None:
        del self.worker.progress.agenda[0]

    def _propose(
        self, make: Callable[[], Contribution], apply: Callable[[Outcome], Any] = id
    ) -> MeanProposal:
        replica = self._replica
        if replica.contribution is None:
            own = make()
            own.rider, replica.contribution = replica.rider(), own
        return MeanProposal(replica, apply)

    def _commit(self, make: Callable[[], Contribution], apply: Callable[[Outcome], Any]) -> None:
        replica = self._replica
        outcome = replica.transaction.exchange_and_apply(lambda: self._propose(make, apply))
        is_step = COUNT in self.worker.progress.agenda
        has_joiner = riders.reasons_of(riders.riders_in(outcome)) & riders.Reason.JOINER
        if is_step and has_joiner and not replica.must_agree:
            replica.transaction.admit()

    def _contribute_gradients(self) -> Contribution:
        is_absent = self._replica.has_just_joined
        report = self._replica.transaction.judge.report.encode(self._site)
        return warmup.contribute_gradients(
            self.worker, self._site, self._scaling, report, is_absent=is_absent
        )

    def _take_mean_gradients(self, outcome: Outcome) -> None:
        worker, scaling, self._replica.contribution = self.worker, self._scaling, None
        scaling.report(overflowed="result" not in outcome)
        if "result" in outcome:
            warmup.take_gradients(worker, outcome["result"]["tensors"][0], scaling)
            worker.inner.step(scaling.factor)
            self._finish_task()
        else:
            worker.progress.agenda, worker.progress.advance, self._replica.has_just_joined = [], 0, False
            self._skip()

    def _skip(self) -> None:
        self.is_skipped = True
        self._replica.buffer_backup.restore()

    def _take(self, fragment: int, step: int, is_regular: bool) -> None:
        worker, progress = self.worker, self.worker.progress
        indices = worker.indices_of(worker.fragments[fragment])
        params = worker.fragments[fragment]
        # Under "auto" each such flight calls for a meeting, so one must do for the whole model.
        checked = worker.synced if worker.options.is_auto else params
        jumped = worker.indices_of(list(filter(worker.edits.has_jumped, checked)))
        left_over = set(worker.overwritten) & set(worker.indices_of(checked))  # from a dropped flight
        worker.overwritten = sorted(left_over.union(*self._site.share(STEP, jumped)))
        worker.take_back_unsent(params)
        worker.edits.settle(params)
        flight: dict[str, Any] = {"fragment": fragment, "params": indices, "step": step}
        flight["is_regular"] = is_regular
        if worker.options.bits is not None:
            flight |= stream.plan_flight(worker, fragment, step, is_regular=is_regular)
        if worker.options.bits is not None or (is_regular and worker.options.delay):
            looks_ahead = is_regular and progress.pace is not None and progress.pace.members > 1
            ahead = stream.steps_ahead(flight.get("interval", 0)) if looks_ahead else 0
            worker.remember_weights(worker.flat_of(indices), ahead)
        progress.flight = flight
        if worker.options.bits is None or not is_regular:  # else what is not sent stays in the weights
            progress.stale = [other for other in progress.stale if other != fragment]

    def _contribute_fragment(self) -> Contribution:
        worker, options, replica = self.worker, self.worker.options, self._replica
        flight, untrained = worker.progress.flight, replica.untrained
        assert flight is not None
        # A scheduler may change the outer settings during a flight. Then only the next hash can tell.
        is_prompt = options.bits is None and not (options.delay and flight["is_regular"])
        settings = {"the fragment": flight["params"], **worker.settings(inner=False, outer=is_prompt)}
        is_watched, is_streamed = not replica.replicas.is_alone, options.bits is not None
        if is_streamed:  # a flight may leave at every step, and a frozen base may be large
            turn, since = divmod(flight.get("number", 0), stream.FLIGHTS_BETWEEN_CHECKS)
            if replica.own_pace and flight["is_regular"]:
                turn, since = replica.own_pace.disputed_turn, 0
            fingerprint = is_watched and not (since and flight["is_regular"]) and untrained.fingerprint(turn)
        else:
            turn = flight["step"] * options.fragments // options.sync_interval
            fingerprint = is_watched and untrained.fingerprint(turn)
        # One worker's model may change alone, and the others could not know that it waits to compare.
        has_changed = self._site.any(is_watched and not untrained.is_agreed)
        settings |= {OVERWRITTEN: worker.overwritten}
        settings |= {TO_COMPARE: ["the model"] if has_changed else replica.to_compare}
        cargo = Cargo.of(worker, replica.transaction.judge.report)
        if is_streamed and not flight.get("is_reset"):
            streamed = StreamedFragment(cargo, options, settings, fingerprint)
            if replica.own_pace:
                streamed.weigh_by_samples()
            elif options.is_auto and flight["is_regular"]:
                streamed.meeting = Meeting(worker.progress.steps + 1)
            return streamed
        (own := Fragment(cargo, options, settings, fingerprint)).prepare(self._site)
        return own

    def _land(self, outcome: Outcome) -> Any:
        outer_step = land(self._replica, outcome)
        if self.worker.progress.flight is None:
            self._finish_task()
        return outer_step


def _are_finite(params: list[Tensor]) -> bool:
    """Of their gradients, with one wait for the device. Any inf or NaN shows in a sum."""
    parts = [local(param.grad) for param in params if param.grad is not None]
    sums = [(part._values() if part.is_sparse else part).sum(dtype=torch.float32) for part in parts]
    return not sums or bool(torch.stack([each.to(sums[0].device) for each in sums]).isfinite().all())
