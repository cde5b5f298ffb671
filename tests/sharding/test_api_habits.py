"""What ordinary training scripts do, and bare FSDP2 refuses or gets wrong."""

import pytest
import torch
from torch import nn

import thinwire
from tests.sharding.models import assert_like_one_process, train
from tests.support.pool import on_ranks
from tests.support.toy import Toy, assert_close, batch, sgd, weights
from thinwire import ThinwireError, shard


def stack(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Linear(5, 3))


def inputs():
    return torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))


def assert_same_gradients(model, plain, tolerance=1e-5):
    def gradients(module):
        found = {name: param.grad for name, param in module.named_parameters() if param.grad is not None}
        return {name: getattr(grad, "full_tensor", grad.clone)() for name, grad in found.items()}

    assert gradients(plain)
    assert_close(gradients(model), gradients(plain), tolerance)


def _change_outputs_in_place(rank, blocks):
    model, plain = shard(stack(nn.ReLU(inplace=True)), blocks=blocks), stack(nn.ReLU(inplace=True))
    for each in (model, plain):
        each(inputs()).div_(2).square().sum().backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("blocks", [None, []])
def test_the_output_of_a_block_or_of_the_model_may_be_changed_in_place(blocks):
    on_ranks(2, _change_outputs_in_place, blocks)


def _evaluate_first(rank, stage):
    model = shard(Toy(), stage=stage)
    with torch.inference_mode():
        model(*batch(9, rank))
    return train(model, rank)


@pytest.mark.parametrize(("size", "stage"), [(1, 3), (2, 1), (2, 3)])
def test_training_may_follow_an_evaluation_in_inference_mode(size, stage):
    assert_like_one_process(on_ranks(size, _evaluate_first, stage))


def _unfreeze(rank):
    model, plain = shard(stack(), compute_dtype=torch.bfloat16), stack()
    for each in (model, plain):
        for is_trained in (False, True):
            each[0].requires_grad_(is_trained)
            each(inputs()).float().mean().backward()
    assert_same_gradients(model, plain, 0.01)


def test_a_frozen_block_may_be_trained_later_in_mixed_precision():
    on_ranks(2, _unfreeze)


def _normalize(rank, blocks):
    model = shard(stack(nn.BatchNorm1d(5)), blocks=blocks, compute_dtype=torch.bfloat16)
    plain = stack(nn.BatchNorm1d(5))
    for each in (model, plain):
        each(inputs()).float().square().mean().backward()
    assert_same_gradients(model, plain, 0.02)
    assert_close(model[1].running_var, plain[1].running_var, 0.002)


@pytest.mark.parametrize("blocks", [None, nn.Linear])
def test_batch_norm_keeps_fp32_statistics_in_mixed_precision(blocks):
    on_ranks(2, _normalize, blocks)


class Recomputing(nn.Module):
    """It checkpoints the whole call of a block, hooks included, as transformers does."""

    def __init__(self):
        super().__init__()
        self.blocks = stack()

    def forward(self, x):
        for block in self.blocks:
            x = torch.utils.checkpoint.checkpoint(block, x.float(), use_reentrant=False)
        return x.float().mean()


def _recompute(rank):
    model, plain = shard(Recomputing(), blocks=nn.Linear, compute_dtype=torch.bfloat16), Recomputing()
    for each in (model, plain):
        each(inputs()).backward()
    assert_same_gradients(model, plain, 0.01)


def test_a_recomputed_block_has_its_inputs_cast_again():
    on_ranks(2, _recompute)


def _two_losses(rank):
    model, plain = shard(Toy(), checkpoint_activations=True), Toy()
    for each in (model, plain):
        for loss in [each(*batch(step, 0)) for step in range(2)]:
            loss.backward()
    assert_same_gradients(model, plain)


def test_two_forward_passes_may_come_before_their_backward_passes():
    on_ranks(2, _two_losses)


def _save_while_gathered(rank, folder):
    model, other = shard(Toy()), shard(Toy(seed=1))
    optimizers = sgd(model.parameters()), sgd(other.parameters())
    for each in (model, other):
        each(*batch(0, rank))
    thinwire.save(folder, model, optimizers[0])
    thinwire.load(folder, other, optimizers[1])
    assert_close(weights(other), weights(Toy()), 0)


def test_a_checkpoint_may_follow_an_evaluation_that_forgot_no_grad(tmp_path):
    on_ranks(2, _save_while_gathered, tmp_path)


def _build_the_optimizer_wrongly(rank):
    model = stack()
    too_early = sgd(model.parameters())
    loss = shard(model, stage=2)(inputs()).sum()
    while_gathered = sgd(model.parameters())
    loss.backward()
    for optimizer, reason in [(too_early, "build it after sharding"), (while_gathered, "gathered weights")]:
        with pytest.raises(ThinwireError, match=reason):
            optimizer.step()
    sgd(stack().parameters()).step()  # that of another model is none of our business


def test_an_optimizer_that_would_train_nothing_is_refused():
    on_ranks(2, _build_the_optimizer_wrongly)
