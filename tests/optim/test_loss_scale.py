"""Accelerate hears of a step that was skipped, so its schedulers wait."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from tests.support.ranks import make_params
from thinwire import AdamFP16, FusedLion, Lamb, Lion, Muon

CHECKING = [Lion, Muon, Lamb, AdamFP16]


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("kind", "scaled"),
    [*((kind, scaled) for kind in CHECKING for scaled in (True, False)), (FusedLion, True)],
)
def test_step_was_skipped_is_true_of_just_those_steps(accelerator, kind, scaled):
    accelerator.scaler = torch.amp.GradScaler("cpu") if scaled else None  # what fp16 sets up on a GPU
    [param] = make_params((3, 3))
    bare = kind([("hidden", param)], lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(bare, 1)
    optimizer, scheduler = accelerator.prepare_optimizer(bare), accelerator.prepare_scheduler(schedule)
    overflows, reported = [False, True, True, False, True, False], []
    for overflow in overflows:
        optimizer.zero_grad()
        accelerator.backward(param.sum() * (torch.inf if overflow else 1))
        optimizer.step()
        scheduler.step()
        reported.append(optimizer.step_was_skipped)
    assert reported == overflows and schedule.last_epoch == bare.steps == 3
