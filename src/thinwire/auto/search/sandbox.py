"""Trains a copy of the model, and leaves the user's weights, gradients and random state as they were."""

import contextlib
import copy
import gc
import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from thinwire.auto.apply.api import apply
from thinwire.auto.apply.gradients import leaves_of
from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.batches import map_tensors
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import Task
from thinwire.checkpoint import capture_random, restore_random
from thinwire.errors import ThinwireWarning

Gradients = WeakTensorKeyDictionary  # each tensor's gradient from before the sandbox


@contextlib.contextmanager
def sandbox(device: torch.device) -> Iterator[Gradients]:
    """Puts back the random state and the gradients that it yields. Our warnings wait for the real run."""
    random_state, gradients = capture_random(device), Gradients()
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ThinwireWarning)
        try:
            yield gradients
        finally:
            for leaf, gradient in list(gradients.items()):
                leaf.grad = gradient
            restore_random(random_state, device)
            gc.collect()  # hooks tie a model into cycles
            if device.type == "cuda":
                torch.cuda.empty_cache()


def copy_for_training(model: nn.Module) -> nn.Module:
    """`from_pretrained` gives a model in eval mode, where dropout and checkpointing are off."""
    own = copy.deepcopy(model)
    return own if own.training else own.train()


class TrialModel:
    """A copy of the model under a strategy, with one batch."""

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        task: Task,
        groups: ProcessGroups,
        batch: object,
        gradients: Gradients,
    ) -> None:
        self.applied = apply(strategy, model, replace(task, is_dry_run=True), groups)
        self._task, self._batch, self._gradients, self._is_first = task, batch, gradients, True

    def forward(self) -> Tensor:
        """Begins a step, and returns its loss."""
        applied = self.applied
        assert applied.loss_func is not None
        applied.model.zero_grad()
        batch = applied.prepare_input(map_tensors(Tensor.clone, self._batch), self._task.device)
        result = applied.loss_func(batch, self._task.forward(applied.model, batch))
        loss = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"loss_func must return a tensor, or a sequence that starts with one, not {result!r}"
            )
        # The loss may reach tensors of the user's too, such as a learnt temperature.
        for leaf in leaves_of([loss]) if self._is_first else ():
            if leaf not in self._gradients:
                self._gradients[leaf], leaf.grad = leaf.grad, None
        self._is_first = False
        return loss

    def update(self) -> None:
        if self.applied.optimizer is not None:
            self.applied.optimizer.step()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
