"""8-bit momentum: the code against its formula, and each compiled variant against the reference."""

import copy
import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.slots import assert_same_bits, every_kind_of_slot, make_slots, random_words
from tests.support.ranks import noise
from thinwire.kernels import Coefficients, Slot, Voter, read_momentum, reference, words_for, write_momentum
from thinwire.kernels.codes import chances, first_draw

LARGEST = torch.finfo(torch.float32).max


def coded(slot, step=0):
    values, size = slot.exp_avg, len(slot.param)
    slot.exp_avg, slot.scales = torch.zeros(size, dtype=torch.int8), torch.zeros(words_for(size))
    slot.draw = first_draw(step)
    write_momentum(slot, values)
    return slot


def slot_with(momentum, grad=None, beta2=0.99, step=0):
    coefficients = Coefficients.from_settings(1.0, (0.9, beta2), 0.0)
    return coded(Slot(torch.zeros(len(momentum)), grad, momentum, None, coefficients), step)


def stored(backend, values, step=0):
    """With beta2 = 0 the new momentum is the gradient."""
    slot = slot_with(torch.zeros_like(values), values, 0.0, step)
    backend.local_step([slot])
    return slot


def mixed(slots):
    """Every third keeps fp32 momentum, in the same call."""
    return [coded(slot, 2**31 - index) if index % 3 else slot for index, slot in enumerate(slots)]


def test_a_code_is_a_signed_square_of_its_blocks_scale():
    slot = slot_with(torch.zeros(255))
    slot.exp_avg.copy_(torch.arange(-127, 128))
    slot.scales.copy_(torch.tensor([1.0, 3e-20, 7e30, 0.1]))
    scales = slot.scales.tolist()
    expected = [math.copysign((q / 127) ** 2, q) * scales[i // 64] for i, q in enumerate(range(-127, 128))]
    assert read_momentum(slot).tolist() == pytest.approx(expected, rel=3e-7, abs=0)


def test_writing_takes_the_nearest_code():
    values = noise(50, 64, seed=0) ** 3
    peaks = values.abs().amax(dim=1, keepdim=True)
    levels = torch.arange(-127, 128).double()
    distances = (values / peaks)[..., None] - levels * levels.abs() / 127**2
    slot = slot_with(values.flatten())
    assert torch.equal(slot.exp_avg, distances.abs().argmin(dim=-1).flatten() - 127)
    assert torch.equal(slot.scales, peaks.flatten())


def test_writing_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"shape \(8,\), not \(2, 4\)"):
        write_momentum(slot_with(torch.zeros(8)), torch.zeros(2, 4))


def test_momentum_goes_to_fp32_and_back_unchanged(backend):
    sizes = 2 ** torch.linspace(-150, 125, 17_000, dtype=torch.float64)
    slot = stored(backend, (noise(17_000, 64, seed=0) * sizes[:, None]).float().flatten()[:-5])
    again = slot_with(read_momentum(slot))
    assert torch.equal(again.exp_avg, slot.exp_avg) and torch.equal(again.scales, slot.scales)


@pytest.mark.parametrize("value", [0.001, 0.5, 1.02, -2.5, 99.0, -16_000.0])
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(backend, value):
    values = torch.full((4000, 64), value)
    values[:, 0] = 127**2  # so that code q stands for q^2
    result = read_momentum(stored(backend, values.flatten())).view(-1, 64)[:, 1:].double()
    root = math.isqrt(int(abs(value)))
    low, high = root**2, (root + 1) ** 2
    assert set(result.abs().round().unique().tolist()) == {low, high}
    deviation = math.sqrt((abs(value) - low) * (high - abs(value)) / result.numel())
    assert abs(result.mean() - value) < 4 * deviation


def test_rounding_is_independent_between_steps_and_blocks():
    values = torch.full((4000, 64), 0.5)
    values[:, 0] = 127**2
    first, second = (stored(reference, values.flatten(), n).exp_avg.view(-1, 64)[:, 5] for n in (6, 7))
    for a, b in ((first, second), (first[1:], first[:-1]), (first[1:], second[:-1])):
        assert (a == b).float().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("peak", [LARGEST, 1e30, 1.0, 1e-30, 2.0**-112])
def test_a_block_of_any_size_keeps_its_largest_element_exactly(backend, peak):
    values = torch.linspace(-1, 0.9, 64) * peak
    result = read_momentum(stored(backend, values))
    assert result[0] == values[0]
    assert (result.double() - values.double()).abs().max() <= peak * 2 / 127


def test_zeros_stay_zero_and_move_nothing(backend):
    slot = slot_with(torch.zeros(130), torch.zeros(130))
    slot.scales.zero_()  # as new state has them
    for _ in range(2):
        backend.local_step([slot])
        assert not read_momentum(slot).any() and not slot.param.any()


def test_small_elements_keep_their_sign_beside_an_outlier(backend):
    values = noise(64, seed=0).sign()
    values[9] = 16_000.0
    assert torch.equal(read_momentum(stored(backend, values)).sign(), values.sign())


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", [64, 101, 128])
def test_inf_and_nan_show_in_their_block_alone(backend, bad, place):
    values = torch.ones(129)
    values[place] = bad
    slot = stored(backend, values)
    assert slot.param.isnan().nonzero().tolist() == [[place]]
    assert torch.equal(read_momentum(slot).isnan(), torch.arange(129) // 64 == place // 64)
    slot.grad = None
    assert not backend.propose([slot], random_words(3), 0, Voter(0, 0, 2))


def test_local_step(compiled):
    slots = mixed(every_kind_of_slot()[0])
    expected = copy.deepcopy(slots)
    compiled.local_step(slots)
    reference.local_step(expected)
    assert_same_bits(slots, expected)


@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
def test_propose(compiled, max_grad_norm):
    slots, words = every_kind_of_slot(max_grad_norm)
    before = copy.deepcopy(slots := mixed(slots))
    ballots, expected = random_words(words), random_words(words)
    assert compiled.propose(slots, ballots, 2**33, Voter(7, 2, 5))
    assert reference.propose(slots, expected, 2**33, Voter(7, 2, 5))
    assert torch.equal(ballots, expected)
    assert_same_bits(slots, before)


@pytest.mark.parametrize("top_level", [1, 7])
def test_apply(compiled, top_level):
    slots, words = every_kind_of_slot()
    expected = copy.deepcopy(slots := mixed(slots))
    levels = random_words(words, top_level.bit_length())
    compiled.apply(slots, levels, top_level)
    reference.apply(expected, levels, top_level)
    assert_same_bits(slots, expected)


def test_every_square_root_and_every_odd_value_give_the_same_code(compiled):
    """Variants take their square roots in different ways."""
    whole = torch.arange(257 * 63).clamp(max=127**2).float().view(-1, 63)
    near = torch.cat([whole, whole + 0.5, whole.nextafter(torch.zeros(())), -whole]).clamp(max=127**2)
    blocks = torch.nn.functional.pad(near, (1, 0), value=127**2)
    extremes = [blocks[::40] * size for size in (1e-45, 1e-41, 1e-38, 1e-36, 2e34, math.inf, math.nan)]
    values = torch.cat([blocks, *extremes]).flatten()
    assert_same_bits([stored(compiled, values)], [stored(reference, values)])


@pytest.mark.parametrize("extreme", [2.0**-17, 1 - 2.0**-17])
def test_the_extreme_chances_round_alike_next_to_every_square(compiled, extreme):
    squares = torch.arange(1, 128.0) ** 2
    near = (squares.view(torch.int32)[:, None] + torch.arange(-3, 2, dtype=torch.int32)).view(torch.float32)
    draw, lane = (chances(0, 8192, near.device)[:, 1:] == extreme).nonzero()[0].tolist()
    slots = []
    for value in near.flatten().clamp(max=127**2):
        grad = torch.zeros(64)
        grad[0], grad[lane + 1] = 127**2, value
        slots.append(replace(slot_with(torch.zeros(64), grad, 0.0), draw=draw))
    expected = copy.deepcopy(slots)
    compiled.local_step(slots)
    reference.local_step(expected)
    assert torch.equal(*(torch.cat([slot.exp_avg for slot in each]) for each in (slots, expected)))


def test_the_least_chance_does_not_take_a_peak_past_the_last_code(compiled):
    """Rounding can leave peak * (127^2 / peak) above 127^2."""
    peaks = torch.linspace(1, 2, 1000)
    peak = peaks[peaks * (torch.full_like(peaks, 127**2) / peaks) > 127**2][0]
    draw = (chances(0, 8192, peak.device) == 2.0**-17).nonzero()[0, 0].item()
    slot = replace(slot_with(torch.zeros(64), peak.repeat(64), 0.0), draw=draw)
    compiled.local_step([slot])
    assert slot.exp_avg.tolist() == [127] * 64


def test_any_number_of_blocks_is_encoded_alike(compiled):
    """Kernels encode up to 16 blocks at once."""
    slots, _ = make_slots(range(64, 64 * 35, 64), [(torch.bfloat16, torch.bfloat16, True)])
    for slot in slots[::2]:
        slot.grad[-1] = math.inf
    expected = copy.deepcopy(slots := [coded(slot, 3) for slot in slots])
    compiled.local_step(slots)
    reference.local_step(expected)
    assert_same_bits(slots, expected)


def test_tasks_and_pieces_draw_the_same_numbers(compiled):
    slots = [coded(slot, 3) for slot in make_slots([300_001], [(torch.float32, torch.float32, False)])[0]]
    expected = copy.deepcopy(slots)
    compiled.local_step(slots)
    reference.local_step(expected)
    assert_same_bits(slots, expected)


def test_no_kernel_writes_past_codes_or_scales(compiled):
    codes, scales = torch.full((200,), 5, dtype=torch.int8), torch.full((4,), 5.0)
    slot = slot_with(torch.zeros(70), torch.ones(70), 0.0)
    slot.exp_avg, slot.scales = codes[3:73], scales[1:3]
    compiled.local_step([slot])
    assert codes.tolist() == [5] * 3 + [127] * 70 + [5] * 127 and scales.tolist() == [5, 1, 1, 5]


@pytest.mark.parametrize(
    "change",
    [{"scales": torch.zeros(1)}, {"scales": None}, {"exp_avg": torch.zeros(70)}],
    ids=["short", "none", "fp32"],
)
def test_codes_and_scales_that_do_not_match_are_refused(compiled, change):
    slot = slot_with(torch.zeros(70), torch.ones(70))
    setattr(slot, *next(iter(change.items())))
    with pytest.raises(ValueError, match=r"expected \d+ contiguous"):
        compiled.local_step([slot])
