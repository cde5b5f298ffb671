"""What every implementation of the kernels takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from thinwire.kernels.coins import Voter

WORD_BITS = 64


def words_for(elements: int) -> int:
    return -(-elements // WORD_BITS)


def momentum_dtype(param_dtype: torch.dtype) -> torch.dtype:
    """The dtype of momentum and of all arithmetic: 16 bits cannot follow a beta of 0.999."""
    return torch.promote_types(param_dtype, torch.float32)


class Coefficients(NamedTuple):
    """One parameter group's settings, as the factors that the kernels multiply by."""

    beta1: float
    gain1: float
    beta2: float
    gain2: float
    decay: float
    lr: float
    radius: float  # of the noise behind stochastic signs; 0 for plain signs

    @classmethod
    def from_settings(
        cls,
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        max_grad_norm: float | None = None,
        grad_scale: float = 1.0,
    ) -> "Coefficients":
        lr, beta1, beta2 = float(lr), float(betas[0]), float(betas[1])
        return cls(
            beta1=beta1,
            gain1=(1 - beta1) / grad_scale,
            beta2=beta2,
            gain2=(1 - beta2) / grad_scale,
            decay=1 - lr * float(weight_decay),
            lr=lr,
            radius=0.0 if max_grad_norm is None else (1 + 1 / beta1) * max_grad_norm,
        )


@dataclass(slots=True)
class Slot:
    """One parameter with its state."""

    param: Tensor
    grad: Tensor | None  # None counts as zeros
    exp_avg: Tensor  # int8 codes if there are `scales`
    residual: Tensor | None  # int16: what rounding took from a 16-bit weight
    coefficients: Coefficients
    word: int = 0  # where its bits start in the bucket
    scales: Tensor | None = None  # of 8-bit momentum, one a word: see `codes`
    draw: int = 0  # which random number rounds the first block of 8-bit momentum


class TallyRule(IntEnum):
    """How ballots become a level from 0 to `top_level`. The direction is 2 * level / top_level - 1."""

    MAJORITY = 0  # a coin settles ties
    MAJORITY_OR_ZERO = 1  # a tie is the middle one of three levels
    COUNT = 2  # the mean of the signs

    def top_level(self, voters: int) -> int:
        return (1, 2, voters)[self]

    def planes(self, voters: int) -> int:
        """The bits that one level takes."""
        return self.top_level(voters).bit_length()


class Backend(Protocol):
    """The kernels on contiguous tensors. `reference` documents them. On a GPU, a flag is a tensor."""

    def local_step(self, slots: Sequence[Slot]) -> None: ...

    def gradients_finite(self, slots: Sequence[Slot]) -> bool | Tensor: ...

    def propose(
        self, slots: Sequence[Slot], ballots: Tensor, position: int, voter: Voter
    ) -> bool | Tensor: ...

    def encode_levels(self, values: Tensor, bits: int, data: Tensor) -> None: ...

    def decode_levels(
        self, data: Tensor, bits: int, factor: float, onto: Tensor | None, values: Tensor
    ) -> None: ...

    def tally(self, ballots: Tensor, position: int, step: int, rule: TallyRule) -> Tensor: ...

    def apply(self, slots: Sequence[Slot], levels: Tensor, top_level: int) -> None: ...


def address_of(tensor: Tensor, size: int, dtype: torch.dtype, device: torch.device | None = None) -> int:
    """Checks a tensor before a kernel gets its pointer. It must be on `device`, or else on the CPU."""
    is_there = tensor.is_cpu if device is None else tensor.device == device
    if not (is_there and tensor.dtype == dtype and tensor.numel() == size and tensor.is_contiguous()):
        raise ValueError(
            f"expected {size} contiguous {dtype} values on {device or 'the CPU'}, got a {tensor.dtype} "
            f"tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
        )
    address = tensor.data_ptr()
    if size and not address:
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage was freed")
    return address
