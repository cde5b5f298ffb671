"""A scheduler that was written for AdamW, under a vote."""

import pytest
import torch
from torch.optim import lr_scheduler

import thinwire
from tests.auto.runs import Net, accelerate

SCHEDULERS = {
    "one cycle": (lr_scheduler.OneCycleLR, {"max_lr": 1e-3, "total_steps": 12}),
    "cosine": (lr_scheduler.CosineAnnealingLR, {"T_max": 6, "eta_min": 4e-4}),
    "warm-up": (lr_scheduler.LambdaLR, {"lr_lambda": lambda step: step / 8}),
    "cyclic, hidden in a function": (lambda one: lr_scheduler.CyclicLR(one, 1e-4, 1e-3, 3), {}),
    "sequence": (
        lambda one: lr_scheduler.SequentialLR(
            one, [lr_scheduler.LinearLR(one), lr_scheduler.CosineAnnealingLR(one, 4, 5e-4)], [3]
        ),
        {},
    ),
    "plateau": (lr_scheduler.ReduceLROnPlateau, {"patience": 0, "factor": 0.5, "min_lr": 2e-4}),
}


def rates(optimizer, scheduler, steps):
    found = []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        assert scheduler.get_last_lr() == found[-1:]
        optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return found


def scheduled(name):
    kind, arguments = SCHEDULERS[name]
    options = {"lr_scheduler_cls": kind, "lr_scheduler_args": arguments}
    return accelerate(None, torch.optim.AdamW, load_strategy=["vote"], **options)[1:]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_vote_follows_any_scheduler_at_the_share_that_it_prints(name):
    kind, arguments = SCHEDULERS[name]
    plain = torch.optim.AdamW(Net().parameters())
    expected = [rate / 4 for rate in rates(plain, kind(plain, **arguments), 10)]
    (first, strategy), (second, _) = scheduled(name), scheduled(name)
    assert "Lion takes the place of AdamW, at 0.25 times the scheduler's rates" in str(strategy)
    found = rates(first.optim, first.lr_scheduler, 4)
    second.optim.load_state_dict(first.optim.state_dict())
    second.lr_scheduler.load_state_dict(first.lr_scheduler.state_dict())
    assert found + rates(second.optim, second.lr_scheduler, 6) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["one cycle", "warm-up"])
def test_a_run_saved_with_no_share_keeps_its_rates(name):
    kind, arguments = SCHEDULERS[name]
    earlier = thinwire.Lion(Net().named_parameters(), lr=2.5e-4)
    scheduler, (resumed, _) = kind(earlier, **arguments), scheduled(name)
    rates(earlier, scheduler, 4)
    resumed.optim.load_state_dict(earlier.state_dict())
    resumed.lr_scheduler.load_state_dict(scheduler.state_dict())
    assert rates(resumed.optim, resumed.lr_scheduler, 6) == rates(earlier, scheduler, 6)
