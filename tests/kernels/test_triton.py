"""The Triton kernels give the bits of the reference on the CPU, under the interpreter and on a GPU."""

import copy
import dataclasses
import functools
import importlib.util
import itertools
from unittest import mock

import pytest
import torch

from tests.kernels.chunks import compare_levels
from tests.kernels.interpreter import NEEDS_A_GPU, run_case, start_interpreter
from tests.kernels.slots import DTYPES, assert_same_bits, make_slots, random_words
from tests.kernels.steps import (
    BF16,
    COMMON_KINDS,
    FP16,
    FP32,
    POSITION,
    REFERENCE,
    VOTER,
    compare_steps,
    in_8_bits,
    mapped,
    moved,
)
from thinwire import FusedLion, Lion
from thinwire.errors import NonFiniteError
from thinwire.kernels import Coefficients, Slot, TallyRule, codes, words_for

EVERY_KIND = [(p, g, c) for p in DTYPES for g in [*DTYPES, None] for c in {False, p != FP32}]
AWKWARD_SIZES = [0, 1, 7, 63, 64, 65, 1023, 0, 1024, 2049, 4096, 4097]


@pytest.fixture(scope="module")
def interpreter():
    with start_interpreter() as process:
        yield process


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.triton), pytest.param("cuda", marks=NEEDS_A_GPU)],
    ids=["interpreted", "cuda"],
)
def run(request):
    """Calls case(kernels, device, *arguments)."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    if request.param == "cuda":
        return lambda case, *arguments: run_case(case, "cuda", *arguments)
    process = request.getfixturevalue("interpreter")
    return lambda case, *arguments: process.submit(run_case, case, "cpu", *arguments).result()


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_streamings_levels(run, bits):
    run(compare_levels, bits)


def mixed(kernels, device, sizes, kinds, max_grad_norm=None):
    compare_steps(kernels, device, *make_slots(sizes, kinds, max_grad_norm))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_mix_of_dtypes_in_one_call(run, dtype):
    run(mixed, [2100], [kind for kind in EVERY_KIND if kind[0] == dtype])


@pytest.mark.parametrize("kind", COMMON_KINDS, ids=["fp32", "bf16"])
def test_awkward_sizes(run, kind):
    run(mixed, AWKWARD_SIZES, [kind])


def test_stochastic_signs(run):
    run(mixed, [65, 4200], COMMON_KINDS, 0.01)


def coded(kernels, device, sizes, kinds, max_grad_norm=None):
    slots, words = make_slots(sizes, kinds, max_grad_norm)
    in_8_bits(slots[1:])
    compare_steps(kernels, device, slots, words)


@pytest.mark.slow
def test_8_bit_momentum_beside_fp32(run):
    run(coded, [5, 0, 1, 64, 65, 4200], COMMON_KINDS)
    run(coded, [5, 2100], [(FP16, None, True), (BF16, FP32, False)], 0.01)


def extreme_blocks(kernels, device):
    slots, words = make_slots([64 * 70 + 9], [(FP32, FP32, False)])
    sizes = torch.logspace(-48, 34, 70, dtype=torch.float64).repeat_interleave(64)
    for tensor in (slots[0].grad, slots[0].exp_avg):
        tensor[:-9] = tensor[:-9] * sizes
    slots[0].grad[[2000, 3000, 4485]] = torch.tensor([torch.inf, torch.nan, -torch.inf])
    compare_steps(kernels, device, in_8_bits(slots), words)
    assert slots[0].scales.isnan().sum() >= 3 and (slots[0].scales == codes.LEAST_SCALE).any()


def test_8_bit_blocks_from_zero_to_infinity(run):
    run(extreme_blocks)


def many_groups(kernels, device):
    slots, words = make_slots(range(1, 38), [(FP32, FP32, False)])
    for index, slot in enumerate(slots):
        slot.coefficients = Coefficients.from_settings(index / 99, (0.9, index / 40), 0.1, index % 2 or None)
    compare_steps(kernels, device, slots, words)


@pytest.mark.slow
def test_many_tensors_each_with_its_own_settings(run):
    run(many_groups)


def views(kernels, device, bits, unaligned):
    expected, words = make_slots([2100], [(BF16, BF16, True)])
    expected = in_8_bits(expected) if bits == 8 else expected
    arrays, places = [], itertools.count()

    def in_a_larger_array(tensor):
        start = 16 + (next(places) == unaligned)
        array = torch.ones(len(tensor) + 5000, dtype=tensor.dtype, device=device)
        arrays.append((array[:start], array[start + len(tensor) :]))
        return array[start : start + len(tensor)].copy_(tensor)

    compare_steps(kernels, device, expected, words, mapped(expected, in_a_larger_array))
    assert all((margin == 1).all() for margin in itertools.chain(*arrays))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [(32, 0), (32, 1), (32, 2), (32, 3), (8, 2), (8, 4)],
    ids=["param", "grad", "exp_avg", "residual", "codes", "scales"],
)
def test_unaligned_views_and_nothing_written_around_them(run, case):
    run(views, *case)


def transposed(kernels, device):
    slots, words = make_slots([210], COMMON_KINDS)
    expected = mapped(slots, lambda tensor: tensor.view(14, 15).T if len(tensor) == 210 else tensor)
    slots = moved(expected, device)
    assert not slots[0].param.is_contiguous()
    compare_steps(kernels, device, expected, words, slots)


def test_strided_tensors(run):
    run(transposed)


def tiny(kernels, device):
    slots, words = make_slots([2100], COMMON_KINDS)
    slots = mapped(slots, lambda tensor: tensor * 1e-37 if tensor.is_floating_point() else tensor)
    assert ((slots[0].exp_avg != 0) & (slots[0].exp_avg.abs() < 1e-38)).sum() > 500
    compare_steps(kernels, device, slots, words)


def test_subnormal_numbers_are_not_flushed(run):
    run(tiny)


def spoiled(kernels, device, dtype, value, index):
    slots, words = make_slots([4100], [(dtype, dtype, dtype != FP32)])
    slots[0].grad[index] = value
    ours, ballots = moved(slots, device), random_words(words).to(device)
    assert not kernels.gradients_finite(ours) and not kernels.propose(ours, ballots, 0, VOTER)
    compare_steps(kernels, device, slots, words, ours)


@pytest.mark.parametrize("case", [(FP32, "nan", 0), (BF16, "inf", 4099), (FP16, "-inf", 4095)], ids=str)
def test_one_bad_gradient_is_found(run, case):
    run(spoiled, case[0], float(case[1]), case[2])


def applied(kernels, device, top_level):
    expected, words = make_slots([33, 1100], COMMON_KINDS)
    slots, levels = moved(expected, device), random_words(words, top_level.bit_length())
    kernels.apply(slots, levels.to(device), top_level)
    REFERENCE.apply(expected, levels, top_level)
    assert_same_bits(moved(slots, "cpu"), expected)


@pytest.mark.parametrize("top_level", [2, 7, 16])
def test_apply_with_many_levels(run, top_level):
    run(applied, top_level)


def tallied(kernels, device, rule):
    for voters, words in [(1, 1), (2, 0), (2, 257), (3, 5), (4, 300), (6, 70), (7, 9), (8, 64), (33, 40)]:
        wide = random_words(voters, words + 3)  # the rows of an inbox end in a header
        for step in (4, 5):
            levels = kernels.tally(wide.to(device)[:, 1:-2], POSITION, step, rule)
            assert levels.device.type == device
            assert torch.equal(levels.cpu(), REFERENCE.tally(wide[:, 1:-2], POSITION, step, rule))


@pytest.mark.parametrize("rule", TallyRule, ids=lambda rule: rule.name)
def test_tally(run, rule):
    run(tallied, rule)


def rounded(kernels, device, dtype):
    # The interpreter takes every 17th value, which still meets every exponent and every last bit.
    values = torch.arange(-(2**15), 2**15, 1 if device == "cuda" else 17).to(torch.int16)
    plain = Coefficients.from_settings(0.0, (0.9, 0.99), 0.0)
    expected = [
        Slot(
            values.view(dtype).clone(),
            None,
            torch.zeros(len(values)),
            values * 0,
            plain._replace(decay=decay),
        )
        for decay in (1.0, 0.5, 1 + 2**-8, 1 + 2**-11)
    ]
    slots = moved(expected, device)
    kernels.local_step(slots)
    REFERENCE.local_step(expected)
    assert_same_bits(moved(slots, "cpu"), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_16_bit_weights_round_as_in_torch(run, dtype):
    run(rounded, dtype)


def alternating(kernels, device):
    from thinwire.kernels.triton.tables import Tables

    expected, _ = make_slots([70, 90], [(FP32, FP32, False)])
    slots = moved(expected, device)
    gradients = [[slot.grad * factor for factor in (1, -3)] for slot in slots]
    with mock.patch.object(Tables, "_build", autospec=True, side_effect=Tables._build) as build:
        for step in range(6):
            for ours, theirs, its_gradients in zip(slots, expected, gradients, strict=True):
                ours.grad, theirs.grad = its_gradients[step % 2], its_gradients[step % 2].cpu()
                ours.coefficients = theirs.coefficients = Coefficients.from_settings(
                    step / 9, (0.9, 0.99), 0.1
                )
                kernels.local_step([ours])
                REFERENCE.local_step([theirs])
    assert_same_bits(moved(slots, "cpu"), expected)
    assert build.call_count == 4


def test_a_table_follows_moving_gradients_and_is_uploaded_once(run):
    run(alternating)


def habits(kernels, device, bits):
    """Whatever a loop does between steps, no table or form from an earlier step may mislead this one."""

    def replace_state(params, optimizer):
        state = optimizer.state[params[1]]
        state.update({name: value.clone() for name, value in state.items() if torch.is_tensor(value)})

    changes = [
        lambda params, optimizer: optimizer.param_groups[1].update(lr=0.3, betas=(0.5, 0.6)),
        lambda params, _: setattr(params[0], "grad", -params[0].grad),
        lambda params, _: setattr(params[3], "grad", params[3].grad.T),
        lambda params, _: setattr(params[3], "grad", params[3].grad.contiguous()),
        lambda params, _: setattr(params[2], "data", params[2].data * 2),
        replace_state,
        lambda params, optimizer: optimizer.state.pop(params[0]),
        lambda _, optimizer: optimizer.param_groups[0].update(compensate=False),
        lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
        lambda params, _: setattr(params[1], "grad", None),
    ]
    results = []
    for place in (device, "cpu"):
        generator = torch.Generator().manual_seed(0)
        params = []
        for shape, dtype in (((70,), FP32), ((5,), BF16), ((130,), FP32), ((9, 9), BF16)):
            weight, grad = torch.randn(2, *shape, generator=generator).to(place, dtype)
            params.append(torch.nn.Parameter(weight.clone()))
            params[-1].grad = grad.clone()
        groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.5}]
        optimizer = FusedLion(groups, 0.01, momentum_bits=bits, kernel="reference")
        for change in [lambda *_: None, *changes]:
            change(params, optimizer)
            if not results:
                optimizer._kernels = kernels
            for _ in range(2):
                version = params[0]._version
                optimizer.step()
                assert params[0]._version > version
        states = [optimizer.state[param] for param in params]
        values = [*params, *(state[name] for state in states for name in sorted(state))]
        results.append([torch.as_tensor(value).cpu() for value in values])
    assert all(map(torch.equal, *results))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [32, 8])
def test_fused_lion_follows_whatever_changes_between_steps(run, bits):
    run(habits, bits)


def skipping(kernels, device):
    """The reference reads its flag before it steps. Here the kernel does, and the host when it is asked."""

    def build(place, layer=torch.nn.Linear):
        torch.manual_seed(0)
        model = layer(5, 3).to(place)
        return model, Lion(model.parameters(), 0.01, momentum_bits=8, max_skips=3, kernel="reference")

    def step(model, optimizer, value):
        for param in model.parameters():
            param.grad = torch.arange(-2.0, param.numel() - 2).view_as(param).to(param.device)
        model.bias.grad[1] = value
        optimizer.step()

    ours, theirs = build(device), build("cpu")
    optimizer = ours[1]
    optimizer._kernels = kernels
    questions = [
        lambda each: None,
        lambda each: each.steps,
        lambda each: each.stats.skipped_steps,
        lambda each: each.state_dict()["param_groups"][0]["step"],
        lambda each: copy.deepcopy(each).steps,
    ]
    for ask in questions:
        for model, each in (ours, theirs):
            step(model, each, 1.0)
            step(model, each, torch.nan)
        assert optimizer._replica._unread is not None
        assert ask(optimizer) == ask(theirs[1])
    assert (optimizer.steps, optimizer.stats.skipped_steps) == (5, 5)
    for a, b in zip(ours[0].parameters(), theirs[0].parameters(), strict=True):
        assert torch.equal(a.cpu(), b)
        assert torch.equal(optimizer.state[a]["exp_avg_codes"].cpu(), theirs[1].state[b]["exp_avg_codes"])

    saved = optimizer.state_dict()
    step(*ours, torch.inf)
    optimizer.load_state_dict(saved)
    assert optimizer.steps == 5
    with pytest.raises(NonFiniteError, match="3 times in a row"):
        step(*ours, torch.inf)

    norm, optimizer = build(device, torch.nn.BatchNorm1d)
    optimizer._kernels = kernels
    norm.running_mean[0] = torch.nan
    step(norm, optimizer, torch.nan)
    assert not norm.running_mean.any() and (norm.weight == 1).all()


def test_a_lone_lion_skips_a_step_without_waiting_for_the_flag(run):
    run(skipping)


def far_into_a_tensor(kernels, device):
    """The tables claim that each tensor began 2^33 elements earlier, and that those blocks are done."""
    from thinwire.kernels.triton.tables import Field, Tables

    build, skipped = Tables._build, 2**33

    def build_shifted(self, batch, block):
        table = build(self, batch, block)
        shifts = {Field.FIRST_BLOCK: skipped // block, Field.SIZE: -skipped, Field.EXP_AVG: skipped}
        shifts |= dict.fromkeys([Field.PARAM, Field.GRAD, Field.RESIDUAL], 2 * skipped)
        shifts |= {Field.WORD: skipped // 64, Field.DRAW: skipped // 64, Field.SCALES: skipped // 16}
        table.rows.sub_(torch.tensor([shifts.get(field, 0) for field in Field], device=device))
        return table

    slots, words = make_slots([4200], [(BF16, BF16, True)], max_grad_norm=0.01)
    with mock.patch.object(Tables, "_build", build_shifted):
        compare_steps(kernels, device, in_8_bits(slots), words)


def test_offsets_beyond_32_bits(run):
    run(far_into_a_tensor)


def refused(kernels, device):
    zeros = functools.partial(torch.zeros, device=device)
    coefficients = Coefficients.from_settings(0.5, (0.5, 0.5), 0.0)
    good = Slot(zeros(8), zeros(8) + 1, zeros(8), None, coefficients)
    freed = zeros(8)
    freed.untyped_storage().resize_(0)
    elsewhere = torch.zeros(8, device="cpu" if device == "cuda" else "meta")
    for exp_avg in (zeros(7), zeros(8).half(), elsewhere, freed):
        with pytest.raises(ValueError, match=r"expected 8 contiguous|no memory"):
            kernels.local_step([good, Slot(zeros(8).half(), None, exp_avg, None, coefficients)])
    for word in (-1, words_for(8)):
        outside = dataclasses.replace(good, word=word)
        with pytest.raises(ValueError, match="outside a bucket"):
            kernels.propose([outside], zeros(1, dtype=torch.int64), 0, VOTER)
        with pytest.raises(ValueError, match="outside a bucket"):
            kernels.apply([good, outside], zeros(1, 1, dtype=torch.int64), 1)
    with pytest.raises(ValueError, match="expected 2 contiguous"):
        kernels.apply([good], zeros(1, 1, dtype=torch.int64), 2)
    assert not good.param.any()


def test_a_wrong_tensor_is_refused_before_anything_is_written(run):
    run(refused)
