"""Keeps a loop's schedulers at the run's place, although the loop steps them by its own count."""

import copy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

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

    def before_step(self, optimizer: ReplicatedOptimizer) -> None:
        if self._schedulers is None:
            self._schedulers = schedulers_of(optimizer, *optimizer.scheduled()[1:2])
        if self.follows_steps is None and optimizer.steps:  # the run's first call adds exactly one step
            self.follows_steps = self.are_at(optimizer.steps)

    def are_at(self, count: int) -> bool:
        return {getattr(scheduler, "last_epoch", None) for scheduler in self._schedulers or ()} == {count}

    def follow_steps(self, optimizer: ReplicatedOptimizer) -> None:
        """A call may add no step or many. This leaves the schedulers one behind, for the loop's own call."""
        if self.follows_steps and self._schedulers:
            if self._schedulers[0].last_epoch >= optimizer.steps:
                self.restore(optimizer)
            for scheduler in self._schedulers:
                while scheduler.last_epoch < optimizer.steps - 1:
                    scheduler.step()
        if self.follows_steps is not False:
            self.save(optimizer)

    def save(self, optimizer: ReplicatedOptimizer) -> None:
        # Schedulers set only these. The other settings may hold counts, which must not go back.
        names = "lr", "momentum", "betas"
        settings = [
            {name: group[name] for name in names if name in group} for group in settings_of(optimizer)
        ]
        self._saved = copy.deepcopy(settings), [each.state_dict() for each in self._schedulers or ()]

    def restore(self, optimizer: ReplicatedOptimizer) -> None:
        if self._saved is not None and len(self._saved[0]) == len(optimizer.param_groups):
            load_settings(optimizer, self._saved[0])
            for scheduler, state in zip(self._schedulers or (), self._saved[1], strict=True):
                scheduler.load_state_dict(dict(state))

    def forget(self) -> None:
        self._saved = None
