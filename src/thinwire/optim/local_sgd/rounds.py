"""What a step of LocalSGD does, and when.

A call writes its tasks on an agenda, and strikes each out once it is done. So a call that failed can be
finished by the next, and a joiner, who is given the agenda, enters the very call that the members are in.

    average    in the warm-up: take the mean of the gradients, and step
    take       set a fragment aside
    send       start its transfer, which changes no state
    relay      start the second hop, likewise
    land       wait, step the anchors, and return to them. If the loop had set some of the weights, it is
               done once more for those, with the mean of the weights as their anchors
    count      the step is over
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire.comm import describe_workers
from thinwire.comm.shards import local
from thinwire.elastic import DroppedError, ElasticGroup, uninterrupted
from thinwire.errors import NonFiniteError, warn
from thinwire.exchange.codec import Dense
from thinwire.exchange.mean import Report, Standing
from thinwire.optim.accelerated import SAME_GRADIENTS
from thinwire.optim.local_sgd import warmup
from thinwire.optim.local_sgd.link import (
    OVERWRITTEN,
    SYNC,
    TO_COMPARE,
    DriftError,
    Link,
    Offer,
    Outcome,
    Stage,
)
from thinwire.optim.local_sgd.weighing import History, weigh
from thinwire.optim.local_sgd.worker import COUNT, Worker
from thinwire.optim.loss_scale import Scaling
from thinwire.optim.voting.replica import STEP
from thinwire.sync.model.statistics import Statistics
from thinwire.sync.model.untrained import Remainder

logger = logging.getLogger(__name__)

_CAUSES = {Standing.NON_FINITE: "an inf or NaN", Standing.ANOMALOUS: "an unusually large pseudo-gradient"}


class Rounds:
    """`has_skipped` says whether this worker's last step was not taken."""

    def __init__(self, worker: Worker, link: Link, remainder: Remainder, statistics: Statistics) -> None:
        self.has_skipped = False
        self.worker, self.link, self._statistics = worker, link, statistics
        self._remainder = remainder if link.group.size > 1 or isinstance(link.group, ElasticGroup) else None
        self._to_compare: list[str] = []
        self._offer: Offer | None = None  # for the mean under way. It follows from the worker's state
        self._has_just_joined = False

    def step(self, scaling: Scaling, closure: Callable[[], Any] | None) -> Any:
        """`closure` is for an inner optimizer that calls it itself."""
        worker, loss, self.has_skipped = self.worker, None, False
        while True:
            try:
                if self.link.join():
                    self._offer, self._has_just_joined = None, True
                    worker.edits.load({})
                    worker.overwritten = []
                self._agree()
                if COUNT not in worker.progress.agenda:
                    self._work(scaling)  # what is left of a sync() that failed
                    loss = self._begin_step(scaling, closure)
                self._work(scaling)
                return loss
            except DroppedError:
                continue

    def sync(self, scaling: Scaling) -> None:
        worker, progress = self.worker, self.worker.progress
        if not worker.anchors.of:
            worker.forget_agreement()  # which makes the weights equal
        self._agree()
        if not worker.anchors.of:
            return
        self.link.meet(SYNC)
        self._work(scaling)
        progress.agenda += [["land"]] if progress.flight else []
        for fragment in progress.stale:
            progress.agenda += [["take", fragment, progress.steps, False], ["land"]]
        self._work(scaling)
        if indices := self._set_differently():
            flight = {"fragment": 0, "params": indices, "step": progress.steps, "is_regular": False}
            progress.flight, progress.agenda = {**flight, "is_reset": True}, [["land"]]
            worker.is_absent = False
            self._work(scaling)

    def _set_differently(self) -> list[int]:
        """The parameters that a loop has set since their last round, unless all loops did the same."""
        worker = self.worker
        changed = [param for param in worker.synced if worker.edits.has_changed(param)]
        own = [worker.indices_of(changed), hash_tensors([local(param) for param in changed])]
        replicas = self.link.share(SYNC, self.link.site.share(SYNC, own))
        if all(shards == replicas[0] for shards in replicas):
            return []
        return sorted({index for shards in replicas for indices, _ in shards for index in indices})

    def _agree(self) -> None:
        worker, site = self.worker, self.link.site
        if worker.is_agreed:
            return
        worker.follow_parameters()
        shard, is_first = f"{site.index} of {site.size}", worker.progress.steps == 0 or worker.anchors.of
        agree = partial(worker.agree, topic=STEP, shard=shard, remainder=self._remainder)
        indices, differing, has_twins = self.link.agree(agree)
        before = [list(map(id, fragment)) for fragment in worker.fragments]
        worker.adopt(indices, with_anchors=not worker.is_warming_up)
        if before and before != [list(map(id, fragment)) for fragment in worker.fragments]:
            worker.histories.clear()
            worker.progress.stale = list(range(len(before))) if worker.progress.stale else []
        self._offer, self._to_compare = None, []
        self.link.release()
        # After a warm-up on several kinds of processor, the last bits are expected to differ.
        if differing and is_first and self._is_speaker:
            logger.warning(
                "%d tensors differed between workers before step %d: all now hold those of worker 0",
                differing,
                worker.progress.steps + 1,
            )
        if has_twins:
            warn(SAME_GRADIENTS)

    def _begin_step(self, scaling: Scaling, closure: Callable[[], Any] | None) -> Any:
        worker, progress, options = self.worker, self.worker.progress, self.worker.options
        if worker.is_warming_up:
            progress.agenda = [["average"], COUNT]
            return None
        overflowed = scaling.is_active and self.link.site.any(scaling.overflowed)
        scaling.report(overflowed=overflowed)
        worker.take_back_unsent(list(worker.unsent))
        skipped = worker.inner.skipped
        loss = None if overflowed else worker.inner.step(scaling.factor, closure)
        if overflowed or worker.inner.skipped > skipped:
            self._skip()
        step, agenda = progress.steps + 1, list[list[Any]]()
        fragment = options.fragment_due(step)
        if progress.flight is not None:
            age = step - progress.flight["step"]
            if age >= options.delay or fragment is not None:
                agenda.append(["land"])
            elif age == (options.delay + 1) // 2:
                agenda.append(["relay"])
        if fragment is not None:
            agenda += [["take", fragment, step, True], ["send" if options.delay else "land"]]
        progress.agenda, progress.stale = [*agenda, COUNT], list(range(options.fragments))
        return loss

    def _work(self, scaling: Scaling) -> None:
        progress, undone = self.worker.progress, set[int]()
        while progress.agenda:
            match progress.agenda[0]:
                case ["average"]:
                    self._average(scaling)
                case ["land"]:
                    undone |= self._land(self._carry("land", self._propose))
                case ["send" | "relay" as stage]:
                    self._carry(stage, self._propose)
                    del progress.agenda[0]
                case ["take", fragment, step, is_regular]:
                    self._take(fragment, step, is_regular)
                    # With no steps of its own to show, it would only water the mean down.
                    self.worker.is_absent = self._has_just_joined or fragment in undone
                    del progress.agenda[0]
                case _:
                    progress.steps, progress.agenda, self._has_just_joined = progress.steps + 1, [], False

    def _average(self, scaling: Scaling) -> None:
        worker, progress = self.worker, self.worker.progress
        site, is_absent = self.link.site, self._has_just_joined
        outcome = self._carry(
            "land", lambda: warmup.offer_gradients(worker, site, scaling, is_absent=is_absent)
        )
        self._offer = None
        self.link.release()
        scaling.report(overflowed="mean" not in outcome)
        if "mean" in outcome:
            with uninterrupted():
                warmup.take_gradients(worker, outcome["mean"], scaling)
                worker.inner.step(scaling.factor)
                del progress.agenda[0]
        else:
            progress.agenda, self._has_just_joined = [], False
            self._skip()
        # Overflows are how a scaler finds its scale, and so are no news.
        self._note(outcome, f"step {progress.steps + 1}", logs=not scaling.is_active)

    def _skip(self) -> None:
        self.has_skipped = True
        self._statistics.restore()

    def _take(self, fragment: int, step: int, is_regular: bool) -> None:
        worker, progress = self.worker, self.worker.progress
        indices = worker.indices_of(worker.fragments[fragment])
        params = worker.fragments[fragment]
        jumped = [index for index, p in zip(indices, params, strict=True) if worker.edits.has_jumped(p)]
        worker.overwritten = sorted(set().union(*self.link.site.share(STEP, jumped)))
        worker.take_back_unsent(params)
        worker.edits.settle(params)
        if is_regular and worker.options.delay:
            worker.remember_weights(worker.flat_of(indices))
        progress.flight = {"fragment": fragment, "params": indices, "step": step, "is_regular": is_regular}
        progress.stale = [other for other in progress.stale if other != fragment]

    def _carry(self, stage: Stage, propose: Callable[[], Offer]) -> Outcome:
        while True:
            self._offer = self._offer or propose()
            try:
                outcome = self.link.carry(stage, self._offer)
            except Exception as error:
                self._offer = None
                if isinstance(error, DriftError):
                    self.worker.forget_agreement()
                raise
            if "unions" not in outcome:
                return outcome
            self.link.release()
            self._offer, unions = None, outcome["unions"]
            self.worker.overwritten, self._to_compare = list(unions[OVERWRITTEN]), unions[TO_COMPARE]

    def _propose(self) -> Offer:
        worker, options, site = self.worker, self.worker.options, self.link.site
        flight = worker.progress.flight
        assert flight is not None
        flat = worker.flat_of(flight["params"])
        is_reset = flight.get("is_reset", False)
        values = worker.weights(flat) if is_reset else worker.pseudo_gradient(flat)
        norm, history = flat.norm(values, site), worker.histories.get(flight["fragment"], History())
        if not math.isfinite(norm):
            standing = Standing.NON_FINITE
        elif worker.is_absent:
            standing = Standing.ABSENT
        elif options.skip_anomaly and norm > history.limit and not is_reset:
            standing = Standing.ANOMALOUS
        else:
            standing = Standing.SOUND
        if standing is not Standing.SOUND:
            values.zero_()
        elif not is_reset:
            worker.add_errors(flat, values)
        # A scheduler may change the outer settings during a flight. Then only the next hash can tell.
        is_prompt = not (options.delay and flight["is_regular"])
        settings = {"the fragment": flight["params"], **worker.settings(inner=False, outer=is_prompt)}
        turn, remainder = flight["step"] * options.fragments // options.sync_interval, self._remainder
        hashes = [worker.hash_shared(flat), remainder and remainder.fingerprint(turn)]
        # One worker's model may change alone, and the others could not know that it waits to compare.
        has_changed = remainder is not None and not remainder.is_agreed
        shards = site.share(STEP, [hashes, has_changed])
        state_hash = hash_json([theirs for theirs, _ in shards])
        to_compare = ["the model"] if any(changed for _, changed in shards) else self._to_compare
        settings |= {OVERWRITTEN: worker.overwritten, TO_COMPARE: to_compare}
        report = Report(STEP, flight["step"], hash_json(settings), state_hash, norm, standing)
        if is_reset:
            return Offer(values, Dense(), report, settings, partial(weigh, temperature=None))
        weights = partial(weigh, temperature=options.norm_temperature)
        return Offer(values, options.compress, report, settings, weights, options.sign_consensus)

    def _land(self, outcome: Outcome) -> set[int]:
        """Returns the fragments in which this worker's own steps were undone."""
        worker, progress, bound = self.worker, self.worker.progress, self.worker.options.clip_pseudo_grad
        flight = progress.flight
        assert self._offer is not None and flight is not None
        flat, own, mean = worker.flat_of(flight["params"]), self._offer.report, outcome.get("mean")
        is_reset = flight.get("is_reset", False)
        settings = None if is_reset else worker.anchors.settings
        if mean is not None:
            mean = mean.to(self._offer.values.device)
            if bound is not None and not is_reset and (norm := flat.norm(mean, self.link.site)) > bound:
                mean = mean * (bound / norm)
            self.link.journal(lambda: [flight["params"], settings, mean])
        with uninterrupted():
            if self._offer.settings[TO_COMPARE]:
                worker.forget_agreement()
            sent, self._offer = self.link.release(), None
            if mean is not None:
                worker.move_anchors(flight["params"], settings, mean)
            if is_reset:
                worker.sent = {}
                worker.edits.settle(flat.params)
                for param in flat.params:
                    worker.errors.pop(param, None)
                    worker.unsent.pop(param, None)
            elif own.standing is Standing.SOUND and sent is not None:
                worker.keep_losses(flat, sent)
            if own.standing is Standing.NON_FINITE:
                worker.return_to_anchors(worker.synced)  # or the other fragments would spoil this one again
                worker.inner.forget()
                self._statistics.restore()
                worker.unsent.clear()
                worker.edits.settle(worker.synced)
                worker.is_absent |= bool(worker.overwritten)
            else:
                waiting = set(worker.flat_of(worker.overwritten).params)
                params = [p for p in flat.params if p not in waiting and not worker.edits.has_jumped(p)]
                worker.return_to_anchors(params, keep_progress=own.standing is not Standing.ANOMALOUS)
            if flight["is_regular"] and own.standing in (Standing.SOUND, Standing.ANOMALOUS):
                history = worker.histories.get(flight["fragment"], History())
                worker.histories[flight["fragment"]] = history.after(own.norm)
            worker.sent, progress.flight = {}, None
            if worker.overwritten:
                progress.flight = {**flight, "params": worker.overwritten, "is_regular": False}
                progress.flight["is_reset"], worker.overwritten = True, []
            else:
                del progress.agenda[0]
        self._note(outcome, f"the round of step {flight['step']}", logs=True)
        if own.standing is Standing.NON_FINITE:
            return set(range(worker.options.fragments))
        return {flight["fragment"]} if own.standing is Standing.ANOMALOUS else set()

    def _note(self, outcome: Outcome, what: str, *, logs: bool) -> None:
        progress, link, standings = self.worker.progress, self.link, outcome["standings"]
        ranks = {kind: [rank for rank, theirs in enumerate(standings) if theirs == kind] for kind in _CAUSES}
        found = [
            f"{_CAUSES[kind]} on {describe_workers(link.numbers_of(r))}" for kind, r in ranks.items() if r
        ]
        causes, is_skipped = " and ".join(found), "mean" not in outcome
        if is_skipped and not found:  # nobody had anything to send
            return
        if found and logs and self._is_speaker:
            logger.warning("%s %s %s", what, "was skipped for" if is_skipped else "left out", causes)
        progress.skipped += is_skipped
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if is_skipped else 0
        if (count := progress.skipped_in_a_row) >= self.worker.options.max_skips:
            if not link.outlasts(ranks[Standing.NON_FINITE]):
                raise NonFiniteError(
                    f"{what} was skipped, which makes {count} in a row, for {causes}. The weights are "
                    "intact: check the data, lower lr, or train in bf16 or fp32."
                )
            progress.skipped_in_a_row = 0

    @property
    def _is_speaker(self) -> bool:
        return self.link.group.rank == self.link.site.index == 0
