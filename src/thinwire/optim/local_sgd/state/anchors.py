"""The weights that all workers last had in common, and the outer optimizer that moves them."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from thinwire._utils.memory import copy_like
from thinwire._utils.shards import local
from thinwire.errors import warn
from thinwire.kernels.outer import FACTORS, sgd_step

_VELOCITY = "momentum_buffer"


class Anchors:
    """All of this is shared state. Each tensor is sharded as its parameter is, and is fp32 or wider.

    Attributes:
        device: where they are kept, or None for beside their parameters.
    """

    def __init__(
        self,
        outer_class: type[Optimizer] | None,
        outer_kwargs: Mapping[str, Any] | None,
        device: torch.device | None,
    ) -> None:
        if outer_class is None and outer_kwargs:
            raise ValueError("outer_optim_kwargs needs an outer_optim_class, such as torch.optim.SGD")
        if outer_class is not None and not callable(outer_class):
            raise TypeError(f"outer_optim_class must be a class such as torch.optim.SGD, not {outer_class!r}")
        for name, value in (outer_kwargs or {}).items():
            _check_setting(name, value)
        if outer_class is SGD and "lr" not in (outer_kwargs or {}):
            warn(
                "the outer SGD has torch's default lr, and so undoes nearly all of each round: pass "
                "outer_optim_kwargs, such as dict(lr=0.7, momentum=0.9, nesterov=True)"
            )
        self.of: dict[Tensor, Tensor] = {}
        self.device = device
        # It is built now, around a stand-in, so that it checks its settings and can be given a scheduler.
        kwargs = {"lr": 1.0} if outer_class is None else outer_kwargs or {}
        self.outer: Optimizer = (outer_class or SGD)([torch.zeros(1, 1, device="cpu")], **kwargs)
        if hasattr(self.outer, "group_argument"):
            raise ValueError("the outer optimizer must not vote: for sign steps, use thinwire.FusedLion")
        self.replace({}, {})

    def replace(self, anchors: dict[Tensor, Tensor], outer_state: Mapping[Tensor, dict[str, Any]]) -> None:
        """Both are by parameter."""
        self.of = anchors
        self.outer.param_groups[0]["params"] = list(anchors.values())
        self.outer.state.clear()
        self.outer.state.update({anchors[param]: state for param, state in outer_state.items() if state})

    def add(self, param: Tensor, weight: Tensor) -> None:
        self.of[param] = copy_like(
            param, weight, torch.promote_types(param.dtype, torch.float32), self.device
        )
        self.outer.param_groups[0]["params"].append(self.of[param])

    def reset(self, params: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Their outer state starts anew, since its momentum was for other weights."""
        for param, weight in zip(params, weights, strict=True):
            local(self.of[param]).copy_(weight)
            self.outer.state.pop(self.of[param], None)

    def outer_state(self, param: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self.outer.state.get(self.of[param], {})
        return state

    def tensors(self, param: Tensor) -> dict[str, Tensor]:
        """This worker's parts: the anchor under "", and the outer state in the order of its names."""
        named = {"": self.of[param], **dict(sorted(self.outer_state(param).items()))}
        return {name: local(value) for name, value in named.items() if torch.is_tensor(value)}

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.outer.param_groups[0].items() if name != "params"}

    @settings.setter
    def settings(self, settings: dict[str, Any]) -> None:
        self.outer.param_groups[0].update(settings)

    def step(self, params: Sequence[Tensor], pseudo_gradients: Sequence[Tensor]) -> None:
        """Moves only the anchors of `params`."""
        anchors = [self.of[param] for param in params]
        for anchor, pseudo_gradient in zip(anchors, pseudo_gradients, strict=True):
            anchor.grad = copy_like(anchor, pseudo_gradient, anchor.dtype)
        try:
            if type(self.outer) is SGD:
                self._step_in_fixed_order(anchors)
            else:
                self.outer.step()
        finally:
            for anchor in anchors:
                anchor.grad = None

    def velocity(self, param: Tensor) -> Tensor | None:
        return self.outer_state(param).get(_VELOCITY)

    def take_step(self, param: Tensor, anchor: Tensor, velocity: Tensor | None) -> None:
        """Takes what `sgd_step` has made of a copy."""
        local(self.of[param]).set_(anchor)  # type: ignore[call-overload]
        self._keep_velocity(self.of[param], velocity)

    def _keep_velocity(self, anchor: Tensor, velocity: Tensor | None) -> None:
        if velocity is not None:
            state = self.outer.state[anchor]
            state[_VELOCITY] = state[_VELOCITY] if _VELOCITY in state else torch.empty_like(anchor)
            local(state[_VELOCITY]).set_(velocity)  # type: ignore[call-overload]

    def _step_in_fixed_order(self, anchors: list[Any]) -> None:
        for anchor in anchors:
            weight, before = local(anchor), self.outer.state.get(anchor, {}).get(_VELOCITY)
            self._keep_velocity(
                anchor, sgd_step(self.settings, weight, local(anchor.grad), before, out=weight)
            )
        vars(self.outer)["_opt_called"] = True  # or a scheduler would warn that it was stepped first


def _check_setting(name: str, value: Any) -> None:
    """torch's SGD lets these through, and one round would spoil every anchor. A bound may be infinite."""
    for number in value if isinstance(value, list | tuple) else [value]:
        is_number = isinstance(number, Real) or (torch.is_tensor(number) and number.numel() == 1)
        if is_number and (math.isnan(number) or (math.isinf(number) and name in FACTORS)):
            raise ValueError(f"{name} in outer_optim_kwargs cannot be {value}: give a finite number")
