"""Tells whether parameters are still those that the workers agreed on."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

_FACTS: list[Callable[[Tensor], Any]] = [id, *map(operator.attrgetter, ("shape", "dtype", "device"))]


def signature_of(params: Sequence[Tensor]) -> Iterator[object]:
    """Its loops run in C, since every step asks."""
    return chain([len(params)], *(map(fact, params) for fact in _FACTS))


def matches(signature: list[object] | None, params: Sequence[Tensor]) -> bool:
    """One at a time: a list of thousands of tuples a step would keep waking the garbage collector."""
    return signature is not None and all(map(operator.eq, signature, signature_of(params)))
