"""fp16 loss scaling that the training loop does not see."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import local
from thinwire.auto.apply.gradients import leaves_of, on_each_gradient
from thinwire.auto.batches import map_tensors
from thinwire.auto.task import LossFunc, Task
from thinwire.errors import ThinwireError
from thinwire.sharding import ShardedGradScaler
from thinwire.sharding.api import gathered_parameters

# torch treats only its own class as a number in a format, and would copy or pickle the scaler too.
_PLAIN_RESULTS = (Tensor.__format__, Tensor.__repr__, Tensor.__deepcopy__, Tensor.__reduce_ex__)


class ScaledLoss(Tensor):
    """A loss whose `backward()` is scaled. So is that of whatever is computed from it, such as a sum.

    Only at the root of a backward pass does a scale reach every term.
    """

    scaling: "LossScaling"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        scaling = next(leaf.scaling for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.backward:
                return scaling.backward(args[0], kwargs.pop("gradient", None), **kwargs)
            if func is torch.autograd.backward:
                return scaling.backward(args[0], kwargs.pop("grad_tensors", None), **kwargs)
            if func in _PLAIN_RESULTS:
                return func(args[0].as_subclass(Tensor), *args[1:], **kwargs)
            result = func(*args, **kwargs)
            return result if func is torch.autograd.grad else tree_map_only(Tensor, scaling.mark, result)


class LossScaling:
    """A GradScaler behind `loss.backward()` and `optimizer.step()`.

    With `unscales`, the gradients have their true size between the two, so that clipping works. The scale is
    a power of two, so this loses nothing in fp32.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, task: Task, *, unscales: bool) -> None:
        # A first step that overflows is skipped, and a dry run would not see the optimizer's memory or time.
        self.scaler = ShardedGradScaler(task.device.type, init_scale=1.0 if task.is_dry_run else 2.0**16)
        self._model, self._optimizer, self._unscales, self._device = model, optimizer, unscales, task.device
        self._stepping = self._in_backward = False
        step = optimizer.step

        def scaled_step(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            if self._stepping:  # the scaler is calling back
                return step()
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step()
            return loss

        optimizer.step = MethodType(scaled_step, optimizer)  # type: ignore[method-assign]
        if not unscales:
            on_each_gradient(parameters_of(optimizer), self._require_scaled)

    def around(self, loss_func: LossFunc) -> LossFunc:
        """The same values, whose backward passes are scaled."""

        def watch(loss: Tensor) -> Tensor:
            return self.mark(loss.float()) if loss.requires_grad else loss  # 65,536 is too large for fp16

        return lambda batch, output: map_tensors(watch, loss_func(batch, output))

    def mark(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or not tensor.requires_grad:
            return tensor
        marked = tensor.as_subclass(ScaledLoss)
        marked.scaling = self
        return marked

    def backward(self, roots: Any, gradients: Any, **options: Any) -> None:
        roots = [roots] if isinstance(roots, Tensor) else list(roots)
        scale, ours = self._scale(), set(parameters_of(self._optimizer))
        reached = leaves_of(roots).union(self._model.parameters())
        others = reached - ours - gathered_parameters(self._model)
        unscaled = [*others, *(ours if self._unscales else ())]
        _multiply(unscaled, scale)
        self._in_backward = True
        try:
            torch.autograd.backward(
                [root.float() * scale.to(root.device) for root in roots], gradients, **options
            )
        finally:
            self._in_backward = False
            _multiply(unscaled, scale.reciprocal())
        for gradient in _gradients_of(others):  # their optimizer would not skip the step that overflows
            if not gradient.is_sparse:
                gradient.nan_to_num_(0, 0, 0)

    def _require_scaled(self) -> None:
        if not self._in_backward:
            raise ThinwireError(
                "under half in fp16, every backward pass must be scaled: add this term to what "
                "result.loss_func returns, and call backward() on the sum"
            )

    def _step(self) -> None:
        params = parameters_of(self._optimizer)
        if not _gradients_of(params) and not hasattr(self._optimizer, "stats"):  # ours must join the exchange
            return
        scale = self._scale()
        if self._unscales:
            _multiply(params, scale)
        self._stepping = True
        try:
            self.scaler.step(self._optimizer)
        finally:
            self._stepping = False
        self.scaler.update()

    def _scale(self) -> Tensor:
        return self.scaler.scale(torch.ones((), device=self._device))


def _gradients_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [local(tensor.grad) for tensor in tensors if tensor.grad is not None]


@torch.no_grad()
def _multiply(tensors: Iterable[Tensor], factor: Tensor) -> None:
    gradients = _gradients_of(tensors)
    for device in {gradient.device for gradient in gradients}:
        torch._foreach_mul_([one for one in gradients if one.device == device], factor.to(device))
