"""The passes over the gradients that a step is spared."""

from unittest import mock

import pytest
import torch
from transformers import TrainerCallback

import thinwire
from tests.hf.trainers import build, outcome
from tests.support import tiny


class LogsAtStep2(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_log |= state.global_step == 2


class HalvesGradients(TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        for param in model.parameters():
            param.grad.mul_(0.5)


@pytest.mark.parametrize(
    ("options", "callback"),
    [
        ({"max_grad_norm": 0}, LogsAtStep2),
        ({"max_grad_norm": 0, "logging_strategy": "epoch"}, LogsAtStep2),
        ({"max_grad_norm": 0}, HalvesGradients),
        ({"max_grad_norm": 0.01}, LogsAtStep2),
        ({"max_grad_norm": 100.0}, LogsAtStep2),
    ],
)
def test_the_passes_that_are_spared_change_no_weight_and_no_log(tmp_path, options, callback):
    def run(votes):
        model = tiny.model()
        extra = {"optimizers": (thinwire.Lion(model.parameters(), 1e-3), None), "callbacks": [callback()]}
        trainer = build("plain", tmp_path, votes=votes, model=model, extra=extra, max_steps=4, **options)
        trainer.train()
        logs = [(log["step"], log["loss"], log["grad_norm"]) for log in trainer.state.log_history[:-1]]
        return outcome(trainer), logs, trainer.state.total_flos

    ours = run(votes=True)
    assert ours == run(votes=False) and all(ours)


@pytest.mark.parametrize(("bound", "expected"), [(0, [2, 0]), (100.0, [6, 0]), (0.01, [6, 6])])
def test_gradients_are_measured_and_scaled_only_when_it_matters(tmp_path, bound, expected):
    model = tiny.model()
    trainer = build("plain", tmp_path, model=model, max_grad_norm=bound)
    with (
        mock.patch("torch.nn.utils.get_total_norm", wraps=torch.nn.utils.get_total_norm) as measure,
        mock.patch(
            "torch.nn.utils.clip_grads_with_norm_", wraps=torch.nn.utils.clip_grads_with_norm_
        ) as scale,
        mock.patch.object(model, "num_parameters", wraps=model.num_parameters) as count,
    ):
        trainer.train()
    assert [measure.call_count, scale.call_count] == expected and count.call_count == 2
