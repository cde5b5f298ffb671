"""One parameter's state under LAMB and AdamFP16. Its tensors are sharded as the parameter is."""

from typing import Any

import torch
from torch import Tensor

from thinwire._utils.shards import is_sharded, local
from thinwire.kernels import momentum_dtype

_MOMENTS = ("exp_avg", "exp_avg_sq")
_16_BIT = (torch.bfloat16, torch.float16)


def check_dtype(param: Tensor) -> None:
    if param.dtype not in (torch.float32, *_16_BIT, torch.float64):
        raise ValueError(f"this optimizer takes fp32, bf16, fp16 and fp64 parameters, not {param.dtype}")


def state_names(param: Tensor) -> tuple[str, ...]:
    return (*_MOMENTS, "fp32_copy") if param.dtype in _16_BIT else _MOMENTS


def fill_state(state: dict[str, Any], param: Tensor) -> bool:
    """Creates the tensors that are missing, and returns whether there were any."""
    state.setdefault("step", 0)
    missing = [name for name in state_names(param) if name not in state]
    for name in missing:
        # Zero does for fp32_copy too: a copy gives way to any weight that it does not round to.
        state[name] = torch.zeros_like(param, dtype=momentum_dtype(param.dtype))
    return bool(missing)


def adopt_state(saved: dict[str, Any], param: Tensor, key: Any) -> dict[str, Any]:
    """A copy of saved state, with the parameter's device, strides and placements."""
    required = {"step", *_MOMENTS}
    if not required <= set(saved) <= {*required, "fp32_copy"}:
        raise ValueError(f"this is not the state of LAMB or Adam: parameter {key} has {sorted(saved)}")
    state: dict[str, Any] = {"step": int(saved["step"])}
    for name in filter(saved.__contains__, state_names(param)):
        if (theirs := _describe(saved[name])) != (ours := _describe(param)):
            raise ValueError(
                f"the saved {name} of parameter {key} has {theirs}, but the parameter has {ours}"
            )
        state[name] = torch.empty_like(param, dtype=momentum_dtype(param.dtype))
        local(state[name]).copy_(local(saved[name]).detach())
    return state


def _describe(tensor: Any) -> str:
    shape = f"shape {tuple(tensor.shape)}"
    # A replicated DTensor, such as a scalar under `shard`, holds just what a plain tensor does.
    if not is_sharded(tensor) or all(placement.is_replicate() for placement in tensor.placements):
        return shape
    return f"{shape}, placed as {tensor.placements} with a shard of {tuple(local(tensor).shape)}"
