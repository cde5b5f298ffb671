"""LAMB, whose trust ratio is that of whole tensors however they are sharded."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import is_sharded
from thinwire.comm import FixedGroup
from thinwire.errors import ThinwireError, warn
from thinwire.kernels import lamb as kernel
from thinwire.optim.plain.adam_base import AdamBase, Apply, bias_corrections
from thinwire.optim.plain.axes import Table, mesh_axes
from thinwire.optim.plain.pieces import Batch, Piece, SquareSums
from thinwire.optim.plain.plain_shards import PlainShards, is_marked


class Lamb(AdamBase):
    """Adam with each tensor's step scaled to its own norm, with the arguments of ColossalAI's Lamb.

    With m and v as in Adam, at step t::

        u = m / (sqrt(v) + eps) + weight_decay * p
        ratio = |p| / |u| if both are positive, else 1
        k = sqrt(1 - beta2^t) / (1 - beta1^t) if bias_correction, else 1
        p = p - lr * k * ratio * u

    The norms of a DTensor are those of the whole tensor. Gradients are not averaged here: that is
    for DDP or FSDP2. An inf or NaN in any shard skips the step on all of them.

    Args:
        params: parameters or parameter groups, plain or DTensor. 16-bit ones get an fp32 copy.
        lr: the share of its own norm by which each tensor moves in a step.
        betas: the weight of the past in m and in v.
        eps: keeps the division finite.
        weight_decay: part of u, so the ratio scales it too.
        adam: fix the ratio at 1.
        bias_correction: apply k, which acts as a warm-up.
        max_skips: this many skipped steps in a row raise `NonFiniteError`.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = Lamb(model.parameters(), lr=1e-2)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
        >>> optimizer.steps
        1

    Paper: You et al., Large Batch Optimization for Deep Learning, arXiv 1904.00962.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        bias_correction: bool = False,
        *,
        max_skips: int = 32,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "adam": adam, "bias_correction": bias_correction}, max_skips)

    def _propose(
        self, batches: list[Batch], rows: int, grad_factor: float
    ) -> tuple[list[list[float]], Apply]:
        weight_squares, update_squares = SquareSums(rows), SquareSums(rows)
        updates: list[list[Tensor]] = [[] for _ in range(rows)]
        for batch in batches:
            if batch.suits_kernel:
                continue
            weights = batch.exact_weights()
            pieces = _updates(batch, weights, grad_factor)
            weight_squares.add(batch.rows, weights)
            update_squares.add(batch.rows, pieces)
            for row, piece in zip(batch.rows, pieces, strict=True):
                updates[row].append(piece)
        of_weights, of_updates = weight_squares.read(), update_squares.read()
        kernel_rows, passes = measured = _for_the_kernel(batches, grad_factor)
        for row, (of_weight, of_update) in zip(kernel_rows, passes.measure(), strict=True):
            of_weights[row] += of_weight
            of_updates[row] += of_update

        def apply(moving: list[Batch], sums: Table, step_numbers: dict[int, int]) -> None:
            squares = sums[:, :2].tolist()
            sizes = {}
            for batch in moving:
                # Beyond it the size would be inf, and an entry whose u is 0 would become NaN.
                largest = torch.finfo(batch.exp_avgs[0].dtype).max
                for row in batch.rows:
                    sizes[row] = min(_step_size(batch.group, step_numbers[row], *squares[row]), largest)
            kernel_rows, passes = measured if moving is batches else _for_the_kernel(moving, grad_factor)
            passes.apply([sizes[row] for row in kernel_rows])
            for batch in moving:
                if batch.suits_kernel:
                    continue
                # Computing the moments again costs less than holding a second copy of them meanwhile.
                batch.next_moments(grad_factor, in_place=True)
                weights = batch.exact_weights()
                pieces = [updates[row].pop(0) for row in batch.rows]
                torch._foreach_mul_(pieces, [-sizes[row] for row in batch.rows])
                torch._foreach_add_(weights, pieces)
                batch.store(weights)

        return [of_weights, of_updates], apply

    def _kernel_takes(self, piece: Piece) -> bool:
        return kernel.takes(piece.weight, piece.grad, piece.exp_avg, piece.exp_avg_sq)

    def _axes_of(self, param: Tensor) -> Sequence[FixedGroup]:
        if is_marked(param) and not is_sharded(param):
            warn(
                "a parameter is marked as tensor-parallel, but its norms cover only this worker's part: "
                "use DistributedLamb, and call setup_distributed(tp_group)"
            )
        return mesh_axes(param)


def _for_the_kernel(batches: list[Batch], grad_factor: float) -> tuple[list[int], kernel.Passes]:
    rows: list[int] = []
    tasks: list[kernel.LambPiece] = []
    for batch in batches:
        if batch.suits_kernel:
            beta1, beta2 = map(float, batch.group["betas"])
            eps, decay = batch.usable_eps(batch.group["eps"]), float(batch.group["weight_decay"])
            pieces = zip(batch.weights, batch.grads, batch.exp_avgs, batch.exp_avg_sqs, strict=True)
            rows += batch.rows
            tasks += [kernel.LambPiece(tensors, beta1, beta2, eps, decay, grad_factor) for tensors in pieces]
    return rows, kernel.Passes(tasks)


def _updates(batch: Batch, weights: list[Tensor], grad_factor: float) -> list[Tensor]:
    """u = m / (sqrt(v) + eps) + weight_decay * p, from the moments that this step would leave."""
    u, v = batch.next_moments(grad_factor, in_place=False)
    torch._foreach_sqrt_(v)
    torch._foreach_add_(v, batch.usable_eps(batch.group["eps"]))
    torch._foreach_div_(u, v)
    if decay := float(batch.group["weight_decay"]):
        torch._foreach_add_(u, weights, alpha=decay)
    return u


def _step_size(group: dict[str, Any], step: int, weight_squares: float, update_squares: float) -> float:
    """lr * k * ratio."""
    size = float(group["lr"])
    if group["bias_correction"]:
        first, second = bias_corrections(group, step)
        size *= second / first
    if weight_squares > 0 and update_squares > 0 and not group["adam"]:
        size *= math.sqrt(weight_squares / update_squares)
    return size


class DistributedLamb(Lamb):
    """`Lamb` under tensor parallelism and ZeRO, with the arguments of ColossalAI's DistributedLamb.

    DTensor parameters, from FSDP2 or `parallelize_module`, need no set-up. For plain tensors that are
    shards, call `setup_distributed`. All norms travel in one collective for each axis that splits a tensor.

    Args:
        params, lr, betas, eps, weight_decay, max_skips: as for `Lamb`.
        bias_correction: as for `Lamb`, but on by default.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = DistributedLamb(model.parameters(), lr=1e-2, weight_decay=0.01)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
        >>> optimizer.steps
        1

    Paper: You et al., Large Batch Optimization for Deep Learning, arXiv 1904.00962.
    """

    _shards: PlainShards | None = None
    _needs_setup = False
    _COPIED = (*Lamb._COPIED, "_needs_setup")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        bias_correction: bool = True,
        *,
        max_skips: int = 32,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, False, bias_correction, max_skips=max_skips)

    def setup_distributed(
        self,
        tp_group: "dist.ProcessGroup | None" = None,
        dp_group: "dist.ProcessGroup | None" = None,
        shard_to_working_param: Mapping[int, Tensor] | None = None,
        padding_map: Mapping[int, int] | None = None,
        is_zero: bool = False,
        *,
        tp_split: Iterable[Tensor] | None = None,
    ) -> None:
        """Says how plain tensors are split. It does not communicate.

        Args:
            tp_group: the workers that tensor-parallel parameters are split over.
            dp_group: the workers that ZeRO shards are split over. Without `is_zero` they hold equal
                copies, and nothing is sent.
            shard_to_working_param: from id(shard) to the parameter that the model computes with.
            padding_map: from id(working parameter), or id(shard), to the number of entries that were
                added to the flattened tensor's end. They are left alone.
            is_zero: every plain parameter here is a shard, split over `dp_group`.
            tp_split: the parameters, or working parameters, that are split over `tp_group`, beside
                those that ColossalAI has marked. The others are copies, and count once.
        """
        params = parameters_of(self)
        maps = (shard_to_working_param or {}, padding_map or {})
        self._shards = PlainShards(params, tp_group, dp_group, *maps, is_zero, tp_split)
        self._needs_setup = True
        self._axes.forget_plan()

    def _axes_of(self, param: Tensor) -> Sequence[FixedGroup]:
        if self._shards is None and self._needs_setup:
            raise ThinwireError("a copy of DistributedLamb has no groups: call setup_distributed() again")
        if self._shards is None or is_sharded(param):
            return super()._axes_of(param)
        return self._shards.axes_of(param)

    def _may_move(self, param: Tensor) -> bool:
        if self._shards is None or is_sharded(param):
            return super()._may_move(param)
        return bool(self._shards.axes_of(param))  # not requires_grad: ZeRO's shards are detached

    def _own_entries(self, param: Tensor, piece: Piece) -> Piece:
        length = None if self._shards is None else self._shards.unpadded_length(param)
        return piece if length is None else Piece(piece.row, *(tensor[:length] for tensor in piece[1:]))
