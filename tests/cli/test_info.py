"""`thinwire info`."""

import torch

from tests.train.commands import thinwire
from thinwire.kernels import available_kernels


def test_info_names_the_versions_and_the_kernel():
    text = thinwire("info").stdout
    assert torch.__version__ in text and available_kernels()[0] in text
