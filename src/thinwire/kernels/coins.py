"""The vote's pseudo-random bits. They depend on step, voter and position alone, so they need no state.

One bit cannot say zero. So steps come in pairs that share their coins, and the second step of a
pair turns each coin over: whatever chance moved in the first, it moves back in the second.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ALL_ONES = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64's finaliser
_ABSTENTION, _TIE_BREAK, _NOISE = 1, 2, 3


def _hash(key: int, position: int) -> int:
    x = (key + position * _GOLDEN) & _ALL_ONES
    for shift, factor in _ROUNDS:
        x = ((x ^ (x >> shift)) * factor) & _ALL_ONES
    return x


def as_int64(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _hash_words(key: int, position: int, count: int, device: torch.device) -> Tensor:
    """`_hash` at `count` positions. torch has no arithmetic on uint64, and int64 wraps the same way."""
    x = torch.arange(position, position + count, device=device) * as_int64(_GOLDEN) + as_int64(key)
    for shift, factor in _ROUNDS:
        x = (x ^ ((x >> shift) & (_ALL_ONES >> shift))) * as_int64(factor)
    return x


class Coin(NamedTuple):
    """One bit for every coordinate of the model."""

    key: int
    flip: int  # all ones to turn every bit over, else 0

    def toss(self, position: int, words: int, device: torch.device) -> Tensor:
        return _hash_words(self.key, position, words, device) ^ as_int64(self.flip)


def tie_break(step: int) -> Coin:
    """The side that a tied vote goes to."""
    return Coin(_hash(_TIE_BREAK, step // 2), _ALL_ONES * (step % 2))


class Voter(NamedTuple):
    """Who votes, and when."""

    step: int
    seat: int  # this worker's index in the group
    seats: int

    @property
    def abstention(self) -> Coin:
        """The ballot for an exact zero. Neighbours vote opposite ways, and so cancel.

        The seats rotate with each pair, or an odd group would always overrule the same workers.
        """
        pair = self.step // 2
        side = self.step + (self.seat + pair) % self.seats
        return Coin(_hash(_ABSTENTION, pair), _ALL_ONES * (side % 2))

    @property
    def noise_key(self) -> int:
        return _hash(_hash(_NOISE, self.step), self.seat)

    def noise(self, position: int, words: int, device: torch.device) -> Tensor:
        """64 values a word, uniform in (-1, 1), and independent between steps and voters."""
        seeds = _hash_words(self.noise_key, position, words, device)
        x = (seeds[:, None] + torch.arange(64, device=device) * 0x9E3779B9) & 0xFFFFFFFF
        x = ((x ^ (x >> 16)) * 0x7FEB352D) & 0xFFFFFFFF
        x = ((x ^ (x >> 15)) * 0x846CA68B) & 0xFFFFFFFF
        x ^= x >> 16
        return ((x >> 8) | 1).flatten().float() * 2.0**-23 - 1
