"""Lion on one worker, in one pass over memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import local
from thinwire.errors import warn
from thinwire.kernels import Kernels
from thinwire.optim.base import BaseOptimizer, Stats, evaluate, place_gradients
from thinwire.optim.voting.lion import LionDirection
from thinwire.optim.voting.slots import Slots

_LION = LionDirection()


class FusedLion(BaseOptimizer):
    """Plain Lion with the arguments of DeepSpeed's FusedLion. It never communicates.

    Use it alone, or under DDP or `shard`. With gradient g and momentum m:

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    One pass leaves no room to look for inf and NaN first, so they reach the weights, as with torch's
    optimizers. A GradScaler or `Lion` skips such steps.

    Args:
        params: parameters or parameter groups, in any mix of fp32, bf16 and fp16.
        lr: how far each weight moves in a step. Start at a quarter of the rate that suits AdamW.
        betas: the weight of momentum in the direction, and in the next momentum.
        weight_decay: decoupled weight decay. Start at four times AdamW's.
        set_grad_none: what `zero_grad()` does when it is not told.
        compensate: keep what rounding takes from a 16-bit weight, at 2 bytes a parameter. Without
            it, a step of 1e-4 never moves a bf16 weight above 0.03.
        momentum_bits: 32, or 8 for momentum in 1.06 bytes a parameter. Each group may have its own.
        kernel: the CPU kernels, from those that `thinwire info` lists. None takes the fastest.

    Examples:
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
        self.set_grad_none, self._kernels = set_grad_none, Kernels(kernel)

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
        signature = self._fit_state()
        if not signature.is_plain:
            place_gradients(parameters_of(self))
        coefficients = [_LION.coefficients(group, 1.0) for group in self.param_groups]
        moving, states = Slots(self, _LION, coefficients, signature=signature).moving()
        self._kernels.local_step(moving)
        for state in states:
            state["step"] = state.get("step", 0) + 1
        self.steps += 1
        self._end_step(skipped=False)
        return loss
