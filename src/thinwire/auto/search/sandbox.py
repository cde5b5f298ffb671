"""Trains a copy of the model, and leaves the user's weights, gradients and random state as they were."""

import contextlib
import copy
import gc
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from thinwire.auto.apply.api import apply
from thinwire.auto.apply.gradients import leaves_of
from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.batches import map_tensors
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import WRONG_ARGUMENT, LossFunc, Task, has_target
from thinwire.checkpoint import capture_random, restore_random
from thinwire.errors import ThinwireWarning
from thinwire.sharding.api import gathered_parameters


@contextlib.contextmanager
def sandbox(device: torch.device) -> Iterator[None]:
    """Puts back the random state, and frees what was made inside. Our warnings wait for the real run."""
    random_state = capture_random(device)
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ThinwireWarning)
        try:
            yield
        finally:
            restore_random(random_state, device)
            gc.collect()  # hooks tie a model into cycles
            if device.type == "cuda":
                torch.cuda.empty_cache()


def copy_for_training(model: nn.Module) -> nn.Module:
    twin = copy.deepcopy(model)
    if not model.training:  # as `from_pretrained` gives it, with dropout and checkpointing off
        twin.train()
    return twin


class TrialModel:
    """A copy of the model under a strategy, with one rank's batch of `readers`."""

    def __init__(
        self, strategy: Strategy, model: nn.Module, task: Task, groups: ProcessGroups, readers: int
    ) -> None:
        self._task, self._batch, self.model = task, task.batches.sample(readers), copy_for_training(model)
        self.result = apply(strategy, self.model, replace(task, is_dry_run=True, scheduler_func=None), groups)
        self._users_tensors: set[Tensor] | None = None
        self._is_criterion = False

    def forward(self) -> Tensor:
        """Begins a step, and returns its loss."""
        model, loss_func = self.result.model, self.result.loss_func
        assert loss_func is not None
        model.zero_grad()
        batch = self.result.prepare_input(map_tensors(Tensor.clone, self._batch), self._task.device)
        result = self._loss(loss_func, batch, self._output(model, batch))
        loss = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"loss_func must return a tensor, or a sequence that starts with one, not {result!r}"
            )
        return loss

    def _output(self, model: nn.Module, batch: Any) -> Any:
        try:
            return self._task.forward(model, batch)
        except Exception as error:
            if self._task.other_failure is not None:
                error.add_note(self._task.other_failure)
            raise

    def _loss(self, loss_func: LossFunc, batch: Any, output: Any) -> Any:
        """ATorch's losses take `(batch, output)`. A criterion takes `(output, y)`, and so refuses a list."""
        if self._is_criterion:
            return loss_func(output, batch[-1])
        try:
            return loss_func(batch, output)
        except WRONG_ARGUMENT as refusal:
            if not has_target(batch):
                raise
            try:
                result = loss_func(output, batch[-1])
            except Exception as error:
                if not isinstance(error, WRONG_ARGUMENT):  # it took these arguments, and failed later
                    error.add_note(failed_too("loss_func(batch, output)", refusal))
                    raise error from None
                refusal.add_note(failed_too("loss_func(output, y)", error))
                raise refusal from None
        self._is_criterion = True
        return result

    def backward(self, loss: Tensor) -> None:
        """The user's tensors that the loss reaches, such as a learnt temperature, keep their gradients."""
        if self._users_tensors is None:  # only once, since later steps are timed
            self._users_tensors = leaves_of([loss]) - {
                *self.model.parameters(),
                *gathered_parameters(self.model),
            }
        with contextlib.ExitStack() as restore:
            for tensor in self._users_tensors:
                restore.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
            loss.backward()

    def update(self) -> None:
        if self.result.optim is not None:
            self.result.optim.step()


def describe(error: BaseException) -> str:
    """The first line of its message, and of each of its notes."""
    texts = [str(error), *getattr(error, "__notes__", ())]
    lines = (text.strip().partition("\n")[0][:300] for text in texts)
    return f"{type(error).__name__}: {'. '.join(lines)}"


def failed_too(call: str, error: BaseException) -> str:
    """A note for the error of one way to call the user's code, on that of the other way."""
    return f"As {call} it failed too: {describe(error)}"
