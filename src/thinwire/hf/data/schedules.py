"""Schedules that follow the data, for when the steps in an epoch change in mid-run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers import TrainingArguments, get_scheduler
from transformers.optimization import GreedyLR

from thinwire.errors import warn
from thinwire.hf.private_api import first_in_chain

# Gives the steps that the run would have taken by now, and in all, had it kept the pace at which it began.
Clock = Callable[[], tuple[float, int]]


def following_the_data(scheduler: Any, args: TrainingArguments, clock: Clock, *, is_given: bool) -> Any:
    """Returns what the training loop should step in place of `scheduler`."""
    if isinstance(scheduler, ReduceLROnPlateau | GreedyLR):
        return scheduler
    if is_given or not isinstance(scheduler, LambdaLR):
        if hasattr(first_in_chain(scheduler), "last_epoch"):
            return _PacedScheduler(scheduler, clock)
        warn("your scheduler has no last_epoch, so it counts steps, and an epoch's steps vary: set max_steps")
        return scheduler

    @functools.cache
    def schedule(steps: int) -> Any:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
        warmup, options = args.get_warmup_steps(steps), args.lr_scheduler_kwargs
        return get_scheduler(args.lr_scheduler_type, optimizer, warmup, steps, options).lr_lambdas[0]

    def factor(_: int) -> Any:
        now, steps = clock()
        return schedule(steps)(now)

    scheduler.lr_lambdas = [factor] * len(scheduler.lr_lambdas)
    return scheduler


class _PacedScheduler:
    """The user's scheduler, which knows only whole steps. It takes as many as are due: maybe none."""

    def __init__(self, scheduler: Any, clock: Clock) -> None:
        self._scheduler, self._clock = scheduler, clock

    def step(self) -> None:
        for _ in range(int(self._clock()[0]) - first_in_chain(self._scheduler).last_epoch):
            self._scheduler.step()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)
