"""Tensors whose values are made when they are used, so that a whole state can move a tensor at a time.

A state dict of them has every name, shape and dtype, and takes no memory. Whoever copies it somewhere holds
one tensor's values at once. They never stay in a model or an optimizer, and no public call returns one.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.memory import copy_like
from thinwire._utils.shards import is_sharded, local

LEAST_BYTES = 2**16  # a smaller tensor is made at once

_PROPERTIES = ("shape", "dtype", "device", "layout", "ndim", "nbytes", "itemsize", "is_meta", "is_cpu")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
}
_is_deferring = contextvars.ContextVar("is_deferring", default=False)


class Deferred(Tensor):
    """Any operation on it calls `make`, and works on the new tensor which that gives. So it is read-only."""

    make: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if args and isinstance(args[0], cls) and (is_write or name == "data_ptr"):
            raise TypeError(f"{name}() needs a tensor with memory of its own: clone() this one first")
        return func(*resolved(tuple(args)), **resolved(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*resolved(tuple(args)), **resolved(kwargs or {}))


def deferred(
    like: Tensor,
    make: Callable[[], Tensor],
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Stands for `make()`, a new tensor with the shape and shards of `like`, and by default its type."""
    dtype, device = dtype or like.dtype, torch.device(device or local(like).device)
    if local(like).numel() * dtype.itemsize < LEAST_BYTES:
        return make()
    result: Any = Tensor._make_wrapper_subclass(Deferred, like.shape, dtype=dtype, device=device)
    result.make = make
    if is_sharded(like):
        sharded: Any = like
        result.placements, result.device_mesh = sharded.placements, sharded.device_mesh
        result._local_tensor = deferred(local(like), lambda: local(make()), dtype, device)
    return result  # type: ignore[no-any-return]


def resolved(value: Any) -> Any:
    """With real tensors, also inside lists, tuples and dicts."""
    if isinstance(value, Deferred):
        return value.make()
    if type(value) is dict:
        return {key: resolved(item) for key, item in value.items()}
    return type(value)(map(resolved, value)) if type(value) in (list, tuple) else value


def loadable_by(optimizer: Any, state_dict: dict[str, Any]) -> Any:
    """torch's optimizers and ours convert or copy each tensor that they load. Others might keep it.

    A user's hook might change it in place.
    """
    is_known = type(optimizer).load_state_dict.__module__.startswith(("torch.optim.optimizer", "thinwire."))
    has_hooks = bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))
    return state_dict if is_known and not has_hooks else resolved(state_dict)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """For state dicts that are only read, and only while what they were made of stays as it is."""
    token = _is_deferring.set(True)
    try:
        yield
    finally:
        _is_deferring.reset(token)


def is_deferring() -> bool:
    return _is_deferring.get()


def copy_for_state_dict(
    param: Tensor, values: Callable[[], Tensor], device: torch.device | None = None
) -> Tensor:
    """`copy_like`, in the parameter's dtype. It is put off inside `deferring`."""

    def make() -> Tensor:
        return copy_like(param, values(), param.dtype, device)

    return deferred(param, make, device=device) if is_deferring() else make()
