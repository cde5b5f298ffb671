"""A direction and one row of the table make a method that every front end offers."""

import re

import pytest
import torch
from transformers import TrainingArguments

import thinwire
from tests.auto.runs import Net, accelerate
from tests.hf.trainers import build
from thinwire.cli import main as cli
from thinwire.errors import InputError
from thinwire.optim.methods import METHODS, Method
from thinwire.recipes import flags
from thinwire.train.lm.optimizers import build_optimizer
from thinwire.train.lm.options import TrainOptions


class SignSGD:
    def init(self, param, settings):
        return {}

    def propose(self, param, grad, state, settings):
        return grad

    def commit(self, param, grad, state, settings):
        pass


@pytest.fixture(autouse=True)
def _a_new_row(monkeypatch):
    settings = {"defaults": {"direction": SignSGD()}, "rate_share": 0.1, "state_bytes": 0}
    row = Method("sign", thinwire.VotingOptimizer, "votes on the gradient's signs", **settings)
    monkeypatch.setitem(METHODS, "sign", row)


def assert_steps_by_the_gradients_sign(optimizer):
    """The second gradient is too small to turn Lion's momentum, so only the new direction moves back."""
    group = optimizer.param_groups[0]
    param, group["weight_decay"] = group["params"][0], 0.0
    start = param.detach().clone()
    for gradient, steps_down in ((1.0, 1), (-1e-3, 0)):
        param.grad = torch.full_like(param, gradient)
        optimizer.step()
        torch.testing.assert_close(param.detach(), start - steps_down * group["lr"], rtol=0, atol=1e-6)


def train_options(*words):
    flags = cli._build_parser().parse_args(["train", "--optimizer", "sign", *words])
    return TrainOptions.from_flags(vars(flags))


def test_in_thinwire_train():
    optimizer = build_optimizer(train_options("--vote-rounds", "1", "--overlap", "--elastic"), Net(), None)
    assert optimizer.rounds == 1
    assert_steps_by_the_gradients_sign(optimizer)
    with pytest.raises(InputError, match="--momentum-bits .* no effect on sign"):
        train_options("--momentum-bits", "8")


def test_in_optim_args(tmp_path):
    optimizer = build("plain", tmp_path, optim_args="optimizer=sign,ties=zero").create_optimizer()
    assert optimizer.ties == "zero"
    assert_steps_by_the_gradients_sign(optimizer)


def test_in_the_recipes():
    own, keywords = flags.parse(flags.RecipeFlags, TrainingArguments, {}, ["--sign", "--train_file", "a.txt"])
    assert own.async_grad and keywords["optim_args"] == "optimizer=sign,"


def test_in_auto_accelerate():
    methods = [("vote", {"optimizer": "sign"})]
    optimizer = accelerate(None, torch.optim.AdamW, optim_args={"lr": 0.5}, load_strategy=methods)[1].optim
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05)
    assert_steps_by_the_gradients_sign(optimizer)


def test_in_thinwire_plan(capsys, monkeypatch):
    monkeypatch.setattr(cli, "route_notices", lambda show: None)
    rest = ["--dtype", "fp32", "--activations", "1B"]
    cli.main(["plan", "--params", "1B", "--workers", "4", "--link", "100Mbit/s", "--latency", "0ms", *rest])
    # Weights and gradients with no state, and 1.5 bits a parameter.
    assert re.search(r"\nsign +8 GB +188 MB", capsys.readouterr().out)
