"""Tells whether parameters are still those that the workers agreed on."""

import operator
from collections.abc import Sequence

from torch import Tensor

from thinwire._utils.guards import guard_of

_form_of = operator.attrgetter("shape", "dtype", "device")


class Signature:
    """The identity, shape, dtype and device of each parameter."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._ids, self._forms = list(map(id, params)), list(map(_form_of, params))
        self._guard = guard_of(params)

    def fits(self, params: Sequence[Tensor]) -> bool:
        """Its loops run in C, since every step asks."""
        if list(map(id, params)) != self._ids:
            return False
        if self._guard is not None and self._guard(*params):
            return True
        # One at a time: a list of thousands of tuples a step would keep waking the garbage collector.
        if not all(map(operator.eq, map(_form_of, params), self._forms)):
            return False
        self._guard = self._guard and guard_of(params)
        return True

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_guard": None}  # which cannot be pickled


def matches(signature: Signature | None, params: Sequence[Tensor]) -> bool:
    return signature is not None and signature.fits(params)
