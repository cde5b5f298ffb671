"""LocalSGD's `Replica`. Its shared state is anchors and outer state, or in the warm-up the weights."""

import copy
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire._utils.deferred import resolved
from thinwire._utils.shards import local
from thinwire.errors import InputError
from thinwire.exchange import Activity
from thinwire.exchange.mean import roll_call
from thinwire.optim.local_sgd.rounds.fragment import StreamedFragment, decode
from thinwire.optim.local_sgd.rounds.landing import land
from thinwire.optim.local_sgd.rounds.proposal import Contribution, MeanProposal, RollCall, is_ordinary
from thinwire.optim.local_sgd.state.flat import split_evenly
from thinwire.optim.local_sgd.state.worker import LocalWorker, Progress
from thinwire.optim.local_sgd.streaming import riders, stream
from thinwire.optim.local_sgd.streaming.pace import BoundedPace
from thinwire.optim.local_sgd.streaming.riders import Reason, Report, Rider, Timing
from thinwire.optim.local_sgd.unequal.own_pace import OwnPace
from thinwire.sync import ElasticReplicaGroup, Replica, ReplicaGroup, Transaction
from thinwire.sync.join_state import describe_state, rebuild_state
from thinwire.sync.model.modules import ModelWatcher
from thinwire.sync.model.untrained import UntrainedTensors


class LocalReplica(Replica):
    """What lasts from step to step in one group. `LocalWorker` has what is saved, and `Step` what is done.

    Attributes:
        contribution: to the mean under way.
        to_compare: what another worker wants compared again, once that mean has landed.
        undone: the fragments in which this call has undone this worker's own steps.
        notes: those that take effect after this step.
        own_pace: under "auto" in an elastic group.
        last_step: that it has taken. Unlike `progress.steps`, a load does not change it.
    """

    state_name = "anchors"
    causes_of_drift = (
        "They include the outer state, and the weights that LocalSGD does not train. Only torch.optim.SGD, "
        "as the outer optimizer, gives the same bits on every kind of processor, and "
        "thinwire.keep_local(module) marks weights that are each worker's own."
    )

    def __init__(
        self,
        optimizer: Optimizer,
        replicas: ReplicaGroup,
        untrained: UntrainedTensors,
        worker: LocalWorker,
        model: ModelWatcher,
    ) -> None:
        super().__init__(optimizer, replicas, untrained)
        self.buffer_backup = model.buffer_backup
        self.transaction, self.worker = Transaction(self), worker
        self.contribution: Contribution | None = None
        self.to_compare: list[str] = []
        self.has_just_joined = self._has_met = False
        self.in_background = worker.options.in_background and not self.is_plain
        self.shares_loss_scale = worker.options.warmup_steps > 0
        self.clock = riders.Clock()
        self.undone: set[int] = set()
        self.notes: riders.Notes | None = None
        self.last_step = 0
        self.own_pace: OwnPace | None = None
        if worker.options.is_auto and isinstance(replicas, ElasticReplicaGroup):
            self.own_pace = OwnPace(self, replicas)
        worker.forget_agreement()

    @property
    def shared(self) -> list[Tensor]:
        return self.worker.synced or list(self.worker.anchors.of)  # after a load, until the agreement

    @property
    def is_plain(self) -> bool:
        """Under `bits` and with nobody to talk to, it is the inner optimizer and nothing else."""
        return self.worker.options.bits is not None and self.replicas.is_alone

    def meet(self, activity: Activity) -> None:
        if self.own_pace:
            self.contribution = None
            stream.drop_flight(self.worker)
            return self.own_pace.meet(activity) if self._has_met else None
        if self.worker.options.is_auto:
            self._settle_flight()
        elif (own := self.contribution) is not None and (own.flight or own.mean):
            # What is left of it would cross with what follows. It is not applied before its time.
            kept = self.worker.overwritten, self.to_compare  # they may be those of a state loaded since
            self.transaction.exchange(MeanProposal(self))
            self.worker.overwritten, self.to_compare = kept
        if not self._has_met:  # until then the others are in an agreement, which tells for itself
            return
        if not self.in_background:
            return roll_call(self.replicas.group, activity)
        rider = riders.blank_rider(self.last_step, self.replicas.site.size)
        while self.transaction.exchange(RollCall(activity, self.worker.progress.steps, rider)) is None:
            pass

    def is_only_behind(self, calls: list[tuple[str, list[float]]]) -> bool:
        steps = [(call == Activity.STEP, Rider.decode(rider).timing.step) for call, rider in calls]
        furthest = max(step for is_stepping, step in steps if not is_stepping)
        is_behind = any(is_stepping and step <= furthest for is_stepping, step in steps)
        return self.worker.options.is_auto and is_behind

    def _settle_flight(self) -> None:
        """Another member may have landed it already. If any has not launched it, none ever will."""
        worker, own = self.worker, self.contribution
        if isinstance(own, StreamedFragment) and own.flight is not None:
            outcome = self.transaction.outcome_of(MeanProposal(self))
            is_current = own.plan is worker.progress.flight  # not after a load
            if is_current and is_ordinary(own, outcome):
                self.transaction.apply(MeanProposal(self, partial(land, self, moves_weights=False)), outcome)
            elif (
                is_current and "meeting" in outcome and isinstance(pace := worker.progress.pace, BoundedPace)
            ):
                pace.bound = worker.progress.steps + 1  # or a save after every step would put it off for ever
        stream.drop_flight(worker)
        self.contribution = None

    def rider(self) -> tuple[float, ...]:
        """For an exchange that begins now. All shards must call it."""
        if not self.in_background:
            return ()
        progress = self.worker.progress
        reasons = Reason.JOINER if self.replicas.has_joiner else Reason.NONE
        reasons |= Reason.URGENT if self.optimizer.note_is_urgent else Reason.NONE
        flight = progress.flight
        report = self.own_pace.report_on(flight["params"]) if self.own_pace and flight else Report()
        own = [
            self.clock.timing(progress.steps + 1),
            report._replace(reasons=reasons),
            [self.replicas.number, *self.optimizer.note],
        ]
        timings, reports, entries = zip(*self.replicas.site.share(Activity.STEP, own), strict=True)
        timing = Timing(*map(max, zip(*timings, strict=True)))
        return Rider(timing, Report.of_shards([Report(*theirs) for theirs in reports]), entries).encode()

    # The agreement.

    @property
    def must_agree(self) -> bool:
        return not self.worker.is_agreed

    def forget_agreement(self) -> None:
        self.worker.forget_agreement()
        self.worker.follow_parameters()
        if self.worker.options.is_auto:  # states that were saved one flight apart must have the same tensors
            anchors = self.worker.anchors
            for param in [param for param in anchors.of if anchors.velocity(param) is None]:
                held = local(anchors.of[param])
                anchors.take_step(param, held, torch.zeros_like(held))

    def options(self) -> dict[str, Any]:
        worker, options = self.worker, self.worker.options
        return {
            **options.facts(),
            "the outer optimizer": type(worker.anchors.outer).__name__,
            "the inner optimizer of the warm-up": options.warmup_steps
            and type(worker.inner.optimizer).__name__,
        }

    def progress(self) -> dict[str, Any]:
        worker, progress = self.worker, self.worker.progress
        turn = progress.pace and [progress.pace.turn, progress.pace.flights]
        in_progress = [progress.agenda, progress.stale, progress.flight, turn]
        return {
            "the number of steps taken": progress.steps,
            # Under "auto" the members may have saved their states one flight apart.
            "the round in progress": None if worker.options.is_auto else in_progress,
            "the number of anchors": len(worker.anchors.of),
            # Once workers are on their own, a loop may well skip one's scheduler along with its step.
            **worker.settings(inner=not worker.anchors.of, outer=worker.options.bits is None),
        }

    @property
    def has_averaged_gradients(self) -> bool:
        return self.worker.progress.steps > 0 and not (self.worker.anchors.of or self.worker.is_alone)

    def trained(self) -> list[int]:
        """A parameter that was frozen since may still have steps to bring in."""
        held = {*self.shared, *self.worker.anchors.of}
        return sorted({*super().trained(), *(i for i, param in enumerate(self.params()) if param in held)})

    def note_for_others(self) -> Any:
        return self.own_pace and [self.own_pace.batch_size, self.worker.progress.global_batch_size]

    def check(self, shared: list[Tensor]) -> None:
        if not shared:
            raise InputError(
                f"LocalSGD has no trainable parameter: the {len(self.params())} that it was given are all "
                "frozen. Call requires_grad_() on those that should learn, or build it after adding adapters"
            )
        if refused := [param.dtype for param in shared if not param.is_floating_point()]:
            raise ValueError(f"LocalSGD takes real floating-point parameters, not {refused[0]}")
        split_evenly(shared, self.worker.options.fragments)

    def shared_tensors(self, params: list[Tensor]) -> list[dict[str, Tensor]]:
        anchors, inner = self.worker.anchors, self.worker.inner
        return [anchors.tensors(p) if p in anchors.of else {"": inner.weight(p)} for p in params]

    def adopt(self, indices: list[int], notes: list[Any]) -> None:
        worker, params = self.worker, self.params()
        worker.inner.publish([params[index] for index in indices if params[index] not in worker.anchors.of])
        if (is_alone := self.is_plain) and worker.anchors.of:  # loaded, and soon to be out of date
            worker.forget_rounds()
        worker.is_alone, has_anchors = is_alone, not (is_alone or worker.is_warming_up)
        worker.adopt(indices, with_anchors=has_anchors)
        if worker.options.bits is not None and has_anchors:
            stream.begin(worker, self.replicas, is_in_step=self.own_pace is None)
        if self.own_pace:
            self.own_pace.begin(notes)
        self.contribution, self.to_compare, self._has_met = None, [], True

    # Joins.

    def state_for_joiner(self, *, with_own_state: bool) -> Any:
        worker, anchors, inner = self.worker, self.worker.anchors, self.worker.inner.optimizer
        state: dict[str, Any] = {"progress": asdict(worker.progress), "outer settings": anchors.settings}
        if anchors.of:
            state["outer"] = [describe_state(anchors.outer_state(p), with_values=False) for p in self.shared]
        elif not with_own_state:  # in the warm-up it is the same on all, and only the newest will do
            state["inner"] = [describe_state(inner.state.get(param, {})) for param in self.shared]
        return state

    def load_from_donor(self, indices: list[int], state: Any, fill: Callable[[], None]) -> None:
        worker, anchors = self.worker, self.worker.anchors
        for param in self.params():
            param.grad = None
        worker.progress = Progress(**copy.deepcopy(state["progress"]))
        anchors.settings = resolved(state["outer settings"])
        worker.errors, worker.unsent, worker.sent, worker.is_absent = {}, {}, {}, True
        worker.fragments = []
        worker.adopt(indices, with_anchors="outer" in state)
        outer = {
            param: rebuild_state(described, anchors.of[param], anchors.outer_state(param))
            for param, described in zip(self.shared, state.get("outer", ()), strict=False)
        }
        anchors.replace({param: anchors.of[param] for param in outer}, outer)
        for param, described in zip(self.shared, state.get("inner", ()), strict=False):
            worker.inner.optimizer.state[param] = rebuild_state(described, param, {})
        fill()
        worker.inner.publish(self.shared)
        worker.return_to_anchors(list(anchors.of))
        if worker.progress.flight is not None:
            worker.remember_weights(worker.flat_of(worker.progress.flight["params"]))

    def replay(self, record: Any) -> None:
        indices, settings, mean = record
        if isinstance(mean, dict):  # as it was sent, or joiners could not keep up
            mean = decode(mean, self.worker.flat_of(indices))
        self.worker.move_anchors(indices, settings, mean)

    def note_joined(self) -> None:
        self.contribution, self.has_just_joined, self._has_met = None, True, True
        self.worker.edits.load({})
        self.worker.overwritten = []
        if self.own_pace:
            self.own_pace.forget()

    def note_admission(self) -> None:
        self.notes = None  # which a joiner has not heard
