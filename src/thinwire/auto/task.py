"""What the user wants trained: the arguments of `auto_accelerate`, in the form that its parts take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from thinwire._utils.optimizers import parameters_of
from thinwire.auto.batches import Batches, to_device
from thinwire.auto.settings import require_known
from thinwire.optim.methods import voting_method_of

LossFunc = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Task:
    """Most fields are described in `auto_accelerate`.

    Attributes:
        missing_features: what any rank has to do without, so that all ranks drop the same methods.
        is_dry_run: the model is a copy, and nothing else of the user's may change.
    """

    device: torch.device
    batches: Batches = field(default_factory=Batches)
    optim_func: Callable[..., Optimizer] | None = None
    optim_args: Mapping[str, Any] = field(default_factory=dict)
    optim_param_func: Callable[[nn.Module], Any] | None = None
    loss_func: LossFunc | None = None
    prepare_input: Callable[[Any, torch.device], Any] = to_device
    model_input_format: str | None = None
    find_unused_parameters: bool = False
    has_scheduler: bool = False
    missing_features: frozenset[str] = frozenset()
    is_dry_run: bool = False

    def __post_init__(self) -> None:
        if self.model_input_format is not None:
            require_known("an input format", self.model_input_format, ["unpack_sequence", "unpack_dict"])
        if isinstance(self.optim_func, Optimizer):
            raise TypeError("optim_func is a class such as torch.optim.AdamW, not an optimizer built already")

    @property
    def can_run(self) -> bool:
        return self.loss_func is not None and self.batches.has_sample

    def forward(self, model: nn.Module, batch: Any) -> Any:
        if self.model_input_format == "unpack_dict":
            return model(**batch)
        return model(*batch) if self.model_input_format == "unpack_sequence" else model(batch)

    def build_optimizer(self, model: nn.Module) -> Optimizer | None:
        if self.optim_func is None:
            return None
        params = self.optim_param_func(model) if self.optim_param_func else None
        method = voting_method_of(getattr(self.optim_func, "func", self.optim_func))  # it may be a partial
        if not params and method and method.group_settings:
            named = dict(model.named_parameters())
            params = [{"params": list(named.items()), **method.group_settings(model, list(named))}]
        optimizer = self.optim_func(params or model.parameters(), **self.optim_args)
        own = set(model.parameters())
        if own.isdisjoint(parameters_of(optimizer)):
            raise ValueError(
                "the optimizer has none of the model's parameters. Dry runs and sharding make new ones, so "
                "optim_func and optim_param_func must take them from their argument"
            )
        if self.is_dry_run:  # any others are the user's real ones, such as those of a loss
            for group in optimizer.param_groups:
                kept = [index for index, param in enumerate(group["params"]) if param in own]
                for key in group.keys() & {"params", "param_names"}:
                    group[key] = [group[key][index] for index in kept]
        return optimizer
