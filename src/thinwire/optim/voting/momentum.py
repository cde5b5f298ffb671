"""Lion's momentum in a parameter's state: fp32 in `exp_avg`, or 8-bit in `CODES` and `SCALES`.

Codes and scales are plain tensors that cover this worker's part of the parameter. They have names of
their own, so that nothing that looks for `exp_avg` can take codes for values.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from thinwire._utils.shards import is_sharded, local
from thinwire.kernels import momentum_dtype, words_for
from thinwire.kernels.codes import dequantize, quantize

CODES, SCALES = "exp_avg_codes", "exp_avg_scales"
NAMES = ("exp_avg", CODES, SCALES)


def check_bits(bits: Any) -> None:
    if bits not in (8, 32):
        raise ValueError(f"momentum_bits must be 8 or 32, not {bits!r}")


def is_in(state: dict[str, Any]) -> bool:
    return "exp_avg" in state or (CODES in state and SCALES in state)


def names(bits: int) -> tuple[str, str | None]:
    """The keys of a Slot's `exp_avg` and `scales`."""
    return (CODES, SCALES) if bits == 8 else ("exp_avg", None)


def tensors(state: dict[str, Any], param: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    """A Slot's `exp_avg` and `scales`. They are made at first use, and converted if `bits` has changed."""
    if (CODES if bits == 8 else "exp_avg") not in state:
        check_bits(bits)
        fresh = _converted(state, param, bits) if is_in(state) else _zeros(param, bits)
        for name in NAMES:
            state.pop(name, None)
        state.update(fresh)
    return (state[CODES], state[SCALES]) if bits == 8 else (local(state["exp_avg"]), None)


def adopt(saved: dict[str, Any], param: Tensor, bits: int, key: Any) -> dict[str, Tensor]:
    """A copy of the saved momentum, of either width, in `bits` bits and on the parameter's device."""
    if "exp_avg" in saved:
        check_fits("exp_avg", saved["exp_avg"], param, key)
        return _converted(saved, param, bits)
    codes, scales = saved[CODES], saved[SCALES]
    check_fits(CODES, codes, param, key)
    if (codes.dtype, scales.dtype, scales.shape) != (torch.int8, torch.float32, (words_for(codes.numel()),)):
        raise ValueError(
            f"the saved 8-bit momentum of parameter {key} was cast or cut: it needs int8 codes and "
            f"{words_for(codes.numel())} fp32 scales, and has {codes.dtype} codes and {scales.dtype} "
            f"scales of shape {tuple(scales.shape)}"
        )
    return _converted(saved, param, bits)


def for_saving(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """Blocks cannot be split anew, so a sharded parameter's 8-bit momentum is saved as fp32.

    Nothing is lost: on the same shards, `adopt` finds the same codes and scales again.
    """
    if CODES not in state or not is_sharded(param):
        return state
    rest = {name: value for name, value in state.items() if name not in NAMES}
    return {**_converted(state, param, 32), **rest}


def misfit(state: dict[str, Any], param: Tensor) -> Literal["resized", "moved"] | None:
    """What has happened to the parameter since its momentum was made. A cast counts as a move."""
    if (values := state.get("exp_avg", state.get(CODES))) is None:
        return None
    if values.shape != (local(param) if CODES in state else param).shape:
        return "resized"
    dtype = torch.int8 if CODES in state else momentum_dtype(param.dtype)
    return "moved" if (values.device, values.dtype) != (param.device, dtype) else None


def check_fits(name: str, saved: Tensor, param: Tensor, key: Any) -> None:
    if saved.shape != param.shape:
        raise ValueError(
            f"the saved {name} of parameter {key} has shape {tuple(saved.shape)}, "
            f"but the parameter has shape {tuple(param.shape)}"
        )
    if local(saved).shape != local(param).shape:
        raise ValueError(
            f"the saved {name} of parameter {key} is not sharded as the parameter is: "
            "thinwire.load() splits a checkpoint anew"
        )


def _zeros(param: Tensor, bits: int) -> dict[str, Tensor]:
    if bits == 32:
        return {"exp_avg": torch.zeros_like(param, dtype=momentum_dtype(param.dtype))}
    part = local(param)
    return {
        CODES: torch.zeros(part.shape, dtype=torch.int8, device=part.device),
        SCALES: torch.zeros(words_for(part.numel()), dtype=torch.float32, device=part.device),
    }


def _converted(source: dict[str, Any], param: Tensor, bits: int) -> dict[str, Tensor]:
    state = _zeros(param, bits)
    if "exp_avg" in source:
        values = local(source["exp_avg"].detach())
    elif bits == 32:
        values = dequantize(source[CODES], source[SCALES])
    else:
        return {name: tensor.copy_(source[name]) for name, tensor in state.items()}
    if bits == 32:
        local(state["exp_avg"]).copy_(values)
    else:
        quantize(values, state[CODES], state[SCALES])
    return state
