"""Slots of every kind, and their comparison bit for bit."""

import itertools

import torch

from thinwire._utils.hashing import bytes_of
from thinwire.kernels import Coefficients, Slot, words_for

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = [0, 1, 63, 64, 65, 1000]


def make_slots(sizes, dtypes, max_grad_norm=None):
    generator = torch.Generator().manual_seed(0)
    coefficients = Coefficients.from_settings(3e-3, (0.9, 0.99), 0.1, max_grad_norm, grad_scale=8.0)

    def values(size):  # from fp16's subnormals to near its largest, with zeros
        scale = 10 ** torch.empty(size).uniform_(-9, 4, generator=generator)
        return torch.randn(size, generator=generator) * scale * (torch.arange(size) % 7 != 3)

    slots, word = [], 0
    for size, (param_dtype, grad_dtype, compensate) in itertools.product(sizes, dtypes):
        residual = torch.randint(-32767, 32768, (size,), generator=generator, dtype=torch.int16)
        slots.append(
            Slot(
                values(size).to(param_dtype),
                grad_dtype and values(size).to(grad_dtype),
                values(size),
                residual if compensate and param_dtype != torch.float32 else None,
                coefficients,
                word,
            )
        )
        word += words_for(size)
    return slots, word


def every_kind_of_slot(max_grad_norm=None):
    return make_slots(SIZES, list(itertools.product(DTYPES, [*DTYPES, None], [True, False])), max_grad_norm)


def random_words(*shape):
    return torch.randint(-(2**63), 2**63 - 1, shape, generator=torch.Generator().manual_seed(1))


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        for name in ("param", "grad", "exp_avg", "residual", "scales"):
            a, b = getattr(ours, name), getattr(theirs, name)
            if a is not None:  # CPUs differ in the bits of a NaN
                assert torch.equal(a.isnan(), b.isnan())
                assert torch.equal(bytes_of(a[~a.isnan()]), bytes_of(b[~b.isnan()])), (name, a.dtype, len(a))
