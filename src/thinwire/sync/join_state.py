"""What a joiner's optimizer inherits: settings, counts, the schedule and the loss scale."""

import logging
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from thinwire._utils.introspection import instances_of
from thinwire.optim.base import unwrap_optimizer
from thinwire.optim.loss_scale import calling_scaler

logger = logging.getLogger(__name__)


class Heritage:
    """Its methods must be called inside `optimizer.step()`, where the GradScaler can be found.

    Args:
        options: the optimizer's attributes that must be equal on a joiner.
        counters: those that a joiner takes over.
    """

    def __init__(self, optimizer: Optimizer, options: Sequence[str], counters: Sequence[str]) -> None:
        self._optimizer, self._options, self._counters = weakref.ref(optimizer), options, counters
        self._schedulers: list[weakref.ref[LRScheduler]] = []
        self._has_warned = False

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def facts(self) -> dict[str, Any]:
        optimizer, scaler = self.optimizer, calling_scaler()
        return {
            "the optimizer": type(optimizer).__name__,
            **{name: getattr(optimizer, name) for name in self._options},
            "the sizes of the parameter groups": [len(group["params"]) for group in optimizer.param_groups],
            "the schedulers": [type(scheduler).__name__ for scheduler in self._find_schedulers()],
            "the use of a GradScaler": bool(scaler and scaler.is_enabled()),
        }

    def settings(self) -> list[dict[str, Any]]:
        """Of this step, the count of steps among them."""
        groups = self.optimizer.param_groups
        return [{name: value for name, value in group.items() if name != "params"} for group in groups]

    def load_settings(self, settings: list[dict[str, Any]]) -> None:
        for group, theirs in zip(self.optimizer.param_groups, settings, strict=True):
            for name, value in theirs.items():
                if isinstance(group.get(name), Tensor):  # the loop may hold it, and change it in place
                    group[name].copy_(value)
                else:
                    group[name] = value

    def state_dict(self) -> dict[str, Any]:
        optimizer, scaler = self.optimizer, calling_scaler()
        return {
            "defaults": optimizer.defaults,
            "settings": self.settings(),
            "counters": {name: getattr(optimizer, name) for name in self._counters},
            "schedulers": [scheduler.state_dict() for scheduler in self._find_schedulers()],
            "scaler": scaler.state_dict() if scaler else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer = self.optimizer
        for name, theirs in state["defaults"].items():
            if not self._has_warned and str(ours := optimizer.defaults.get(name)) != str(theirs):
                self._has_warned = True
                logger.warning(
                    "this worker was given %s=%s, and takes the run's settings instead", name, ours
                )
        for scheduler, theirs in zip(self._find_schedulers(), state["schedulers"], strict=True):
            scheduler.load_state_dict(theirs)
        self.load_settings(state["settings"])
        for name in self._counters:
            setattr(optimizer, name, state["counters"][name])
        if state["scaler"] and (scaler := calling_scaler()):
            scaler.load_state_dict(state["scaler"])

    def search_again(self) -> None:
        """Schedulers may have been made or dropped since the last join."""
        parts = [getattr(self.optimizer, name, None) for name in ("inner", "outer")]  # LocalSGD's
        optimizers = [self.optimizer, *filter(None, parts)]
        self._schedulers = [weakref.ref(found) for one in optimizers for found in _schedulers_of(one)]

    def _find_schedulers(self) -> list[LRScheduler]:
        return [scheduler for reference in self._schedulers if (scheduler := reference())]


def _schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    found = [
        item
        for item in instances_of(LRScheduler)
        if unwrap_optimizer(vars(item).get("optimizer")) is optimizer
    ]
    parts = {id(part) for scheduler in found for part in getattr(scheduler, "_schedulers", ())}
    return sorted((item for item in found if id(item) not in parts), key=lambda item: type(item).__name__)
