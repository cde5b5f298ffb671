"""Casts to 16 bits that spare position tables. In bf16, a rotary angle near 500 would be off by up to 1."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.utils import _apply_to_tensors
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves

_MASKED = -1e4  # an attention mask has this or less
_VERDICT = "_holds_angles"


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Parameters and buffers, but for position tables and the buffers of modules with no weights."""
    keeps_any = False
    for module in model.modules():
        buffers = [buffer for buffer in module.buffers(recurse=False) if buffer.is_floating_point()]
        kept = {buffer for buffer in buffers if _stays_exact(buffer, module, dtype)}
        module._apply(partial(_cast_unless_in, kept, dtype), recurse=False)
        keeps_any |= bool(kept)
    for module in model.modules() if keeps_any else ():
        # What a table is added to becomes fp32, and torch's layers refuse that.
        is_torchs = _has_weights(module) and module.forward.__module__.startswith("torch.nn")
        if is_torchs and _match_weights not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_match_weights, with_kwargs=True)


def _match_weights(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """It looks the dtype up each time, since the model may be cast again."""
    dtypes = (param.dtype for param in module.parameters(recurse=False) if param.is_floating_point())
    return cast_all_inputs(dtype, module, args, kwargs) if (dtype := next(dtypes, None)) else None


def cast_inputs(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    """A block's pre-hook. FSDP's cast rounds angles, and torch 2.11 leaves it out of a recomputed pass."""
    floats = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.is_floating_point()]
    kept = {tensor for tensor in floats[1:] if tensor.itemsize > dtype.itemsize and _is_table(tensor, dtype)}
    return _apply_to_tensors(partial(_cast_unless_in, kept, dtype), (args, kwargs))


def cast_all_inputs(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return _apply_to_tensors(partial(_cast_unless_in, set(), dtype), (args, kwargs))


def _cast_unless_in(kept: set[Tensor], dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor not in kept else tensor


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _stays_exact(buffer: Tensor, module: nn.Module, dtype: torch.dtype) -> bool:
    if isinstance(module, _NormBase) or buffer.itemsize <= dtype.itemsize or not _is_rounded(buffer, dtype):
        return False
    if _has_weights(module):
        return _holds_angles(buffer) or _holds_waves(buffer)
    return bool(buffer.min() > _MASKED)


def _is_table(tensor: Tensor, dtype: torch.dtype) -> bool:
    """The verdict stays on the tensor, since every block is given it, and a GPU would stall for each."""
    if tensor.requires_grad:
        return False
    if _VERDICT not in vars(tensor):
        vars(tensor)[_VERDICT] = _holds_angles(tensor) and _is_rounded(tensor, dtype)
    return bool(vars(tensor)[_VERDICT])


def _is_rounded(tensor: Tensor, dtype: torch.dtype) -> bool:
    return not tensor.to(dtype).to(tensor.dtype).equal(tensor)


def _holds_angles(tensor: Tensor) -> bool:
    """Frequencies, positions or their products: none is negative, and only a vector of them stays below 1."""
    return bool((tensor >= 0).all() and (tensor.squeeze().ndim == 1 or (tensor > 1).any()))


def _holds_waves(tensor: Tensor) -> bool:
    """Sines and cosines, which at the first position are 0 and 1."""
    first = torch.atleast_1d(tensor.squeeze())[0]
    return bool(tensor.abs().max() <= 1 and first.round().equal(first))
