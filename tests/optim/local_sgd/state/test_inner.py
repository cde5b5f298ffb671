"""LocalSGD is an optimizer like any other."""

import copy
import doctest
import math

import pytest
import torch

import thinwire
from tests.optim.local_sgd.runs import DILOCO, adamw, assert_close, backward, build, expected, sgd, train
from tests.support.ranks import clones, make_params, run_ranks, same_bits
from thinwire import LocalSGD


@pytest.mark.filterwarnings("error")
def test_schedulers_drive_the_inner_and_the_outer_optimizer():
    [param], optimizer = build(None, shapes=[()], inner=sgd, sync_interval=1)
    optimizer.load_state_dict(optimizer.state_dict())
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in (optimizer, optimizer.outer)]
    start = param.item()
    for _ in range(3):
        param.grad = torch.tensor(1.0)
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    assert start - param.item() == pytest.approx(0.05 * (1 + 0.25 + 0.0625), abs=1e-6)


@pytest.mark.parametrize("inner", [sgd, lambda params: torch.optim.LBFGS(params, max_iter=3)])
def test_closures(inner):
    (ours, optimizer), theirs = (
        build(None, inner=inner, sync_interval=2),
        make_params((33, 7), (5,), (130,), ()),
    )

    def losses(params, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := sum((param - 1).square().sum() for param in params)).backward()
            return loss

        return [optimizer.step(closure).detach() for _ in range(2)]

    assert_close(losses(ours, optimizer), losses(theirs, inner(theirs)))
    assert_close(clones(ours), clones(theirs))


def scaled_step(params, optimizer, scaler, rank, *, overflow=False, unscale=False):
    backward(params, rank, optimizer.steps)
    scale = scaler.scale(torch.tensor(math.inf if overflow else 1.0))
    for param in params:
        param.grad *= scale
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("inner", [sgd, lambda params: thinwire.AdamFP16(params, eps=1.0)])
def test_a_grad_scaler_overflow_is_shared_in_the_warm_up_and_local_after_it(unscale, inner):
    def worker(rank, group):
        params, optimizer = build(group, inner=inner, sync_interval=2, warmup_steps=2)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        scaled_step(params, optimizer, scaler, rank, overflow=rank == 1, unscale=unscale)
        assert (optimizer.steps, scaler.get_scale()) == (0, 512)
        while optimizer.steps < 4:
            scaled_step(params, optimizer, scaler, rank, unscale=unscale)
        weights = clones(params)
        scaled_step(params, optimizer, scaler, rank, overflow=rank == 1, unscale=unscale)
        assert same_bits(weights, params) == (rank == 1)
        scaled_step(params, optimizer, scaler, rank, overflow=rank == 1, unscale=unscale)
        assert (optimizer.steps, scaler.get_scale()) == (6, 128 if rank else 512)
        return weights, clones(params)

    before, after = zip(*run_ranks(2, worker), strict=True)
    assert same_bits(*after)
    assert_close(list(before), expected(2, 4, interval=2, warmup=2, inner=inner))


@pytest.mark.parametrize("name", ["FusedLion", "Lion", "Lamb", "AdamFP16"])
def test_the_loss_scale_never_reaches_the_inner_momentum(name):
    options = {"group": thinwire.SoloGroup()} if name == "Lion" else {}
    param, scaler = torch.nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    optimizer = LocalSGD(getattr(thinwire, name)([param], betas=(0.5, 0.5), **options), sync_interval=2)
    scaler.scale(param.sum() / 4).backward()
    scaler.step(optimizer)
    assert optimizer.state[param]["exp_avg"].tolist() == [0.125] * 3


def test_inside_accelerates_wrapper(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    params, optimizer = build(None, sync_interval=2)
    try:
        wrapped = accelerate.Accelerator(cpu=True).prepare(optimizer)
        for step in range(4):
            backward(params, 0, step)
            wrapped.step()
            wrapped.zero_grad()
        thinwire.save(tmp_path, torch.nn.ParameterList(params), wrapped)
        thinwire.load(tmp_path, torch.nn.ParameterList(params), wrapped)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert optimizer.steps == 4 and params[0].grad is None
    assert_close([clones(params)], expected(1, 4, interval=2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("inner", [torch.optim.AdamW, thinwire.FusedLion, thinwire.AdamFP16])
def test_16_bit_weights_move_by_steps_that_would_round_away(dtype, inner):
    def worker(rank, group):
        param = torch.nn.Parameter(torch.ones(8, dtype=dtype))
        optimizer = LocalSGD(inner([param], lr=1e-4, weight_decay=0.0), sync_interval=5, delay=1, group=group)
        for _ in range(300):
            param.grad = torch.full_like(param, 1 + rank)
            optimizer.step()
        optimizer.sync()
        return [param.detach()]

    weights = run_ranks(2, worker)
    assert same_bits(*weights) and weights[0][0].float().tolist() == pytest.approx([0.97] * 8, abs=0.005)


def test_weights_that_the_user_writes_are_not_undone_by_their_masters():
    [param], optimizer = build(None, shapes=[(3,)], dtype=torch.bfloat16, inner=sgd, sync_interval=2)
    train([param], optimizer, 0, 1)
    param.data.fill_(7)
    param.grad.zero_()
    optimizer.step()
    assert param.tolist() == [7, 7, 7] and optimizer.param_groups[0]["params"][0] is param


def test_a_lion_inside_must_not_vote():
    with pytest.raises(ValueError, match="build it with group=thinwire.SoloGroup"):
        build(None, inner=thinwire.Lion, sync_interval=2)

    def lion(params):
        return thinwire.Lion(params, lr=0.01, group=thinwire.SoloGroup())

    def worker(rank, group):
        params, optimizer = build(group, inner=lion, sync_interval=2)
        train(params, optimizer, rank, 4)
        return clones(params)

    assert_close(run_ranks(2, worker), expected(2, 4, interval=2, inner=lion))


def test_sparse_gradients():
    def worker(rank, group):
        rows = torch.nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False, sparse=True)
        inner = torch.optim.SparseAdam(rows.parameters(), lr=0.5)
        optimizer = LocalSGD(inner, sync_interval=1, group=group)
        rows(torch.tensor([rank])).sum().backward()
        optimizer.step()
        return rows.weight.detach()[:, 0]

    assert_close(run_ranks(2, worker), [torch.tensor([-0.25, -0.25, 0, 0])] * 2)


def test_a_deep_copy_goes_on_alike():
    params, optimizer = build(None, sync_interval=4, delay=2, compress="int4", **DILOCO)
    train(params, optimizer, 0, 9)
    twins, twin = copy.deepcopy((params, optimizer))
    train(params, optimizer, 0, 15)
    train(twins, twin, 0, 15)
    assert same_bits(params, twins)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sync_interval": 0}, "sync_interval must be a whole number from 1 up"),
        ({"warmup_steps": 1.5}, "warmup_steps must be"),
        ({"compress": "fp8"}, 'compress must be None, "int8"'),
        ({"compress": True}, "compress must be"),
        ({"fragments": 9}, "cannot take turns"),
        ({"fragments": 5}, "more than the 4 parameters"),
        ({"fragments": 2, "delay": 5}, "which is 4, not 5"),
        ({"clip_pseudo_grad": 0}, "positive number"),
        ({"outer_optim_kwargs": {"lr": 1}}, "needs an outer_optim_class"),
        ({**DILOCO, "outer_optim_kwargs": {"lr": math.nan}}, "lr in outer_optim_kwargs cannot be nan"),
        ({**DILOCO, "outer_optim_kwargs": {"lr": 1, "momentum": math.inf}}, "momentum in .* cannot be inf"),
        ({**DILOCO, "outer_optim_kwargs": {"lr": torch.tensor(math.nan)}}, "lr in outer_optim_kwargs"),
        (
            {"outer_optim_class": torch.optim.Rprop, "outer_optim_kwargs": {"step_sizes": (0, math.nan)}},
            "step_sizes in outer_optim_kwargs",
        ),
        ({"outer_optim_class": thinwire.Lion}, "must not vote"),
        ({"inner": list}, "wraps an optimizer"),
        ({"inner": lambda params: LocalSGD(adamw(params), sync_interval=2)}, "the bare optimizer"),
        ({"inner": torch.optim.LBFGS, "warmup_steps": 1}, "drop warmup_steps"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(None, **{"sync_interval": 8, **options})[1].step()


@pytest.mark.parametrize("item", [LocalSGD, thinwire.Quantized, thinwire.TopK])
def test_docstring_examples(item):
    names = {"torch": torch, item.__name__: item}
    results = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(item.__doc__, names, "", None, None)
    )
    assert results.attempted and not results.failed
