"""The definition of the levels against plain formulas, and the C kernels against the definition."""

import numpy as np
import pytest
import torch

from tests.kernels.chunks import awkward_chunks, compare_levels
from tests.kernels.steps import REFERENCE
from tests.support.ranks import noise
from thinwire.kernels import Kernels

pytestmark = pytest.mark.parametrize("bits", [1, 2, 4, 8])


def read(data, bits):
    """The levels and the distances, by the format alone."""
    data = data.numpy()
    digits = np.unpackbits(data[:, 2:], axis=1, bitorder="little").reshape(len(data), 256, bits)
    distances = (data[:, :2].copy().view("<u2").astype(np.uint32) << 16).view(np.float32)
    return digits @ 2.0 ** np.arange(bits) - (2**bits - 1) / 2, distances


def test_the_distance_is_the_least_squares_fit_and_decoding_is_exact(bits):
    values = noise(40, 256, seed=0) ** 3 * torch.logspace(-30, 30, 40)[:, None]
    data = REFERENCE.encode_levels(values, bits)
    levels, distances = read(data, bits)
    fit = (values.numpy() * levels).sum(1) / (levels**2).sum(1)
    np.testing.assert_allclose(distances[:, 0], fit, rtol=2**-8 + 2**-12)
    assert (REFERENCE.decode_levels(data, bits).numpy() == levels * distances).all()


def test_the_order_of_a_chunks_values_changes_no_bit(bits):
    values, order = awkward_chunks(), torch.randperm(256, generator=torch.Generator().manual_seed(0))
    (levels, distances), (shuffled, theirs) = (
        read(REFERENCE.encode_levels(each, bits), bits) for each in (values, values[:, order])
    )
    assert (levels[:, order.numpy()] == shuffled).all() and distances.tobytes() == theirs.tobytes()


def test_an_inf_or_nan_makes_its_chunk_nan(bits):
    values = awkward_chunks()
    decoded = REFERENCE.decode_levels(REFERENCE.encode_levels(values, bits), bits)
    assert torch.equal(decoded.isnan().all(1), ~values.isfinite().all(1))


def test_the_c_kernels_give_its_bits(bits):
    compare_levels(Kernels(), "cpu", bits, 2100)  # more than one task, and than one block of the reference


def test_data_of_another_width_is_refused(bits):
    with pytest.raises(ValueError, match="contiguous torch.uint8"):
        Kernels().decode_levels(torch.zeros(3, 32 * bits, dtype=torch.uint8), bits)
    with pytest.raises(ValueError, match="1, 2, 4 or 8 bits"):
        Kernels().encode_levels(torch.zeros(3, 256), 3 * bits)
