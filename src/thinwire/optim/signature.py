"""Tells whether parameters are still those that the workers agreed on."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from thinwire._utils.guards import guard_of

_form_of = operator.attrgetter("shape", "dtype", "device", "__class__")


class Signature:
    """The identity, class, shape, dtype and device of each parameter.

    Attributes:
        dtypes: those that occur.
        kernel_forms: for `Columns.forms`. It starts anew if strides change, and is None if that is not known.
        is_plain: whether all are ordinary parameters, so that none is a shard.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._ids, self._forms = list(map(id, params)), list(map(_form_of, params))
        self.dtypes, self.is_plain = dtypes_of(params), are_plain(params)
        self._guard_anew(params)

    def fits(self, params: Sequence[Tensor]) -> bool:
        """Its loops run in C, since every step asks."""
        if list(map(id, params)) != self._ids:
            return False
        if self._guard is not None and self._guard(*params):
            return True
        # One at a time: a list of thousands of tuples a step would keep waking the garbage collector.
        if not all(map(operator.eq, map(_form_of, params), self._forms)):
            return False
        if self._guard is not None:
            self._guard_anew(params)
        return True

    def _guard_anew(self, params: Sequence[Tensor]) -> None:
        self._guard = guard_of(params)
        self.kernel_forms: list[Any] | None = None if self._guard is None else []

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_guard": None, "kernel_forms": None}  # which cannot be pickled


def dtypes_of(params: Sequence[Tensor]) -> set[torch.dtype]:
    return set(map(operator.attrgetter("dtype"), params))


def are_plain(params: Sequence[Tensor]) -> bool:
    return set(map(type, params)) <= {Parameter}


def matches(signature: Signature | None, params: Sequence[Tensor]) -> bool:
    return signature is not None and signature.fits(params)
