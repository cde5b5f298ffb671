"""Lamb, DistributedLamb and AdamFP16 on plain tensors."""

import contextlib
import copy
import doctest
import math
from unittest import mock

import pytest
import torch

from tests.optim.plain.adam_formulas import Formula
from tests.support.ranks import clones, make_params, noise, run_ranks, same_bits, set_gradients
from thinwire.errors import MismatchError, NonFiniteError, ThinwireError, ThinwireWarning
from thinwire.kernels import dispatch
from thinwire.kernels import lamb as kernel
from thinwire.optim import AdamFP16, DistributedLamb, Lamb

every_kind = pytest.mark.parametrize("kind", [Lamb, DistributedLamb, AdamFP16])
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SHAPES = [(7, 5), (3,), (), (0, 4), (601, 499)]


def everything(optimizer):
    states = [value for state in optimizer.state.values() for value in state.values()]
    return clones([*optimizer.param_groups[0]["params"], *map(torch.as_tensor, states)])


def train(optimizer, steps):
    for step in steps:
        set_gradients(optimizer.param_groups[0]["params"], 0, step)
        optimizer.step()


@every_kind
def test_docstring_examples(kind):
    example = doctest.DocTestParser().get_doctest(
        kind.__doc__, {"torch": torch, kind.__name__: kind}, "", "", 0
    )
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "options", "rule"),
    [
        (Lamb, {}, lambda formula, grads: formula.lamb(grads, bias_correction=False)),
        (
            Lamb,
            {"adam": True, "bias_correction": True},
            lambda formula, grads: formula.lamb(grads, adam=True),
        ),
        (DistributedLamb, {}, Formula.lamb),
        (AdamFP16, {"eps": 1e-6}, Formula.adam),
    ],
)
def test_the_formula(kind, options, rule, dtype):
    params = make_params(*SHAPES, dtype=dtype)
    params += [torch.nn.Parameter(t.to(dtype)) for t in (torch.zeros(9), noise(700, 400, seed=1).T)]
    formula = Formula(params, 1e-2, weight_decay=0.1)
    optimizer = kind(params, 1e-2, weight_decay=0.1, **options)
    for step in range(5):
        set_gradients(params, 0, step)
        if step % 2 == 0:
            params[1].grad = None
        rule(formula, [param.grad for param in params])
        optimizer.step()
    assert formula.error(optimizer) < (1e-12 if dtype == torch.float64 else 2e-6)
    assert optimizer.steps == 5 and optimizer.stats.bytes_sent == 0
    for param, state in optimizer.state.items():
        assert (
            state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.promote_types(dtype, torch.float32)
        )
        assert torch.equal(state.get("fp32_copy", param).to(dtype), param)


@pytest.mark.parametrize("is_built", [True, False])
def test_lamb_on_awkward_sizes_with_and_without_the_c_kernel(is_built, monkeypatch):
    monkeypatch.setattr(kernel, "_IS_BUILT", is_built)
    monkeypatch.setattr(kernel, "Passes", passes := mock.Mock(wraps=kernel.Passes))
    dispatch._warn_of_fallback.cache_clear()
    sizes = [1, 15, 16, 17, 511, 512, 513, 2**18 + 1]
    params = make_params(*((size,) for size in sizes))
    formula, optimizer = (
        Formula(params, 1e-2, weight_decay=0.1),
        DistributedLamb(params, 1e-2, weight_decay=0.1),
    )
    with contextlib.nullcontext() if is_built else pytest.warns(ThinwireWarning, match="its C kernels"):
        for step in range(4):
            set_gradients(params, 0, step)
            formula.lamb([param.grad for param in params])
            optimizer.step()
    assert formula.error(optimizer) < 2e-6
    assert sum(piece.tensors[0].numel() for piece in passes.call_args.args[0]) == sum(sizes) * is_built


def test_adam_has_no_kernel_to_miss(monkeypatch):
    monkeypatch.setattr(kernel, "_IS_BUILT", False)
    dispatch._warn_of_fallback.cache_clear()
    train(optimizer := AdamFP16(make_params((3,))), range(2))
    assert optimizer.steps == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trust_ratio_beyond_fp32_spoils_nothing(dtype):
    param = torch.nn.Parameter(torch.full((2,), 2.0**62, dtype=dtype))
    param.grad = torch.tensor([1e-27, 0], dtype=dtype)
    optimizer = Lamb([param], lr=0.5)
    for _ in range(2):
        optimizer.step()
    assert optimizer.steps == 2 and 0 < param[0] < param[1] == 2.0**62


@pytest.mark.parametrize("aliases", [1, 2])
def test_the_c_kernel_gives_the_same_bits_on_any_number_of_threads(aliases):
    def run(threads):
        params = [torch.nn.Parameter(p.data) for p in make_params(*[(300, 801)] * 8) for _ in range(aliases)]
        train(optimizer := Lamb(params, 1e-2), [0])  # the first step measures without the kernel
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            train(optimizer, [1, 2])
        finally:
            torch.set_num_threads(before)
        return everything(optimizer)

    assert same_bits(run(1), run(3))


def test_a_gradient_of_zeros_without_memory_only_decays():
    param = torch.nn.Parameter(torch.ones(9))
    param.sgn().sum().backward()
    Lamb([param], lr=0.25, weight_decay=0.1).step()
    torch.testing.assert_close(param, torch.full((9,), 0.75))


def test_autograd_notices_the_c_kernels_writes():
    [param] = make_params((5,))
    train(optimizer := Lamb([param]), [0])
    loss = param.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_other_update_with_clipping_and_groups_is_torchs_adamw():
    ours, theirs = make_params(*SHAPES), make_params(*SHAPES)
    settings = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
    groups = [[{"params": params[:2], "lr": 0.1}, {"params": params[2:]}] for params in (ours, theirs)]
    optimizer = AdamFP16(groups[0], **settings, optimized_update=False, clip_norm=100.0)
    peer = torch.optim.AdamW(groups[1], **settings)
    for step in range(5):
        set_gradients(ours, 0, step)
        set_gradients(theirs, 0, step)
        norm = torch.nn.utils.clip_grad_norm_(theirs, 100.0)
        optimizer.step()
        peer.step()
        assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(ours, theirs)


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_steps_move_16_bit_weights(kind, dtype):
    params = [torch.nn.Parameter(torch.ones(4, dtype=each)) for each in (dtype, torch.float32)]
    optimizer = kind(params, lr=1e-4)
    for _ in range(200):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert params[0][0] < 1 and torch.equal(params[0], params[1].to(dtype))


def test_squares_do_not_overflow_in_fp16():
    param = torch.nn.Parameter(torch.full((5000,), 1000.0, dtype=torch.float16))
    param.grad = torch.full_like(param, 60000.0)
    Lamb([param], lr=0.1).step()
    assert param.eq(900).all()


@every_kind
def test_eps_zero_leaves_entries_without_gradient_alone(kind):
    param = torch.nn.Parameter(torch.ones(2))
    param.grad = torch.tensor([0.0, 1.0])
    kind([param], eps=0).step()
    assert param[0] == 1 and param[1] < 1


@every_kind
def test_weights_edited_after_the_copy_was_made_win(kind):
    [param] = make_params((6,), dtype=torch.bfloat16)
    optimizer = kind([param])
    train(optimizer, range(3))
    before = optimizer.state[param]["fp32_copy"].clone()
    param.data[:2] = 7.0
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, [3])
    assert param[:2].eq(7).all() and torch.equal(optimizer.state[param]["fp32_copy"][2:], before[2:])


@every_kind
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_saved_or_copied_state_goes_on_with_the_same_bits(kind, dtype):
    first = kind(make_params((7, 5), (3,), dtype=dtype), lr=1e-2)
    first.load_state_dict(first.state_dict())  # as Accelerate does
    train(first, range(3))
    loaded = kind([torch.nn.Parameter(weight) for weight in clones(first.param_groups[0]["params"])])
    loaded.load_state_dict(first.state_dict())
    optimizers = [first, loaded, copy.deepcopy(first)]
    for optimizer in optimizers:
        train(optimizer, range(3, 6))
    assert same_bits(*map(everything, optimizers)) and loaded.steps == 6


def test_other_optimizers_state_is_loaded_or_refused():
    params = make_params((3,))
    optimizer, adam, sgd = AdamFP16(params), torch.optim.Adam(params), torch.optim.SGD(params, momentum=0.9)
    train(adam, range(2))
    train(sgd, range(2))
    optimizer.load_state_dict(adam.state_dict())
    train(optimizer, [2])
    assert optimizer.steps == optimizer.state[params[0]]["step"] == 3
    with pytest.raises(ValueError, match="not the state of LAMB or Adam"):
        optimizer.load_state_dict(sgd.state_dict())
    with pytest.raises(ValueError, match=r"has shape \(3,\), but the parameter has shape \(4,\)"):
        AdamFP16(make_params((4,))).load_state_dict(adam.state_dict())


@every_kind
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_skipped_step_changes_nothing_and_a_run_of_them_raises(kind, bad, steps):
    params = make_params((4,), (3,), dtype=torch.float16)
    optimizer = kind(params, max_skips=2)
    train(optimizer, range(steps))
    before = everything(optimizer)
    set_gradients(params, 0, 9)
    params[1].grad[0] = bad
    optimizer.step()
    with pytest.raises(NonFiniteError, match="2 times in a row"):
        optimizer.step()
    assert same_bits(before, everything(optimizer))
    assert (optimizer.steps, optimizer.stats.skipped_steps) == (steps, 2)


@every_kind
def test_the_loss_scale_is_divided_out_in_fp32(kind):
    [param] = make_params((4,), dtype=torch.float16)
    optimizer, scaler = kind([param]), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    scaler.scale(param.float().sum() * 2.0**-30).backward()  # fp16 has nothing below 2^-24
    scaler.step(optimizer)
    scaler.update()
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx([0.1 * 2.0**-30] * 4, abs=0, rel=1e-6)


@every_kind
def test_bad_input(kind):
    for bad in ({"lr": 1e39}, {"eps": -1}, {"betas": (1, 0.9)}, {"betas": (0.9, -0.1)}, {"max_skips": 0}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            kind(make_params((2,)), **bad)
    with pytest.raises(ValueError, match="complex64"):
        kind(make_params((2,), dtype=torch.complex64))
    embedding = torch.nn.Embedding(4, 2, sparse=True)
    embedding(torch.tensor(1)).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        kind(embedding.parameters()).step()


def test_a_set_up_that_cannot_be_meant_is_named():
    [group] = run_ranks(2, lambda rank, group: group)[:1]
    shard, working = make_params((3,), (5,))
    optimizer, shards = DistributedLamb([shard]), {id(shard): working}
    for error, message, arguments in [
        (TypeError, "tp_group takes", {"tp_group": 2}),
        (TypeError, "id\\(tensor\\)", {"shard_to_working_param": {shard: working}}),
        (ValueError, "needs tp_group", {"tp_split": [shard]}),
        (ValueError, "neither", {"tp_group": group, "tp_split": [working]}),
        (ValueError, "is_zero=True", {"dp_group": group, "shard_to_working_param": shards}),
        (ThinwireWarning, "tp_group has no effect", {"tp_group": group}),
        (ThinwireWarning, "without dp_group", {"is_zero": True}),
    ]:
        with pytest.raises(error, match=message):
            optimizer.setup_distributed(**arguments)
    with pytest.raises(ValueError, match="padding of 2"):
        optimizer.setup_distributed(None, group, shards, {id(working): 2}, True)
    shard.dist_layout = object()
    with pytest.warns(ThinwireWarning, match="call setup_distributed"):
        optimizer.step()
    optimizer.setup_distributed(group)
    with pytest.raises(ThinwireError, match="again"):
        copy.deepcopy(optimizer).step()


@pytest.mark.parametrize("message", ["lr of group 0, from 0.1 to 0.2", r"\[1, 2\] split parameters"])
def test_holders_that_differ_all_raise(message):
    def worker(rank, group):
        params = make_params(*[(3,)] * (1 + rank * ("split" in message)))
        optimizer = DistributedLamb(params, lr=0.1 + 0.1 * rank)
        optimizer.setup_distributed(dp_group=group, is_zero=True)
        before = everything(optimizer)
        with pytest.raises(MismatchError, match=message):
            train(optimizer, [0])
        assert same_bits(before, everything(optimizer))

    run_ranks(2, worker)


def test_a_gradient_that_only_some_shards_have_is_zero_on_the_others():
    def worker(rank, group):
        wholes = make_params((6,), (6,), (6,))
        shards = [whole.detach().chunk(3)[rank].clone() for whole in wholes]
        formula, optimizer = (
            Formula(wholes, 0.1, weight_decay=0.1),
            DistributedLamb(shards, 0.1, weight_decay=0.1),
        )
        optimizer.setup_distributed(dp_group=group, is_zero=True)
        for step in range(4):
            grads = [noise(6, seed=(step, 0)), None, noise(6, seed=(step, 2))]
            for index in (0, 2):
                owner = (step + index) % 3
                grads[index] *= torch.arange(6) // 2 == owner
                shards[index].grad = grads[index].chunk(3)[rank] if rank == owner else None
            formula.lamb(grads)
            optimizer.step()
        assert shards[1] not in optimizer.state
        return formula.error(optimizer, lambda _, tensor: tensor.chunk(3)[rank])

    assert max(run_ranks(3, worker)) < 2e-6
