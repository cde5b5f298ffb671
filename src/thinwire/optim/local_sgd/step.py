"""What a step of LocalSGD does, and when.

A call writes its tasks on an agenda, and removes each once it is done. So a call that failed can be
finished by the next, and a joiner, who is given the agenda, enters the very call that the members are in.

    average    in the warm-up: take the mean of the gradients, and step
    take       set a fragment aside
    send       start its transfer, which changes no state
    relay      start the second hop, likewise
    land       wait, step the anchors, and return to them. If the loop had set some of the weights, it is
               done once more for those, with the mean of the weights as their anchors
    count      the step is over
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire._utils.shards import local
from thinwire.exchange import Activity, Header, Standing
from thinwire.exchange.codec import Dense
from thinwire.optim.local_sgd import warmup
from thinwire.optim.local_sgd.proposal import OVERWRITTEN, TO_COMPARE, Contribution, MeanProposal, Stage
from thinwire.optim.local_sgd.replica import LocalReplica
from thinwire.optim.local_sgd.weighing import History, weigh
from thinwire.optim.local_sgd.worker import COUNT
from thinwire.optim.loss_scale import Scaling
from thinwire.sync import Outcome
from thinwire.sync.model.buffer_backup import BufferBackup

STEP, SYNC = Activity.STEP, Activity.SYNC


class Step:
    """One call of `step()` or `sync()`. `is_skipped` says whether this worker's own step was not taken."""

    def __init__(self, replica: LocalReplica, scaling: Scaling, buffer_backup: BufferBackup) -> None:
        self.is_skipped = False
        self._replica, self._scaling, self._buffer_backup = replica, scaling, buffer_backup
        self.worker, self._site = replica.worker, replica.replicas.site
        self._undone: set[int] = set()  # the fragments in which this worker's own steps were undone

    def take(self, closure: Callable[[], Any] | None) -> Any:
        """`closure` is for an inner optimizer that calls it itself."""
        loss = None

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
        if not self.worker.anchors.of:
            self.worker.forget_agreement()  # the next one makes the weights equal
        return self._replica.transaction.run_if_member(self._end_round)

    def _end_round(self) -> None:
        worker, progress = self.worker, self.worker.progress
        if not worker.anchors.of:
            return
        self._replica.transaction.meet(SYNC)
        self._work()
        progress.agenda += [["land"]] if progress.flight else []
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
        worker, progress, options = self.worker, self.worker.progress, self.worker.options
        if worker.is_warming_up:
            progress.agenda = [["average"], COUNT]
            return None
        overflowed = scaling.is_active and self._site.any(scaling.overflowed)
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

    def _work(self) -> None:
        replica, progress, self._undone = self._replica, self.worker.progress, set()
        while progress.agenda:
            match progress.agenda[0]:
                case ["average"]:
                    self._commit("land", self._contribute_gradients, self._take_mean_gradients)
                case ["land"]:
                    self._commit("land", self._contribute_fragment, self._land)
                case ["send" | "relay" as stage]:
                    self._commit(stage, self._contribute_fragment, lambda _: self._finish_task())
                case ["take", fragment, step, is_regular]:
                    self._take(fragment, step, is_regular)
                    # With no steps of its own to show, it would only water the mean down.
                    self.worker.is_absent = replica.has_just_joined or fragment in self._undone
                    self._finish_task()
                case _:
                    progress.steps, progress.agenda, replica.has_just_joined = progress.steps + 1, [], False

    def _finish_task(self) -> None:
        del self.worker.progress.agenda[0]

    def _commit(
        self, stage: Stage, make: Callable[[], Contribution], apply: Callable[[Outcome], Any]
    ) -> None:
        def propose() -> MeanProposal:
            self._replica.contribution = self._replica.contribution or make()
            return MeanProposal(self._replica, stage, apply)

        self._replica.transaction.exchange_and_apply(propose)

    def _contribute_gradients(self) -> Contribution:
        is_absent = self._replica.has_just_joined
        return warmup.contribute_gradients(self.worker, self._site, self._scaling, is_absent=is_absent)

    def _take_mean_gradients(self, outcome: Outcome) -> None:
        worker, scaling, self._replica.contribution = self.worker, self._scaling, None
        scaling.report(overflowed="result" not in outcome)
        if "result" in outcome:
            warmup.take_gradients(worker, outcome["result"]["tensors"][0], scaling)
            worker.inner.step(scaling.factor)
            self._finish_task()
        else:
            worker.progress.agenda, self._replica.has_just_joined = [], False
            self._skip()

    def _skip(self) -> None:
        self.is_skipped = True
        self._buffer_backup.restore()

    def _take(self, fragment: int, step: int, is_regular: bool) -> None:
        worker, progress = self.worker, self.worker.progress
        indices = worker.indices_of(worker.fragments[fragment])
        params = worker.fragments[fragment]
        jumped = [index for index, p in zip(indices, params, strict=True) if worker.edits.has_jumped(p)]
        worker.overwritten = sorted(set().union(*self._site.share(STEP, jumped)))
        worker.take_back_unsent(params)
        worker.edits.settle(params)
        if is_regular and worker.options.delay:
            worker.remember_weights(worker.flat_of(indices))
        progress.flight = {"fragment": fragment, "params": indices, "step": step, "is_regular": is_regular}
        progress.stale = [other for other in progress.stale if other != fragment]

    def _contribute_fragment(self) -> Contribution:
        worker, options, site, replica = self.worker, self.worker.options, self._site, self._replica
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
        turn, untrained = flight["step"] * options.fragments // options.sync_interval, replica.untrained
        is_watched = not replica.replicas.is_alone
        hashes = [worker.hash_shared(flat), is_watched and untrained.fingerprint(turn)]
        # One worker's model may change alone, and the others could not know that it waits to compare.
        has_changed = is_watched and not untrained.is_agreed
        shards = site.share(STEP, [hashes, has_changed])
        state_hash = hash_json([theirs for theirs, _ in shards])
        to_compare = ["the model"] if any(changed for _, changed in shards) else replica.to_compare
        settings |= {OVERWRITTEN: worker.overwritten, TO_COMPARE: to_compare}
        header = Header(STEP, flight["step"], hash_json(settings), state_hash, standing, norm)
        name = f"the round of step {flight['step']}"
        if is_reset:
            return Contribution(name, values, Dense(), header, settings, partial(weigh, temperature=None))
        weights = partial(weigh, temperature=options.norm_temperature)
        return Contribution(name, values, options.compress, header, settings, weights, options.sign_consensus)

    def _land(self, outcome: Outcome) -> Any:
        """Steps the anchors and returns to them. It returns the outer step, for a joiner to repeat."""
        worker, progress, bound = self.worker, self.worker.progress, self.worker.options.clip_pseudo_grad
        flight, own, outer_step = progress.flight, self._replica.contribution, None
        assert own is not None and flight is not None
        flat, is_reset = worker.flat_of(flight["params"]), flight.get("is_reset", False)
        if "result" in outcome:
            mean = outcome["result"]["tensors"][0].to(own.values.device)
            if bound is not None and not is_reset and (norm := flat.norm(mean, self._site)) > bound:
                mean = mean * (bound / norm)
            outer_step = flight["params"], None if is_reset else worker.anchors.settings, mean
            worker.move_anchors(*outer_step)
        self._replica.contribution = None
        if own.settings[TO_COMPARE]:
            worker.forget_agreement()
        if is_reset:
            worker.sent = {}
            worker.edits.settle(flat.params)
            for param in flat.params:
                worker.errors.pop(param, None)
                worker.unsent.pop(param, None)
        elif own.header.standing is Standing.SOUND and own.mean is not None:
            worker.keep_losses(flat, own.mean)
        self._return_to_anchors(flat.params, flight["fragment"], own.header.standing)
        if flight["is_regular"] and own.header.standing in (Standing.SOUND, Standing.ANOMALOUS):
            history = worker.histories.get(flight["fragment"], History())
            worker.histories[flight["fragment"]] = history.after(own.header.norm)
        worker.sent, progress.flight = {}, None
        if worker.overwritten:
            progress.flight = {**flight, "params": worker.overwritten, "is_regular": False}
            progress.flight["is_reset"], worker.overwritten = True, []
        else:
            self._finish_task()
        return outer_step

    def _return_to_anchors(self, params: list[Tensor], fragment: int, standing: Standing) -> None:
        worker = self.worker
        if standing is Standing.NON_FINITE:
            worker.return_to_anchors(worker.synced)  # or the other fragments would spoil this one again
            worker.inner.forget()
            self._buffer_backup.restore()
            worker.unsent.clear()
            worker.edits.settle(worker.synced)
            worker.is_absent |= bool(worker.overwritten)
            self._undone |= set(range(worker.options.fragments))
            return
        waiting = set(worker.flat_of(worker.overwritten).params)
        params = [param for param in params if param not in waiting and not worker.edits.has_jumped(param)]
        worker.return_to_anchors(params, keep_progress=standing is not Standing.ANOMALOUS)
        if standing is Standing.ANOMALOUS:
            self._undone.add(fragment)
