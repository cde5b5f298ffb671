"""The strategy for Lightning Fabric."""

import contextlib
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.types import _PATH, _Stateful
from torch import nn
from torch.optim import Optimizer

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.step_hooks import call_before_steps
from thinwire.comm import sync_model
from thinwire.comm.agreement import kept_local
from thinwire.lightning.checkpoints import WorkerCheckpoints
from thinwire.lightning.checks import check_launcher, check_optimizer, drift_error
from thinwire.lightning.precision import allowing_clipping
from thinwire.optim import ReplicatedOptimizer


class ThinwireFabricStrategy(DDPStrategy):
    """`ThinwireStrategy` for Fabric: give one of thinwire's optimizers to `fabric.setup`.

    `fabric.save` keeps every worker's state in a folder beside the file. `fabric.load(path, state)` gives
    each worker its own back, with its random state. The loop is yours, so end it with `optimizer.sync()`.

    Args:
        process_group_backend: "gloo" or "nccl". None chooses by the device.
        timeout: how long a worker waits for the others.
        start_method: how Fabric starts the workers, if torchrun or Slurm has not.

    Examples:
        >>> import lightning
        >>> fabric = lightning.Fabric(strategy=ThinwireFabricStrategy(), accelerator="cpu", devices=2)
    """

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        check_launcher()
        super().__init__(
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method
        )
        self._backward_sync_control = _NothingToSkip()
        self._checkpoints = WorkerCheckpoints()
        self._models = weakref.WeakSet[nn.Module]()
        self._checked = weakref.WeakSet[Optimizer]()

    def setup_environment(self) -> None:
        super().setup_environment()
        call_before_steps(self._check_step)

    def setup_module(self, module: nn.Module) -> Any:
        self._models.add(module)
        sync_model(module)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        check_optimizer(optimizer, self._models)
        self._checked.add(optimizer)
        return optimizer

    def _check_step(self, optimizer: Optimizer) -> None:
        """Under DDP an optimizer works without `fabric.setup`, so a script may well have left it out."""
        if optimizer in self._checked:
            return
        shared = {id(p) for model in self._models for p in model.parameters()}
        shared -= set[int]().union(*map(kept_local, self._models))
        if trained := shared.intersection(map(id, parameters_of(optimizer))):
            if isinstance(optimizer, ReplicatedOptimizer):
                check_optimizer(optimizer, self._models)
            elif not trained <= {id(p) for known in self._checked for p in parameters_of(known)}:
                raise drift_error(optimizer)  # it is not the inner one of a LocalSGD
        self._checked.add(optimizer)

    def clip_gradients_norm(self, module: nn.Module, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with allowing_clipping(optimizer):
            return super().clip_gradients_norm(module, optimizer, *args, **kwargs)

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        with allowing_clipping(optimizer):
            super().clip_gradients_value(module, optimizer, clip_val)

    def save_checkpoint(
        self,
        path: _PATH,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        optimizers = {key: each for key, each in state.items() if isinstance(each, Optimizer)}
        if filtered := optimizers.keys() & (filter or {}):
            raise ValueError(f"an optimizer's state is saved whole: take {min(filtered)!r} out of filter=")
        notes: dict[str, Any] = {key: {} for key in optimizers}
        checkpoint = self._convert_stateful_objects_in_state(state | notes, filter or {})
        self._checkpoints.write(
            self.checkpoint_io,
            path,
            checkpoint,
            {key: each for key, each in state.items() if isinstance(each, nn.Module) and key in checkpoint},
            [(optimizer, checkpoint[key]) for key, optimizer in optimizers.items()],
            storage_options=storage_options,
        )

    def load_checkpoint(
        self, path: _PATH, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if isinstance(state, nn.Module | Optimizer):  # `load_raw`, of a file that torch.save wrote
            return dict(super().load_checkpoint(path, state, strict, weights_only))
        optimizers = {key: each for key, each in (state or {}).items() if isinstance(each, Optimizer)}
        checkpoint: dict[str, Any] = self._checkpoints.read(
            self.checkpoint_io, path, weights_only=weights_only, resumes=bool(optimizers)
        )
        if strict and (missing := [key for key in state or () if key not in checkpoint]):
            raise KeyError(f"{path} has no {missing[0]!r}: pass strict=False to load the rest")
        for key in [key for key in state or () if key in checkpoint and key not in optimizers]:
            if isinstance(state[key], nn.Module):
                self.load_module_state_dict(state[key], checkpoint.pop(key), strict)
            elif isinstance(state[key], _Stateful):
                state[key].load_state_dict(checkpoint.pop(key))
            else:
                state[key] = checkpoint.pop(key)
        for key in [key for key in optimizers if key in checkpoint]:  # last, since they set their own weights
            self._checkpoints.restore(optimizers[key], checkpoint.pop(key))
        return checkpoint


class _NothingToSkip(_BackwardSyncControl):
    """So that a loop written for DDP can keep its `fabric.no_backward_sync`."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
