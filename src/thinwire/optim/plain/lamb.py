"""LAMB, whose trust ratio is that of whole tensors however they are sharded."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thinwire._utils.shards import is_sharded
from thinwire.comm import FixedGroup
from thinwire.errors import warn
from thinwire.kernels import lamb as kernel
from thinwire.optim.plain.adam.base import AdamBase, Measured, bias_corrections
from thinwire.optim.plain.adam.batches import Batch, Piece, SquareSums
from thinwire.optim.plain.adam.shard_sums import Table, mesh_axes


class Lamb(AdamBase):
    """Adam with each tensor's step scaled to its own norm, with the arguments of ColossalAI's Lamb.

    With m and v as in Adam, at step t:

        u = m / (sqrt(v) + eps) + weight_decay * p
        ratio = |p| / |u| if both are positive, else 1
        k = sqrt(1 - beta2^t) / (1 - beta1^t) if bias_correction, else 1
        p = p - lr * k * ratio * u

    The norms of a DTensor are those of the whole tensor. Gradients are not averaged here: that is
    for DDP or FSDP2. An inf or NaN in any shard skips the step on all of them. Replicas on different
    kinds of processor may differ in the last bit, as with torch's optimizers.

    Args:
        params: parameters or parameter groups, plain or DTensor. 16-bit ones get an fp32 copy.
        lr: the share of its own norm by which each tensor moves in a step.
        betas: the weight of the past in m and in v.
        eps: keeps the division finite.
        weight_decay: part of u, so the ratio scales it too.
        adam: fix the ratio at 1.
        bias_correction: apply k, which acts as a warm-up.
        max_skips: this many skipped steps in a row raise `NonFiniteError`.

    Examples:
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

    def _propose(self, batches: list[Batch], rows: int, grad_factor: float) -> Measured:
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
        if self._model.has_stand_ins:
            warn(
                "a wrapper such as ZeRO has replaced the parameters with its own tensors. If those are "
                "shards, the norms cover only this worker's part: use DistributedLamb.setup_distributed()"
            )
        return mesh_axes(param)


def is_marked(tensor: Tensor) -> bool:
    """ColossalAI's marks on a tensor-parallel tensor: the usual one, and that of fused layers such as QKV."""
    return hasattr(tensor, "dist_layout") or (hasattr(tensor, "shard_fn") and hasattr(tensor, "gather_fn"))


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
