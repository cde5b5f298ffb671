"""Finds objects that torch gives an optimizer no way back to, such as its modules and schedulers."""

import gc
from itertools import chain, compress, starmap
from typing import Any, TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    """Asks the garbage collector, in one call that runs no bytecode and starts no collection.

    A thread that ran while we held all objects would fail to finish a tuple that it had begun.
    """
    kinds, unseen = {kind}, [kind]
    while unseen:
        subclasses = set(type.__subclasses__(unseen.pop())) - kinds
        kinds |= subclasses
        unseen += subclasses
    objects: list[Any] = []
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    pick = compress(objects, map(kinds.__contains__, map(type, objects)))
    release = starmap(objects.clear, [()])
    found: list[Any] = list(chain(fill, pick, release))
    return found[1:-1]
