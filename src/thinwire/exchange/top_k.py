"""The largest values of each chunk, in a few bits each.

A chunk's bytes are its magnitudes in bf16, and then these bits, padded to a whole byte:

    for each kept value, by position    the low bits of its position, its magnitude's number, its sign
    the high parts of the positions     bit (high part + i) is set for the i-th value

That is the Elias-Fano code. It takes about 2 + log2(chunk / k) bits a position, under 0.6 more than the
least possible, and has a fixed size, so that no device has to tell the host how much it wrote.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.exchange.codec import Codec
from thinwire.kernels.packing import pack, read_bf16, unpack

_FITTING_PASSES = 3


@dataclass(frozen=True, kw_only=True)
class TopK(Codec):
    """Compression for `LocalSGD`: only the `k` largest values of each chunk are sent.

    Each is sent as its position, its sign, and one of a few magnitudes that are fitted to the chunk.

    Args:
        k: the number of values that are kept from each chunk.
        chunk: the length of a chunk. Each parameter is padded to a whole number of chunks.
        bits: the bits for a value's sign and magnitude, from 2 to 4.
        keep_unsent: True leaves what a worker did not send in its own weights, where later steps may still
            correct it. False adds it to the next round.
        relay: True has each worker average one slice, and send the top k of that mean to all. A worker then
            sends less than two encodings, however many workers there are. False sends a whole encoding to
            every other worker, and keeps the whole mean.
        error_decay: the part of what a round has dropped that is added to the next.

    Examples:
        >>> TopK(k=32).bits_per_value
        0.3125

    Paper: SparseLoCo, arXiv 2508.15706, which is `keep_unsent=False, relay=False, error_decay=0.95`.
    """

    k: int = 240
    chunk: int = 1024
    bits: int = 2
    keep_unsent: bool = True
    relay: bool = True
    error_decay: float = 0.5

    def __post_init__(self) -> None:
        self._check()
        if not isinstance(self.k, int) or not 1 <= self.k <= self.chunk:
            raise ValueError(f"k must be a whole number from 1 to chunk={self.chunk}, not {self.k!r}")
        if not isinstance(self.bits, int) or not 2 <= self.bits <= 4:
            raise ValueError(f"bits must be 2, 3 or 4, not {self.bits!r}")

    @property
    def bits_per_value(self) -> float:
        """The size of an encoding, for each value of a chunk."""
        return 8 * (2 * self._magnitudes + -(-(self._field_bits + self._high_bits) // 8)) / self.chunk

    @property
    def _magnitudes(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def _low(self) -> int:
        return (self.chunk // self.k).bit_length() - 1

    @property
    def _field_bits(self) -> int:
        return self.k * (self._low + self.bits)

    @property
    def _high_bits(self) -> int:
        return self.k + ((self.chunk - 1) >> self._low)

    def encode(self, values: Tensor) -> Tensor:
        largest, positions = values.abs().topk(self.k, dim=1)
        magnitudes = self._fit(largest).bfloat16()
        positions = positions.sort(dim=1).values
        kept = values.gather(1, positions)
        codes = _nearest(kept.abs(), magnitudes.float()) + (kept < 0) * self._magnitudes
        fields = (positions & ((1 << self._low) - 1)) | (codes << self._low)
        planes = [((fields >> bit) & 1).to(torch.uint8) for bit in range(self._low + self.bits)]
        padding = -(self._field_bits + self._high_bits) % 8
        high = values.new_zeros(len(values), self._high_bits + padding, dtype=torch.uint8)
        high.scatter_(1, (positions >> self._low) + torch.arange(self.k, device=values.device), 1)
        bits = torch.cat([torch.stack(planes, dim=2).flatten(1), high], dim=1)
        return torch.cat([magnitudes.view(torch.uint8), pack(bits, 1)], dim=1)

    def decode(self, data: Tensor) -> Tensor:
        magnitudes = read_bf16(data[:, : 2 * self._magnitudes])
        bits = unpack(data[:, 2 * self._magnitudes :], 1)
        fields = data.new_zeros(len(data), self.k, dtype=torch.int64)
        for bit, plane in enumerate(bits[:, : self._field_bits].unflatten(1, (self.k, -1)).unbind(2)):
            fields |= plane.long() << bit
        order = torch.arange(self.k, device=data.device).repeat(len(data), 1)
        high = torch.searchsorted(bits[:, self._field_bits :].cumsum(dim=1), order + 1) - order
        positions = (high << self._low) | (fields & ((1 << self._low) - 1))
        kept = torch.cat([magnitudes, -magnitudes], dim=1).gather(1, fields >> self._low)
        return kept.new_zeros(len(data), self.chunk).scatter_(1, positions, kept)

    def _fit(self, largest: Tensor) -> Tensor:
        """Lloyd's algorithm on falling magnitudes. The result rises, and begins with 0 if they end with 0."""
        count = self._magnitudes
        fitted = [largest[:, (2 * level + 1) * self.k // (2 * count)] for level in reversed(range(count))]
        has_zeros = largest[:, -1] == 0
        for _ in range(_FITTING_PASSES):
            nearest = _nearest(largest, torch.stack(fitted, dim=1))
            for level in range(count):
                members = (nearest == level).sum(dim=1)
                mean = (largest * (nearest == level)).sum(dim=1) / members
                fitted[level] = torch.where(members > 0, mean, fitted[level])
            fitted[0] = fitted[0].masked_fill(has_zeros, 0)
        return torch.stack(fitted, dim=1)


def _nearest(values: Tensor, magnitudes: Tensor) -> Tensor:
    return torch.searchsorted((magnitudes[:, 1:] + magnitudes[:, :-1]) / 2, values)
