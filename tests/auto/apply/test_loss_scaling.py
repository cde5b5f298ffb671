"""Hidden fp16 loss scaling gives the gradients of plain fp32 training, however the loss is put together."""

import pytest
import torch
from torch import nn

import thinwire
from tests.auto.runs import Net, accelerate, dataset, loss_func
from tests.support.pool import on_ranks
from tests.support.toy import assert_close
from thinwire.errors import ThinwireError

BATCH = dataset(8).tensors
WAYS = {
    "a sum": lambda loss, term: (0.5 * term + loss).backward(),
    "in place": lambda loss, term: (0.5 * term).add_(loss).backward(),
    "a stack": lambda loss, term: torch.stack([loss, 0.5 * term]).sum().backward(),
    "two roots": lambda loss, term: torch.autograd.backward([loss, 0.5 * term]),
    "two passes": lambda loss, term: (loss.backward(retain_graph=True), (0.5 * term).backward()),
}


def gradients(model, loss, way):
    scale = nn.Parameter(torch.ones(()))  # of no optimizer
    output = scale * model(BATCH)
    term = output.float().square().mean() + model.last.weight.float().abs().sum()
    WAYS[way](loss(BATCH, output), term)
    return [getattr(p.grad, "full_tensor", p.grad.clone)().float() for p in (*model.parameters(), scale)]


def scaled(method, optim_func=torch.optim.SGD, *more):
    model = Net()
    result = accelerate(model, optim_func, load_strategy=[(method, "fp16"), *more])[1]
    result.args["grad_scaler"]._init_scale = 256.0  # so that nothing overflows
    return model, result


@pytest.mark.parametrize("way", WAYS)
def test_terms_from_outside_loss_func_count_in_full(way):
    model, result = scaled("amp_native")
    assert_close(gradients(model, result.loss_func, way), gradients(Net(), loss_func, way), 1e-2)


def sharded(rank):
    model, result = scaled("amp_native", torch.optim.SGD, "fsdp")
    assert_close(gradients(model, result.loss_func, "a sum"), gradients(Net(), loss_func, "a sum"), 1e-2)


def test_they_do_under_sharding():
    on_ranks(2, sharded)


def test_under_half_they_share_the_scale_and_an_unscaled_pass_is_refused():
    model, result = scaled("half", thinwire.AdamFP16)
    model.register_forward_pre_hook(lambda _, args: (result.prepare_input(args[0], "cpu"),))
    *found, outside = gradients(model, result.loss_func, "a sum")
    assert_close([*(one / 256 for one in found), outside], gradients(Net(), loss_func, "a sum"), 1e-2)
    with pytest.raises(ThinwireError, match="every backward pass must be scaled"):
        gradients(model, result.loss_func, "two passes")


def test_the_loss_is_a_number_like_any_other():
    model, result = scaled("amp_native")
    loss, plain = (one(BATCH, model(BATCH)) for one in (result.loss_func, loss_func))
    assert f"{loss:.3f}" == f"{plain:.3f}" and type(loss.detach()) is torch.Tensor
    assert_close(*(torch.autograd.grad(one, model.last.bias) for one in (loss, plain)))
