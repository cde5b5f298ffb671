"""Knows which optimizers vote on one process group, as a GAN's two do. Their ballots must never meet."""

import torch

from thinwire._utils.introspection import collect_garbage, register, registered
from thinwire.comm import Group
from thinwire.errors import MismatchError

OUT_OF_ORDER = "are stepping different optimizers: step them in the same order on all"


class OptimizerId:
    """One optimizer's number among those of its group."""

    def __init__(self, group: Group) -> None:
        self._group, self._number = group, 0
        self.is_shared = False

    def highest_other(self) -> int:
        """On this worker, or 0 if there is no other."""
        if self._others():
            collect_garbage()  # one that the program has dropped must not cost every step a round trip
        return max((other._number for other in self._others()), default=0)

    def register(self, highest_other: int) -> None:
        """Takes the highest that any member knows of."""
        self._number, self.is_shared = highest_other + 1, highest_other > 0
        for other in self._others():
            other.is_shared = True
        register(self)

    def check(self) -> None:
        """Worth a round trip, since another optimizer's ballots have another size."""
        if self.is_shared:
            numbers = self._group.all_gather(torch.tensor([self._number], device="cpu"))()
            if (numbers != self._number).any():
                raise MismatchError(f"workers {OUT_OF_ORDER}")

    def _others(self) -> list["OptimizerId"]:
        return registered(OptimizerId, lambda other: other is not self and other._group.is_same(self._group))
