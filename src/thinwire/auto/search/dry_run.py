"""A dry run: a strategy trains a copy of the model for a few steps, on process groups of its own.

Aborting those ends a candidate that fails or hangs, and leaves the default group unharmed.
"""

import copy
import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from thinwire._utils.console import quantity
from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.cost.cluster import clock
from thinwire.auto.search.memory import held_bytes, watching_memory
from thinwire.auto.search.sandbox import TrialModel, describe, sandbox
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import Task
from thinwire.comm import Group
from thinwire.comm.job import lone_store
from thinwire.optim import ReplicatedOptimizer

FEWEST_STEPS = 3  # two in which memory is watched, and one that is timed
MOST_TIMED_STEPS = 200
OUT_OF_TIME = "out of time"
_GRACE = timedelta(seconds=30)  # for the groups' own timeout, which is only the last resort
_numbers = itertools.count()


@dataclass(frozen=True)
class DryRunResult:
    """It is equal on all ranks: the slowest one's step, the fullest one's memory, the first failure."""

    seconds: float = float("inf")
    memory: float = 0
    failure: str | None = None

    def __str__(self) -> str:
        return self.failure or f"{quantity(self.seconds, 's')} a step, {quantity(self.memory, 'B')}"


def dry_run(
    strategy: Strategy,
    model: nn.Module,
    task: Task,
    world: Group,
    *,
    memory: float,
    timed: float,
    limit: float,
) -> DryRunResult:
    """Times a resolved strategy for about `timed` seconds, and gives up after `limit` or above `memory`."""
    groups = ProcessGroups(strategy, task.device, timedelta(seconds=min(limit, 1800)) + _GRACE)
    is_broken = True
    with sandbox(task.device):
        try:
            groups.connect()
            result = _DryRun(strategy, task, world, groups, limit).measure(model, memory, timed)
            is_broken = False
            return result
        except _FailedError as failure:
            return DryRunResult(failure=str(failure))
        finally:
            if is_broken:  # also on a rank that got through, and after Ctrl-C
                groups.abort()
            groups.close(is_broken=is_broken)


class _FailedError(Exception):
    """Raised on all ranks."""


class _DryRun:
    def __init__(
        self, strategy: Strategy, task: Task, world: Group, groups: ProcessGroups, limit: float
    ) -> None:
        self._strategy, self._task, self._world, self._groups = copy.deepcopy(strategy), task, world, groups
        self._deadline = time.monotonic() + limit
        self._store = dist.distributed_c10d._get_default_store() if world.size > 1 else lone_store()
        self._key = f"thinwire/dry run {world.share('a dry run', next(_numbers))[0]}"
        rounds = self._strategy["local_sgd"] if "local_sgd" in strategy else {}
        self._interval: int | None = rounds.get("sync_interval")
        rounds.update(warmup_steps=0)
        if self._interval:
            rounds.update(sync_interval=2**30, delay=0, fragments=1)  # a round is timed by itself

    def measure(self, model: nn.Module, memory: float, timed: float) -> DryRunResult:
        peak = self._together(lambda: self._warm_up(model))
        if peak > memory:
            return DryRunResult(memory=peak, failure=f"over the memory limit, at {quantity(peak, 'B')}")
        if "native_dynamo" in self._strategy:  # nothing is compiled while memory is watched
            self._seconds(self._step)
        seconds = self._seconds(self._step)
        for _ in range(2):  # twice, since the first steps of FSDP and DDP do extra work
            if steps := min(MOST_TIMED_STEPS, int(timed / 2 / seconds)):
                seconds = self._seconds(self._step, steps)
        if self._interval:
            seconds += self._seconds(self._end_round) / self._interval
        else:
            self._seconds(self._end_round)  # or a flight would outlast the groups, and slow the next run
        return DryRunResult(seconds, peak)

    def _warm_up(self, model: nn.Module) -> float:
        """Returns the peak memory of two steps."""
        strategy, others = self._strategy, held_bytes(self._task.device)
        self._trial = TrialModel(strategy, model, self._task, self._groups, strategy.layout.readers)
        with watching_memory(self._trial.model, self._task.device, others) as peak:
            self._step()
            self._end_round()
            self._step()
            return peak()

    def _step(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        self._trial.backward(self._trial.forward())
        self._trial.update()

    def _end_round(self) -> None:
        if isinstance(optimizer := self._trial.result.optim, ReplicatedOptimizer):
            optimizer.sync()

    def _seconds(self, action: Callable[[], Any], times: int = 1) -> float:
        """For one call, on the slowest rank."""

        def repeat() -> float:
            began = clock(self._task.device)
            for _ in range(times):
                action()
            return (clock(self._task.device) - began) / times

        return self._together(repeat)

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
            self._groups.abort()
        values, failures = zip(*self._world.share("a dry run", (value, failure)), strict=True)
        if any(failures):
            raise _FailedError(next(filter(None, failures)))
        return float(max(values))

    def _watch(self, is_done: threading.Event) -> None:
        while not is_done.wait(0.1):
            if time.monotonic() > self._deadline:
                self._store.compare_set(self._key, "", OUT_OF_TIME)
            if self._store.check([self._key]):
                self._groups.abort()
                return
