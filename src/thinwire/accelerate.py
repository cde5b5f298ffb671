"""An Accelerator that sends no gradients. It needs `pip install accelerate`."""

import os
import weakref
from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire._utils.introspection import models_around
from thinwire._utils.optimizers import parameters_of, unwrap_optimizer
from thinwire.comm import sync_model
from thinwire.comm.agreement import kept_local
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, warn
from thinwire.optim.replicated import ReplicatedOptimizer
from thinwire.sync.model.other_optimizers import unaveraged_error

__all__ = ["Accelerator"]

_SHARDING_BACKENDS = ("DEEPSPEED", "FSDP", "MEGATRON_LM")
# Accelerate never wraps a model that it has prepared before, so this mark outlasts any one Accelerator.
_WITHOUT_DDP = "_thinwire_prepared_without_ddp"


class Accelerator(accelerate.Accelerator):
    """Accelerate's `Accelerator`, with the same arguments, for training across slow links.

    `prepare` leaves DDP out of each model that a voting optimizer, `StreamingMuon` or `LocalSGD` trains,
    and gives all workers the first worker's weights. Any other model is wrapped in DDP as usual. Prepare a
    model and its optimizer in one call. The prepared optimizer keeps `steps`, `stats`, `sync()` and the like.

    Examples:
        >>> accelerator = Accelerator(cpu=True)
        >>> model = torch.nn.Linear(4, 1)
        >>> model, optimizer = accelerator.prepare(model, thinwire.Lion(model.parameters()))
        >>> accelerator.backward(model(torch.ones(4)).sum())
        >>> optimizer.step()
        >>> optimizer.steps
        1
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Held weakly, so that `free_memory()` frees them.
        self._replicated: weakref.WeakSet[ReplicatedOptimizer] = weakref.WeakSet()
        self._ordinary: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._in_ddp: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for item in args:  # before the models, which usually come first
            if isinstance(item, Optimizer):
                self._note_optimizer(item)
        return super().prepare(*args, **kwargs)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        self._note_optimizer(optimizer)
        wrapper = super().prepare_optimizer(optimizer, device_placement)
        if type(wrapper) is AcceleratedOptimizer:
            wrapper.__class__ = _TransparentOptimizer  # Accelerate has kept this very object
        return wrapper

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        optimizers = [optimizer for optimizer in self._replicated if _trains(optimizer, model)]
        # Despite its name, evaluation_mode only leaves out the wrappers that average gradients.
        prepared = super().prepare_model(model, device_placement, evaluation_mode or bool(optimizers))
        self._in_ddp.update(m for m in prepared.modules() if isinstance(m, DistributedDataParallel))
        if not optimizers:
            return prepared
        setattr(model, _WITHOUT_DDP, True)
        self._refuse_drift()
        if self.ddp_handler is not None:
            warn("DistributedDataParallelKwargs has no effect on a model that thinwire's optimizer trains")
        # Workers that have resumed keep their own buffers, and between two rounds their own weights.
        if not any(optimizer.steps for optimizer in optimizers):
            sync_model(prepared)
        return prepared

    def _note_optimizer(self, given: Optimizer) -> None:
        optimizer = unwrap_optimizer(given) or given
        if isinstance(optimizer, ReplicatedOptimizer) and self._replaces_ddp(optimizer):
            self._replicated.add(optimizer)
        else:
            self._ordinary.add(optimizer)
            self._refuse_drift()

    def _refuse_drift(self) -> None:
        for optimizer in self._ordinary:
            params = parameters_of(optimizer)
            modules = (module for root in models_around(params) for module in root.modules())
            for model in (module for module in modules if _WITHOUT_DDP in vars(module)):
                held = set(map(id, params)) - kept_local(model)
                if name := next((name for name, p in model.named_parameters() if id(p) in held), None):
                    raise unaveraged_error(type(optimizer).__name__, name)

    def _replaces_ddp(self, optimizer: ReplicatedOptimizer) -> bool:
        """Whether it keeps the weights of all workers equal. Raises if it cannot work here."""
        name = type(optimizer).__name__
        if isinstance(optimizer.group_argument, ElasticGroup):
            raise InputError(
                "Accelerate deals data to a fixed set of workers, so it cannot be used with an ElasticGroup: "
                "write a plain loop, or use the trainers of thinwire.hf"
            )
        if self.num_processes == 1 and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise InputError(
                "several workers were launched, but Accelerate takes this one to be alone. "
                "Without a GPU it needs Accelerator(cpu=True)"
            )
        if (members := optimizer.stats.members) == 1:  # as with a SoloGroup: it is like any other optimizer
            return False
        if self.distributed_type.name in _SHARDING_BACKENDS or self.parallelism_config:
            raise InputError(
                f"under {name} each worker holds the whole model: turn off FSDP, DeepSpeed, Megatron-LM and "
                "parallelism_config, or use thinwire.FusedLion with them"
            )
        if members != self.num_processes:
            raise InputError(
                f"this {name} keeps {members} workers equal, but Accelerate has {self.num_processes}: "
                "build it without group="
            )
        if any(_trains(optimizer, model) for model in self._in_ddp):
            raise InputError(
                f"the model was prepared before its {name}, so it is wrapped in DDP and would send all its "
                "gradients. Prepare them together: model, optimizer = accelerator.prepare(model, optimizer)"
            )
        return True


class _TransparentOptimizer(AcceleratedOptimizer):
    """Accelerate's wrapper, through which the loop gets and sets the public attributes of the optimizer."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if is_own or not hasattr(vars(self).get("optimizer"), name):
            super().__setattr__(name, value)
        else:
            setattr(self.optimizer, name, value)


def _trains(optimizer: Optimizer, model: nn.Module) -> bool:
    return not set(map(id, parameters_of(optimizer))).isdisjoint(map(id, model.parameters()))
