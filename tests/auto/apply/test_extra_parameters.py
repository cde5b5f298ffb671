"""What DDP and FSDP do not see stays equal on all ranks, or is refused. Every rank has a seed of its own."""

import pytest
import torch
from torch import nn

import thinwire
from tests.auto.runs import BATCH, SGD, Net, accelerate, dataset, fingerprint, loss_func, mode, train
from tests.support.pool import on_ranks
from tests.support.toy import assert_close, weights
from thinwire.errors import MismatchError

AVERAGING = [[], ["zero1"], [mode(zero=2, data=2), "fsdp"], [mode(tensor=2, data=2)]]
INEXACT = [
    ["vote"],
    [mode(zero=2, data=2), "fsdp", "vote"],
    [mode(tensor=2, data=2), "vote"],
    [("local_sgd", {"sync_interval": 2})],
    [mode(zero=2, data=2), "zero2", ("local_sgd", {"sync_interval": 2, "compress": "int4"})],
    [mode(zero=2, data=2), "zero2", ("local_sgd", {"sync_interval": 2, "compress": "sparse"})],
]


class Loss(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen = nn.Linear(2, 40).requires_grad_(False)
        self.head = nn.Linear(40, 2)
        self.temperature, self.idle = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(3))

    def forward(self, batch, output):
        return loss_func(batch, self.temperature * self.head(self.frozen(output)))


def partly_frozen(seed):
    model = Net(width=18, seed=seed)
    model.first.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    return model


def trained(rank, methods):
    model, loss = partly_frozen(rank), Loss(rank)
    result = accelerate(
        model,
        loss_func=loss,
        optim_param_func=lambda model: [*model.parameters(), *loss.parameters()],
        load_strategy=methods,
    )[1]
    train(result, lambda: thinwire.clip_grad_norm_([*model.parameters(), *loss.parameters()], 0.1))
    model.first.requires_grad_(True)
    train(result)
    return weights(model), weights(loss)


def trained_alone():
    model, loss = partly_frozen(0), Loss(0)
    params = [*model.parameters(), *loss.parameters()]
    optimizer = torch.optim.SGD(params, **SGD)
    for limit in (0.1, float("inf")):
        for batch in zip(*(column.split(BATCH) for column in dataset().tensors), strict=True):
            optimizer.zero_grad()
            loss(batch, model(batch)).backward()
            nn.utils.clip_grad_norm_(params, limit)
            optimizer.step()
        model.first.requires_grad_(True)
    return weights(model), weights(loss)


@pytest.mark.parametrize("methods", AVERAGING + INEXACT, ids=str)
def test_a_loss_module_and_weights_that_are_frozen_at_first_stay_equal(methods):
    first, *others = on_ranks(4, trained, methods)
    for other in others:
        assert_close(other, first, tolerance=0)
    if methods in AVERAGING:
        assert_close(first, trained_alone())
    else:
        assert (first[1]["head.weight"] != weights(Loss(0))["head.weight"]).any()


def with_a_second_optimizer(rank, methods):
    scale = nn.Parameter(torch.ones(()))
    result = accelerate(loss_func=lambda b, output: loss_func(b, scale * output), load_strategy=methods)[1]
    with pytest.raises(MismatchError, match="Return them from optim_param_func"):
        train(result, torch.optim.Adam([scale]).step)
    assert scale == 1


def with_a_hidden_teacher(rank, methods):
    teacher = Loss(rank).requires_grad_(False)
    options = {"loss_func": lambda batch, output: teacher(batch, output), "load_strategy": methods}
    with pytest.raises(MismatchError, match="sync_model"):
        train(accelerate(**options)[1])
    thinwire.sync_model(teacher)
    teacher.requires_grad_(True)  # its gradients differ, but nobody steps it
    train(accelerate(**options)[1])


@pytest.mark.parametrize("methods", [[], ["fsdp"], ["tensor_parallel"], ["vote"], ["local_sgd"]], ids=str)
def test_what_cannot_be_kept_equal_is_refused_at_the_first_step(methods):
    on_ranks(2, with_a_hidden_teacher, methods)
    if methods != ["tensor_parallel"]:  # whose ranks have one batch, and so one gradient
        on_ranks(2, with_a_second_optimizer, methods)


def with_an_optimizer_of_its_own(rank):
    model, scale = Net(), nn.Parameter(torch.ones(()))
    result = accelerate(model, None, load_strategy=[])[1]
    train(result._replace(optim=torch.optim.SGD(model.parameters())))
    optimizer = torch.optim.SGD([*model.parameters(), scale])
    with pytest.raises(MismatchError, match="drift apart"):
        train(result._replace(optim=optimizer, loss_func=lambda b, output: loss_func(b, scale * output)))
    return fingerprint(model)


def test_an_optimizer_that_the_user_builds_is_checked_too():
    first, second = on_ranks(2, with_an_optimizer_of_its_own)
    assert first == second


def with_a_local_loss(rank):
    loss = Loss(rank)
    thinwire.keep_local(loss)
    train(accelerate(loss_func=loss, load_strategy=[])[1], torch.optim.SGD(loss.parameters()).step)
    assert loss.frozen.weight.equal(Loss(rank).frozen.weight)


def test_what_is_kept_local_is_left_alone():
    on_ranks(2, with_a_local_loss)
