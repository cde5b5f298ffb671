from collections import UserList
from decimal import Decimal

import numpy as np
import pytest
import torch

from thinwire.sync import in_fp32


def test_settings_are_compared_in_fp32_but_for_whole_numbers_that_it_cannot_hold():
    assert in_fp32([0.1 + 1e-12, 1, 2**24 + 1]) == [0.1, 1.0, 2**24 + 1]


@pytest.mark.parametrize("kind", [np.array, np.float32, torch.tensor, Decimal, lambda x: torch.tensor([x])])
def test_a_number_is_compared_by_value_whatever_holds_it(kind):
    assert in_fp32(kind(0.3)) == 0.3


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor, UserList])
def test_so_is_a_sequence(kind):
    assert in_fp32(kind([0.9, 0.99])) == [0.9, 0.99]
