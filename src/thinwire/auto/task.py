"""What the user wants trained: the arguments of `auto_accelerate`, in the form that its parts take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.auto.batches import Batches, to_device
from thinwire.auto.settings import require_known

LossFunc = Callable[[Any, Any], Any]

INPUT_TARGET = "input_target"
WRONG_ARGUMENT = (TypeError, AttributeError)  # what code for a tensor raises when it is given a list


def has_target(batch: Any) -> bool:
    """Whether it has the form of `(x, y)`: one or more inputs, and then a target."""
    return isinstance(batch, list | tuple) and len(batch) > 1


@dataclass(frozen=True)
class Task:
    """Most fields are described in `auto_accelerate`.

    Attributes:
        scheduler_func: `lr_scheduler_cls` with its arguments.
        missing_features: what any rank has to do without, so that all ranks drop the same methods.
        is_dry_run: the model is a copy, and nothing else of the user's may change.
        other_failure: if the model failed in both input formats, a note on the one that was not taken.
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
    scheduler_func: Callable[[Optimizer], Any] | None = None
    missing_features: frozenset[str] = frozenset()
    is_dry_run: bool = False
    other_failure: str | None = None

    def __post_init__(self) -> None:
        if self.model_input_format is not None:
            formats = ["unpack_sequence", "unpack_dict", INPUT_TARGET]
            require_known("an input format", self.model_input_format, formats)
        if isinstance(self.optim_func, Optimizer):
            raise TypeError("optim_func is a class such as torch.optim.AdamW, not an optimizer built already")

    @property
    def can_run(self) -> bool:
        return self.loss_func is not None and self.batches.has_sample

    def forward(self, model: nn.Module, batch: Any) -> Any:
        if self.model_input_format == "unpack_dict":
            return model(**batch)
        if self.model_input_format == INPUT_TARGET:
            if not has_target(batch):
                raise TypeError(
                    f"model_input_format={INPUT_TARGET!r} needs a list or tuple of inputs and then a target, "
                    f"such as (x, y), not this {type(batch).__name__}"
                )
            return model(*batch[:-1])
        return model(*batch) if self.model_input_format == "unpack_sequence" else model(batch)
