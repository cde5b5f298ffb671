"""Spares a step the Trainer's passes over the model and the gradients that would change nothing."""

from typing import Any

from torch import Tensor, nn
from transformers import TrainerCallback

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.hf.mixin_base import TrainerMixin
from thinwire.optim import VotingOptimizer


class ThriftMixin(TrainerMixin):
    """Weights and logs stay the same, unless an optimizer's hook edits gradients: their norm may be later."""

    _flops_per_token = 0
    _unmeasured: list[Tensor] | None = None  # the last step's gradients, in case a log wants their norm
    _late_norm: Tensor | None = None

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """The Trainer would count the model's parameters for each batch."""
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if not (isinstance(tokens, Tensor) and tokens.numel()):
            return int(super().floating_point_ops(inputs))
        if not self._flops_per_token:
            self._flops_per_token = super().floating_point_ops(inputs) // tokens.numel()
        return self._flops_per_token * tokens.numel()

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        params, bound = list(model.parameters()), self.args.max_grad_norm
        norm: Tensor = self.accelerator.clip_grad_norm_(params, float("inf"))  # unscales and measures
        # torch multiplies even by 1, so that the host need not wait for a GPU.
        if not (norm.is_cpu and bound / (norm + 1e-6) >= 1):
            nn.utils.clip_grads_with_norm_(params, bound, norm)
        return norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """Without clipping only a log reads the norm, and a vote leaves the gradients as they were."""
        votes = isinstance(unwrap_optimizer(self.optimizer), VotingOptimizer)
        may_edit = any(map(_acts_before_the_step, self.callback_handler.callbacks))
        if grad_norm is not None or not votes or may_edit or self.accelerator.scaler is not None:
            return super()._get_grad_norm(model, grad_norm)
        self._unmeasured = [param.grad for param in model.parameters() if param.grad is not None]
        return None

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        control = self.control
        if control.should_log or control.should_evaluate or control.should_save:
            self._flops_per_token = 0  # in case the model has grown
            if self._unmeasured is not None:  # also without a log, to free their memory
                self._late_norm, self._unmeasured = nn.utils.get_total_norm(self._unmeasured), None
        grad_norm = self._late_norm if grad_norm is None else grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._unmeasured = self._late_norm = None
        return super().training_step(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._unmeasured, self._flops_per_token = None, 0
        return super()._finalize_training(*args, **kwargs)


def _acts_before_the_step(callback: TrainerCallback) -> bool:
    return (
        getattr(callback.on_pre_optimizer_step, "__func__", None) is not TrainerCallback.on_pre_optimizer_step
    )
