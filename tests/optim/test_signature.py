"""Only another tensor, shape, dtype or device makes workers agree anew."""

import pickle

import pytest
import torch

from thinwire.optim.signature import Signature


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        (lambda data: data.clone(), True),
        (lambda data: data.T, True),
        (lambda data: data.view(9), False),
        (lambda data: data.half(), False),
    ],
    ids=["moved", "strides", "shape", "dtype"],
)
def test_new_data(change, fits):
    params = [torch.nn.Parameter(torch.zeros(3, 3)) for _ in range(2)]
    signature = Signature(params)
    copy = pickle.loads(pickle.dumps(signature))
    params[1].data = change(params[1].data)
    assert [each.fits(params) for each in (signature, signature, copy)] == [fits] * 3
    assert not signature.fits(params[::-1]) and not signature.fits(params[:1])
