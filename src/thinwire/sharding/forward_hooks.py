"""Hooks on what goes into a unit and what comes out. They run before FSDP2's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_flatten, tree_unflatten


def with_input_grad(inputs: Any) -> Any:
    """The same inputs, of which the first floating-point one needs a gradient. None if nothing changes."""
    leaves, structure = tree_flatten(inputs)
    floats = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.is_floating_point()]
    if not floats or any(leaves[i].requires_grad for i in floats):
        return None
    leaves[floats[0]] = leaves[floats[0]].detach().requires_grad_()
    return tree_unflatten(leaves, structure)


def without_views(_: nn.Module, args: Any, output: Any) -> Any:
    """FSDP learns of a backward pass from a hook on the output, which a view loses if it is changed in place.

    A Linear returns a view for inputs of three dimensions, and `ReLU(inplace=True)` may well come next.
    """
    if not torch.is_grad_enabled():
        return None
    leaves, structure = tree_flatten(output)
    if not any(map(_is_tracked_view, leaves)):
        return None
    return tree_unflatten([_Alias.apply(t) if _is_tracked_view(t) else t for t in leaves], structure)


def _is_tracked_view(leaf: Any) -> bool:
    return torch.is_tensor(leaf) and leaf.requires_grad and leaf._base is not None


class _Alias(torch.autograd.Function):
    """It shares memory and the version counter, so nothing is copied and autograd's checks still hold."""

    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def keep_statistics_exact(model: nn.Module) -> None:
    """BatchNorm wants its weights in the dtype of its running statistics, which are not gathered or cast."""
    for module in model.modules():
        if isinstance(module, _NormBase) and module.affine and module.track_running_stats:
            _cast_weights_while_running(module)


def _cast_weights_while_running(norm: Any) -> None:
    gathered: dict[str, Tensor] = {}

    def cast(*_: Any) -> None:
        gathered.update({name: param for name, param in norm._parameters.items() if param is not None})
        norm._parameters.update({name: param.to(norm.running_mean.dtype) for name, param in gathered.items()})

    def restore(*_: Any) -> None:
        norm._parameters.update(gathered)
        gathered.clear()

    # A norm may be a unit itself, and these must then lie inside FSDP's hooks.
    norm.register_forward_pre_hook(cast)
    norm.register_forward_hook(restore, prepend=True, always_call=True)
