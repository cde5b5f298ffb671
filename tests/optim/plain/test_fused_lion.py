"""FusedLion, and Lion on a worker alone."""

import copy
import subprocess
import sys

import pytest
import torch

from tests.support.ranks import clones, make_params, momenta, noise, run_ranks, same_bits, set_gradients
from thinwire import FusedLion, Lion
from thinwire.errors import ThinwireWarning
from thinwire.kernels import available_kernels, dispatch

both = pytest.mark.parametrize("kind", [Lion, FusedLion])


def take_steps(optimizer, params, steps):
    for step in steps:
        set_gradients(params, 0, step)
        optimizer.step()


@both
@pytest.mark.parametrize("kernel", available_kernels())
def test_plain_lion_on_mixed_dtypes_and_strides(kind, kernel):
    tensors = [
        noise(300, seed=0),
        noise(300, seed=1).bfloat16(),
        noise(300, seed=2).half(),
        noise(4, 6, 3, 3, seed=3).to(memory_format=torch.channels_last),
        noise(20, 30, seed=4).bfloat16()[::2, 1:],
        noise(seed=5),
    ]
    params = [torch.nn.Parameter(tensor) for tensor in tensors]
    weights, moments = [p.detach().double() for p in params], [0.0] * len(params)
    optimizer = kind(params, 0.01, (0.9, 0.99), 0.1, kernel=kernel)
    for step in range(5):
        take_steps(optimizer, params, [step])
        for i, param in enumerate(params):
            g = param.grad.double()
            weights[i] = weights[i] * (1 - 0.01 * 0.1) - 0.01 * (0.9 * moments[i] + 0.1 * g).sign()
            moments[i] = 0.99 * moments[i] + 0.01 * g
    torch.testing.assert_close(clones(params), [w.to(p.dtype) for w, p in zip(weights, params, strict=True)])
    torch.testing.assert_close(momenta(optimizer), [m.float() for m in moments])
    assert (optimizer.steps, optimizer.kernel, optimizer.stats.bytes_sent) == (5, kernel, 0)


@both
def test_a_zero_or_absent_gradient_moves_nothing(kind):
    zero, absent = params = make_params((5,), (5,))
    zero.grad = torch.zeros(5)
    optimizer = kind(params)
    optimizer.step()
    assert same_bits(params, make_params((5,), (5,))) and absent not in optimizer.state


@pytest.mark.parametrize(("kind", "size"), [(FusedLion, 1), (Lion, 1), (Lion, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_learn_as_in_fp32(kind, size, dtype):
    def worker(rank, group):
        kept, lost = (torch.nn.Parameter(torch.ones(3, dtype=dtype)) for _ in range(2))
        groups = [{"params": [kept]}, {"params": [lost], "compensate": False}]
        optimizer = kind(groups, lr=1e-4, weight_decay=0.1, **({"group": group} if kind is Lion else {}))
        kept.grad = lost.grad = torch.full_like(kept, 1 + rank)
        for _ in range(1000):
            optimizer.step()
        return kept, lost

    kept, lost = run_ranks(size, worker)[0]
    exact = 11 * (1 - 1e-5) ** 1000 - 10
    assert exact == pytest.approx(1 - 0.11, abs=0.001)
    assert torch.equal(kept, torch.full_like(kept, exact)) and (lost == 1).all()


@both
def test_zeroing_a_weight_by_hand_leaves_no_trace_of_its_residual(kind):
    params = make_params((100,), dtype=torch.bfloat16)
    optimizer = kind(params, lr=1e-4)
    take_steps(optimizer, params, range(5))
    params[0].data.zero_()
    take_steps(optimizer, params, [5])
    assert torch.equal(params[0].abs(), torch.full_like(params[0], 1e-4))


@both
def test_fp32_gradients_on_bf16_weights(kind):
    [param] = make_params((70,), dtype=torch.bfloat16)
    param.grad_dtype = torch.float32
    param.grad = noise(70, seed=9)
    optimizer = kind([param], betas=(0.9, 0.5))
    optimizer.step()
    assert torch.equal(momenta(optimizer)[0], param.grad / 2)


@both
def test_state_keeps_its_dtypes_and_bits_through_a_state_dict(kind):
    params = make_params((100,), (3, 3), dtype=torch.bfloat16)
    optimizer = kind(params, lr=1e-3)
    take_steps(optimizer, params, range(3))
    twins = copy.deepcopy(params)
    loaded = kind(twins, lr=5.0)
    loaded.load_state_dict(loaded.state_dict())  # Accelerate does this to a fresh optimizer
    loaded.load_state_dict(optimizer.state_dict())
    assert loaded.steps == 3
    take_steps(optimizer, params, range(3, 6))
    take_steps(loaded, twins, range(3, 6))
    for param, twin in zip(params, twins, strict=True):
        ours, theirs = (
            [p, o.state[p]["exp_avg"], o.state[p]["residual"]]
            for p, o in ((param, optimizer), (twin, loaded))
        )
        assert same_bits(ours, theirs)
        assert [tensor.dtype for tensor in theirs] == [torch.bfloat16, torch.float32, torch.int16]


@both
@pytest.mark.parametrize("origin", ["deepspeed", "lion-pytorch"])
def test_other_libraries_state_loads(kind, origin):
    moments = [noise(4, seed=seed).bfloat16() for seed in (0, 1)]
    saved = {
        "state": {index: {"exp_avg": moment} for index, moment in enumerate(moments)},
        "param_groups": [{"lr": 0.5, "betas": (0.9, 0.5), "weight_decay": 0.0, "params": [0, 1]}],
    }
    if origin == "deepspeed":  # whose count advances for one parameter only
        saved["state"][0]["step"], saved["state"][1]["step"], saved["param_groups"][0]["step"] = 0, 7, 0
    params = [torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16)) for _ in moments]
    optimizer = kind(params)
    optimizer.load_state_dict(saved)
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert same_bits(params, [-0.5 * moment.sign() for moment in moments])
    assert same_bits(momenta(optimizer), [moment.float() / 2 for moment in moments])
    assert optimizer.steps == (8 if origin == "deepspeed" else 1)


@both
def test_state_that_does_not_fit_is_refused_whole(kind):
    params, others = make_params((4,)), make_params((5,))
    optimizer, other, adam = kind(params, lr=0.1), kind(others), torch.optim.Adam(params)
    for each, its_params in ((optimizer, params), (other, others), (adam, params)):
        take_steps(each, its_params, [0])
    before = momenta(optimizer)
    for source, match in ((other, r"shape \(5,\)"), (adam, "not Lion's state")):
        with pytest.raises(ValueError, match=match):
            optimizer.load_state_dict(source.state_dict())
    assert same_bits(before, momenta(optimizer)) and optimizer.param_groups[0]["lr"] == 0.1


@both
def test_a_deep_copy_goes_on_alike(kind):
    params = make_params((9,))
    optimizer = kind(params)
    take_steps(optimizer, params, [0])
    twins, twin = copy.deepcopy((params, optimizer))
    take_steps(optimizer, params, [1])
    take_steps(twin, twins, [1])
    twin.zero_grad()
    assert same_bits(params, twins) and twin.steps == 2


@both
def test_a_parameter_listed_twice_steps_once(kind):
    param = torch.nn.Parameter(torch.zeros(3))
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = kind([param, param], lr=1.0)
    param.grad = torch.ones(3)
    optimizer.step()
    assert param.tolist() == [-1] * 3


@both
def test_autograd_notices_the_update(kind):
    params = make_params((3,))
    stale = params[0].square().sum()
    take_steps(kind(params), params, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@both
@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"betas": (0.9, 1.5)},
        {"betas": (0.9,)},
        {"weight_decay": -1},
        {"kernel": "x"},
    ],
    ids=str,
)
def test_bad_settings_are_named(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind(make_params((1,)), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"aggregate": "sum"},
        {"ties": "up"},
        {"max_grad_norm": 0},
        {"max_grad_norm": 1, "betas": (0, 0.9)},
        {"check_every": 0},
    ],
    ids=str,
)
def test_bad_voting_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Lion(make_params((1,)), **options)


def test_options_without_effect_say_so():
    params = make_params((3,))
    with pytest.warns(ThinwireWarning, match="ties"):
        Lion(params, aggregate="average", ties="zero")
    with pytest.warns(ThinwireWarning, match="never clips"):
        take_steps(Lion(params, max_grad_norm=1.0), params, [0])


@both
def test_sparse_gradients_and_complex_weights_are_refused(kind):
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(NotImplementedError, match="sparse=False"):
        kind(table.parameters()).step()
    with pytest.raises(ValueError, match="complex64"):
        kind(make_params((2,), dtype=torch.complex64))


@both
def test_fp64_falls_back_with_a_warning(kind):
    dispatch._warn_of_fallback.cache_clear()
    param = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    param.grad = torch.ones_like(param)
    optimizer = kind([param], lr=1e-12)
    with pytest.warns(ThinwireWarning, match="reference kernels"):
        optimizer.step()
    assert param.tolist() == [1 - 1e-12] * 2 and optimizer.kernel == "reference"


def test_fused_lion_keeps_deepspeeds_interface():
    params = make_params((3,), (3,))
    optimizer = FusedLion(params, set_grad_none=False)
    assert (optimizer.defaults["lr"], optimizer.defaults["betas"]) == (1e-3, (0.9, 0.999))
    take_steps(optimizer, params, range(2))
    assert [optimizer.state[param]["step"] for param in params] == [2, 2]
    assert optimizer.param_groups[0]["step"] == 2
    for name in ("grads", "output_params", "scale", "grad_norms"):
        with pytest.raises(RuntimeError, match=name):
            optimizer.step(**{name: 1.0})
    optimizer.zero_grad()
    assert params[0].grad.tolist() == [0, 0, 0]
    optimizer.zero_grad(set_to_none=True)
    assert params[0].grad is None


COLD_STEP = """
import sys, torch, thinwire
torch.set_num_threads(2)
assert not {"transformers", "datasets", "pyarrow"} & sys.modules.keys()
param = torch.nn.Parameter(torch.zeros(2_000_000))
param.grad = torch.ones_like(param)
optimizer = thinwire.FusedLion([param], lr=0.5)
for _ in range(2):
    optimizer.step()
    print(param.unique().tolist(), end=" ")
print(optimizer.kernel)
"""


def test_the_first_step_of_a_cold_process_is_applied_once_on_compiled_kernels():
    done = subprocess.run([sys.executable, "-c", COLD_STEP], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("[-0.5] [-1.0] ") and "reference" not in done.stdout
    assert done.stderr == ""


@pytest.mark.slow
def test_without_the_extension_the_reference_runs_and_warns_once():
    script = "import sys; sys.modules['thinwire.kernels._native'] = None" + COLD_STEP
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout == "[-0.5] [-1.0] reference\n"
    assert done.stderr.count("installed without its C kernels") == 1
