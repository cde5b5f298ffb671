"""Notices weights that the loop has set between two steps, as by `model.load_state_dict()`.

Such a jump is not progress: an outer optimizer would overshoot it, and compression would blur it. But a
change that the loop makes at every step, such as clipping, is part of training. Freezing a
parameter counts as a jump, or else the outer momentum would go on moving it.
"""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinwire._utils.shards import local
from thinwire._utils.tensors import Download

_UNUSUAL = 10  # times the usual change
_Comparison = tuple[list[Tensor], Callable[[], Tensor]]  # parameters, and the norms of their moves and sums


class Changes(NamedTuple):
    """How far the loop has moved one parameter."""

    recent: tuple[float, ...] = (0.0, 0.0, 0.0)  # before each of the last steps
    largest: float = 0.0  # since the parameter was last sent

    def after(self, size: float) -> "Changes":
        return Changes((*self.recent[1:], size), max(self.largest, size))

    @property
    def is_jump(self) -> bool:
        return self.largest > _UNUSUAL * statistics.median(self.recent)


class Edits:
    """It compares the sums of each parameter's rows, since a write through `.data` leaves no other trace.

    A comparison is read only when somebody asks. That waits for no kernel that was queued after it, so a GPU
    still has the inner step to work on.
    """

    def __init__(self) -> None:
        self._changes: dict[Tensor, Changes] = {}
        self._sums: dict[Tensor, Tensor] = {}
        self._trained: list[Tensor] = []
        self._unread: list[_Comparison] = []

    def remember(self, params: Iterable[Tensor]) -> None:
        """At the end of each call that moves them."""
        self._sums = {param: _row_sums(param) for param in params}
        self._trained = [param for param in self._sums if param.requires_grad]

    def compare(self) -> None:
        """At the beginning of the next."""
        self._unread += self._comparison()
        self._changes = self._with_frozen(self._changes)
        self._sums, self._trained = {}, []

    def has_changed(self, param: Tensor) -> bool:
        self._read()
        return param in self._changes and self._changes[param].largest > 0

    def has_jumped(self, param: Tensor) -> bool:
        self._read()
        return param in self._changes and self._changes[param].is_jump

    def is_set(self, param: Tensor) -> bool:
        """`has_jumped`, with what has happened since the last step. It changes nothing."""
        self._read()
        changes = self._including(self._comparison([param] if param in self._sums else []))
        return param in changes and changes[param].is_jump

    def settle(self, params: Iterable[Tensor]) -> None:
        """Their jumps are dealt with."""
        self._read()
        for param in self._changes.keys() & set(params):
            self._changes[param] = self._changes[param]._replace(largest=0.0)

    def saved(self) -> dict[Tensor, Changes]:
        """With what has happened since the last step. It changes nothing."""
        return self._with_frozen(self._including([*self._unread, *self._comparison()]))

    def load(self, changes: dict[Tensor, Changes]) -> None:
        """The weights that go with them may be loaded afterwards, which is no jump."""
        self._changes, self._sums, self._trained, self._unread = changes, {}, [], []

    def __getstate__(self) -> dict[str, Any]:
        self._read()  # a download cannot be copied
        return vars(self)

    def _with_frozen(self, changes: dict[Tensor, Changes]) -> dict[Tensor, Changes]:
        return changes | {
            param: Changes(largest=math.inf) for param in self._trained if not param.requires_grad
        }

    def _read(self) -> None:
        if self._unread:
            self._changes, self._unread = self._including(self._unread), []

    def _comparison(self, among: list[Tensor] | None = None) -> list[_Comparison]:
        sums = {param: _row_sums(param) for param in (self._sums if among is None else among)}
        params = [param for param, now in sums.items() if now.shape == self._sums[param].shape and len(now)]
        if not params:
            return []
        now = [sums[param] for param in params]
        moves = torch._foreach_sub(now, [self._sums[param].to(sums[param]) for param in params])
        norms = [norm.to(now[0].device) for norm in torch._foreach_norm([*moves, *now])]
        both = torch.stack(norms).view(2, -1)
        return [(params, Download(both) if both.is_cuda else both.cpu)]

    def _including(self, comparisons: list[_Comparison]) -> dict[Tensor, Changes]:
        changes = dict(self._changes)
        for params, norms in comparisons:
            for param, move, norm in zip(params, *norms().tolist(), strict=True):
                # Weights with a NaN are for the round to mend, and sound ones in their place are a jump.
                size = 0.0 if not math.isfinite(norm) else math.inf if math.isnan(move) else move
                if size or param in changes:
                    changes[param] = changes.get(param, Changes()).after(size)
        return {param: each for param, each in changes.items() if each != Changes()}


def _row_sums(param: Tensor) -> Tensor:
    part = local(param).detach()
    if part.ndim < 2:
        return part.flatten().to(torch.float32, copy=True)
    return part.sum(tuple(range(1, part.ndim)), dtype=torch.float32)
