"""What would leave replicas apart, or waiting. Functions named `on_...` run in worker processes."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

import thinwire
from tests.hf.trainers import build
from tests.support import tiny
from thinwire.errors import ExchangeError, InputError, MismatchError


class AtStep2(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2 and args.process_index == 1:
            self.action(control)


def on_stopping_alone(rank, folder):
    stop = AtStep2(lambda control: setattr(control, "should_training_stop", True))
    with pytest.raises(MismatchError, match="worker 1 is in the end of training"):
        build("plain", folder, extra={"callbacks": [stop]}).train()


def on_freezing(rank, folder):
    trainer = build("plain", folder, ddp_timeout=3, extra={"callbacks": [AtStep2(lambda _: time.sleep(6))]})
    dist.monitored_barrier(timeout=timedelta(seconds=60))
    with pytest.raises(ExchangeError, match="step 3 was not applied") as caught:
        trainer.train()
    return str(caught.value)


@pytest.mark.slow
def test_a_worker_that_stops_or_freezes_causes_a_timely_error(pair, tmp_path):
    pair(on_stopping_alone, tmp_path)
    assert "did not answer in time" in pair(on_freezing, tmp_path)[0]


def test_optimizers_that_cannot_work_are_refused(tmp_path):
    model = tiny.model()
    with pytest.raises(InputError, match="with AdamW the workers would never meet"):
        build(
            "plain",
            tmp_path,
            model=model,
            extra={"optimizers": (torch.optim.AdamW(model.parameters()), None)},
        )
    with pytest.raises(InputError, match="with SGD"):
        build("plain", tmp_path, extra={"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}).train()
    with pytest.raises(InputError, match=r"misses 2 trainable parameters, such as .*lora_A"):
        build(
            "sft",
            tmp_path,
            model=model,
            lora=True,
            extra={"optimizers": (thinwire.Lion(model.parameters()), None)},
        )


@pytest.mark.parametrize("optim_args", ["", "optimizer=muon", "optimizer=local_sgd,sync_interval=2"])
def test_a_model_with_nothing_to_train_is_refused(tmp_path, optim_args):
    trainer = build("plain", tmp_path, model=tiny.model().requires_grad_(False), optim_args=optim_args)
    with pytest.raises(InputError, match="no trainable parameter"):
        trainer.train()
