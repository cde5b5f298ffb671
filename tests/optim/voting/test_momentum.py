"""`momentum_bits=8` as users meet it. The oracle is the average in float64, or fp32 momentum."""

import copy
import warnings

import pytest
import torch
from torch import nn

import thinwire
from tests.support.ranks import clones, make_params, noise, run_ranks, same_bits, set_gradients
from thinwire import FusedLion, Lion

SHAPES = [(9, 31), (64,), (), (0, 3)]


def build(kind, params, bits=8, **options):
    return kind([{"params": params, "momentum_bits": bits}], lr=0.01, **options)


def train(optimizer, steps, rank=0):
    for step in steps:
        set_gradients(optimizer.param_groups[0]["params"], rank, step)
        optimizer.step()


def momentum_of(optimizer, param):
    state = optimizer.state[param]
    if "exp_avg" in state:
        return state["exp_avg"].double()
    q = state["exp_avg_codes"].double().flatten()
    scales = state["exp_avg_scales"].double().repeat_interleave(64)[: len(q)]
    return (q.sign() * (q / 127) ** 2 * scales).view(param.shape)


def everything(optimizer):
    params = optimizer.param_groups[0]["params"]
    states = (sorted(optimizer.state[param].items()) for param in params)
    return clones([*params, *(value for state in states for _, value in state if torch.is_tensor(value))])


def test_momentum_takes_17_bytes_for_16_parameters():
    [param] = make_params((128, 64))
    optimizer = FusedLion([param], momentum_bits=8)
    train(optimizer, [0])
    assert sum(tensor.nbytes for tensor in everything(optimizer)[1:]) == param.numel() * 17 // 16


@pytest.mark.parametrize("beta2", [0.99, 0.999])
@pytest.mark.parametrize("phases", [(1, 1), (1, -1), (1, 0)], ids=["constant", "sign change", "decay"])
def test_the_average_does_not_stall(beta2, phases):
    """One element holds each block's scale still, so a step is a small part of a code for the others."""
    param = nn.Parameter(torch.zeros(16, 64))
    optimizer, exact = FusedLion([param], betas=(0.9, beta2), momentum_bits=8), 0.0
    optimizer.load_state_dict(
        {**optimizer.state_dict(), "state": {0: {"exp_avg": torch.eye(1, 64).expand(16, 64)}}}
    )
    for phase in phases:
        param.grad = torch.full((16, 64), 0.1 * phase)
        param.grad[:, 0] = 1
        for _ in range(round(1.5 / (1 - beta2))):
            optimizer.step()
            exact = beta2 * exact + (1 - beta2) * 0.1 * phase
        errors = momentum_of(optimizer, param)[:, 1:] - exact
        assert errors.mean().abs() < 0.001 and errors.abs().max() < 0.06


def test_with_no_gradient_momentum_decays_to_zero():
    [param] = make_params((100,))
    optimizer = FusedLion([param], betas=(0.9, 0.5), momentum_bits=8)
    train(optimizer, [0])
    start = momentum_of(optimizer, param)
    param.grad.zero_()
    for step in range(1, 160):
        optimizer.step()
        if step == 100:
            torch.testing.assert_close(momentum_of(optimizer, param) * 2.0**100, start)
    assert not momentum_of(optimizer, param).any()


@pytest.mark.parametrize("beta2", [0.99, 0.999])
def test_noisy_gradients_give_nearly_the_signs_of_fp32_momentum(beta2):
    params = [nn.Parameter(torch.zeros(4096)) for _ in range(2)]
    groups = [{"params": params[:1]}, {"params": params[1:], "momentum_bits": 8}]
    optimizer = FusedLion(groups, betas=(0.9, beta2))
    for step in range(1000):
        for param in params:
            param.data.zero_()
            param.grad = noise(4096, seed=step) + 0.1 * noise(4096, seed=-1)
        optimizer.step()
    assert [len(optimizer.state[param]) for param in params] == [2, 3]
    assert (params[0] == params[1]).float().mean() > 0.97


@pytest.mark.parametrize("kind", [FusedLion, Lion])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_strides_and_kernels_change_nothing(kind, dtype):
    def run(layout, kernel=None):
        params = [nn.Parameter(layout(p.data)) for p in make_params((5, 7, 3, 3), dtype=dtype)]
        optimizer = build(kind, params, kernel=kernel)
        train(optimizer, range(4))
        return everything(optimizer)

    assert same_bits(
        run(torch.clone),
        run(torch.clone, "reference"),
        run(lambda weight: weight.contiguous(memory_format=torch.channels_last)),
        run(lambda weight: weight.repeat_interleave(2, dim=-1)[..., ::2]),
    )


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, None), (torch.float64, "reference")])
def test_small_steps_add_up_in_other_dtypes(dtype, kernel):
    param = nn.Parameter(torch.ones(70, dtype=dtype))
    optimizer = FusedLion([param], lr=1e-3, momentum_bits=8, kernel=kernel)
    param.grad = torch.ones_like(param)
    for _ in range(250):
        optimizer.step()
    assert param.tolist() == pytest.approx([0.75] * 70)


def test_workers_who_vote_stay_equal_and_keep_their_own_momentum():
    def work(rank, group):
        params = make_params(*SHAPES)
        optimizer = build(Lion, params, 32 if rank == 2 else 8, group=group)
        train(optimizer, range(5), rank)
        return params, momentum_of(optimizer, params[0])

    results = run_ranks(3, work)
    assert same_bits(*(params for params, _ in results))
    for rank, (_, momentum) in enumerate(results):
        exact = sum(0.01 * 0.99 ** (4 - n) * noise(9, 31, seed=(rank, n, 0)).double() for n in range(5))
        assert (momentum - exact).norm() < 0.03 * exact.norm()


def test_a_skipped_step_leaves_momentum_alone():
    params = make_params(*SHAPES)
    optimizer = build(Lion, params)
    train(optimizer, [0])
    before = everything(optimizer)
    params[1].grad[3] = torch.inf
    optimizer.step()
    assert same_bits(everything(optimizer), before)


@pytest.mark.parametrize("kind", [FusedLion, Lion])
@pytest.mark.parametrize("way", ["state_dict", "through fp32", "checkpoint", "deepcopy"])
def test_training_resumes_bit_for_bit(kind, way, tmp_path):
    model = nn.ParameterList(make_params(*SHAPES, dtype=torch.bfloat16))
    optimizer = build(kind, list(model))
    train(optimizer, range(3))
    twin = copy.deepcopy(model)
    resumed = build(kind, list(twin))
    if way == "state_dict":
        resumed.load_state_dict(optimizer.state_dict())
    elif way == "through fp32":
        wide = build(kind, list(twin), 32)
        wide.load_state_dict(optimizer.state_dict())
        assert wide.state[twin[0]]["exp_avg"].dtype == torch.float32
        torch.testing.assert_close(
            momentum_of(wide, twin[0]).float(), momentum_of(optimizer, model[0]).float()
        )
        resumed.load_state_dict(wide.state_dict())
    elif way == "checkpoint":
        thinwire.save(tmp_path, model, optimizer)
        thinwire.load(tmp_path, twin, resumed)
    else:
        resumed = copy.deepcopy(optimizer)
    assert same_bits(everything(resumed), everything(optimizer))
    train(optimizer, range(3, 6))
    train(resumed, range(3, 6))
    assert same_bits(everything(resumed), everything(optimizer))


@pytest.mark.parametrize("bits", [8, 32])
def test_groups_saved_without_the_option_load(bits):
    params = make_params((70,))
    optimizer = FusedLion(params, momentum_bits=bits)
    saved = optimizer.state_dict()
    del saved["param_groups"][0]["momentum_bits"]
    optimizer.load_state_dict({**saved, "state": {0: {"exp_avg": torch.full((70,), 3.0)}}})
    assert optimizer.param_groups[0]["momentum_bits"] == bits
    assert ("exp_avg" in optimizer.state[params[0]]) == (bits == 32)
    assert momentum_of(optimizer, params[0]).tolist() == [3] * 70


def test_a_group_may_change_its_width_between_steps():
    [param] = make_params((70,))
    optimizer = FusedLion([param], betas=(0.9, 0.5))
    param.grad = torch.ones(70)
    for bits, name, expected in ((32, "exp_avg", 0.5), (8, "exp_avg_codes", 0.75), (32, "exp_avg", 0.875)):
        optimizer.param_groups[0]["momentum_bits"] = bits
        optimizer.step()
        assert {"exp_avg", "exp_avg_codes"} & set(optimizer.state[param]) == {name}
        assert momentum_of(optimizer, param).tolist() == [expected] * 70


@pytest.mark.parametrize("bits", [16, "8", None, True])
def test_other_widths_are_refused(bits):
    with pytest.raises(ValueError, match="momentum_bits must be 8 or 32"):
        FusedLion(make_params((3,)), momentum_bits=bits)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("exp_avg_scales", torch.Tensor.half, "cast or cut"),
        ("exp_avg_scales", lambda scales: scales[1:], "cast or cut"),
        ("exp_avg_codes", torch.Tensor.float, "cast or cut"),
        ("exp_avg_codes", torch.Tensor.t, "has shape"),
    ],
)
def test_damaged_state_is_refused_and_nothing_is_lost(name, damage, message):
    optimizer = build(FusedLion, make_params(*SHAPES))
    train(optimizer, [0])
    before, saved = everything(optimizer), copy.deepcopy(optimizer.state_dict())
    saved["state"][0][name] = damage(saved["state"][0][name])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert same_bits(everything(optimizer), before)


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("alike", ["nothing", "codes", "scales"])
def test_fewer_workers_load_the_mean_of_the_values(bits, alike, tmp_path):
    """What is equal on all workers is saved only once, and that may be the codes or the scales alone."""

    def save(rank, group):
        model = nn.ParameterList(make_params(*SHAPES))
        optimizer = build(Lion, list(model), group=group)
        set_gradients(model, rank if alike == "nothing" else 0, 0)
        model[0].grad *= (-1) ** rank if alike == "scales" else 4**rank
        optimizer.step()
        thinwire.save(tmp_path, model, optimizer)
        return momentum_of(optimizer, model[0])

    mean = sum(run_ranks(3, save)) / 3
    model = nn.ParameterList(make_params(*SHAPES))
    optimizer = build(Lion, list(model), bits)
    with warnings.catch_warnings(action="ignore"):
        thinwire.load(tmp_path, model, optimizer)
    assert (momentum_of(optimizer, model[0]) - mean).norm() < (0.01 if bits == 8 else 1e-6) * mean.norm()
