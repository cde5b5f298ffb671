"""Calls a user's direction, and names the mistakes that would otherwise spoil a run in silence."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.shards import is_sharded, local
from thinwire.errors import warn
from thinwire.optim.voting.direction import Direction, Settings, State
from thinwire.optim.voting.slots import RESIDUAL

_RESERVED = {"step", "worker", "param_names"}  # thinwire and torch keep these in a parameter group


class CheckedDirection:
    """`settings` are the names that the optimizer was given for the direction."""

    def __init__(self, direction: Direction, settings: Sequence[str]) -> None:
        self._direction, self.name, self._unread = direction, type(direction).__name__, set(settings)
        if isinstance(direction, type):
            raise TypeError(f"direction must be an object, such as {direction.__name__}(), not a class")
        for method in ("init", "propose", "commit"):
            arguments = list(inspect.signature(getattr(Direction, method)).parameters)[1:]
            try:
                inspect.signature(getattr(direction, method)).bind(*arguments)
            except (AttributeError, TypeError):
                raise TypeError(
                    f"a direction needs a method {method}({', '.join(arguments)}), and {direction!r} has none"
                ) from None
        if reserved := _RESERVED.intersection(settings):
            raise ValueError(f'"{min(reserved)}" is taken: give that setting of {self.name} another name')

    def init(self, param: Tensor, settings: Settings) -> State:
        state = self._call("init", settings, param)
        if not isinstance(state, dict):
            raise TypeError(f"{self.name}.init() must return a dict of tensors, not a {type(state).__name__}")
        # Copies, since two entries may be one tensor.
        return self._owned({k: v.clone() if torch.is_tensor(v) else v for k, v in state.items()}, param)

    def propose(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> Tensor:
        before = _versions(*state.values())
        ballot = self._call("propose", settings, param, grad, state)
        if _versions(*state.values()) != before:
            raise RuntimeError(
                f"{self.name}.propose() changed its state, but a step may be skipped or tried again: compute "
                "out of place there, and update the state in commit()"
            )
        is_signed = torch.is_tensor(ballot) and ballot.dtype.is_signed and not ballot.is_complex()
        if not is_signed or ballot.shape != param.shape:
            got = f"{ballot.dtype} of shape {tuple(ballot.shape)}" if torch.is_tensor(ballot) else ballot
            raise ValueError(
                f"{self.name}.propose() must return signed numbers in the parameter's shape "
                f"{tuple(param.shape)}, not {got}"
            )
        if not settings["step"] and local(ballot).isnan().any() and local(grad).isfinite().all():
            warn(f"{self.name}.propose() made a NaN of a finite gradient: does it divide by a state of zero?")
        return ballot  # type: ignore[no-any-return]

    def commit(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> State:
        """Returns the new state."""
        names = set(state)
        if isinstance(self._call("commit", settings, param, grad, state), Mapping):
            raise TypeError(f"{self.name}.commit() must update the state that it is given, not return one")
        if lost := names - state.keys():
            raise ValueError(f"{self.name}.commit() removed {min(lost)!r}, so the state could not be loaded")
        return self._owned(state, param)

    def warn_of_unread_settings(self) -> None:
        if self._unread:
            unread, self._unread = ", ".join(sorted(self._unread)), set()
            warn(f"{unread} had no effect: VotingOptimizer has no such option, and {self.name} did not ask")

    def _call(self, method: str, group: Settings, param: Tensor, *arguments: Any) -> Any:
        before = _versions(param)
        with torch.no_grad(), torch.autocast(param.device.type, enabled=False), _mixing_in_plain(param):
            result = getattr(self._direction, method)(param, *arguments, _Settings(group, self._unread))
        if _versions(param) != before:
            raise RuntimeError(f"{self.name}.{method}() changed the parameter, which only the vote may move")
        return result

    def _owned(self, state: State, param: Tensor) -> State:
        """An entry that remembers the weights must not move with them."""
        if RESIDUAL in state:
            raise ValueError(f'"{RESIDUAL}" is taken: give that part of {self.name}\'s state another name')
        return {name: value.clone() if _is_view(value, param) else value for name, value in state.items()}


class _Settings(Mapping[str, Any]):
    """A parameter group that cannot be changed, and notes which settings are read."""

    def __init__(self, group: Settings, unread: set[str]) -> None:
        self._group, self._unread = group, unread

    def __getitem__(self, name: str) -> Any:
        self._unread.discard(name)
        if name not in self._group:
            raise KeyError(f"there is no setting {name!r}: pass {name}=... to VotingOptimizer")
        return self._group[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)


def check_setting(name: str, value: Any) -> None:
    """Workers compare settings, and checkpoints store them."""
    if isinstance(value, list | tuple):
        for each in value:
            check_setting(name, each)
    elif not (isinstance(value, Real | str | None) or (torch.is_tensor(value) and value.numel() == 1)):
        raise TypeError(
            f"the setting {name} must be a number, a string, None or a list of those, not a "
            f"{type(value).__name__}: keep anything else on the direction itself"
        )


def _mixing_in_plain(param: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Beside a sharded parameter, a plain tensor counts as the same on all shards."""
    if not is_sharded(param):
        return contextlib.nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()


def _is_view(value: Any, param: Tensor) -> bool:
    return torch.is_tensor(value) and local(value).untyped_storage() is local(param).untyped_storage()


def _versions(*values: Any) -> list[Any]:
    return [(id(value), getattr(value, "_version", None)) for value in values]
