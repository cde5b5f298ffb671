"""What a donor sends to a joiner: the shared tensors, the settings, the schedule and the loss scale."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from thinwire._utils.deferred import resolved
from thinwire._utils.introspection import calling_scaler, schedulers_of
from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import is_sharded, local
from thinwire._utils.tensors import named_parts
from thinwire.elastic import uninterrupted
from thinwire.sync.agreement import lasting_facts
from thinwire.sync.replica import Replica

logger = logging.getLogger(__name__)


class JoinState:
    """Gives an elastic group a replica's state. It runs inside `step()`, where the GradScaler is found."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._found: list[weakref.ref[LRScheduler]] = []
        self._has_warned = False

    def begin_transfer(self) -> None:
        self._found = list(map(weakref.ref, schedulers_of(*self._replica.optimizer.scheduled())))

    def facts(self) -> dict[str, Any]:
        optimizer, scaler = self._replica.optimizer, calling_scaler()
        return {
            "the optimizer": type(optimizer).__name__,
            **lasting_facts(self._replica),
            "the sizes of the parameter groups": [len(group["params"]) for group in optimizer.param_groups],
            "the schedulers": [type(scheduler).__name__ for scheduler in self._schedulers()],
            "the use of a GradScaler": self._replica.shares_loss_scale
            and bool(scaler and scaler.is_enabled()),
            **self._replica.untrained.facts(),
        }

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        replica = self._replica
        shared = dict(zip(replica.shared, replica.shared_tensors(replica.shared), strict=True))
        changing, frozen = replica.untrained.tensors()
        for index, param in enumerate(replica.params()):
            if param not in shared:
                frozen |= named_parts(f"parameter {index}", param)
                continue
            for name, tensor in shared[param].items():
                changing[f"the {name} of parameter {index}" if name else f"parameter {index}"] = tensor
        return changing, frozen

    def own_weights(self) -> list[Tensor]:
        return list(map(local, self._replica.shared))

    def metadata(self, *, with_own_state: bool) -> Any:
        replica, shared = self._replica, set(self._replica.shared)
        return {
            "defaults": replica.optimizer.defaults,
            **progress_of(replica.optimizer, self._schedulers()),
            "shared": [index for index, param in enumerate(replica.params()) if param in shared],
            "watched": replica.untrained.watched,
            "replica": replica.state_for_joiner(with_own_state=with_own_state),
        }

    def load(self, tensors: Mapping[str, Tensor], metadata: Any) -> None:
        replica = self._replica

        def fill() -> None:
            changing, frozen = self.tensors()
            for name, tensor in tensors.items():
                (changing if name in changing else frozen)[name].copy_(tensor)

        metadata = {name: part if name == "replica" else resolved(part) for name, part in metadata.items()}
        self._tell_of_other_settings(metadata["defaults"])
        with uninterrupted():
            load_progress(replica.optimizer, self._schedulers(), metadata)
            replica.load_from_donor(metadata["shared"], metadata["replica"], fill)
            replica.untrained.adopt(metadata["watched"])

    def replay(self, record: Any) -> None:
        with uninterrupted():
            self._replica.replay(record)

    def _schedulers(self) -> list[LRScheduler]:
        return [scheduler for reference in self._found if (scheduler := reference())]

    def _tell_of_other_settings(self, defaults: dict[str, Any]) -> None:
        ours = {**defaults, **self._replica.optimizer.defaults}  # torch adds one when it loads a state
        name = next((name for name, theirs in defaults.items() if str(ours.get(name)) != str(theirs)), None)
        if name and not self._has_warned:
            self._has_warned, given = True, f"{name}={ours.get(name)}"
            logger.warning("this worker was given %s, and takes the run's settings instead", given)


def progress_of(optimizer: Any, schedulers: Sequence[LRScheduler]) -> dict[str, Any]:
    """What the loop around an optimizer has come to. Call it inside `step()`."""
    scaler = calling_scaler()
    return {
        "settings": settings_of(optimizer),
        "schedulers": [scheduler.state_dict() for scheduler in schedulers],
        "scaler": scaler.state_dict() if scaler else {},
        "skips": [optimizer.skips.skipped, optimizer.skips.skipped_in_a_row],
        "requires_grad": [param.requires_grad for param in dict.fromkeys(parameters_of(optimizer))],
    }


def load_progress(optimizer: Any, schedulers: Sequence[LRScheduler], progress: dict[str, Any]) -> None:
    for scheduler, state in zip(schedulers, progress["schedulers"], strict=True):
        scheduler.load_state_dict(state)
    load_settings(optimizer, progress["settings"])
    if progress["scaler"] and (scaler := calling_scaler()):
        scaler.load_state_dict(progress["scaler"])
    optimizer.skips.skipped, optimizer.skips.skipped_in_a_row = progress["skips"]
    params = dict.fromkeys(parameters_of(optimizer))
    for param, requires_grad in zip(params, progress["requires_grad"], strict=True):
        param.requires_grad_(requires_grad)


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def load_settings(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, settings, strict=True):
        for name, value in theirs.items():
            if isinstance(group.get(name), Tensor):  # the loop may hold it, and change it in place
                group[name].copy_(value)
            else:
                group[name] = value


def describe_state(state: dict[str, Any], *, with_values: bool = True) -> dict[str, Any]:
    """One parameter's optimizer state, as enough to make its tensors on another worker."""
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    return {
        "plain": {name: value for name, value in state.items() if name not in tensors},
        "tensors": {
            name: [is_sharded(t), list(t.shape), local(t) if with_values else local(t).new_empty(0)]
            for name, t in tensors.items()
        },
    }


def rebuild_state(described: dict[str, Any], param: Tensor, held: dict[str, Any]) -> dict[str, Any]:
    """Keeps the tensors that are `held` already, since they are not sent if they are right."""
    state = dict(resolved(described["plain"]))
    for name, (was_sharded, shape, values) in described["tensors"].items():
        is_count = name == "step"  # torch counts on the host
        if name in held:
            state[name] = held[name]
        elif was_sharded or (not is_count and not is_sharded(param) and list(param.shape) == shape):
            state[name] = torch.zeros_like(param, dtype=values.dtype)
        else:
            state[name] = torch.zeros(shape, dtype=values.dtype, device="cpu" if is_count else param.device)
        if values.numel():
            local(state[name]).copy_(values)
    return state
