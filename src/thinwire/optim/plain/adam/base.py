"""A step on Adam's moments, which all workers that hold a shard of the model take or skip together."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thinwire._utils.shards import is_sharded, local
from thinwire.comm import FixedGroup
from thinwire.errors import NonFiniteError
from thinwire.kernels import momentum_dtype
from thinwire.optim.base import BaseOptimizer, Stats, check_parameter, evaluate
from thinwire.optim.loss_scale import Scaling, report_skip, scaling_of
from thinwire.optim.plain.adam.batches import Batch, Piece, make_batches
from thinwire.optim.plain.adam.shard_sums import ShardSums, Table, mesh_axes
from thinwire.optim.plain.adam.state import AdamFormat, fill_state, state_names

logger = logging.getLogger(__name__)

_COMPARED = ("lr", "eps", "weight_decay", "adam", "bias_correction", "optimized_update", "clip_norm")

Measured = tuple[list[list[float]], Callable[[list[Batch], Table, dict[int, int]], None]]
"""Columns of local sums, and what takes the step, given batches, whole sums and each row's step number."""


class AdamBase(BaseOptimizer):
    """A step measures the local shards, adds the sums up across workers, and only then changes state."""

    _step_supports_amp_scaling = True
    _format = AdamFormat()
    _COPIED: tuple[str, ...] = ("max_skips", "_skipped", "_skipped_in_a_row")

    def __new__(cls, *_: Any, **options: Any) -> Self:
        if "group" in options:
            raise TypeError(
                f"{cls.__name__} does not average gradients or vote, so it takes no group. Use it under DDP "
                "or thinwire.shard, or give the group to a thinwire.LocalSGD around it"
            )
        return super().__new__(cls)

    def __init__(self, params: ParamsT, defaults: dict[str, Any], max_skips: int) -> None:
        if not isinstance(max_skips, int) or max_skips < 1:
            raise ValueError(f"max_skips must be a whole number, at least 1, not {max_skips}")
        self.max_skips = max_skips
        self._skipped = self._skipped_in_a_row = 0
        self._sums = ShardSums()
        super().__init__(params, defaults)

    @property
    def stats(self) -> Stats:
        """Bytes sent, seconds waited, the workers that share a tensor, and skipped steps."""
        return self._sums.stats(self._skipped)

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. Every worker that holds a shard of the model must call it."""
        with scaling_of(self) as scaling:
            loss = evaluate(closure)
            self._begin_step()
            self._fit_state()
            is_taken = self._try_step(scaling)
            self._end_step(skipped=not is_taken)
            self._skipped_in_a_row = 0 if is_taken else self._skipped_in_a_row + 1
            if not is_taken:
                self._skip(scaling)
        return loss

    @abstractmethod
    def _propose(self, batches: list[Batch], rows: int, grad_factor: float) -> Measured:
        """Measures the local shards, and changes no state. Each parameter has one of the `rows`."""

    def _kernel_takes(self, piece: Piece) -> bool:
        return False

    def _axes_of(self, param: Tensor) -> Sequence[FixedGroup]:
        return mesh_axes(param)

    def _may_move(self, param: Tensor) -> bool:
        return param.requires_grad and is_sharded(param)

    def _own_entries(self, param: Tensor, piece: Piece) -> Piece:
        """The piece without any padding."""
        return piece

    def _try_step(self, scaling: Scaling) -> bool:
        entries = list({param: group for group in self.param_groups for param in group["params"]}.items())
        settings = self._settings(scaling)
        self._sums.plan([param for param, _ in entries], self._axes_of, len(settings))
        grads = [self._local_gradient(param) for param, _ in entries]
        has_gradient = np.array([grad is not None for grad in grads], dtype=bool)
        measured = [
            row for row, (param, _) in enumerate(entries) if has_gradient[row] or self._may_move(param)
        ]

        def batches_of(rows: list[int]) -> list[Batch]:
            pieces = ((entries[row][1], self._piece(row, entries[row][0], grads[row])) for row in rows)
            return make_batches(pieces, self._kernel_takes)

        batches = batches_of(measured)
        columns, apply = self._propose(batches, len(entries), 1 / scaling.factor)

        table = np.column_stack([*columns, has_gradient])
        non_finite = scaling.overflowed or not np.isfinite(table[has_gradient]).all()
        non_finite = self._sums.add_up(table, settings, non_finite)
        scaling.report(overflowed=non_finite)
        if non_finite:
            return False

        moving = [row for row in measured if table[row, -1]]
        step_numbers, is_stale = {}, moving != measured
        for row in moving:
            param = entries[row][0]
            state = self.state[param]
            is_stale |= fill_state(state, param)
            state["step"] = step_numbers[row] = state["step"] + 1
        apply(batches_of(moving) if is_stale else batches, table, step_numbers)
        self.steps += 1
        return True

    def _piece(self, row: int, param: Tensor, grad: Tensor | None) -> Piece:
        weight, state = local(param), self.state.get(param, {})
        names = state_names(param)
        found = [grad, *(local(state[name]) if name in state else None for name in names)]
        # What is missing reads as zero and takes no memory: a skipped step must not leave state behind.
        tensors = [_zeros_for(weight) if tensor is None else tensor for tensor in found]
        if "fp32_copy" not in names:
            tensors.append(weight)
        return self._own_entries(param, Piece(row, weight, *tensors))

    def _local_gradient(self, param: Tensor) -> Tensor | None:
        grad: Any = param.grad
        if grad is None:
            return None
        check_parameter(param)
        if grad.layout != torch.strided:
            raise RuntimeError(
                f"{type(self).__name__} does not take sparse gradients: build the layer with sparse=False"
            )
        placements = getattr(param, "placements", None)
        if placements is not None and grad.placements != placements:
            # Sequence parallelism leaves Partial gradients, and relies on the optimizer to add them up.
            grad = grad.redistribute(placements=placements).to_local()
            return grad.wait() if hasattr(grad, "wait") else grad  # type: ignore[no-any-return]
        return local(grad)

    def _settings(self, scaling: Scaling) -> dict[str, float]:
        """What must be equal on all workers that hold a shard."""
        settings = {"the step count": float(self.steps), "the loss scale": scaling.factor}
        for index, group in enumerate(self.param_groups):
            values = {name: group.get(name) for name in _COMPARED}
            values["betas[0]"], values["betas[1]"] = group["betas"]
            settings |= {f"{name} of group {index}": float(value or 0) for name, value in values.items()}
        return settings

    def _skip(self, scaling: Scaling) -> None:
        report_skip(self)
        self._skipped += 1
        if not scaling.is_active:  # a GradScaler overflows on purpose, to find its scale
            logger.warning("step %d was skipped for an inf or NaN", self.steps + 1)
        if self._skipped_in_a_row >= self.max_skips:
            raise NonFiniteError(
                f"step {self.steps + 1} was skipped {self._skipped_in_a_row} times in a row for an inf or "
                "NaN in the gradients or weights. Lower lr, or check the data and the loss."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_sums", ShardSums())  # load_state_dict comes here too, and keeps its own


def bias_corrections(group: dict[str, Any], step: int) -> tuple[float, float]:
    """1 - beta1^t, and sqrt(1 - beta2^t)."""
    beta1, beta2 = map(float, group["betas"])
    return 1 - beta1**step, math.sqrt(1 - beta2**step)


def _zeros_for(weight: Tensor) -> Tensor:
    return weight.new_zeros((), dtype=momentum_dtype(weight.dtype)).expand_as(weight)
