"""Every value as one of 2, 4, 16 or 256 evenly spaced levels, none of which is zero.

A chunk's bytes are the distance between levels in bf16, and then the numbers of the levels. With one bit,
that is the sign of each value and their mean magnitude. `kernels/levels.py` defines the arithmetic.
"""

import functools
from dataclasses import dataclass

from torch import Tensor

from thinwire.exchange.codec import Codec
from thinwire.kernels import Kernels
from thinwire.kernels.levels import CHUNK, chunk_bytes

_SHARE_LOST = {1: 0.363, 2: 0.119, 4: 0.012, 8: 0.0}  # of a bell curve's variance, by the bits of a value
WIDTHS = tuple(_SHARE_LOST)
_kernels = functools.cache(Kernels)


@dataclass(frozen=True)
class Levels(Codec):
    """What an encoding loses is always less than the values, so it can be left for the next round.

    Zeros stay zero only in a chunk that has nothing else. So pad a chunk with repeats of its values.
    """

    bits: int
    chunk = CHUNK
    error_decay = 1.0
    keep_unsent = True

    @property
    def shortfall(self) -> float:
        """On average, values are larger by this share than what their encoding has in their direction."""
        return 1 / (1 - _SHARE_LOST[self.bits]) - 1

    def bytes_for(self, values: int) -> int:
        return -(-values // self.chunk) * chunk_bytes(self.bits)

    def encode(self, values: Tensor) -> Tensor:
        return _kernels().encode_levels(values, self.bits)

    def decode(self, data: Tensor) -> Tensor:
        return _kernels().decode_levels(data, self.bits)

    def lost(self, values: Tensor, data: Tensor) -> Tensor:
        return _kernels().decode_levels(data, self.bits, -1.0, values.view(-1, CHUNK)).view(-1)

    def add_decoded(self, total: Tensor | None, data: Tensor, weight: float) -> Tensor:
        return _kernels().decode_levels(data, self.bits, weight, total, in_place=True)
