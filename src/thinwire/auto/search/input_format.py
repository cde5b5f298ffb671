"""Finds out whether the model takes a whole batch, or only the `x` of an `(x, y)` batch."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from thinwire.auto.batches import map_tensors
from thinwire.auto.search.sandbox import copy_for_training, sandbox
from thinwire.auto.task import INPUT_TARGET, WRONG_ARGUMENT, Task, has_target


def with_input_format(model: nn.Module, task: Task, readers: int) -> Task:
    """Changes the task only if `model(batch)` refuses its argument, and `model(x)` does not."""
    if task.model_input_format is not None or not task.can_run:
        return task
    paired = replace(task, model_input_format=INPUT_TARGET)
    with sandbox(task.device), torch.no_grad():
        is_paired = _refuses(model, task, readers) and not _refuses(model, paired, readers)
    return paired if is_paired else task


def _refuses(model: nn.Module, task: Task, readers: int) -> bool:
    try:
        batch = task.prepare_input(map_tensors(Tensor.clone, task.batches.sample(readers)), task.device)
        if has_target(batch):
            # The copy stays where the model is, since it may not fit the device. A forward pass that gets
            # as far as a mismatch of devices has accepted its arguments.
            task.forward(copy_for_training(model), batch)
    except Exception as error:  # the plain step meets any real fault again, and reports it on all ranks
        return isinstance(error, WRONG_ARGUMENT)
    return False
