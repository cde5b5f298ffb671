"""The arithmetic of Lion and of the vote. `reference` defines it, and `native` runs it fast.

`levels` defines streaming's encoding, `outer` has local SGD's outer step, and `lamb` LAMB's CPU kernel.
"""

from thinwire.kernels.codes import read_momentum, write_momentum
from thinwire.kernels.coins import Voter
from thinwire.kernels.columns import Columns
from thinwire.kernels.dispatch import Kernels, available_kernels
from thinwire.kernels.types import WORD_BITS, Coefficients, Slot, TallyRule, momentum_dtype, words_for

__all__ = [
    "WORD_BITS",
    "Coefficients",
    "Columns",
    "Kernels",
    "Slot",
    "TallyRule",
    "Voter",
    "available_kernels",
    "momentum_dtype",
    "read_momentum",
    "words_for",
    "write_momentum",
]
