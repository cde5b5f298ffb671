"""Whatever a loop does between two steps, nothing that was worked out for one misleads the next."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch

from tests.support.ranks import noise, same_bits
from thinwire import FusedLion, Lion, SoloGroup
from thinwire._utils import guards
from thinwire.kernels import available_kernels, columns
from thinwire.optim.voting.slots import Slots

pytestmark = [
    pytest.mark.skipif(len(available_kernels()) == 1, reason="needs the C kernels"),
    pytest.mark.filterwarnings("ignore:every worker has the same gradients"),
]


class Echo(SoloGroup):
    """Three voters who all say what this one does."""

    size = 3

    def share(self, topic, value):
        return super().share(topic, value) * 3


every_step = pytest.mark.parametrize(
    "kind",
    [FusedLion, Lion, lambda *given, **options: Lion(*given, group=Echo(), **options)],
    ids=["fused", "alone", "vote"],
)


def stepped(kind, **options):
    params = [torch.nn.Parameter(noise(9, 9, seed=seed)) for seed in range(4)]
    params[3].data = params[3].data.bfloat16()
    for seed, param in enumerate(params):
        param.grad = noise(9, 9, seed=10 + seed).to(param.dtype)
    optimizer = kind([{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.5}], 0.01, **options)
    for _ in range(2):
        optimizer.step()
    return params, optimizer


def replace(param, change):
    param.data, param.grad.data = change(param.data), change(param.grad)


CHANGES = [
    lambda p, o: setattr(p[0], "grad", -p[0].grad),
    lambda p, o: setattr(p[0], "data", p[0].data * 2),
    lambda p, o: o.state[p[1]].update(exp_avg=-o.state[p[1]]["exp_avg"]),
    lambda p, o: o.state.update({p[1]: {"exp_avg": torch.ones(9, 9)}}),
    *[lambda p, o: p[1].t_()] * 2,
    lambda p, o: o.state.pop(p[0]),  # its new state comes last
    *[lambda p, o: p[0].grad.t_()] * 2,  # the same address, size and dtype
    *[lambda p, o: p[1].t_()] * 2,
    *[lambda p, o: o.state[p[2]]["exp_avg"].t_()] * 2,
    lambda p, o: setattr(p[3].grad, "data", p[3].grad.view(torch.float16)),
    lambda p, o: replace(p[3], torch.Tensor.float),
    lambda p, o: replace(p[2], torch.Tensor.bfloat16),
    lambda p, o: replace(p[1], lambda tensor: tensor.view(81)),
    lambda p, o: replace(p[1], lambda tensor: tensor[:70]),
    lambda p, o: o.param_groups[1].update(lr=0.3, betas=(0.5, 0.6)),
    lambda p, o: o.param_groups[1].update(compensate=False),
    lambda p, o: o.param_groups[0].update(momentum_bits=8),
    lambda p, o: o.load_state_dict(o.state_dict()),
    lambda p, o: o.param_groups[1]["params"].reverse(),
    lambda p, o: setattr(p[0], "grad", None),
    lambda p, o: setattr(p[0], "grad", p[3].grad),  # one tensor twice
]


def values(params, optimizer):
    state = [value for param in params for _, value in sorted(optimizer.state[param].items())]
    return [tensor.detach().contiguous() for tensor in (*params, *filter(torch.is_tensor, state))]


@every_step
def test_each_change_gives_the_bits_of_the_reference_taken_slot_by_slot(kind):
    ours, theirs = stepped(kind), stepped(kind, kernel="reference")
    slot_by_slot = mock.patch("thinwire.optim.voting.lion.LionDirection.momentum_names", return_value=None)
    for number, change in enumerate(CHANGES):
        for (params, optimizer), context in ((ours, contextlib.nullcontext()), (theirs, slot_by_slot)):
            with torch.no_grad(), context:
                change(params, optimizer)
                optimizer.step()
                optimizer.step()
        assert same_bits(values(*ours), values(*theirs)), f"change {number}"


@every_step
@pytest.mark.parametrize(
    ("spoil", "match"),
    [
        (lambda p, state: state["exp_avg"].untyped_storage().resize_(0), "no memory"),
        (lambda p, state: state.update(exp_avg=state["exp_avg"][:8]), "expected 81"),
        (lambda p, state: state.update(exp_avg=state["exp_avg"].view(torch.int32)), "expected 81"),
        (lambda p, state: state.update(exp_avg=state["exp_avg"].to("meta")), "on meta"),
        (lambda p, state: setattr(p, "grad", p.grad.to_sparse()), "sparse=False"),
    ],
    ids=["freed", "short", "dtype", "device", "sparse"],
)
def test_a_tensor_that_no_longer_fits_is_refused_before_anything_is_written(kind, spoil, match):
    params, optimizer = stepped(kind)
    before = [param.detach().clone() for param in params]
    spoil(params[2], optimizer.state[params[2]])
    with pytest.raises((ValueError, NotImplementedError), match=match):
        optimizer.step()
    assert all(map(torch.equal, params, before))


@every_step
def test_new_gradients_need_no_loop_over_the_slots_and_are_not_kept(kind):
    params, optimizer = stepped(kind)
    for param in params:
        param.grad = -param.grad
    with mock.patch.object(columns.Columns, "__iter__") as loop, mock.patch.object(Slots, "of") as of:
        optimizer.step()
    gradient = weakref.ref(params[0].grad)
    optimizer.zero_grad()
    assert not loop.called and not of.called and gradient() is None


def test_an_optimizer_for_each_parameter_works_out_no_form_twice(monkeypatch):
    monkeypatch.setattr(columns, "KEPT_FORMS", 2)
    params = [torch.nn.Parameter(torch.ones(3)) for _ in range(3)]
    optimizers = [FusedLion([param]) for param in params]  # as for steps inside the backward pass
    sum(params).sum().backward()
    for optimizer in optimizers * 2:
        optimizer.step()
    with mock.patch.object(columns, "Form", wraps=columns.Form) as form:
        for optimizer in optimizers:
            optimizer.step()
    assert not form.called


def test_a_torch_without_the_guard_gives_the_same_bits(monkeypatch):
    expected = values(*stepped(FusedLion))
    monkeypatch.setattr(guards, "_TensorGuards", None)
    monkeypatch.setattr(columns.Checked, "_forms", [])
    assert same_bits(values(*stepped(FusedLion)), expected)
