"""A dry run: a strategy trains a copy of the model for a few steps, on process groups of its own."""

import contextlib
import copy
import gc
import itertools
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from thinwire._utils.console import quantity
from thinwire.auto.apply import Training, apply
from thinwire.auto.cluster import clock
from thinwire.auto.layout import Groups
from thinwire.auto.memory import held_bytes, watching_memory
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import Gradients, Task, own_random_state
from thinwire.comm import Group
from thinwire.errors import ThinwireWarning
from thinwire.optim import LocalSGD

FEWEST_STEPS = 3  # two in which memory is watched, and one that is timed
MOST_TIMED_STEPS = 200
OUT_OF_TIME = "out of time"
_GRACE = timedelta(seconds=30)  # for the groups' own timeout, which is only the last resort
_numbers = itertools.count()


@dataclass(frozen=True)
class Outcome:
    """It is equal on all ranks: the slowest one's step, the fullest one's memory, the first failure."""

    seconds: float = float("inf")
    memory: float = 0
    failure: str | None = None

    def __str__(self) -> str:
        return self.failure or f"{quantity(self.seconds, 's')} a step, {quantity(self.memory, 'B')}"


@contextlib.contextmanager
def rehearsing(device: torch.device) -> Iterator[None]:
    """Random state is put back. Our warnings wait until a strategy is really applied."""
    with own_random_state(device), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ThinwireWarning)
        try:
            yield
        finally:
            gc.collect()  # hooks tie a model into cycles
            if device.type == "cuda":
                torch.cuda.empty_cache()


def copy_for_training(model: nn.Module) -> nn.Module:
    """`from_pretrained` gives a model in eval mode, where dropout and checkpointing are off."""
    own = copy.deepcopy(model)
    return own if own.training else own.train()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def dry_run(
    strategy: Strategy,
    model: nn.Module,
    task: Task,
    world: Group,
    *,
    memory: float,
    timed: float,
    limit: float,
) -> Outcome:
    """Times a settled strategy for about `timed` seconds, and gives up after `limit` or above `memory`."""
    groups = Groups.of(strategy, task.device, timedelta(seconds=min(limit, 1800)) + _GRACE)
    is_broken = True
    with rehearsing(task.device), Gradients() as gradients:
        try:
            groups.connect(task.device)
            outcome = _Trial(task, world, groups, gradients, limit).run(strategy, model, memory, timed)
            is_broken = False
            return outcome
        except _FailedError as failure:
            return Outcome(failure=str(failure))
        finally:
            if is_broken:  # also on a rank that got through, and after Ctrl-C
                groups.break_off(task.device)
            groups.close(is_broken=is_broken)


class _FailedError(Exception):
    """Raised on all ranks."""


class _Trial:
    def __init__(self, task: Task, world: Group, groups: Groups, gradients: Gradients, limit: float) -> None:
        self._task, self._world, self._groups, self._gradients = task, world, groups, gradients
        self._deadline = time.monotonic() + limit
        self._store = dist.distributed_c10d._get_default_store() if world.size > 1 else dist.HashStore()
        self._key = f"thinwire/dry run {world.share('a dry run', next(_numbers))[0]}"

    def run(self, strategy: Strategy, model: nn.Module, memory: float, timed: float) -> Outcome:
        interval = strategy["local_sgd"]["sync_interval"] if "local_sgd" in strategy else 1
        strategy = copy.deepcopy(strategy)
        if "local_sgd" in strategy:  # its round is timed by itself
            strategy["local_sgd"].update(sync_interval=2**30, warmup_steps=0, delay=0, fragments=1)
        peak = self._together(lambda: self._warm_up(strategy, model))
        if peak > memory:
            return Outcome(memory=peak, failure=f"over the memory limit, at {quantity(peak, 'B')}")
        if "native_dynamo" in strategy:  # nothing is compiled while memory is watched
            self._together(lambda: self._seconds(self._step, 1))
        seconds = self._together(lambda: self._seconds(self._step, 1))
        # Twice, since the first steps of FSDP and DDP do extra work.
        for _ in range(2):
            if steps := min(MOST_TIMED_STEPS, int(timed / 2 / seconds)):
                seconds = self._together(lambda: self._seconds(self._step, steps))
        if isinstance(optimizer := self._training.optimizer, LocalSGD):
            seconds += self._together(lambda: self._seconds(optimizer.sync, 1)) / interval
        return Outcome(seconds, peak)

    def _warm_up(self, strategy: Strategy, model: nn.Module) -> float:
        others = held_bytes(self._task.device)
        self._batch = self._task.sample(self._groups.layout.readers)
        self._training: Training = apply(strategy, copy_for_training(model), self._task, self._groups)
        with watching_memory(self._training.model, self._task.device, others) as peak:
            self._step(is_first=True)
            if isinstance(self._training.optimizer, LocalSGD):
                self._training.optimizer.sync()
            self._step()
            return peak()

    def _step(self, *, is_first: bool = False) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        self._training.model.zero_grad()
        loss = self._training.loss(self._batch)
        if is_first:
            self._gradients.set_aside(loss)
        loss.backward()
        if self._training.optimizer is not None:
            self._training.optimizer.step()

    def _seconds(self, action: Callable[[], Any], times: int) -> float:
        began = clock(self._task.device)
        for _ in range(times):
            action()
        return (clock(self._task.device) - began) / times

    def _together(self, action: Callable[[], float]) -> float:
        """The largest of the ranks' results. A rank that fails frees those that wait for it."""
        value, failure, is_done = 0.0, None, threading.Event()
        watcher = threading.Thread(target=self._watch, args=(is_done,), daemon=True)
        watcher.start()
        try:
            value = action()
            clock(self._task.device)  # a GPU may still hang, after the host has run ahead
        except Exception as error:
            is_late = time.monotonic() > self._deadline
            mine = OUT_OF_TIME if is_late else f"failed on rank {self._world.rank}: {describe(error)}"
            failure = self._store.compare_set(self._key, "", mine).decode(errors="replace")  # the first cause
        finally:
            is_done.set()
            watcher.join()
        if failure is None and self._store.check([self._key]):  # an aborted NCCL collective raises nothing
            failure = self._store.get(self._key).decode(errors="replace")
        if failure:
            self._groups.break_off(self._task.device)
        values, failures = zip(*self._world.share("a dry run", (value, failure)), strict=True)
        if any(failures):
            raise _FailedError(next(filter(None, failures)))
        return float(max(values))

    def _watch(self, is_done: threading.Event) -> None:
        while not is_done.wait(0.1):
            if time.monotonic() > self._deadline:
                self._store.compare_set(self._key, "", OUT_OF_TIME)
            if self._store.check([self._key]):
                self._groups.break_off(self._task.device)
                return
