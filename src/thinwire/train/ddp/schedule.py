"""Keeps a loop's schedulers at the run's place, although the loop steps them by its own count."""

import copy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from thinwire._utils.introspection import schedulers_of
from thinwire.optim.replicated import ReplicatedOptimizer
from thinwire.sync.join_state import load_settings, settings_of


class ScheduleKeeper:
    """torch's schedulers only step forwards, so it takes one back by loading an earlier state.

    Attributes:
        follows_steps: whether the loop steps its schedulers after each batch. None until that is known.
    """

    def __init__(self) -> None:
        self.follows_steps: bool | None = None
        self._schedulers: list[LRScheduler] | None = None
        self._saved: Any = None
        self._left_at: int | None = None  # the count that `follow_steps` left
        self._holds_epoch = False

    def before_step(self, optimizer: ReplicatedOptimizer) -> None:
        if self._schedulers is None:
            self._schedulers = schedulers_of(optimizer, *optimizer.scheduled()[1:2])
        if self.follows_steps is None and optimizer.steps:  # the run's first call adds exactly one step
            self.follows_steps = self._are_at(optimizer.steps)

    def follow_steps(self, optimizer: ReplicatedOptimizer) -> None:
        """A call may add no step or many. This leaves the schedulers one behind, for the loop's own call."""
        if self.follows_steps and self._schedulers:
            if self._schedulers[0].last_epoch == self._left_at:  # the loop has stopped, as after a warm-up
                return
            if self._schedulers[0].last_epoch >= optimizer.steps:
                self._restore(optimizer)
            self._step_to(optimizer.steps - 1)
            self._left_at = self._schedulers[0].last_epoch
        if self.follows_steps is not False:
            self._save(optimizer)

    def hold_epoch(self, optimizer: ReplicatedOptimizer, epoch: int) -> None:
        """After a load. It keeps their state, if they count epochs and are at this one."""
        self._holds_epoch = not self.follows_steps and self._are_at(epoch)
        if self._holds_epoch:
            self._save(optimizer)

    def return_to_epoch(self, optimizer: ReplicatedOptimizer, epoch: int) -> None:
        """To the one that it holds, or a later one."""
        if self._holds_epoch and not self.follows_steps:
            self._restore(optimizer)
            self._step_to(epoch)
            self._save(optimizer)

    def forget(self) -> None:
        self._saved, self._left_at, self._holds_epoch = None, None, False

    def _are_at(self, count: int) -> bool:
        return {getattr(scheduler, "last_epoch", None) for scheduler in self._schedulers or ()} == {count}

    def _step_to(self, count: int) -> None:
        for scheduler in self._schedulers or ():
            while scheduler.last_epoch < count and not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def _save(self, optimizer: ReplicatedOptimizer) -> None:
        # Schedulers set only these. The other settings may hold counts, which must not go back.
        names = "lr", "momentum", "betas"
        settings = [
            {name: group[name] for name in names if name in group} for group in settings_of(optimizer)
        ]
        self._saved = copy.deepcopy(settings), [each.state_dict() for each in self._schedulers or ()]

    def _restore(self, optimizer: ReplicatedOptimizer) -> None:
        if self._saved is not None and len(self._saved[0]) == len(optimizer.param_groups):
            load_settings(optimizer, self._saved[0])
            for scheduler, state in zip(self._schedulers or (), self._saved[1], strict=True):
                scheduler.load_state_dict(dict(state))
