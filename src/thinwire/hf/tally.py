"""A logged figure as the stock Trainer has it: a mean over all workers' tokens, and then over the batches."""

from typing import Any


class Tally:
    def __init__(self) -> None:
        self._merged = [0.0, 0]  # the sum of the batches' means, and how many they are
        self._unmerged: dict[str, list[float]] = {}

    def add(self, batch: str, mean: float, tokens: Any) -> None:
        """`batch` is a name that all workers give the same batch."""
        self._unmerged[batch] = [mean, int(tokens)]

    def own(self) -> list[Any]:
        return [self._merged, self._unmerged]

    def merge(self, everyones: list[list[Any]]) -> None:
        """Takes every worker's `own`. A batch without a token on any worker has no mean."""
        total, count = max((merged for merged, _ in everyones), key=lambda m: m[1])  # a joiner has none
        for batch in dict.fromkeys(batch for _, theirs in everyones for batch in theirs):
            parts = [theirs[batch] for _, theirs in everyones if batch in theirs and theirs[batch][1]]
            if parts:
                tokens = sum(part[1] for part in parts)
                total, count = total + sum(mean * (own / tokens) for mean, own in parts), count + 1
        self._merged, self._unmerged = [total, count], {}

    def total(self, batches: int) -> float:
        """The merged mean, times `batches`."""
        total, count = self._merged
        return total * (batches / count) if count else 0.0
