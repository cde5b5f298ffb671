"""How much each worker's pseudo-gradient counts."""

import decimal
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from thinwire.exchange import Header, Standing

_DEVIATIONS = 3
_LEAST_ROUNDS = 5
_LEAST_DEVIATION = 0.1  # of the mean. After a calm stretch, any change would be three deviations
_RATE = 0.1


class History(NamedTuple):
    """The running mean and variance of one worker's norms, for one fragment."""

    rounds: int = 0
    mean: float = 0.0
    variance: float = 0.0

    @property
    def limit(self) -> float:
        """A norm above this is an anomaly."""
        if self.rounds < _LEAST_ROUNDS or self.mean == 0:
            return math.inf
        return self.mean + _DEVIATIONS * max(math.sqrt(self.variance), _LEAST_DEVIATION * self.mean)

    def after(self, norm: float) -> "History":
        """An anomaly counts as the limit: a spike leaves little trace, and a lasting rise is soon normal."""
        rate, change = max(_RATE, 1 / (self.rounds + 1)), min(norm, self.limit) - self.mean
        variance = (1 - rate) * (self.variance + rate * change * change)
        return History(self.rounds + 1, self.mean + rate * change, variance)


def weigh(
    headers: Sequence[Header],
    temperature: float | None,
    samples_in: Callable[[Sequence[float]], float] = lambda _: 1.0,
) -> list[float]:
    """samples * softmax(-norm / temperature) over the sound workers. All are 0 if none is sound."""
    sound = {rank: header for rank, header in enumerate(headers) if header.standing is Standing.SOUND}
    least = min((header.norm for header in sound.values()), default=0.0)
    scores = {
        rank: samples_in(header.rider) * _exp((least - header.norm) / (temperature or math.inf))
        for rank, header in sound.items()
    }
    total = math.fsum(scores.values())
    return [scores[rank] / total if rank in scores else 0.0 for rank in range(len(headers))]


def _exp(power: float) -> float:
    """Two hosts' math.exp may differ in the last bit, and decimal's may not."""
    return float(decimal.Context(prec=20, traps=[]).exp(decimal.Decimal(power)))
