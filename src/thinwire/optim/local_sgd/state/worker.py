"""One worker's state under LocalSGD, and the arithmetic on it. Nothing here decides when."""

import itertools
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.memory import copy_like
from thinwire._utils.shards import local
from thinwire._utils.side_stream import await_downloads, start_download, start_upload
from thinwire.errors import InputError
from thinwire.exchange.levels import Levels
from thinwire.exchange.mean import Mean
from thinwire.optim.local_sgd.options import LocalOptions
from thinwire.optim.local_sgd.rounds.weighing import History
from thinwire.optim.local_sgd.state.anchors import Anchors
from thinwire.optim.local_sgd.state.edits import Edits
from thinwire.optim.local_sgd.state.flat import Flat, split_evenly
from thinwire.optim.local_sgd.state.inner import Inner
from thinwire.optim.local_sgd.streaming.pace import BoundedPace, Pace
from thinwire.optim.local_sgd.unequal.pace import UnequalPace
from thinwire.optim.signature import Signature, matches
from thinwire.sync import Skips, in_fp32, is_trained

COUNT = ["count"]  # the last task on the agenda of a step
_COMPARED = ("lr", "betas", "momentum", "dampening", "nesterov", "eps", "weight_decay")


@dataclass
class Progress(Skips):
    """Where the run is. It is the same on all workers after the same flight, and `asdict` gives JSON."""

    steps: int = 0
    advance: int = 1  # what the call in progress adds to them
    global_batch_size: int = 0  # the samples in one of them, where members step at their own pace
    agenda: list[list[Any]] = field(default_factory=list)  # what the call in progress has yet to do
    stale: list[int] = field(default_factory=list)  # the fragments that have moved since they were sent
    flight: dict[str, Any] | None = None  # the "fragment" under way, its "params" by index, and its "step"
    pace: Pace | None = None  # under `bits`, once the workers have agreed

    def __post_init__(self) -> None:
        if isinstance(self.pace, dict):
            self.pace = _pace_from(self.pace)

    @property
    def next_step(self) -> int:
        return self.steps + self.advance


def _pace_from(saved: dict[str, Any]) -> Pace:
    """Version 2 of the state dict has the fields of all kinds. Only the common ones outlast an agreement."""
    for kind in (BoundedPace, UnequalPace):
        if saved.keys() == {each.name for each in fields(kind)}:
            return kind(**saved)
    return Pace(**{each.name: saved[each.name] for each in fields(Pace) if each.name in saved})


class LocalWorker:
    """Shared state is `progress` and `anchors`. The rest is this worker's own.

    Attributes:
        synced: the parameters that are, or have been, trained on any worker.
        errors: what compression lost, which is added to the next round.
        unsent: what it left out, which goes back into the weights at the next step.
        rounded_off: under `bits`, what 16-bit weights that have no masters could not take of that.
        sent: the weights of the fragment in flight, as they were sent.
        is_absent: it has no part in that fragment, since it has only just joined or started anew.
        overwritten: those of its parameters, by index, that the loop had set. They skip the outer step, and
            a second flight, which `is_reset`, makes the mean of their weights the anchor.
    """

    def __init__(self, inner: Inner, anchors: Anchors, options: LocalOptions) -> None:
        self.inner, self.anchors, self.options = inner, anchors, options
        self.progress = Progress()
        self.synced: list[Tensor] = []
        self.fragments: list[list[Tensor]] = []
        self.errors: dict[Tensor, Tensor] = {}
        self.unsent: dict[Tensor, Tensor] = {}
        self.rounded_off: dict[Tensor, Tensor] = {}
        self.sent: dict[Tensor, Tensor] = {}
        self.histories: dict[int, History] = {}
        self.is_absent = False
        self.edits = Edits()
        self.overwritten: list[int] = []
        self.is_alone = False  # under `bits`, with nobody to come. It then has no anchors
        self._signature: Signature | None = None
        self._known: list[Tensor] = []  # the parameters that a flight's indices refer to

    @property
    def is_warming_up(self) -> bool:
        return self.progress.steps < self.options.warmup_steps and not self.anchors.of

    @property
    def is_agreed(self) -> bool:
        """Whether the parameters are still those that the workers last compared."""
        params, synced = self.inner.params(), set(self.synced)
        if not matches(self._signature, params) or any(is_trained(p) for p in params if p not in synced):
            return False
        return self.is_warming_up or self.is_alone or bool(self.anchors.of)

    @property
    def fragment_count(self) -> int:
        pace = self.progress.pace
        if pace is None or self.options.bits is None:
            return self.options.fragments
        return min(pace.fragments, len(self.synced) or pace.fragments)

    @property
    def has_own_state(self) -> bool:
        """Whether anything may differ from the other workers'."""
        own = (self.progress.stale, self.progress.flight, self.errors, self.unsent)
        return bool(self.anchors.of) and (any(own) or any(self.inner.optimizer.state.values()))

    def forget_agreement(self) -> None:
        self._signature = None

    def follow_parameters(self) -> None:
        """State goes with a parameter to another device, and is dropped if it was resized or removed."""
        params, anchors, flight = self.inner.params(), self.anchors, self.progress.flight
        index_of = {param: index for index, param in enumerate(params)}
        gone = {p for p, anchor in anchors.of.items() if p not in index_of or anchor.shape != p.shape}
        outer = {param: anchors.outer_state(param) for param in anchors.of if param not in gone}
        tables = (anchors.of, self.errors, self.unsent, self.rounded_off, self.sent)
        for param, table in itertools.product(
            gone, (*tables, self.inner.masters, self.inner.optimizer.state)
        ):
            table.pop(param, None)
        if gone:
            anchors.replace(anchors.of, outer)
        for param, master in self.inner.masters.items():
            if master.device != param.device:
                master.data = master.to(param.device)
        for param in [p for p, anchor in anchors.of.items() if anchor.device != (anchors.device or p.device)]:
            states = [value for name, value in anchors.outer_state(param).items() if name != "step"]
            for tensor in filter(torch.is_tensor, [*states, *(table.get(param) for table in tables)]):
                tensor.data = tensor.to(param.device)
        if flight is not None and self._known:

            def moved(indices: list[int]) -> list[int]:
                return [index_of[param] for i in indices if (param := self._known[i]) in index_of]

            flight["params"], self.overwritten = moved(flight["params"]), moved(self.overwritten)
            if not flight["params"]:
                self.progress.flight, self.sent = None, {}
        self._known = params

    def is_set(self, param: Tensor) -> bool:
        """Whether the loop has put weights into it that have yet to become its anchor."""
        return self.edits.is_set(param) or self._awaits_reset(param)

    def was_set(self, param: Tensor) -> bool:
        """`is_set` as of the last step, which takes no look at the weights."""
        return self.edits.has_jumped(param) or self._awaits_reset(param)

    def _awaits_reset(self, param: Tensor) -> bool:
        flight = self.progress.flight or {}
        waiting = flight["params"] if flight.get("is_reset") else self.overwritten
        return any(self._known[index] is param for index in waiting)

    def indices_of(self, params: list[Tensor]) -> list[int]:
        index_of = {param: index for index, param in enumerate(self.inner.params())}
        return [index_of[param] for param in params]

    def flat_of(self, indices: list[int]) -> Flat:
        params = self.inner.params()
        chunk = self.options.compress.chunk if self.options.bits is None else Levels.chunk
        return Flat([params[index] for index in indices], chunk, self.anchors.device)

    def settings(self, *, inner: bool, outer: bool) -> dict[str, Any]:
        groups = {"the outer optimizer": self.anchors.settings} if outer else {}
        if inner:
            groups |= {f"parameter group {i}": g for i, g in enumerate(self.inner.optimizer.param_groups)}
        return {
            f"{name} of {owner}": in_fp32(group[name])
            for owner, group in groups.items()
            for name in _COMPARED
            if group.get(name) is not None
        }

    def adopt(self, indices: list[int], *, with_anchors: bool) -> None:
        params = self.inner.params()
        self.synced = [params[index] for index in indices]
        self.split()
        for param in self.synced if with_anchors else ():
            if param not in self.anchors.of:
                self.anchors.add(param, self.inner.weight(param))
        self._signature, self._known = Signature(params), params

    def split(self) -> None:
        """If the fragments change, what was known of the old ones is dropped."""
        before, self.fragments = self.fragments, split_evenly(self.synced, self.fragment_count)
        if before and [list(map(id, old)) for old in before] != [
            list(map(id, new)) for new in self.fragments
        ]:
            self.histories.clear()
            self.progress.stale = list(range(len(self.fragments))) if self.progress.stale else []

    def forget_rounds(self) -> None:
        """Its weights stay as they are."""
        self.take_back_unsent(list(self.unsent))
        self.anchors.replace({}, {})
        self.errors, self.rounded_off, self.sent, self.overwritten = {}, {}, {}, []
        self.progress.flight, self.progress.pace, self.progress.stale = None, None, []

    def remember_weights(self, flat: Flat, steps_ahead: int = 0) -> None:
        self.sent |= self.copies_of_weights(flat.params, steps_ahead)

    def copies_of_weights(self, params: list[Tensor], steps_ahead: int) -> dict[Tensor, Tensor]:
        """As momentum will leave them, and beside the anchors. Call `await_downloads` before reading them."""
        moves = self.inner.coasting(params, steps_ahead) if steps_ahead else ()
        moved = {param: self._copy_of_weights(param, move) for param, move in moves}
        return {param: moved[param] if param in moved else self._copy_of_weights(param) for param in params}

    def _copy_of_weights(self, param: Tensor, move: Tensor | None = None) -> Tensor:
        weight, device = self.inner.weight(param), self.anchors.device
        if self.options.bits is not None and device is None:
            _require_default_stream(weight)
        is_download = weight.is_cuda and device is not None and param not in self.rounded_off
        if param in self.rounded_off:
            copy = self.rounded_off[param].clone()
            local(copy).add_(weight.to(local(copy).device))
        else:  # a download reads a copy on the GPU, so that the next step need not wait for it
            copy = copy_like(param, weight, device=None if is_download else device)
        if move is not None:
            local(copy).add_(move.to(local(copy).device))
        return start_download(copy) if is_download else copy

    def weights(self, flat: Flat) -> Tensor:
        values = flat.zeros()
        for param, view in zip(flat.params, flat.views(values), strict=True):
            view.copy_(self.inner.weight(param))
        return values

    def move_anchors(self, indices: list[int], settings: dict[str, Any] | None, mean: Tensor) -> None:
        """Takes an outer step with these settings. With none, `mean` is the new anchors."""
        flat = self.flat_of(indices)
        if settings is None:
            self.anchors.reset(flat.params, flat.views(mean))
        else:
            self.anchors.settings = settings
            self.anchors.step(flat.params, flat.views(mean))

    def keep_losses(self, flat: Flat, mean: Mean) -> None:
        for kept, lost in ((self.errors, mean.error), (self.unsent, mean.unsent)):
            for param in flat.params:
                kept.pop(param, None)
            if lost is not None:
                for param, view in zip(flat.params, flat.views(lost), strict=True):
                    kept[param] = copy_like(param, view)

    def take_back_unsent(self, params: list[Tensor]) -> None:
        """Not when a round lands, so that all workers then hold the same weights."""
        params = [param for param in params if param in self.unsent]
        for param in params:
            unsent = local(self.unsent.pop(param))
            if self.edits.has_jumped(param):
                self.rounded_off.pop(param, None)
            elif (weight := self.inner.weight(param)).itemsize > 2 or self.options.bits is None:
                weight.sub_(start_upload(unsent, weight.device))
            else:
                exact = weight.to(unsent) + (
                    local(self.rounded_off[param]) if param in self.rounded_off else 0
                )
                weight.copy_(exact.sub_(unsent))
                self.rounded_off[param] = copy_like(
                    param, exact - weight.to(exact), device=self.anchors.device
                )
        self.inner.publish(params)

    def return_to_anchors(self, params: list[Tensor], *, keep_progress: bool = False) -> None:
        """`keep_progress` adds back the steps that were taken while the parameters were in flight."""
        await_downloads()
        for param in params:
            weight, target = self.inner.weight(param), local(self.anchors.of[param])
            if keep_progress and param in self.sent:
                target = target - (local(self.sent[param]).to(target.dtype) - weight)
            weight.copy_(target)
            self.rounded_off.pop(param, None)
        self.inner.publish(params)


def _require_default_stream(weight: Tensor) -> None:
    """The flights' thread queues its kernels there, and nothing else orders them with the training's."""
    if weight.is_cuda and torch.cuda.current_stream(weight.device) != torch.cuda.default_stream(
        weight.device
    ):
        raise InputError("with offload=False, call step() and sync() on the GPU's default stream")
