"""Optimizers that vote on one channel, as a GAN's two do. Their ballots must never meet."""

import threading
import weakref

import torch

from thinwire.comm import Group
from thinwire.errors import MismatchError

OUT_OF_ORDER = "workers are stepping different optimizers: step them in the same order on all"
_known: "weakref.WeakSet[Turn]" = weakref.WeakSet()
_lock = threading.Lock()  # workers may be threads of one process


class Turn:
    """One optimizer's number among those of its group."""

    def __init__(self, group: Group) -> None:
        self._group, self._number = group, 0
        self.has_siblings = False

    def register(self, topic: str) -> None:
        with _lock:
            siblings = [other for other in _known if other is not self and other._group.is_same(self._group)]
            _known.add(self)
        highest = max(self._group.share(topic, max((other._number for other in siblings), default=0)))
        self._number, self.has_siblings = highest + 1, highest > 0
        for other in siblings:
            other.has_siblings = True

    def check(self) -> None:
        """Worth a round trip, since another optimizer's ballots have another size."""
        if self.has_siblings:
            numbers = self._group.all_gather(torch.tensor([self._number], device="cpu"))()
            if (numbers != self._number).any():
                raise MismatchError(OUT_OF_ORDER)
