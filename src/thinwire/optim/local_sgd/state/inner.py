"""The user's optimizer, kept from rounding its steps away and from talking to other replicas."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire._utils.optimizers import parameters_of, unwrap_optimizer
from thinwire._utils.shards import local
from thinwire.comm import SoloGroup
from thinwire.optim.base import BaseOptimizer, place_gradients
from thinwire.optim.plain.muon import LocalMuon


class Inner:
    """One of torch's optimizers is shown an fp32 master in place of each 16-bit parameter.

    thinwire's own compensate for rounding themselves, and give way when a weight is overwritten.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        _check(optimizer)
        self.optimizer = optimizer
        self.masters: dict[Tensor, Tensor] = {}
        self.needs_closure = isinstance(optimizer, torch.optim.LBFGS)
        self._unscales = compensates(optimizer) and getattr(optimizer, "_step_supports_amp_scaling", False)
        self._can_restart = not optimizer.state  # some, such as Adagrad, make their state only when built

    @property
    def skipped(self) -> int:
        """The steps that one of thinwire's has skipped by itself."""
        return int(getattr(getattr(self.optimizer, "stats", None), "skipped_steps", 0))

    def params(self) -> list[Tensor]:
        return list(dict.fromkeys(parameters_of(self.optimizer)))

    def weight(self, param: Tensor) -> Tensor:
        """This worker's part of it, as precise as it is known. After a change, call `publish`."""
        if not self._needs_master(param):
            self.masters.pop(param, None)  # the model may have been cast since
            return local(param).detach()
        if param not in self.masters:
            self.masters[param] = _blank_master(param)
            state = self.optimizer.state.get(param, {})
            state.update({k: v.float() for k, v in state.items() if getattr(v, "dtype", None) == param.dtype})
        # A master gives way to any weight that it does not round to, such as one that the user loaded.
        master, rounded = local(self.masters[param]), local(param)
        return master.copy_(torch.where(master.to(param.dtype) == rounded, master, rounded))

    def publish(self, params: list[Tensor]) -> None:
        for param in params:
            if param in self.masters:
                local(param).copy_(local(self.masters[param]))

    def step(self, grad_scale: float, closure: Callable[[], Any] | None = None) -> Any:
        if self.needs_closure:
            return self.optimizer.step(closure)
        if self._unscales:
            return self._step_scaled(grad_scale)
        moving = [param for param in self.params() if param.grad is not None]
        for param in moving:
            self.weight(param)
        with self._showing_masters():
            for param in filter(self.masters.__contains__, moving):
                self.masters[param].grad = gradient_of(param).float()
            if grad_scale != 1 and moving:
                gradients = [local(gradient_of(self.masters.get(param, param))) for param in moving]
                torch._foreach_mul_(gradients, 1 / grad_scale)
            self.optimizer.step()
        return self.publish(moving)

    def orthogonalized(self) -> set[Tensor]:
        return self.optimizer.hidden_matrices() if isinstance(self.optimizer, LocalMuon) else set()

    def coasting(self, params: list[Tensor], steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        """How far its momentum will carry each of `params` in so many steps, where it can tell."""
        if isinstance(self.optimizer, LocalMuon):
            yield from self.optimizer.coasting(set(params), steps)

    def forget(self) -> None:
        """Starts its state anew, since that may hold the inf or NaN that reached the weights."""
        if self._can_restart:
            self.optimizer.state.clear()
        for state in self.optimizer.state.values():
            for value in filter(torch.is_tensor, state.values()):
                local(value).nan_to_num_(0, 0, 0)

    def load_state_dict(
        self, state_dict: dict[str, Any], masters: dict[Tensor, Tensor], stateful: list[Tensor]
    ) -> None:
        """torch casts state to the dtype of what it takes for the parameter, which may have had another."""
        before, self.masters = self.masters, {}
        for param in filter(self._needs_master, [*masters, *stateful]):
            self.masters[param] = masters[param] if param in masters else _blank_master(param)
        try:
            with self._showing_masters():
                self.optimizer.load_state_dict(state_dict)
        except BaseException:
            self.masters = before
            raise

    def _needs_master(self, param: Tensor) -> bool:
        return param.dtype in (torch.bfloat16, torch.float16) and gets_masters(self.optimizer)

    def _step_scaled(self, grad_scale: float) -> None:
        """Most of ours unscale in fp32, where an fp16 gradient does not underflow."""
        vars(self.optimizer)["grad_scale"] = grad_scale
        try:
            self.optimizer.step()
        finally:
            vars(self.optimizer).pop("grad_scale", None)

    @contextlib.contextmanager
    def _showing_masters(self) -> Iterator[None]:
        self._swap(self.masters)
        try:
            yield
        finally:
            self._swap({master: param for param, master in self.masters.items()})
            for master in self.masters.values():
                master.grad = None

    def _swap(self, stand_ins: dict[Tensor, Tensor]) -> None:
        if not stand_ins:
            return
        for group in self.optimizer.param_groups:
            group["params"][:] = [stand_ins.get(param, param) for param in group["params"]]
        state = self.optimizer.state
        state.update({new: state.pop(old) for old, new in stand_ins.items() if old in state})


def compensates(optimizer: Optimizer) -> bool:
    """Whether it keeps by itself what rounding takes from 16-bit weights, as thinwire's do."""
    return isinstance(optimizer, BaseOptimizer)


def gets_masters(optimizer: Optimizer) -> bool:
    """LBFGS gets none, since its closure computes with the weights themselves."""
    return not (compensates(optimizer) or isinstance(optimizer, torch.optim.LBFGS))


def gradient_of(param: Any) -> Tensor:
    place_gradients([param])
    gradient: Tensor = param.grad
    return gradient


def _blank_master(param: Tensor) -> Tensor:
    """It gives way to the weights when it is first read."""
    return torch.zeros_like(param, dtype=torch.float32)


def _check(optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"LocalSGD wraps an optimizer, such as AdamW(params), not a {type(optimizer).__name__}"
        )
    if hasattr(optimizer, "inner") or unwrap_optimizer(optimizer) is not optimizer:
        raise ValueError(f"give LocalSGD the bare optimizer, not a {type(optimizer).__name__} around it")
    if not isinstance(getattr(optimizer, "group_argument", SoloGroup()), SoloGroup):
        raise ValueError(
            f"this {type(optimizer).__name__} would vote at every step, and inside LocalSGD it must not: "
            "build it with group=thinwire.SoloGroup()"
        )
