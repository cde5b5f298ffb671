"""The outer step and the sum of squares, in C and in torch, against NumPy with one rounding at a time."""

import itertools

import numpy as np
import pytest

from tests.support.ranks import noise
from thinwire.kernels import outer


@pytest.fixture(params=["c", "torch"], autouse=True)
def implementation(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(outer, "takes", lambda *_: False)


@pytest.mark.parametrize("size", [0, 131, 2**18 + 5])
def test_a_step_rounds_after_each_product_and_sum(size):
    names = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
    choices = (1.0, 0.7), (0.0, 0.45), (0.0, 0.25), (0.0, 0.1), (False, True), (False, True), (False, True)
    weight, gradient, before = (noise(size, seed=seed) for seed in range(3))
    for *values, is_first in list(itertools.product(*choices))[:: 1 if size == 131 else 42]:
        lr, momentum, dampening, decay, nesterov, maximize = map(np.float32, values)
        step = (-1 if maximize else 1) * gradient.numpy() + decay * weight.numpy()
        velocity = step if is_first else momentum * before.numpy() + (1 - dampening) * step
        if momentum:
            step = step + momentum * velocity if nesterov else velocity
        moved, settings = weight.clone(), dict(zip(names, values, strict=True))
        got = outer.sgd_step(settings, moved, gradient.clone(), None if is_first else before, out=moved)
        assert (moved.numpy() == weight.numpy() - lr * step).all() and moved._version > 0
        assert (got.numpy() == velocity).all() if momentum else got is None


@pytest.mark.parametrize("sizes", [[0], [1], [3, 0, 4], [2049], [0, 4097, 1, 0, 0, 70001, 255, 0], [2**16]])
def test_squares_are_added_by_folding_in_halves(sizes):
    parts = [noise(size, seed=seed) ** 3 for seed, size in enumerate(sizes)]
    sums = np.square(np.concatenate(parts))
    while len(sums) > 1:
        low, high = np.array_split(sums, 2)
        sums = low + np.pad(high, (0, len(low) - len(high)))
    assert outer.sum_of_squares(parts) == sums.sum()
