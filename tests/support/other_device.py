"""A stand-in for an accelerator that has no fused kernels, as MPS. It computes on the CPU.

Like MPS it has no float64, streams or pinned memory, and refuses to mix with CPU tensors. Installing it
changes the process for good, so only a worker process may.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_CROSSING = (aten.copy_, aten._to_copy, aten._foreach_copy_, aten.index, aten.index_put_)
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device="other:0")
        tensor.values_on_host = values
        return tensor

    def data_ptr(self):
        return self.values_on_host.data_ptr()

    def untyped_storage(self):
        return self.values_on_host.untyped_storage()

    def tolist(self):
        return self.values_on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _on_host(operator, *args, **kwargs or {})


def _on_host(operator, *args, **kwargs):
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if operator.overloadpacket not in _CROSSING and any(t.is_cpu and t.dim() for t in given):
        raise RuntimeError(f"{operator} got tensors on two devices")
    if kwargs.get("pin_memory"):
        raise RuntimeError("this device has no pinned memory")
    leaves = (kwargs.get("device") or torch.device("other")).type == "cpu"
    kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
    args, kwargs = tree_map(lambda value: getattr(value, "values_on_host", value), (args, kwargs))
    inputs = {id(getattr(tensor, "values_on_host", tensor)): tensor for tensor in given}

    def put_back(result):
        if not isinstance(result, torch.Tensor) or leaves:
            return result
        return inputs[id(result)] if id(result) in inputs else OnDevice(result)

    return tree_map(put_back, operator(*args, **kwargs))


def install():
    """Returns the device."""
    _setup_privateuseone_for_python_backend("other")
    torch.other.get_rng_state = lambda device: torch.get_rng_state()
    torch.other.set_rng_state = lambda state, device: None
    torch.other.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    for name in _FACTORIES:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        torch.library.impl(
            f"aten::{name}", "PrivateUse1", lambda *a, _op=operator, **k: _on_host(_op, *a, **k)
        )
    torch.library.impl("aten::_copy_from", "PrivateUse1", _copy_from)
    return torch.device("other", 0)


def _copy_from(source, target, non_blocking=False):
    """For torch.tensor(), which goes around __torch_dispatch__."""
    return _on_host(aten.copy_.default, target, source)
