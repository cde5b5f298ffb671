"""How the values of a mean are written: whole, or as small integers with a scale for each chunk.

Only its sender encodes a row, so that may round as the device likes. Every member decodes it, so
decoding is exact: look-ups, and products that fit in fp32.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire._utils.memory import empty_like
from thinwire.kernels.packing import pack, read_bf16, unpack


class Codec(ABC):
    """Turns fp32 values, [chunks, chunk], into bytes, [chunks, any fixed number], and back. Zeros stay zero.

    Attributes:
        chunk: the values that are encoded together.
        error_decay: the part of what was lost in one round that is added to the next. 0 keeps none.
        keep_unsent: whether a sender keeps what its own encoding lost in its weights instead.
        relay: whether a mean is encoded again for a second hop. If not, all send to all.
    """

    chunk: int
    error_decay: float
    keep_unsent = False
    relay = True

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, data: Tensor) -> Tensor: ...

    def lost(self, values: Tensor, data: Tensor) -> Tensor:
        """Flat `values`, less what their encoding `data` stands for."""
        decoded = self.decode(data).view(-1)
        return torch.sub(values, decoded, out=decoded)

    def add_decoded(self, total: Tensor | None, data: Tensor, weight: float) -> Tensor:
        """total + weight * decoded, with a rounding after each. It may overwrite `total`."""
        decoded = self.decode(data)
        term = torch.mul(decoded, weight, out=empty_like(decoded))
        return term if total is None else total.add_(term)

    def _check(self) -> None:
        if not isinstance(self.chunk, int) or self.chunk < 8 or self.chunk % 8:
            raise ValueError(f"chunk must be a multiple of 8, not {self.chunk!r}")
        if not isinstance(self.error_decay, int | float) or not 0 <= self.error_decay <= 1:
            raise ValueError(f"error_decay must be from 0 to 1, not {self.error_decay!r}")


@dataclass(frozen=True)
class Dense(Codec):
    """Plain fp32."""

    chunk = 1
    error_decay = 0.0

    def encode(self, values: Tensor) -> Tensor:
        return values.view(torch.uint8)

    def decode(self, data: Tensor) -> Tensor:
        return data.view(torch.float32)


@dataclass(frozen=True, kw_only=True)
class Quantized(Codec):
    """Compression for `LocalSGD`: each value as a signed integer, with a bf16 scale for each chunk.

    Args:
        bits: 8 or 4.
        chunk: the number of values that share a scale.
        error_decay: the part of the rounding error that is added to the next round. 0 keeps none, and
            saves 4 bytes of memory per parameter.

    Examples:
        >>> Quantized(bits=4, chunk=32)
        Quantized(bits=4, chunk=32, error_decay=1.0)
    """

    bits: int = 8
    chunk: int = 64
    error_decay: float = 1.0

    def __post_init__(self) -> None:
        self._check()
        if not isinstance(self.bits, int) or self.bits not in (4, 8):
            raise ValueError(f"bits must be 8 or 4, not {self.bits!r}. For fewer, use TopK")

    @property
    def _top(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def encode(self, values: Tensor) -> Tensor:
        scale = (values.abs().amax(dim=1, keepdim=True) / self._top).bfloat16()
        levels = (values / scale.float().masked_fill(scale == 0, 1)).round_().clamp_(-self._top, self._top)
        codes = levels.add_(self._top).to(torch.uint8)
        return torch.cat([scale.view(torch.uint8), pack(codes, self.bits)], dim=1)

    def decode(self, data: Tensor) -> Tensor:
        return unpack(data[:, 2:], self.bits).float().sub_(self._top).mul_(read_bf16(data[:, :2]))
