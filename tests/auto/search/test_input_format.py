"""`(x, y)` batches, with a model that takes `x` and an ordinary criterion."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from tests.auto.runs import (
    BATCH,
    Net,
    accelerate,
    dataset,
    fingerprint,
    hurried,
    mean_over_ranks,
    train_plainly,
)
from tests.support.pool import on_ranks
from thinwire.errors import ThinwireWarning

CHECKED = {"load_strategy": [], "ignore_dryrun_on_load_strategy": False}


class Pair(NamedTuple):
    x: Tensor
    y: Tensor


class TakesX(Net):
    def forward(self, x):
        return super().forward([x.flatten(1)])


def train_on_pairs(result):
    losses = []
    for batch in result.dataloader:
        x, y = result.prepare_input(batch, result.args["device"])
        result.optim.zero_grad()
        loss = result.loss_func(result.model(x), y)
        loss.backward()
        result.optim.step()
        losses.append(loss.item())
    return losses


def test_a_search_with_a_criterion_trains_as_plain_torch():
    _, result, strategy = hurried(model=TakesX(), loss_func=nn.MSELoss())
    assert any(note.startswith("Dry run") and "a step" in note for note in strategy.notes)
    assert train_on_pairs(result) == pytest.approx(train_plainly(), rel=1e-4)


def train_after_a_dry_run(rank, methods):
    status, result, _ = accelerate(TakesX(), loss_func=F.mse_loss, **CHECKED | {"load_strategy": methods})
    assert status
    return train_on_pairs(result)


@pytest.mark.parametrize("methods", [[], ["fsdp"]], ids=str)
def test_two_ranks_train_as_one_process(methods):
    losses = on_ranks(2, train_after_a_dry_run, methods)
    assert mean_over_ranks(losses) == pytest.approx(train_plainly(), rel=1e-4)


@pytest.mark.parametrize("kind", [list, tuple, Pair._make])
@pytest.mark.parametrize(
    "loss_func",
    [lambda out, y: (out - y).square().mean(), lambda batch, output: F.mse_loss(output, batch[1])],
    ids=["criterion", "ATorch's"],
)
def test_any_kind_of_pair_from_a_loader_of_your_own(kind, loss_func):
    batch = kind(next(iter(DataLoader(dataset(), BATCH))))
    status, result, _ = accelerate(TakesX(), dataset=None, sample_batch=batch, loss_func=loss_func, **CHECKED)
    assert status and type(result.prepare_input(batch, "cpu")) is type(batch)


def test_several_inputs_come_before_the_target():
    data = TensorDataset(torch.ones(8, 3), torch.ones(8, 4), torch.zeros(8, dtype=torch.long))
    assert accelerate(nn.Bilinear(3, 4, 2), dataset=data, loss_func=F.cross_entropy, **CHECKED)[0]


def test_finding_the_format_leaves_the_model_and_the_random_state():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 2))
    weights, random_state = fingerprint(model), torch.get_rng_state()
    assert accelerate(model, loss_func=F.mse_loss, **CHECKED)[0]
    assert fingerprint(model) == weights and model[1].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_format_can_be_named():
    class Strict(TakesX):
        def forward(self, x):
            assert isinstance(x, Tensor)
            return super().forward(x)

    assert accelerate(Strict(), model_input_format="input_target", **CHECKED)[0]
    with pytest.raises(TypeError, match=r"such as \(x, y\), not this Tensor"):
        hurried(model=Strict(), model_input_format="input_target", sample_batch=torch.ones(2, 4))


def test_a_faulty_loss_shows_its_own_error():
    with pytest.raises(AttributeError, match="no attribute 'logits'") as caught:
        hurried(model=TakesX(), loss_func=lambda batch, output: output.logits.sum())
    assert "As loss_func(output, y) it failed too" in caught.value.__notes__[0]
    data = TensorDataset(torch.ones(8, 4), torch.full((8,), 7))
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        hurried(model=TakesX(), dataset=data, loss_func=F.cross_entropy)


class MistypedOnPairs(Net):
    def forward(self, batch):
        x, _ = batch
        return self.frist(x)


class MistypedOnX(Net):
    def forward(self, x):
        return self.first(x).frist()


def mistyped_loss(batch, output):
    _, y = batch
    return F.mse_loss(output.frist(), y)


@pytest.mark.parametrize(
    ("model", "loss_func"),
    [(MistypedOnPairs, F.mse_loss), (MistypedOnX, F.mse_loss), (Net, mistyped_loss)],
)
def test_trying_the_other_call_hides_no_error(model, loss_func):
    with pytest.raises(Exception, match="no attribute 'frist'"):  # which reads the notes too
        hurried(model=model(), loss_func=loss_func)
    with pytest.warns(ThinwireWarning, match="no attribute 'frist'"):
        assert not accelerate(model(), loss_func=loss_func, **CHECKED)[0]
