"""A fragment's contribution to a round: its pseudo-gradient, and under `bits` the outer step as well."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinwire._utils.hashing import bytes_of, hash_json, hash_tensors
from thinwire._utils.memory import copy_like, empty_like
from thinwire._utils.shards import largest_part, local
from thinwire._utils.side_stream import await_downloads, pinned_like, start_download
from thinwire.comm import Group
from thinwire.comm.site import Site
from thinwire.exchange import Activity, Header, Standing
from thinwire.exchange.codec import Codec, Dense
from thinwire.exchange.levels import Levels
from thinwire.exchange.mean import Encoded, Mean
from thinwire.exchange.slices import Sent, UnequalSlices
from thinwire.kernels.outer import sgd_step
from thinwire.optim.local_sgd.options import LocalOptions
from thinwire.optim.local_sgd.rounds.proposal import Contribution
from thinwire.optim.local_sgd.rounds.weighing import History, weigh
from thinwire.optim.local_sgd.state.flat import Flat
from thinwire.optim.local_sgd.state.worker import LocalWorker
from thinwire.optim.local_sgd.streaming.pace import FEW_MEMBERS, outer_settings
from thinwire.optim.local_sgd.streaming.riders import samples_in
from thinwire.sync import Aggregate
from thinwire.sync.gradient_probe import Report

_HOPS = 2
_STEPS_TO_RELEARN = 44


@dataclass(kw_only=True)
class Cargo:
    """What a flight needs of a worker. The lists are by parameter, and none of their tensors may change.

    Attributes:
        shared: the anchors and their outer state, for a hash.
        history: of this fragment's norms.
        skipped: the parameters that the loop has set.
        templates: sharded as the anchors are. They and the rest are for a `StreamedFragment`.
        hidden: the parameters that Muon orthogonalises.
        for_gpu: whether the weights are on one.
        shares: of the slices, by rank. With None they are equal, and `sent` is all.
    """

    plan: dict[str, Any]
    flat: Flat
    weights: list[Tensor]
    anchors: list[Tensor]
    shared: list[Tensor]
    errors: list[Tensor | None]
    is_absent: bool
    history: History
    report: Report
    skipped: set[Tensor] = field(default_factory=set)
    templates: list[Tensor]
    velocities: list[Tensor | None]
    outer: dict[str, Any]
    hidden: set[Tensor]
    members: int
    for_gpu: bool
    shares: Sequence[float] | None = None
    sent: Sent = field(default_factory=Sent)

    @classmethod
    def of(cls, worker: LocalWorker, report: Report) -> "Cargo":
        """For its flight."""
        flight, anchors, pace = worker.progress.flight, worker.anchors, worker.progress.pace
        assert flight is not None
        flat, is_reset = worker.flat_of(flight["params"]), flight.get("is_reset", False)

        def weights_of(param: Tensor) -> Tensor:
            if param in worker.sent and not is_reset:
                return local(worker.sent[param])
            # Under `bits`, one that was resized since it left has no copy.
            weight = worker.inner.weight(param)
            return weight if is_reset or worker.options.bits is None else weight.to(anchors.device, copy=True)

        return cls(
            plan=flight,
            flat=flat,
            weights=list(map(weights_of, flat.params)),
            anchors=[local(anchors.of[param]) for param in flat.params],
            shared=[tensor for param in flat.params for tensor in anchors.tensors(param).values()],
            errors=[worker.errors.get(param) for param in flat.params],
            is_absent=worker.is_absent,
            history=worker.histories.get(flight["fragment"], History()),
            report=report,
            skipped=set(worker.flat_of(worker.overwritten).params),
            templates=[anchors.of[param] for param in flat.params],
            velocities=list(map(anchors.velocity, flat.params)),
            outer=anchors.settings,
            hidden=worker.inner.orthogonalized(),
            members=pace.members if pace else 0,
            for_gpu=any(local(param).is_cuda for param in flat.params),
        )


class Fragment(Contribution):
    """`fingerprint` is that of the tensors that are not trained."""

    def __init__(
        self, cargo: Cargo, options: LocalOptions, settings: dict[str, Any], fingerprint: int
    ) -> None:
        self.plan, self.is_reset = cargo.plan, cargo.plan.get("is_reset", False)
        codec: Codec = Dense() if self.is_reset else options.compress
        weights = partial(weigh, temperature=None if self.is_reset else options.norm_temperature)
        name = f"the round of step {self.plan['step']}"
        super().__init__(name, codec, settings, weights, options.sign_consensus and not self.is_reset)
        self.is_judged = not self.is_reset
        self._limit = cargo.history.limit if options.skip_anomaly and not self.is_reset else math.inf
        self.flat, self.skipped, self._cargo, self._fingerprint = (
            cargo.flat,
            cargo.skipped,
            cargo,
            fingerprint,
        )

    def prepare(self, site: Site) -> None:
        if hasattr(self, "header"):
            return
        values = self.values = self.flat.zeros()
        parts = zip(
            self.flat.params, self.flat.views(values), self._cargo.weights, self._cargo.anchors, strict=True
        )
        for param, view, weight, anchor in parts:
            if self.is_reset:
                view.copy_(weight)
            elif param not in self.skipped:
                # A 16-bit weight set out from the rounded anchor, and that is not progress.
                start = anchor.to(weight.dtype).to(anchor.dtype)
                torch.sub(start.to(view.device), weight.to(view.device), out=view)
        if not math.isfinite(norm := self.flat.norm(values, site)):
            standing = Standing.NON_FINITE
        elif self._cargo.is_absent:
            standing = Standing.ABSENT
        else:
            standing = Standing.ANOMALOUS if norm > self._limit else Standing.SOUND
        if standing is not Standing.SOUND:
            values.zero_()
        elif not self.is_reset:
            self._finish_values()
        state_hash = hash_json(site.share(Activity.STEP, [_hash(self._cargo.shared), self._fingerprint]))
        number = self.plan.get("number", self.plan["step"])
        report = self._cargo.report._replace(usual_move=self._cargo.history.mean).encode(site)
        self.header = Header(
            Activity.STEP, number, hash_json(self.settings), state_hash, standing, norm, report=report
        )

    def _finish_values(self) -> None:
        self._add_errors(self.values, self.codec.error_decay)

    def _add_errors(self, values: Tensor, factor: float) -> None:
        for view, error in zip(self.flat.views(values), self._cargo.errors, strict=True):
            if error is not None:
                view.add_(local(error).to(view.device), alpha=factor)


class Landing(NamedTuple):
    """All that changes when a streamed fragment lands, by parameter. A step only puts it in place."""

    anchors: list[Tensor]
    velocities: list[Tensor | None]
    errors: Sequence[Tensor | None]
    unsent: Sequence[Tensor]  # to be taken from the weights
    record: dict[str, Any]  # for `replay`


class StreamedFragment(Fragment):
    """Under `bits`. All of its arithmetic is beside the anchors, in the background.

    Attributes:
        landing: once it has a result.
        seconds: from when it left until it had that.
        latency: the seconds of an exchange of next to nothing, if it was to measure that.
    """

    def __init__(
        self, cargo: Cargo, options: LocalOptions, settings: dict[str, Any], fingerprint: int
    ) -> None:
        super().__init__(cargo, options, settings, fingerprint)
        plan, self.codec = self.plan, Levels(self.plan["width"])
        self._shortfall = self.codec.shortfall
        # What the reply has lost, the workers soon learn again. So after long it is not owed, and the reply
        # is made larger instead.
        self._share_owed = math.exp(-plan["interval"] / _STEPS_TO_RELEARN)
        self._gain = 1 + (1 - self._share_owed) * self._shortfall if plan["is_regular"] else 1.0
        # The moves of Muon's matrices are bell-shaped, so their encoding falls short by a known share. What
        # else it loses is noise, which cancels among many members but would pile up in each one's weights.
        self._unbiased = cargo.hidden if plan["is_regular"] and cargo.members > FEW_MEMBERS else set()
        self._bound, self.sizes = options.clip_pseudo_grad, list(map(largest_part, self.flat.params))
        self._withheld: Tensor | None = None  # the moves in the chunks that a slow link has no room for
        self.landing: Landing | None = None
        self.seconds = self.latency = self._left_at = 0.0

    def weigh_by_samples(self) -> None:
        """The riders must have reports."""
        self.weigh = partial(self.weigh, samples_in=samples_in)  # type: ignore[call-arg]

    def prepare(self, site: Site) -> None:
        cargo = self._cargo
        cargo.shared = [start_download(t) if t.is_cuda else t for t in cargo.shared]  # the host hashes them
        await_downloads()
        super().prepare(site)
        self._site = site

    def leave(self, group: Group, **options: Any) -> Mean:
        self._add_errors(owed := self.flat.zeros(), self._share_owed)
        self.flat.repeat_into_padding(owed)
        self._left_at = time.monotonic()
        if (shares := self._cargo.shares) is not None and group.size > 1:
            options["slices"] = partial(UnequalSlices, shares=shares, sent=self._cargo.sent)
        return super().leave(group, owed=owed, gain=self._gain, **options)

    def aggregate(self, mean: Mean, headers: Sequence[Header]) -> Aggregate:
        (rows, weights), group = mean.encoded_result(), mean.group
        self.seconds = time.monotonic() - self._left_at
        if self.plan["measures_latency"]:
            self.latency = _latency_of(group)
        counted = sum(header.standing is Standing.SOUND for header in headers)
        return Aggregate(
            tensors=[rows.cpu()],
            details={"weights": weights, "width": self.plan["width"], "counted": counted},
        )

    def digest(self, result: Aggregate) -> None:
        flat, plan, counted = self.flat, self.plan, result["details"]["counted"]
        settings = self._cargo.outer | outer_settings(
            counted, plan["interval"], is_regular=plan["is_regular"]
        )
        record = {**result["details"], "rows": result["tensors"][0], "settings": settings, "factor": 1.0}
        mean = decode(record, flat)
        if self._bound is not None and (norm := flat.norm(mean, self._site)) > self._bound:
            record["factor"] = self._bound / norm
            mean *= record["factor"]
        anchors = list(map(empty_like, self._cargo.anchors))
        parts = zip(self._cargo.anchors, flat.views(mean), self._cargo.velocities, anchors, strict=True)
        velocities = [sgd_step(settings, old, view.to(old), v, out=new) for old, view, v, new in parts]
        assert self.mean is not None and self.mean.unsent is not None
        errors, changes = self._errors_left(self.mean), self._changes(self.mean.unsent, anchors)
        self.landing = Landing(anchors, velocities, errors, changes, record)

    def _changes(self, unsent: Tensor, anchors: list[Tensor]) -> list[Tensor]:
        """What is to be taken from the weights, sharded as the anchors are."""
        allocate = pinned_like if self._cargo.for_gpu and unsent.is_cpu else empty_like
        changes = [allocate(template, torch.float32) for template in self._cargo.templates]
        views = self.flat.views(unsent)
        for view in self._unbiased_among(views):
            view.zero_()
        if self._withheld is not None:
            unsent += self._withheld
        for change, view, anchor, weight in zip(changes, views, anchors, self._cargo.weights, strict=True):
            if self.plan["is_regular"]:  # the new anchor takes the place of what was sent
                torch.sub(weight, anchor, out=local(change)).add_(view.to(anchor.device))
            else:  # after a sync() the weights are the anchors
                local(change).copy_(view)
        return changes

    def _errors_left(self, mean: Mean) -> list[Tensor | None]:
        """Only the parameters in this member's slice have any."""
        if mean.error is None:
            return [None] * len(self.flat.params)
        views, are_ours = self.flat.views(mean.error), self.flat.reach_into(mean.span)
        parts = zip(self._cargo.templates, views, are_ours, strict=True)
        return [copy_like(template, view) if is_ours else None for template, view, is_ours in parts]

    def _unbiased_among(self, views: list[Tensor]) -> list[Tensor]:
        return [view for param, view in zip(self.flat.params, views, strict=True) if param in self._unbiased]

    def _finish_values(self) -> None:
        if (sent := self._cargo.sent).stride > 1:
            self._withheld = self.values.clone()
            self._withheld.view(-1, Levels.chunk)[sent.first :: sent.stride] = 0
            self.values -= self._withheld
        for view in self._unbiased_among(self.flat.views(self.values)):
            view.mul_(1 + self._shortfall)
        self.flat.repeat_into_padding(self.values)


def decode(record: dict[str, Any], flat: Flat) -> Tensor:
    """The mean of a `Landing.record`."""
    rows = record["rows"].to(flat.device)
    mean = Encoded(rows, record["weights"]).decode(Levels(record["width"]), flat.length)
    return mean if record["factor"] == 1 else mean * record["factor"]


def _latency_of(group: Group) -> float:
    times = []
    for _ in range(1 + _HOPS):  # the first only brings the members together
        group.all_gather(torch.zeros(1, device="cpu"))()
        times.append(time.monotonic())
    return times[-1] - times[0]


def _hash(tensors: list[Tensor]) -> int:
    if tensors[0].is_cpu:
        return hash_tensors(tensors)
    # The same bytes, with one wait for the device. A step count on the host is small enough to visit it.
    device = tensors[0].device
    return hash_tensors([torch.cat([bytes_of(t).to(device, non_blocking=True) for t in tensors])])
