"""What Lion and FusedLion share: settings, state, and loading state without losing its dtype."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import Optimizer, ParamsT

from thinwire.comm.shards import is_sharded, local
from thinwire.errors import warn
from thinwire.kernels import Coefficients, Kernels, Slot
from thinwire.kernels.codes import first_draw
from thinwire.optim.counting import CountingOptimizer
from thinwire.optim.voting import momentum

_16_BIT = (torch.bfloat16, torch.float16)
_SUPPORTED = (torch.float32, *_16_BIT, torch.float64)


@dataclass(frozen=True)
class Stats:
    """This worker's totals since the optimizer was built."""

    bytes_sent: int = 0
    seconds_waited: float = 0.0
    members: int = 1
    skipped_steps: int = 0


class LionBase(CountingOptimizer):
    """Keeps momentum as `momentum` says, and for 16-bit weights their rounding error in `residual`."""

    _KEPT_ON_LOAD = ("momentum_bits",)

    def __init__(self, params: ParamsT, defaults: dict[str, Any], kernel: str | None) -> None:
        self._kernel_choice = kernel
        self._kernels = Kernels(kernel)
        super().__init__(params, defaults)

    @property
    def stats(self) -> Stats:
        """Bytes sent, seconds waited, members and skipped steps."""
        return Stats()

    @property
    def kernel(self) -> str:
        """The kernels that the parameters run on, such as "avx2" or "reference"."""
        return self._kernels.name_for(list(map(local, self._params())))

    def state_dict(self) -> dict[str, Any]:
        """As torch's. The 8-bit momentum of a sharded parameter comes as fp32, which can be split anew."""

        def widen(_: Optimizer, saved: dict[str, Any]) -> None:
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            for key, param in zip(keys, self._params(), strict=True):
                if key in saved["state"]:
                    saved["state"][key] = momentum.for_saving(saved["state"][key], param)

        with self.register_state_dict_post_hook(widen, prepend=True):
            return super().state_dict()

    def _check_settings(self, group: dict[str, Any]) -> None:
        _check_settings(group)

    def _check_parameter(self, param: Tensor) -> None:
        _check_parameter(param)

    def _adopt(self, saved: dict[str, Any], param: Tensor, group: dict[str, Any], key: Any) -> dict[str, Any]:
        return _adopt(saved, param, group["momentum_bits"], key)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kernel_choice": self._kernel_choice}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._kernels = Kernels(self._kernel_choice)

    def _entries(self, grad_scale: float = 1.0) -> dict[Tensor, tuple[Coefficients, bool, int]]:
        """Each parameter once, with its group's coefficients, `compensate` and `momentum_bits`."""
        entries = {}
        for group in self.param_groups:
            entry = (self._coefficients(group, grad_scale), group["compensate"], group["momentum_bits"])
            entries.update(dict.fromkeys(group["params"], entry))
        return entries

    def _coefficients(self, group: dict[str, Any], grad_scale: float) -> Coefficients:
        settings = (group["lr"], group["betas"], group["weight_decay"], group.get("max_grad_norm"))
        return Coefficients.from_settings(*settings, grad_scale)

    def _slot(self, param: Tensor, coefficients: Coefficients, compensate: bool, momentum_bits: int) -> Slot:
        """This runs for each parameter at each step, and a GPU takes only microseconds over one."""
        grad, state = param.grad, self.state[param]
        if grad is not None and grad.layout is not torch.strided:
            raise NotImplementedError(
                "Lion does not take sparse gradients: build the layer with sparse=False"
            )
        if "exp_avg" not in state and momentum.CODES not in state:
            _check_parameter(param)
        exp_avg, scales = momentum.tensors(state, param, momentum_bits)
        residual = None
        if compensate and param.dtype in _16_BIT and (residual := state.get("residual")) is None:
            residual = state["residual"] = torch.zeros_like(param, dtype=torch.int16)
        if type(param) is not Parameter:
            param = local(param)
            grad, residual = (None if tensor is None else local(tensor) for tensor in (grad, residual))
        draw = 0 if scales is None else first_draw(self.steps)
        return Slot(param, grad, exp_avg, residual, coefficients, 0, scales, draw)

    def _place_gradients(self) -> None:
        """Under tensor parallelism a gradient may be a partial sum, which its parameter is not."""
        param: Any
        for param in filter(is_sharded, self._params()):
            if param.grad is not None and param.grad.placements != param.placements:
                param.grad = param.grad.redistribute(placements=param.placements)

    def _slots_with_gradients(self, grad_scale: float = 1.0) -> list[Slot]:
        entries = self._entries(grad_scale).items()
        return [self._slot(param, *entry) for param, entry in entries if param.grad is not None]


def unwrap_optimizer(optimizer: Optimizer | None) -> Optimizer | None:
    """Looks through a wrapper such as Accelerate's."""
    inner = getattr(optimizer, "optimizer", None)
    return optimizer if inner is None else unwrap_optimizer(inner)


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def check_factor(name: str, value: float) -> None:
    if not 0 <= value <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite in fp32 and at least 0, not {value}")


def _check_settings(group: dict[str, Any]) -> None:
    for name in ("lr", "weight_decay"):
        check_factor(name, group[name])
    momentum.check_bits(group["momentum_bits"])
    betas, bound = group["betas"], group.get("max_grad_norm")
    if len(betas) != 2 or not all(0 <= beta <= 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 to 1, not {betas}")
    if bound is not None and not 0 < bound < math.inf:
        raise ValueError(f"max_grad_norm must be positive, or None for plain signs, not {bound}")
    if bound is not None and betas[0] == 0:
        raise ValueError(
            "max_grad_norm needs betas[0] above 0: its noise is (1 + 1 / betas[0]) times as wide"
        )


def _check_parameter(param: Tensor) -> None:
    if param.dtype not in _SUPPORTED:
        raise ValueError(f"Lion takes fp32, bf16, fp16 and fp64 parameters, not {param.dtype}")


def _adopt(saved: dict[str, Any], param: Tensor, momentum_bits: int, key: Any) -> dict[str, Any]:
    """A copy of one parameter's saved state, on its device and with its strides."""
    if not momentum.is_in(saved) or "exp_avg_sq" in saved:
        raise ValueError(f"this is not Lion's state: parameter {key} has {sorted(saved)}")
    state: dict[str, Any] = momentum.adopt(saved, param, momentum_bits, key)
    for name, value in saved.items():
        if name in momentum.NAMES:
            continue
        if name == "residual":
            momentum.check_fits(name, value, param, key)
            if value.dtype != torch.int16:
                warn(f"dropped residuals that something cast to {value.dtype}: the weights keep only 16 bits")
                continue
            saved_part, value = local(value.detach()), torch.empty_like(param, dtype=torch.int16)
            local(value).copy_(saved_part)
        elif name == "step":
            value = int(value)
        elif isinstance(value, Tensor):
            value = value.to(param.device, copy=True)
        state[name] = value
    return state
