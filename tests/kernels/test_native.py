"""Each compiled variant gives the reference's bits, so that workers on different CPUs stay equal."""

import copy
import struct

import pytest
import torch

from tests.kernels.slots import assert_same_bits, every_kind_of_slot, make_slots, random_words
from thinwire.kernels import Coefficients, Slot, TallyRule, Voter, reference


def test_local_step(compiled):
    slots, _ = every_kind_of_slot()
    expected = copy.deepcopy(slots)
    compiled.local_step(slots)
    reference.local_step(expected)
    assert_same_bits(slots, expected)


@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
def test_propose(compiled, max_grad_norm):
    slots, words = every_kind_of_slot(max_grad_norm)
    before = copy.deepcopy(slots)
    ballots, expected = random_words(words), random_words(words)
    assert compiled.propose(slots, ballots, 2**33, Voter(7, 2, 5))
    assert reference.propose(slots, expected, 2**33, Voter(7, 2, 5))
    assert torch.equal(ballots, expected)
    assert_same_bits(slots, before)


@pytest.mark.parametrize("top_level", [1, 2, 7, 16])
def test_apply(compiled, top_level):
    slots, words = every_kind_of_slot()
    expected = copy.deepcopy(slots)
    levels = random_words(words, top_level.bit_length())
    compiled.apply(slots, levels, top_level)
    reference.apply(expected, levels, top_level)
    assert_same_bits(slots, expected)


def assert_same_step(compiled, weights, residual, decay):
    coefficients = Coefficients.from_settings(0.0, (0.9, 0.99), 0.0)._replace(decay=decay)
    slots = [Slot(weights, None, torch.zeros(len(weights)), residual, coefficients)]
    expected = copy.deepcopy(slots)
    compiled.local_step(slots)
    reference.local_step(expected)
    assert_same_bits(slots, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("decay", [1.0, 0.5, 1 + 2**-8, 1 + 2**-11])
def test_every_16_bit_weight_rounds_as_in_torch(compiled, dtype, decay):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16)
    assert_same_step(compiled, every_value.view(dtype), torch.zeros_like(every_value), decay)


@pytest.mark.parametrize("decay", [1.0, 1 + 2**-9, 1 - 2**-9])
def test_every_bf16_weight_keeps_the_same_residual(compiled, decay):
    """Among them are those that round up to a power of two, where the residual's unit doubles."""
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).repeat(2)
    residual = random_words(2**15).view(torch.int16)
    assert_same_step(compiled, every_value.view(torch.bfloat16), residual, decay)


@pytest.mark.parametrize(
    ("weight", "lost"),
    [(1.0, 32767), (-1.0, -32767), (2.0**-101, 999), (0.0, 999), (torch.finfo(torch.bfloat16).max, 32767)],
    ids=["tie", "negative tie", "tiny", "zero", "overflow"],
)
def test_a_rare_bf16_weight_is_noticed_in_every_lane(compiled, weight, lost):
    """The kernels store a word of ordinary weights by a shortcut, which is wrong for these."""
    weights = torch.full((64, 64), 1.5, dtype=torch.bfloat16).fill_diagonal_(weight)
    residual = torch.full((64, 64), 5, dtype=torch.int16).fill_diagonal_(lost)
    decay = 1 + 2**-23 if abs(weight) <= 1 else 1 + 2**-22  # adds one unit of a residual, or a few
    assert_same_step(compiled, weights.flatten(), residual.flatten(), decay)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_threads_split_a_whole_vote_without_changing_it(compiled, three_threads):
    slots, words = make_slots([700_001, 0, 5, 262_144, 0, 650_003], [(torch.bfloat16, torch.bfloat16, True)])
    expected = copy.deepcopy(slots)
    results = []
    for backend, its_slots in ((compiled, slots), (reference, expected)):
        ballots = random_words(4, words)
        assert backend.propose(its_slots, ballots[0], 5, Voter(3, 0, 4))
        results.append(backend.tally(ballots, 5, 3, TallyRule.MAJORITY))
        backend.apply(its_slots, results[-1], 1)
    assert torch.equal(*results)
    assert_same_bits(slots, expected)


def test_no_kernel_writes_past_a_tensor(compiled):
    arrays = [torch.ones(200), torch.ones(200), torch.ones(200)]
    param, grad, exp_avg = (array[3:73] for array in arrays)
    coefficients = Coefficients.from_settings(0.5, (0.5, 0.5), 0.0)
    compiled.local_step([Slot(param, grad.mul_(3), exp_avg, None, coefficients)])
    for array, inside in zip(arrays, (0.5, 3, 2), strict=True):
        assert array.tolist() == [1] * 3 + [inside] * 70 + [1] * 127


def freed():
    tensor = torch.zeros(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "exp_avg",
    [lambda: torch.zeros(7), lambda: torch.zeros(8).half(), lambda: torch.zeros(16)[::2], freed],
    ids=["short", "dtype", "strided", "freed"],
)
def test_a_wrong_tensor_is_refused_before_anything_is_written(compiled, exp_avg):
    coefficients = Coefficients.from_settings(0.5, (0.5, 0.5), 0.0)
    good = Slot(torch.zeros(8), torch.ones(8), torch.zeros(8), None, coefficients)
    with pytest.raises(ValueError, match=r"expected 8 contiguous|no memory"):
        compiled.local_step([good, Slot(torch.zeros(8), torch.ones(8), exp_avg(), None, coefficients)])
    assert not good.param.any()


def test_bits_outside_the_bucket_are_refused(compiled):
    slots, words = make_slots([65], [(torch.float32, torch.float32, False)])
    with pytest.raises(ValueError, match="outside a bucket"):
        compiled.propose(slots, random_words(words - 1), 0, Voter(0, 0, 2))


def test_columns_fill_the_first_fields_of_each_row():
    native = pytest.importorskip("thinwire.kernels._native")
    row = struct.Struct("<3q4s")
    blank = row.pack(0, 7, 0, b"ab") + row.pack(0, 8, 0, b"cd")
    table = native.fill_rows(blank, row.size, ([2**47, -1], (), (5, 6)))
    assert table == row.pack(2**47, 7, 5, b"ab") + row.pack(-1, 8, 6, b"cd")
    for columns in (([1],), ([1, 2, 3],), ([1, 2],) * 4):
        with pytest.raises(ValueError, match="columns"):
            native.fill_rows(blank, row.size, columns)
