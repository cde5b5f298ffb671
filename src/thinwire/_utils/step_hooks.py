"""Tells objects of every optimizer's step, torch's own included, for as long as they live."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_methods: list["weakref.WeakMethod[Callable[[Optimizer], None]]"] = []
_lock = threading.Lock()  # workers may be threads of one process


def call_before_steps(method: Callable[[Optimizer], None]) -> None:
    """Holds a bound `method` weakly. Methods are called in the order in which they came."""
    global _methods
    with _lock:
        _register()
        _methods = [*(known for known in _methods if known() is not None), weakref.WeakMethod(method)]


@functools.cache
def _register() -> None:
    """Once and for good. A finalizer that removed a hook could run while torch loops over them."""

    @torch._disable_dynamo
    def before_step(optimizer: Optimizer, *_: Any) -> None:
        for known in _methods:
            if (method := known()) is not None:
                method(optimizer)

    register_optimizer_step_pre_hook(before_step)
