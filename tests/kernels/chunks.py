"""Chunks that could tell two implementations of the levels apart."""

import torch

from tests.kernels.steps import REFERENCE
from tests.support.ranks import noise


def awkward_chunks():
    spike = torch.zeros(256).index_fill_(0, torch.tensor(7), -1.0)
    ramp = torch.arange(256.0) - 128  # on the boundaries between levels
    shapes = [noise(256, seed=1), noise(256, seed=2) ** 5, spike, ramp, torch.ones(256), -torch.zeros(256)]
    rows = [shape * scale for shape in shapes for scale in (1e-42, 3e-38, 1e-33, 1e-5, 1.0, 1e25, 3e38)]
    rows += [shapes[0].index_fill(0, torch.tensor(255), float(bad)) for bad in ("inf", "-inf", "nan")]
    any_bits = torch.randint(-(2**31), 2**31, (4, 256), generator=torch.Generator().manual_seed(0)).int()
    return torch.cat([torch.stack(rows), any_bits.view(torch.float32), noise(20, 256, seed=3)])


def assert_same_floats(got, wanted):
    """Only the payload of a NaN may differ."""
    got, wanted = (x.cpu().masked_fill(x.cpu().isnan(), torch.nan).view(torch.int32) for x in (got, wanted))
    assert torch.equal(got, wanted)


def compare_levels(kernels, device, bits, more=0):
    values = torch.cat([awkward_chunks(), noise(more, 256, seed=4)])
    data = REFERENCE.encode_levels(values, bits)

    def unaligned(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()]).to(device)[1:].view(tensor.shape)

    assert torch.equal(kernels.encode_levels(values.to(device), bits).cpu(), data)
    assert torch.equal(kernels.encode_levels(unaligned(values[:1]), bits).cpu(), data[:1])
    assert kernels.decode_levels(kernels.encode_levels(values[:0].to(device), bits), bits).shape == (0, 256)
    assert_same_floats(kernels.decode_levels(unaligned(data), bits), REFERENCE.decode_levels(data, bits))
    for factor, in_place in ((-1.0, False), (1 / 3, True)):
        onto = values.to(device, copy=True)
        got = kernels.decode_levels(data.to(device), bits, factor, onto, in_place=in_place)
        assert_same_floats(got, REFERENCE.decode_levels(data, bits, factor, values))
        assert_same_floats(onto, got if in_place else values)
