"""Adam for 16-bit weights and gradients, with loss scaling and clipping done in fp32."""

import math

import torch
from torch.optim.optimizer import ParamsT

from thinwire.optim.plain.adam.base import AdamBase, Measured, bias_corrections
from thinwire.optim.plain.adam.batches import Batch, SquareSums
from thinwire.optim.plain.adam.shard_sums import Table


class AdamFP16(AdamBase):
    """AdamW with fp32 state and an fp32 copy of 16-bit weights, with the arguments of labml's AdamFP16.

    With m and v as in Adam, at step t:

        k = sqrt(1 - beta2^t) / (1 - beta1^t)
        p = p * (1 - lr * weight_decay) - lr * k * m / (sqrt(v) + eps)

    It works with a plain `torch.amp.GradScaler`. Call `scaler.step(optimizer)` without `unscale_`,
    which refuses fp16 gradients, and clip with `clip_norm`. An inf or NaN in any shard skips the
    step on all of them, and lowers every worker's scale.

    Args:
        params: parameters or parameter groups, plain or DTensor, in any mix of fp16, bf16 and fp32.
        lr: about how far each weight moves in a step.
        betas: the weight of the past in m and in v.
        eps: keeps the division finite.
        weight_decay: decoupled.
        optimized_update: False adds eps after the bias correction of v, as torch's AdamW does.
        clip_norm: scale the gradients down to this norm, which is taken over all parameters and all
            their shards, without the loss scale. `.grad` is left as it is.
        max_skips: this many skipped steps in a row raise `NonFiniteError`.

    Attributes:
        grad_norm: that norm before clipping, at the last step that was applied. None before the first.

    Examples:
        >>> model = torch.nn.Linear(4, 1).half()
        >>> optimizer = AdamFP16(model.parameters(), lr=3e-4, clip_norm=1.0)
        >>> scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        >>> scaler.scale(model(torch.ones(4).half()).float()).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
        >>> optimizer.steps, round(optimizer.grad_norm, 3)
        (1, 2.236)

    Paper: Micikevicius et al., Mixed Precision Training, arXiv 1710.03740.
    """

    grad_norm: float | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0.0,
        optimized_update: bool = True,
        *,
        clip_norm: float | None = None,
        max_skips: int = 32,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = {"optimized_update": optimized_update, "clip_norm": clip_norm}
        super().__init__(params, {**defaults, **options}, max_skips)

    def _propose(self, batches: list[Batch], rows: int, grad_factor: float) -> Measured:
        squares = SquareSums(rows)
        for batch in batches:
            squares.add(batch.rows, batch.gradients(grad_factor))

        def apply(moving: list[Batch], sums: Table, step_numbers: dict[int, int]) -> None:
            self.grad_norm = norm = math.sqrt(math.fsum(sums[:, 0]))
            for batch in moving:
                bound = batch.group["clip_norm"]
                clipping = bound / norm if bound is not None and norm > bound else 1.0
                _update(batch, [step_numbers[row] for row in batch.rows], grad_factor * clipping)

        return [squares.read()], apply


def _update(batch: Batch, step_numbers: list[int], grad_factor: float) -> None:
    group, lr = batch.group, float(batch.group["lr"])
    corrections = [bias_corrections(group, step) for step in step_numbers]
    # torch's form, m / (sqrt(v) / second + eps), is the same but for a factor on eps.
    eps = [group["eps"] * (1 if group["optimized_update"] else second) for _, second in corrections]
    m, v = batch.next_moments(grad_factor, in_place=True)
    denominators = torch._foreach_sqrt(v)
    torch._foreach_add_(denominators, list(map(batch.usable_eps, eps)))
    weights = batch.exact_weights()
    if decay := float(group["weight_decay"]):
        torch._foreach_mul_(weights, 1 - lr * decay)
    torch._foreach_addcdiv_(weights, m, denominators, [-lr * second / first for first, second in corrections])
    batch.store(weights)
