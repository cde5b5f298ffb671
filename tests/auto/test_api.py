"""The arguments of `auto_accelerate`."""

import pickle
import re

import pytest
import torch

from tests.auto.runs import BATCH, Net, accelerate, fingerprint
from thinwire import Strategy
from thinwire.errors import ThinwireWarning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_strategy": ["fspd"]}, "Did you mean 'fsdp'"),
        ({"load_strategy": [("fsdp", {"atorch_wrap_class": "Block"})]}, "Did you mean 'atorch_wrap_cls'"),
        ({"load_strategy": [("half", "bf61")]}, "Did you mean 'bf16'"),
        ({"load_strategy": [("parallel_mode", ([("dta", 1)], None))]}, "Did you mean 'data'"),
        ({"load_strategy": [("parallel_mode", ([("data", 2)], None))]}, "multiply to 2, not to 1"),
        ({"load_strategy": ["zero1", "fsdp"]}, "zero1 and fsdp cannot be mixed"),
        ({"load_strategy": ["half", "amp_native"]}, "cannot be mixed"),
        ({"load_strategy": ["vote", "local_sgd"]}, "cannot be mixed"),
        ({"load_strategy": [("local_sgd", {"sync_interval": 0})]}, "sync_interval must be"),
        ({"load_strategy": [("checkpoint", "Blok")]}, "'Blok' is not a module"),
        ({"load_strategy": pickle.dumps(["fsdp"])}, "pickles are never opened"),
        ({"load_strategy": "nowhere.json"}, "nowhere.json"),
        ({"included": ["amp"]}, "not a method"),
        ({"included": ["fsdp"], "excluded": ["fsdp2"]}, "both included and excluded"),
        ({"excluded": ["parallel_mode"]}, "cannot be excluded"),
        ({"dataloader_args": {"shufle": True}}, "Did you mean 'shuffle'"),
        ({"dataloader_args": {"batch_size": None}}, "keep your own loader"),
        ({"lr_scheduler_args": {"gamma": 0.5}}, "needs lr_scheduler_cls"),
        ({"time_limt": 5}, "Did you mean 'time_limit'"),
        ({"memory_limit": "8GB"}, "memory_limit must be a positive number"),
        ({"model_input_format": "unpack_dic"}, "Did you mean 'unpack_dict'"),
    ],
)
def test_mistakes_are_named_and_change_nothing(options, message):
    model = Net()
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        accelerate(model, **options)
    assert fingerprint(model) == fingerprint(Net()) and "forward" not in vars(model)


def test_options_without_effect_warn():
    with pytest.warns(ThinwireWarning, match="no effect on load_strategy"):
        accelerate(load_strategy=[], excluded=["fsdp"])
    with pytest.warns(ThinwireWarning, match="without use_local_sgd"):
        Strategy([("fsdp", {"local_sgd_sync_interval": 5})])
    with pytest.warns(ThinwireWarning, match="optim_args has no effect without optim_func"):
        accelerate(None, None, optim_args={"lr": 1.0}, load_strategy=[])
    with pytest.warns(ThinwireWarning, match="dataloader_args has its own"):
        accelerate(batch_size=2 * BATCH, load_strategy=[])


def test_a_second_call_tells_of_what_the_first_has_left():
    model = accelerate(load_strategy=["amp_native"])[1].model
    with pytest.warns(ThinwireWarning, match="keeps amp_native from an earlier"):
        accelerate(model, load_strategy=[])


def test_groups_scheduler_and_a_loss_with_extras():
    _, result, _ = accelerate(
        optim_param_func=lambda model: [{"params": model.first.parameters(), "lr": 1.0}],
        lr_scheduler_cls=torch.optim.lr_scheduler.StepLR,
        lr_scheduler_args={"step_size": 1, "gamma": 0.5},
        loss_func=lambda batch, output: (output.float().mean() / 100, "more"),
        load_strategy=[("amp_native", "fp16")],
    )
    batch = next(iter(result.dataloader))
    loss, more = result.loss_func(batch, result.model(batch))
    loss.backward()
    result.optim.step()
    result.lr_scheduler.step()
    assert more == "more" and [group["lr"] for group in result.optim.param_groups] == [0.5]
