"""Schedules that follow the data, for when the steps in an epoch change in mid-run."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers import get_scheduler
from transformers.optimization import GreedyLR

from thinwire.errors import warn

# Gives the steps that the run would have taken by now, and in all, had it kept the pace at which it began.
Clock = Callable[[], tuple[float, int]]


def clock_at(pace: Sequence[int], rows: int, length: int, epochs: float) -> tuple[float, int]:
    """`rows` counts from the start of the run, and `length` is that of an epoch."""
    steps = math.ceil(math.ceil(epochs * pace[0]) / pace[1])
    return min(rows * pace[0] / (length * pace[1]), steps), steps


def following_the_data(trainer: Any, clock: Clock) -> Any:
    """Returns what the training loop should step in place of the trainer's scheduler."""
    scheduler, args = trainer.lr_scheduler, trainer.args
    if isinstance(scheduler, ReduceLROnPlateau | GreedyLR):
        return scheduler
    if not (trainer._created_lr_scheduler and isinstance(scheduler, LambdaLR)):
        if hasattr(_counter(scheduler), "last_epoch"):
            return _Paced(scheduler, clock)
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


class _Paced:
    """The user's scheduler, which knows only whole steps. It takes as many as are due: maybe none."""

    def __init__(self, scheduler: Any, clock: Clock) -> None:
        self._scheduler, self._clock = scheduler, clock

    def step(self) -> None:
        for _ in range(int(self._clock()[0]) - _counter(self._scheduler).last_epoch):
            self._scheduler.step()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)


def _counter(scheduler: Any) -> Any:
    is_chain = isinstance(scheduler, torch.optim.lr_scheduler.ChainedScheduler)
    return _counter(scheduler._schedulers[0]) if is_chain else scheduler
