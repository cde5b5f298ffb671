"""Lion on one worker, in one pass over memory."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, is_not, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import local
from thinwire.errors import warn
from thinwire.kernels import Kernels, Repeat
from thinwire.kernels.codes import first_draw
from thinwire.optim.base import BaseOptimizer, Stats, evaluate, place_gradients
from thinwire.optim.voting import momentum
from thinwire.optim.voting.lion import LionDirection
from thinwire.optim.voting.slots import RESIDUAL, Slots

_LION = LionDirection()
_KEPT = 8  # gradients that are freed after each step come back to a few sets of addresses
_FACTS = (Tensor.data_ptr, attrgetter("nbytes"), attrgetter("dtype"), Tensor.is_contiguous)
_STATE = [methodcaller("get", name) for name in (*momentum.NAMES, RESIDUAL)]
_exists = partial(is_not, None)


class Moving(NamedTuple):
    """A group's parameters that have gradients."""

    group: dict[str, Any]
    params: list[Tensor]
    states: list[dict[str, Any]]


class FusedLion(BaseOptimizer):
    """Plain Lion with the arguments of DeepSpeed's FusedLion. It never communicates.

    Use it alone, or under DDP or `shard`. With gradient g and momentum m::

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    One pass leaves no room to look for inf and NaN first, so they reach the weights, as with torch's
    optimizers. A GradScaler or `Lion` skips such steps.

    Args:
        params: parameters or parameter groups, in any mix of fp32, bf16 and fp16.
        lr: how far each weight moves in a step. Start 3 to 10 times below AdamW's.
        betas: the weight of momentum in the direction, and in the next momentum.
        weight_decay: decoupled, so raise it as much as you lowered `lr`.
        set_grad_none: what `zero_grad()` does when it is not told.
        compensate: keep what rounding takes from a 16-bit weight, at 2 bytes a parameter. Without
            it, a step of 1e-4 never moves a bf16 weight above 0.03.
        momentum_bits: 32, or 8 for momentum in 1.06 bytes a parameter. Each group may have its own.
        kernel: the CPU kernels, from those that `thinwire info` lists. None takes the fastest.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = FusedLion(model.parameters(), lr=1e-4)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
        >>> optimizer.steps
        1

    Paper: Chen et al., Symbolic Discovery of Optimization Algorithms, arXiv 2302.06675.
    """

    state_kind, stats = _LION.state_kind, Stats()
    _format = _LION
    _COPIED = ("set_grad_none", "_kernels")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        *,
        compensate: bool = True,
        momentum_bits: int = 32,
        kernel: str | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "compensate": compensate}
        super().__init__(params, {**defaults, "momentum_bits": momentum_bits})
        self.set_grad_none, self._kernels, self._launches = set_grad_none, Kernels(kernel), LaunchCache()

    @property
    def kernel(self) -> str:
        """The kernels that the parameters run on, such as "avx2" or "reference"."""
        return self._kernels.name_for(list(map(local, parameters_of(self))))

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    @torch._disable_dynamo
    @torch.no_grad()
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: object = None,
    ) -> Any:
        """Takes one step. The arguments after `closure` only keep DeepSpeed's signature."""
        if any(argument is not None for argument in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "step() does not take grads, output_params, scale or grad_norms: it reads .grad"
            )
        if grad_scaler is not None:
            warn("grad_scaler= has no effect here: call scaler.step(optimizer) instead")
        loss = evaluate(closure)
        self._begin_step()
        moving = self._moving()
        repeat = self._launches.find(moving)
        if repeat and repeat(
            [_LION.coefficients(part.group, 1.0) for part in moving], first_draw(self.steps)
        ):
            torch.autograd.graph.increment_version([param for part in moving for param in part.params])
            states = [state for part in moving for state in part.states]
        else:
            states = self._step_slot_by_slot(moving)
        for state in states:
            state["step"] = state.get("step", 0) + 1
        self.steps += 1
        self._end_step(skipped=False)
        return loss

    def _moving(self) -> list[Moving]:
        return [
            Moving(group, params, list(map(self.state.__getitem__, params)))
            for group in self.param_groups
            if (params := [param for param in group["params"] if param.grad is not None])
        ]

    def _step_slot_by_slot(self, moving: list[Moving]) -> list[dict[str, Any]]:
        self._fit_state()
        place_gradients(parameters_of(self))
        slots = Slots(self, _LION, [_LION.coefficients(group, 1.0) for group in self.param_groups])
        by_param = slots.with_gradients()
        repeat = self._kernels.repeatable_local_step(list(by_param.values()))
        # Not for a parameter that is listed twice, or a DTensor, whose own address says nothing.
        listed = [id(param) for part in moving for param in part.params]
        if repeat is not None and listed == [id(slot.param) for slot in by_param.values()]:
            self._launches.add(self._moving(), repeat)  # anew, since the state may have been replaced
        return [self.state[param] for param in by_param]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._launches = LaunchCache()


class LaunchCache:
    """Repeats a GPU's launches for as long as no tensor has moved.

    Describing 150 tensors one by one takes Python longer than a GPU takes to update them. Looking whether
    they are the same as before needs only loops that run in C.
    """

    def __init__(self) -> None:
        self._known: list[tuple[list[Any], Repeat]] = []

    def find(self, moving: list[Moving]) -> Repeat | None:
        try:
            facts = self._known and _facts_of(moving)
        except RuntimeError:  # a sparse gradient has no address
            return None
        return next((repeat for theirs, repeat in self._known if theirs == facts), None)

    def add(self, moving: list[Moving], repeat: Repeat) -> None:
        self._known = [(_facts_of(moving), repeat), *self._known[: _KEPT - 1]]


def _facts_of(moving: list[Moving]) -> list[Any]:
    """All that the launches depend on, but for the coefficients."""
    facts: list[Any] = []
    for group, params, states in moving:
        facts += (group["compensate"], group["momentum_bits"])
        for tensors in (params, list(map(attrgetter("grad"), params))):
            facts += [list(map(fact, tensors)) for fact in _FACTS]
        for state_of in _STATE:
            tensors = list(filter(_exists, map(state_of, states)))
            facts += [list(map(fact, tensors)) for fact in _FACTS[:2]]
    return facts
