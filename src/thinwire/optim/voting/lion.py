"""Distributed Lion."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thinwire._utils.deferred import deferred, resolved
from thinwire.comm import GroupLike
from thinwire.errors import warn
from thinwire.kernels import Coefficients, Kernels
from thinwire.kernels.codes import read_momentum, write_momentum
from thinwire.kernels.columns import Checked
from thinwire.optim.voting import momentum
from thinwire.optim.voting.direction import Settings, State
from thinwire.optim.voting.optimizer import VotingOptimizer
from thinwire.optim.voting.slots import FusedDirection, Slots


class LionDirection(FusedDirection):
    """The first three methods define it. The rest lets the kernels reach the same bits in fewer passes."""

    def init(self, param: Tensor, settings: Settings) -> State:
        return {"exp_avg": torch.zeros_like(param)}

    def propose(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> Tensor:
        beta1: float = settings["betas"][0]
        return beta1 * state["exp_avg"] + (1 - beta1) * grad

    def commit(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        beta2: float = settings["betas"][1]
        state["exp_avg"].mul_(beta2).add_((1 - beta2) * grad)

    compared = ("betas", "max_grad_norm")
    kept_on_load = ("momentum_bits",)
    state_kind = "Lion"

    def check(self, settings: Settings) -> None:
        super().check(settings)
        momentum.check_bits(settings["momentum_bits"])
        betas, bound = settings["betas"], settings.get("max_grad_norm")
        if len(betas) != 2 or not all(0 <= beta <= 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to 1, not {betas}")
        if bound is not None and not 0 < bound < math.inf:
            raise ValueError(f"max_grad_norm must be positive, or None for plain signs, not {bound}")
        if bound is not None and betas[0] == 0:
            raise ValueError(
                "max_grad_norm needs betas[0] above 0: its noise is (1 + 1 / betas[0]) times as wide"
            )

    def coefficients(self, settings: Settings, grad_scale: float) -> Coefficients:
        lr, betas, weight_decay = settings["lr"], settings["betas"], settings["weight_decay"]
        return Coefficients.from_settings(lr, betas, weight_decay, settings.get("max_grad_norm"), grad_scale)

    def momentum_of(
        self, param: Tensor, state: dict[str, Any], settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        return momentum.tensors(state, param, settings["momentum_bits"])

    def momentum_names(self, settings: Settings) -> tuple[str, str | None]:
        return momentum.names(settings["momentum_bits"])

    def prepare_alone(self, kernels: Kernels, slots: Slots) -> tuple[bool | Tensor, Callable[[], None]]:
        moving = Checked(slots.moving()[0])  # once for both passes
        if slots.step == 0 and any(slot.coefficients.radius for slot in moving):
            warn(
                "max_grad_norm has no effect on a worker alone: it selects stochastic votes, and never clips"
            )
        is_finite = kernels.finite_flag(moving)
        return is_finite, lambda: kernels.local_step(moving, only_if=is_finite)

    def ballot_inputs(self, settings: Settings, grad_scale: float) -> Any:
        coefficients = self.coefficients(settings, grad_scale)
        return coefficients.beta1, coefficients.gain1, coefficients.radius

    def load_own(self, saved: dict[str, Any], param: Tensor, settings: Settings, key: Any) -> dict[str, Any]:
        if not momentum.is_in(saved) or "exp_avg_sq" in saved:
            raise ValueError(f"this is not Lion's state: parameter {key} has {sorted(saved)}")
        state: dict[str, Any] = momentum.adopt(saved, param, settings["momentum_bits"], key)
        for name, value in saved.items():
            if name == "step":
                state[name] = int(value)
            elif name not in momentum.NAMES:
                state[name] = value.to(param.device, copy=True) if torch.is_tensor(value) else value
        return state

    for_saving = staticmethod(momentum.for_saving)
    misfit = staticmethod(momentum.misfit)

    def for_joiner(self, slots: Slots, param: Tensor) -> Tensor:
        """Signs need little precision, and the joiner's own gradients replace it at the rate of beta2."""
        slot = slots.of(param)

        def narrow() -> Tensor:
            return read_momentum(slot).to("cpu", torch.bfloat16)

        values = narrow()
        return deferred(values, narrow) if values.any() else values.new_zeros(())  # as before the first step

    def from_donor(self, slots: Slots, param: Tensor, sent: Tensor) -> None:
        slot = slots.of(param)
        write_momentum(slot, resolved(sent) if sent.ndim else sent.expand_as(slot.exp_avg))


class Lion(VotingOptimizer):
    """Distributed Lion: each worker keeps its own gradient and momentum, and the workers vote on the signs.

    Give it the parameters of the model without DDP. With local gradient g and momentum m:

        c = beta1 * m + (1 - beta1) * g
        D = sign(sum of sign(c) over the workers)       # or their mean, with aggregate="average"
        p = p * (1 - lr * weight_decay) - lr * D
        m = beta2 * m + (1 - beta2) * g

    All workers hold bit-identical weights after every step. An inf or NaN on any of them skips the
    step on all. A worker that is alone runs plain Lion. `load_state_dict` also takes the state of DeepSpeed's
    FusedLion and of lion-pytorch. Options that are not listed here are those of `VotingOptimizer`.

    Args:
        params: parameters or parameter groups, in any mix of fp32, bf16 and fp16.
        lr: how far each weight moves in a step. Start at a quarter of the rate that suits AdamW.
        betas: the weight of the momentum in the direction, and in the next momentum. (0.9, 0.95) learns
            faster in short runs.
        weight_decay: decoupled weight decay. Start at four times AdamW's.
        max_grad_norm: does not clip. It selects stochastic signs: with r = (1 + 1 / beta1) times this
            value, a worker votes +1 with probability (c + r) / 2r. torch's random state is not used.
        momentum_bits: 32, or 8 to keep the momentum in 1.06 bytes per parameter. It can differ between
            parameter groups and between workers, and checkpoints load into either. Values that are 16,000
            times smaller than the largest of their 64 neighbours are then right only on average.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
        >>> optimizer.steps, optimizer.stats.members
        (1, 1)

    Paper: Liu et al., Communication Efficient Distributed Training with Distributed Lion, arXiv 2404.00438.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        *,
        aggregate: Literal["vote", "average"] = "vote",
        ties: Literal["alternate", "zero"] = "alternate",
        rounds: Literal[1, 2] = 2,
        group: GroupLike = None,
        compensate: bool = True,
        momentum_bits: int = 32,
        check_every: int = 100,
        max_skips: int = 32,
        kernel: str | None = None,
    ) -> None:
        super().__init__(
            params,
            LionDirection(),
            lr,
            weight_decay,
            aggregate=aggregate,
            ties=ties,
            rounds=rounds,
            group=group,
            compensate=compensate,
            check_every=check_every,
            max_skips=max_skips,
            kernel=kernel,
            betas=betas,
            max_grad_norm=max_grad_norm,
            momentum_bits=momentum_bits,
        )
