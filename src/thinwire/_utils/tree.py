"""Nested state as JSON plus named tensors, so that nothing needs pickle."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire._utils.deferred import Deferred


class Encoder:
    """Turns values into JSON, and collects their tensors under their paths. Tied tensors are kept once.

    Args:
        sharded_under: the beginnings of the paths where a DTensor is allowed. It is collected as it is.
    """

    def __init__(self, *, sharded_under: tuple[str, ...] = ()) -> None:
        self._sharded_under = sharded_under
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            return {"tensor": self._name(value, path)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": self._name(torch.from_numpy(value.copy()), path)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, dict):
            pairs = [[self.encode(k, path), self.encode(v, f"{path}/{k}")] for k, v in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return {kind.__name__: [self.encode(item, f"{path}/{i}") for i, item in enumerate(value)]}
        raise TypeError(
            f"{path} is a {type(value).__name__}, which only pickle could store. Use tensors, numbers, "
            "strings, lists and dicts, such as the result of its state_dict()"
        )

    def _name(self, tensor: Tensor, path: str) -> str:
        if tensor.layout != torch.strided:
            raise TypeError(f"{path} is sparse, and only dense tensors can be saved")
        if hasattr(tensor, "placements") and not path.startswith(self._sharded_under):
            raise TypeError(f"{path} is sharded, and must be a plain tensor: use its full_tensor()")
        view = identity(tensor)
        if view not in self._names:
            while path in self.tensors:  # the keys 1 and "1" have the same path
                path += "'"
            self._names[view] = path
            self.tensors[path] = tensor if isinstance(tensor, Deferred) else tensor.detach()
        return self._names[view]


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tied tensors, for as long as they live."""
    if isinstance(tensor, Deferred):
        return (id(tensor),)
    if (block := getattr(tensor, "_local_tensor", None)) is None:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    # Empty blocks all have the address 0, yet every worker must find the same ties.
    return block.untyped_storage()._cdata, block.storage_offset(), tensor.dtype, tensor.shape, block.stride()


def entries(node: Any) -> dict[Any, Any]:
    """An encoded dict, whose values stay encoded."""
    tensors: dict[str, Tensor] = {}  # no key is a tensor
    return {decode(key, tensors.__getitem__): value for key, value in node["dict"]}


def decode(node: Any, read_tensor: Callable[[str], Any]) -> Any:
    """The inverse of `Encoder.encode`."""
    if not isinstance(node, dict):
        return node
    [(kind, content)] = node.items()
    match kind:
        case "float":
            return float(content)
        case "tensor":
            return read_tensor(content)
        case "array":
            return read_tensor(content).numpy()
        case "bytes":
            return bytes.fromhex(content)
        case "dict" | "counter":
            pairs = {decode(key, read_tensor): decode(value, read_tensor) for key, value in content}
            return Counter(pairs) if kind == "counter" else pairs
        case "list" | "tuple" | "set":
            items = [decode(item, read_tensor) for item in content]
            return {"list": list, "tuple": tuple, "set": set}[kind](items)
    raise ValueError(f"unknown kind of value {kind!r}")
