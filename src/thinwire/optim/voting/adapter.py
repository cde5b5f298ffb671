"""Runs any `Direction` through its three methods. The kernels only pack its signs and move the weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from thinwire._utils.memory import copy_like
from thinwire._utils.shards import Box, box_of, is_sharded, local, replicated
from thinwire.kernels import Coefficients, Kernels, Slot, momentum_dtype
from thinwire.optim.voting import momentum
from thinwire.optim.voting.checked import CheckedDirection, check_setting
from thinwire.optim.voting.direction import Direction, Settings
from thinwire.optim.voting.slots import RESIDUAL, FusedDirection, Slots
from thinwire.sync import in_fp32
from thinwire.sync.join_state import describe_state, rebuild_state


class _Origin(NamedTuple):
    """The parameter as it was when its state was made."""

    shape: torch.Size
    device: torch.device
    has_state: bool


class DirectionAdapter(FusedDirection):
    """`settings` are the names that the optimizer was given for the direction."""

    state_kind = "VotingOptimizer"

    def __init__(self, direction: Direction, settings: Sequence[str]) -> None:
        self.compared, self._direction = tuple(settings), CheckedDirection(direction, settings)
        self._origins: dict[Tensor, _Origin] = {}

    def check(self, settings: Settings) -> None:
        super().check(settings)
        for name in self.compared:
            check_setting(name, settings[name])

    def options(self, params: list[Tensor]) -> dict[str, Any]:
        return {"the direction": self._direction.name}

    def coefficients(self, settings: Settings, grad_scale: float) -> Coefficients:
        """With these betas the kernels take the signs of a slot's `grad`, and leave its `exp_avg` be."""
        return Coefficients.from_settings(settings["lr"], (0, 1), settings["weight_decay"], None, grad_scale)

    def momentum_of(self, param: Tensor, state: dict[str, Any], settings: Settings) -> tuple[Tensor, None]:
        origin = self._origins.get(param)
        if origin is None or origin.shape != param.shape or (origin.has_state and not _own(state)):
            state.update(self._initial_state(param, settings))
            self._note_origin(param, state)
        return local(param), None  # a stand-in, which `ballot` and `apply` replace

    def ballot(self, slots: Slots, param: Tensor, slot: Slot) -> Slot:
        grad = _gradient(param, slot)
        ballot = self._direction.propose(param, grad, _own(slots.state[param]), slots.settings_of(param))
        ballot = local(_cut_like(param, ballot)).reshape(slot.param.shape).to(local(grad))
        # The kernels compute 0 * exp_avg + grad. So they see an inf in the gradient that the ballot hides.
        return replace(
            slot, grad=ballot, exp_avg=local(grad), coefficients=slot.coefficients._replace(gain1=1)
        )

    def apply(self, kernels: Kernels, slots: Sequence[Slot], levels: Tensor, top_level: int) -> None:
        for slot in slots:  # one at a time, since the kernels need a momentum to write to
            unused = torch.zeros_like(slot.param, dtype=momentum_dtype(slot.param.dtype))
            kernels.apply([replace(slot, grad=None, exp_avg=unused)], levels, top_level)

    def finish(self, slots: Slots, moved: Callable[[], dict[Tensor, Slot]]) -> None:
        for param, slot in moved().items():
            state, settings = slots.state[param], slots.settings_of(param)
            committed = self._direction.commit(
                param, _gradient(param, slot), _writable(param, state), settings
            )
            state.update(_storable(param, committed))
        if self._origins:
            self._direction.warn_of_unread_settings()

    def prepare_alone(self, kernels: Kernels, slots: Slots) -> tuple[bool, Callable[[], None]]:
        ballots = [self.ballot(slots, param, slot) for param, slot in slots.with_gradients().items()]
        is_finite = kernels.gradients_finite([*ballots, *(replace(b, grad=b.exp_avg) for b in ballots)])
        return is_finite, lambda: kernels.local_step(ballots)

    def ballot_inputs(self, settings: Settings, grad_scale: float) -> Any:
        return grad_scale, {k: in_fp32(v) for k, v in settings.items() if k not in ("params", "param_names")}

    def gathers(self, params: list[Tensor]) -> bool:
        return any(map(is_sharded, params))

    def load_own(self, saved: dict[str, Any], param: Tensor, settings: Settings, key: Any) -> dict[str, Any]:
        initial, state = self._initial_state(param, settings), {}
        if not initial.keys() <= saved.keys():
            raise ValueError(
                f"this is not the state of {self._direction.name}: parameter {key} has {sorted(saved)}, and "
                f"needs {sorted(initial)}"
            )
        for name, value in saved.items():
            like = initial.get(name, value)
            if not torch.is_tensor(value):
                state[name] = copy.deepcopy(value)
            elif (
                torch.is_tensor(like) and like.shape == param.shape and is_sharded(like) == is_sharded(param)
            ):
                momentum.check_fits(name, value, param, key)
                state[name] = copy_like(param, value)
            else:
                state[name] = value.to(getattr(initial.get(name), "device", param.device), copy=True)
        self._note_origin(param, state)
        return state

    def misfit(self, state: dict[str, Any], param: Tensor) -> Literal["resized", "moved"] | None:
        if (origin := self._origins.get(param)) is None:
            return None
        return (
            "resized" if origin.shape != param.shape else "moved" if origin.device != param.device else None
        )

    def for_joiner(self, slots: Slots, param: Tensor) -> Any:
        return describe_state(_own(slots.state[param]))

    def from_donor(self, slots: Slots, param: Tensor, sent: Any) -> None:
        slots.state[param].update(rebuild_state(sent, param, {}))
        self._note_origin(param, slots.state[param])

    def _note_origin(self, param: Tensor, state: dict[str, Any]) -> None:
        self._origins[param] = _Origin(param.shape, param.device, bool(_own(state)))

    def _initial_state(self, param: Tensor, settings: Settings) -> dict[str, Any]:
        return _storable(param, self._direction.init(param.to(momentum_dtype(param.dtype)), settings))


def _writable(param: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A plain tensor cannot be updated in place from a sharded one, so it is shown as a replicated one."""
    if not is_sharded(param):
        return _own(state)
    return {
        name: replicated(value, param.device_mesh)
        if type(value) is Tensor and value.device == param.device
        else value
        for name, value in _own(state).items()
    }


def _storable(param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint can hold tensors that are cut as their parameter is, and whole ones."""
    sharded = {name: value for name, value in state.items() if is_sharded(value)}
    return state | {
        name: _cut_like(param, value) if value.shape == param.shape else value.full_tensor()
        for name, value in sharded.items()
    }


def _own(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != RESIDUAL}


def _gradient(param: Any, slot: Slot) -> Tensor:
    """Always a new tensor, which a direction may overwrite."""
    dtype = momentum_dtype(param.dtype)
    if slot.grad is None:
        return torch.zeros_like(param, dtype=dtype)
    gradient: Tensor = param.grad.to(dtype) * slot.coefficients.gain1
    return gradient


def _cut_like(param: Any, tensor: Any) -> Any:
    if not is_sharded(param):
        return tensor
    if is_sharded(tensor):
        return tensor.redistribute(placements=param.placements)
    # Not distribute_tensor, which would move the part of an offloaded parameter to the GPU.
    part = tensor[box_of(param, "a parameter").within(Box.whole(param.shape))]
    return copy_like(param, part.reshape(local(param).shape))
