"""Models and loops as users write them."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.auto.runs import (
    Net,
    PlainRMSNorm,
    accelerate,
    dataset,
    fingerprint,
    hurried,
    loss_func,
    mean_over_ranks,
    mode,
    train,
    train_plainly,
)
from tests.support.pool import on_ranks
from thinwire.errors import ThinwireWarning
from thinwire.recipes import auto_train


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense_h_to_4h, self.dense_4h_to_h = nn.Linear(4, 16), nn.Linear(8, 2)

    def forward(self, batch):
        return self.dense_4h_to_h(nn.functional.glu(self.dense_h_to_4h(batch[0])))


def gated(rank):
    return train(accelerate(Gated(), load_strategy=["tensor_parallel"])[1])


def test_a_layer_that_holds_its_gate_too_is_split_rightly():
    assert on_ranks(2, gated)[0] == pytest.approx(train_plainly(Gated()), rel=1e-5)


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.random() + np.random.rand() + torch.rand(()), y


def augmented(rank):
    model = Net()
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
    methods = [mode(tensor=2, data=2)]
    result = accelerate(model, dataset=Augmented(*dataset().tensors), load_strategy=methods)[1]
    return train(result), fingerprint(model.first), random.random()


def test_a_tensor_group_draws_the_same_random_examples():
    ranks = on_ranks(4, augmented)
    assert ranks[0] == ranks[1] and ranks[0][2] != ranks[2][2]


def test_a_norm_that_takes_more_arguments_stays():
    class AddRMSNorm(PlainRMSNorm):
        def forward(self, x, residual=0):
            return super().forward(x + residual)

    model = Net()
    model.blocks[0].norm = AddRMSNorm(16)
    accelerate(model, load_strategy=["module_replace"])
    assert [type(block.norm) for block in model.blocks] == [AddRMSNorm, nn.RMSNorm, nn.RMSNorm]


def gpt2():
    torch.manual_seed(0)
    return auto_train.example_for(auto_train.parse(["--model_type", "gpt2"]))


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, batch):
        return self.inner(**batch).loss


def test_a_wrapped_transformer_with_a_cache_and_dropout_is_recomputed():
    def gradient(methods):
        example = gpt2()
        example.model.config.use_cache = True
        accelerate(Wrapper(example.model), load_strategy=methods)[1].model(example.dataset[:2]).backward()
        return example.model.lm_head.weight.grad

    torch.testing.assert_close(gradient(["checkpoint"]), gradient([]))


def test_checkpoint_warns_of_a_transformer_in_eval_mode():
    with pytest.warns(ThinwireWarning, match="call model.train"):
        accelerate(gpt2().model.eval(), load_strategy=["checkpoint"])


class Convolutions(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        stages = (nn.Sequential(nn.Conv1d(n, 4, 1), nn.BatchNorm1d(4), nn.ReLU(True)) for n in (1, 4, 4))
        super().__init__(*stages, nn.Flatten(), nn.Linear(16, 2))
        self[0][0].requires_grad_(False)

    def forward(self, batch):
        return super().forward(batch[0][:, None])


def convolving(rank, methods):
    result = hurried(model=Convolutions(), included=methods)[1]
    before = train(result)
    with torch.no_grad():
        batch = result.prepare_input(dataset()[:], "cpu")
        evaluated = result.loss_func(batch, result.model.eval()(batch)).item()
    result.model.train()
    return [sum(before), sum(train(result)), evaluated]


@pytest.mark.parametrize("methods", [[], ["fsdp", "checkpoint"]])
def test_a_partly_frozen_conv_net_is_searched_trained_and_evaluated(methods):
    before, after, evaluated = mean_over_ranks(on_ranks(2, convolving, methods))
    assert after < before and evaluated < before


def accumulated(result, batches):
    for _ in range(2):
        result.optim.zero_grad()
        for batch in batches:
            (result.loss_func(batch, result.model(batch)) / len(batches)).backward()
        result.optim.step()
    with torch.no_grad():
        return loss_func(dataset()[:], result.model(dataset()[:])).item()


def accumulating(rank, methods):
    result = accelerate(load_strategy=[("amp_native", "fp16"), *methods])[1]
    result.args["grad_scaler"]._init_scale = 256.0  # so that no step overflows
    return accumulated(result, list(result.dataloader))


@pytest.mark.parametrize("methods", [[], ["zero1"], ["fsdp"]])
def test_gradients_accumulate_under_hidden_scaling(methods):
    expected = accumulated(accelerate(load_strategy=[])[1], [dataset()[:]])
    assert on_ranks(2, accumulating, methods) == [pytest.approx(expected, rel=3e-3)] * 2
