"""Repeats FusedLion's launches for as long as no tensor has moved.

Describing 150 tensors one by one takes Python longer than a GPU takes to update them. Looking whether
they are the same as before needs only loops that run in C.
"""

from functools import partial
from operator import attrgetter, is_not, methodcaller
from typing import Any, NamedTuple

from torch import Tensor

from thinwire.kernels import Repeat
from thinwire.optim.voting import momentum

_KEPT = 8  # gradients that are freed after each step come back to a few sets of addresses
_FACTS = (Tensor.data_ptr, attrgetter("nbytes"), attrgetter("dtype"), Tensor.is_contiguous)
_STATE = [methodcaller("get", name) for name in (*momentum.NAMES, "residual")]
_exists = partial(is_not, None)


class Moving(NamedTuple):
    """A group's parameters that have gradients."""

    group: dict[str, Any]
    params: list[Tensor]
    states: list[dict[str, Any]]


class LaunchCache:
    def __init__(self) -> None:
        self._known: list[tuple[list[Any], Repeat]] = []

    def find(self, moving: list[Moving]) -> Repeat | None:
        try:
            facts = self._known and _facts_of(moving)
        except RuntimeError:  # a sparse gradient has no address
            return None
        return next((repeat for theirs, repeat in self._known if theirs == facts), None)

    def add(self, moving: list[Moving], repeat: Repeat) -> None:
        self._known = [(_facts_of(moving), repeat), *self._known[: _KEPT - 1]]


def _facts_of(moving: list[Moving]) -> list[Any]:
    """All that the launches depend on, but for the coefficients."""
    facts: list[Any] = []
    for group, params, states in moving:
        facts += (group["compensate"], group["momentum_bits"])
        for tensors in (params, list(map(attrgetter("grad"), params))):
            facts += [list(map(fact, tensors)) for fact in _FACTS]
        for state_of in _STATE:
            tensors = list(filter(_exists, map(state_of, states)))
            facts += [list(map(fact, tensors)) for fact in _FACTS[:2]]
    return facts
