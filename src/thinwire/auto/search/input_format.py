"""Finds out whether the model takes a whole batch, or only the `x` of an `(x, y)` batch."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from thinwire.auto.batches import map_tensors
from thinwire.auto.search.sandbox import copy_for_training, failed_too, sandbox
from thinwire.auto.task import INPUT_TARGET, WRONG_ARGUMENT, Task, has_target


def with_input_format(model: nn.Module, task: Task, readers: int) -> Task:
    """Changes the format only if `model(batch)` refuses its argument, and `model(x)` does not.

    A bug in the model can look like a refusal. So if both calls fail, the user gets to see both errors.
    """
    if task.model_input_format is not None or not task.can_run:
        return task
    paired = replace(task, model_input_format=INPUT_TARGET)
    with sandbox(task.device), torch.no_grad():
        if not isinstance(refusal := _failure(model, task, readers), WRONG_ARGUMENT):
            return task
        if (error := _failure(model, paired, readers)) is None:
            return paired
    if isinstance(error, WRONG_ARGUMENT):
        return replace(task, other_failure=failed_too("model(x)", error))
    return replace(paired, other_failure=failed_too("model(batch)", refusal))


def _failure(model: nn.Module, task: Task, readers: int) -> Exception | None:
    try:
        batch = task.prepare_input(map_tensors(Tensor.clone, task.batches.sample(readers)), task.device)
        if has_target(batch):
            # The copy stays where the model is, since it may not fit the device. A forward pass that gets
            # as far as a mismatch of devices has accepted its arguments.
            task.forward(copy_for_training(model), batch)
    except Exception as error:  # the plain step meets any real fault again, and reports it on all ranks
        return error.with_traceback(None)  # which would keep the copy alive
    return None
