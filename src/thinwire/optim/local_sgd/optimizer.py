"""Local SGD, DiLoCo and their compressed and streaming forms, around any optimizer."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire._utils.side_stream import await_downloads
from thinwire.comm import GroupLike, resolve_group
from thinwire.elastic import ElasticGroup
from thinwire.errors import ExchangeError, warn
from thinwire.exchange import Activity, Quantized, TopK
from thinwire.optim.base import evaluate
from thinwire.optim.local_sgd.options import LocalOptions, anchor_device, codec_for, interval_for
from thinwire.optim.local_sgd.replica import LocalReplica
from thinwire.optim.local_sgd.state import saved
from thinwire.optim.local_sgd.state.anchors import Anchors
from thinwire.optim.local_sgd.state.common import CommonWeights
from thinwire.optim.local_sgd.state.inner import Inner
from thinwire.optim.local_sgd.state.worker import LocalWorker
from thinwire.optim.local_sgd.step import Step
from thinwire.optim.local_sgd.streaming.riders import Notes, padded
from thinwire.optim.loss_scale import Scaling, report_skip, scaling_of
from thinwire.optim.marks import SchedulerWatch
from thinwire.optim.ownership import for_loading, for_saving
from thinwire.optim.replicated import ReplicatedOptimizer
from thinwire.sync import ReplicaGroup, Skips
from thinwire.sync.model.modules import ModelWatcher

logger = logging.getLogger(__name__)


class LocalSGD(ReplicatedOptimizer):
    """Local SGD and DiLoCo around any optimizer: workers step alone, and average their progress now and then.

    Build `inner` on the model without DDP. The anchor is the common weights, which all workers last agreed
    on. Every `sync_interval` steps there is a sync, also called a round:

        d = mean over the workers of (anchor - p)       # the pseudo-gradient
        anchor = anchor - d                             # or the outer optimizer's step, with d as gradient
        p = anchor

    All workers must call `step()` equally often, unless they stream with `bits="auto"` in an `ElasticGroup`.
    Between rounds each has its own weights, so end the run with `sync()`. Checkpoints need no `sync()`.

    Anchors are bit-identical on all workers, and each round checks that. A worker with an inf or NaN is left
    out of the mean, and starts again from the anchor. Each of the anchor, the outer momentum, the error of
    compression and the fp32 copy of 16-bit weights takes 4 bytes per parameter, where it is used.

    In an `ElasticGroup`, workers are admitted and losses are noticed only at rounds. If those are more than
    half an hour apart, raise the group's `straggler_timeout`.

    Args:
        inner: any torch optimizer. It shares its `param_groups` and `state`, so a scheduler can take either.
        sync_interval: the number of steps from one round to the next.
        bits: in place of `sync_interval`, streams as `StreamingMuon` does. It is what a worker may send per
            parameter and step, or "auto". It chooses the schedule, the compression and the outer optimizer.
        offload: with `bits`, False keeps the anchors on the parameters' device and not on the host.
        warmup_steps: the number of steps at the start that average gradients, uncompressed, as DDP does.
        outer_optim_class: None averages the weights. DiLoCo is `torch.optim.SGD`, with
            `outer_optim_kwargs=dict(lr=0.7, momentum=0.9, nesterov=True)`. Use less momentum in a short run.
        outer_optim_kwargs: the outer optimizer's settings.
        compress: None, "int8", "int4" or "sparse", with which each of four workers sends 48, 12.4, 6.4 or 2.2
            bits per parameter and round. A `Quantized` or a `TopK` gives other settings.
        group: a torch process group, an `ElasticGroup`, or None for torch's default group.
        fragments: splits the model into this many parts, which sync in turn. Norms are then of each part.
        delay: the number of steps taken while a fragment is being sent, at most `sync_interval // fragments`.
            The worker keeps those steps when the result arrives.
        clip_pseudo_grad: the largest norm of d.
        norm_temperature: weights the workers by `softmax(-norm(anchor - p) / norm_temperature)`.
        skip_anomaly: leaves out a worker whose norm is 3 standard deviations above its running mean.
        sign_consensus: averages, for each entry, only the workers that have the sign of the mean.
        max_skips: `NonFiniteError` is raised after this many rounds in a row that no worker could join.

    Attributes:
        notes: with `bits` or a `delay`, None or every worker's `note`: `notes.rows` has the values, and
            `notes.numbers` says whose they are. They arrive after the same step on all workers, except under
            `bits="auto"` in an `ElasticGroup`, where only urgent ones do.
        note_is_urgent: under `bits="auto"`, set it to deliver the notes after the next sync. All workers then
            wait for the slowest, so use it for rare things such as a request to stop.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = LocalSGD(torch.optim.AdamW(model.parameters()), sync_interval=50, compress="int4")
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
        >>> optimizer.sync()
        >>> optimizer.steps
        1

    Papers: Douillard et al., DiLoCo, arXiv 2311.08105, and Streaming DiLoCo, arXiv 2501.18512.
    """

    has_own_weights, zero_if_missing = True, saved.ZERO_IF_MISSING
    _common: CommonWeights
    _were_shown: bool
    _has_warned: bool

    def __init__(
        self,
        inner: Optimizer,
        *,
        sync_interval: int | None = None,
        bits: float | Literal["auto"] | None = None,
        offload: bool | None = None,
        warmup_steps: int = 0,
        outer_optim_class: type[Optimizer] | None = None,
        outer_optim_kwargs: Mapping[str, Any] | None = None,
        compress: Literal["int8", "int4", "sparse"] | Quantized | TopK | None = None,
        group: GroupLike = None,
        fragments: int = 1,
        delay: int = 0,
        clip_pseudo_grad: float | None = None,
        norm_temperature: float | None = None,
        skip_anomaly: bool = False,
        sign_consensus: bool = False,
        max_skips: int = 32,
    ) -> None:
        chosen = {"compress": compress is not None, "fragments": fragments != 1, "delay": delay != 0}
        chosen |= {"outer_optim_class": outer_optim_class is not None, "sign_consensus": bool(sign_consensus)}
        interval = interval_for(sync_interval, bits, chosen)
        schedule = interval, warmup_steps, codec_for(compress), fragments, delay
        rules = clip_pseudo_grad, norm_temperature, bool(skip_anomaly), bool(sign_consensus), max_skips
        anchors = Anchors(outer_optim_class, outer_optim_kwargs, anchor_device(offload, bits))
        worker = LocalWorker(Inner(inner), anchors, LocalOptions(*schedule, *rules, bits))
        if warmup_steps and worker.inner.needs_closure:
            raise ValueError(
                "LBFGS computes gradients inside its step, so they cannot be averaged: drop warmup_steps"
            )
        if group is not None:
            resolve_group(group)  # a bad one is refused now, not at the first step
        self._worker, self.group_argument = worker, group
        super().__setstate__({})  # sets up the hooks. Its __init__ would make groups of our own
        self._watch(ModelWatcher(worker.inner.params()))
        if isinstance(group, ElasticGroup) and self.counts_samples:
            group.work.counter = weakref.ref(self)
        if self.machine_step is not None and worker.inner.needs_closure:
            raise ValueError(
                "LBFGS computes gradients inside its step, so the workers of a machine cannot average them"
            )

    @property
    def inner(self) -> Optimizer:
        """The optimizer that each worker steps alone."""
        return self._worker.inner.optimizer

    @property
    def outer(self) -> Optimizer:
        """The outer optimizer, which can take a scheduler. For plain averaging it is SGD with lr 1."""
        return self._worker.anchors.outer

    # Not attributes, since the inner optimizer replaces these whenever it loads a state dict.
    param_groups = property(
        lambda self: self.inner.param_groups, lambda self, groups: setattr(self.inner, "param_groups", groups)
    )
    state = property(lambda self: self.inner.state, lambda self, state: setattr(self.inner, "state", state))
    defaults = property(
        lambda self: self.inner.defaults, lambda self, defaults: setattr(self.inner, "defaults", defaults)
    )

    @property
    def steps(self) -> int:
        """The run's. So after the warm-up, one that a GradScaler skipped on this worker counts."""
        return self._worker.progress.steps

    @property
    def advance(self) -> int:
        return self._advance

    @property
    def counts_samples(self) -> bool:  # type: ignore[override]
        return self._worker.options.is_auto and isinstance(self.group_argument, ElasticGroup)

    @property
    def global_batch_size(self) -> int | None:  # type: ignore[override]
        return (
            self._worker.progress.global_batch_size
            if self.counts_samples and self._worker.progress.global_batch_size
            else None
        )

    @property
    def skips(self) -> Skips:
        return self._worker.progress

    @property
    def bits(self) -> float | Literal["auto"] | None:  # type: ignore[override]
        return self._worker.options.bits

    @property
    def in_background(self) -> bool:  # type: ignore[override]
        return self._worker.options.in_background

    @property
    def note(self) -> Sequence[float]:
        """Up to 12 numbers for the others, such as a loss. They go with the next sync, so nobody waits."""
        return self._note

    @note.setter
    def note(self, numbers: Sequence[float]) -> None:
        self._note = padded(numbers)

    @property
    def state_kind(self) -> str:
        inner = getattr(self.inner, "state_kind", type(self.inner).__name__)
        return f"LocalSGD({inner}, outer {type(self.outer).__name__})"

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. After a ThinwireError the next call finishes this one, in place of its own."""
        with scaling_of(self) as scaling:
            is_passed_on = self._worker.inner.needs_closure
            loss = None if is_passed_on else evaluate(closure)
            if self._is_past_end():
                return loss

            def take() -> tuple[bool, Any, list[int]]:
                nonlocal loss
                with self._moving_weights():
                    inner_loss = (step := Step(replica := self._local_replica(), scaling)).take(closure)
                loss = inner_loss if is_passed_on else loss
                progress = self._worker.progress
                return step.is_skipped, replica.notes, [progress.advance, progress.global_batch_size]

            self._hide_common_weights()
            try:
                if self.machine_step is None:
                    is_skipped, notes, counts = take()
                else:
                    self._model.follow(self._worker.inner.params())
                    if not self.holds_state:
                        self._worker.edits.compare()
                    is_skipped, notes, counts = self.machine_step.step(scaling, take)
            except ExchangeError as error:
                raise type(error)(f"step {self.steps + 1} was not finished: {error}") from error.__cause__
            self.notes = notes and Notes(*notes)
            self._advance, self._worker.progress.global_batch_size = counts
            self._follow_anchors()
            self._model.buffer_backup.keep()
            self._has_stepped = True
            if self.counts_samples:
                self._scheduler_watch.note_step(self.steps, self._advance, self, self.inner)
            if is_skipped:
                report_skip(self)
        return loss

    @torch._disable_dynamo
    @torch.no_grad()
    def sync(self) -> None:
        """Ends the round now, so that all workers hold the same weights. Every worker must call it.

        In mid-round it adds a short round, and so changes the run. Later rounds stay where they were.
        """

        def end_round() -> bool:
            with self._moving_weights():
                return Step(self._local_replica(), Scaling(self)).sync()

        with self._common.hidden():
            is_member = end_round() if self.machine_step is None else self.machine_step.sync(end_round)
            self._follow_anchors()
        if self.counts_samples and self.steps >= (
            (work := cast(ElasticGroup, self.group_argument).work).last_step or 0
        ):
            work.last_step = None
        if not is_member:
            logger.warning("nothing was synced here, since this worker is not a member until its next step")

    def show_common_weights(self, shown: bool) -> None:
        """What `model.eval()` and `model.train()` do under `bits`, for a framework that goes past them."""
        if self.bits is not None:
            self._common.show() if shown else self._common.hide()

    @torch.no_grad()
    def follow_first_worker(self) -> None:
        with self._common.hidden():
            self._follow_anchors(anew=True)
        if self.machine_step is not None and self.counts_samples:
            self.machine_step.follow_counts()

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not self._has_stepped:  # the loop itself may have dropped a bad batch
            self._model.buffer_backup.restore(may_wait=False)
        self._has_stepped = False
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every worker must add it before the same step."""
        self.inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """This worker's whole state, also with a transfer in flight. It never communicates."""
        await_downloads()
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        with self._common.hidden():
            state_dict = saved.state_dict_of(self._worker, self._common.own)
        for after in self._optimizer_state_dict_post_hooks.values():
            state_dict = after(self, state_dict) or state_dict
        weights = {i: p for i, p in enumerate(self._worker.inner.params()) if p in self._worker.anchors.of}
        weights = weights if self._worker.options.bits is None else {}  # they are in the state dict
        return for_saving(state_dict, self._group, is_own=self._worker.has_own_state, weights=weights)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the weights that this worker had then, too. A transfer that was in flight is sent again."""
        state_dict = for_loading(state_dict, self._group, params=self._worker.inner.params())
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, dict(state_dict)) or state_dict
        with self._common.hidden():
            saved.load_into(self._worker, state_dict if self.holds_state else {**state_dict, "state": {}})
            if not self.holds_state and self._worker.options.bits is not None:
                saved.load_weights(self._worker, state_dict, self._anchor_copies)
            self._attach()
        self._model.buffer_backup.keep()
        self._untrained.note_buffers()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def note_weights(self) -> None:
        with self._common.hidden():
            self._worker.edits.remember(self._worker.anchors.of)

    def scheduled(self) -> list[Optimizer]:
        return [self, self.inner, self.outer]

    def was_absent(self, saved_groups: list[dict[str, Any]]) -> bool:
        return saved.is_absent(saved_groups)

    @contextlib.contextmanager
    def _moving_weights(self) -> Iterator[None]:
        """Whatever moves them outside this block is the loop's doing."""
        self._model.follow(self._worker.inner.params())
        self._worker.edits.compare()
        try:
            yield
        finally:
            self._worker.edits.remember(self._worker.anchors.of)

    def _is_past_end(self) -> bool:
        """A step after an `EpochSampler`'s last sync would leave the replicas apart again."""
        group = self.group_argument
        if not (isinstance(group, ElasticGroup) and group.work.calls_past_end):
            return False
        group.work.calls_past_end, self._advance = group.work.calls_past_end - 1, 0
        return True

    def _hide_common_weights(self) -> None:
        """A loop that never calls `model.train()` takes one gradient at them after each evaluation."""
        if self._common.are_shown and self._were_shown and not self._has_warned:
            self._has_warned = True
            warn(
                "model.eval() has put the workers' common weights into the model for two steps in a row, so "
                "their gradients are not of this worker's own: call model.train() before the forward pass"
            )
        self._were_shown = self._common.are_shown
        self._common.hide()

    @torch.no_grad()
    def _meet_replicas(self, activity: Activity) -> None:
        """Under "auto", this also brings all members to the same flight."""
        if not self._worker.options.is_auto:
            return super()._meet_replicas(activity)
        with self._common.hidden(), self._moving_weights():
            super()._meet_replicas(activity)

    def _follow_anchors(self, *, anew: bool = False) -> None:
        worker, copies = self._worker, self._anchor_copies
        if self.machine_step is not None and worker.options.bits is not None:
            common = {
                param: anchor for param, anchor in worker.anchors.of.items() if not worker.was_set(param)
            }
            self.machine_step.copy_from_first(common, copies, anew=anew)
            if not self.holds_state:  # the first has told what the loop had set until now
                worker.edits.settle(worker.inner.params())
                worker.edits.remember(copies)
        self._attach()

    def _attach(self) -> None:
        if self._worker.options.bits is not None:
            self._common.attach(self._model)

    def _watch(self, model: ModelWatcher) -> None:
        self._model, self._has_stepped, self._advance = model, False, 0
        self._scheduler_watch = SchedulerWatch()
        self._were_shown = self._has_warned = False
        self.note, self.notes, self.note_is_urgent = (), cast(Notes | None, None), False
        self._anchor_copies: dict[Tensor, Tensor] = {}  # on the workers of a machine but its first
        worker, copies = self._worker, self._anchor_copies
        self._common = CommonWeights(lambda: worker.anchors.of or copies, worker.is_set)
        super()._watch(model)

    def _set_steps(self, steps: int) -> None:
        self._worker.progress.steps = steps

    def _make_replica(self, replicas: ReplicaGroup) -> LocalReplica:
        return LocalReplica(self, replicas, self._untrained, self._worker, self._model)

    def _local_replica(self) -> LocalReplica:
        return cast(LocalReplica, self._current_replica())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch(ModelWatcher())  # a copy's modules may be yet to come, so its first step looks for them

    def __getstate__(self) -> dict[str, Any]:
        await_downloads()
        self._common.hide()  # a copy of the model would not know that it holds them
        return {"_worker": self._worker, "group_argument": self.group_argument}
