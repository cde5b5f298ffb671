"""Finds the tensors that a backward pass reaches, and tells an object when it does."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def leaves_of(roots: Iterable[Tensor]) -> set[Tensor]:
    """The tensors to which a backward pass from `roots` would give gradients."""
    seen: set[Any] = {None}
    waiting: list[Any] = [root.grad_fn for root in roots]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}


def on_each_gradient(params: Iterable[Tensor], method: Callable[[], None]) -> None:
    """Calls `method` when one of them gets a gradient, for as long as its object lives.

    The hooks then stay and do nothing. A finalizer that removed them could run while torch loops over them.
    """
    reference = weakref.WeakMethod(method)

    def hook(_: Tensor) -> None:
        if alive := reference():
            alive()

    for param in params:
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(hook)
