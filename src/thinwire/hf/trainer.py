"""The mixin that makes a Trainer vote. It overrides hooks, and leaves the training loop alone."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import Trainer

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.comm import sync_model
from thinwire.errors import InputError
from thinwire.exchange import Activity
from thinwire.hf.arguments import adapt_to_voting
from thinwire.hf.elastic.loop import ElasticLoopMixin
from thinwire.hf.elastic.options import elastic_group_of, taking_a_group
from thinwire.hf.mixin_base import overriding
from thinwire.hf.optimizers import OptimizerMixin
from thinwire.hf.thrift import ThriftMixin
from thinwire.hf.worker_state import WorkerStateMixin
from thinwire.optim import ReplicatedOptimizer
from thinwire.sharding.casts import cast_weights


class VotingMixin(OptimizerMixin, ThriftMixin, ElasticLoopMixin, WorkerStateMixin):
    """Put it before a Trainer class: gradients then stay on each worker, and the optimizer alone talks."""

    def create_accelerator_and_postprocess(self) -> None:
        # The first hook of the constructor, and the last moment at which the arguments can change.
        adapt_to_voting(self.args, self.group)
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.accelerator.parallelism_config:
            raise InputError(
                "each voting worker holds the whole model: turn off FSDP, DeepSpeed and parallelism_config"
            )

    def _validate_args(self) -> None:
        super()._validate_args()
        if self.optimizer is not None:
            self._check_optimizer()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        if not any(param.requires_grad for param in self.model.parameters()):
            raise InputError(
                "the model has no trainable parameter: all are frozen. Set requires_grad=True on some, or "
                "load an adapter with is_trainable=True"
            )
        optimizer: Optimizer = super().create_optimizer(*args, **kwargs)
        self._check_optimizer()
        self._begin_counting()
        return optimizer

    def _check_optimizer(self) -> None:
        optimizer, name = unwrap_optimizer(self.optimizer), type(self).__name__
        kind = type(optimizer).__name__
        if not isinstance(optimizer, ReplicatedOptimizer):
            raise InputError(
                f"{name} sends no gradients, so with {kind} the workers would never meet. "
                "Pass a thinwire.Lion, Muon or LocalSGD, or no optimizer."
            )
        if elastic_group_of(optimizer) is not self.group:
            raise InputError(f"{name} and its {kind} have different groups: give both the same group=")
        if self.group is None and (members := optimizer.stats.members) != self.args.world_size:
            raise InputError(f"{kind}'s group has {members} of the {self.args.world_size} workers")
        held = {param for group in optimizer.param_groups for param in group["params"]}
        missed = [
            key for key, param in self.model.named_parameters() if param.requires_grad and param not in held
        ]
        if missed:
            raise InputError(
                f"the optimizer misses {len(missed)} trainable parameters, such as {missed[0]}. If it was "
                f"built before the adapters were added, pass no optimizer and {name} builds it."
            )

    def _wrap_model(self, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any) -> nn.Module:
        wrapped: nn.Module = super()._wrap_model(model, training, *args, **kwargs)
        if training and wrapped is model:
            # "Evaluation mode" gives autocast and torch.compile without DDP, and marks the model as prepared.
            wrapped = self.accelerator.prepare_model(model, evaluation_mode=True)
        if not training:
            self._sync_buffers()
            return wrapped
        for module in (self.model, getattr(self, "ref_model", None)):  # as DDP would at start-up
            if module is not None:
                sync_model(module, self.group)
        return wrapped

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self.control
        self._count_step()
        # The last evaluation and checkpoint are of the final model, and a best model must be one model.
        if control.should_training_stop or (control.should_evaluate and self.args.metric_for_best_model):
            self._end_the_round()
        if control.should_log or control.should_evaluate or control.should_save:
            self._merge_metrics()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's own cast for `bf16_full_eval` would round the rotary tables."""
        dtype = torch.float16 if self.args.fp16_full_eval else torch.bfloat16
        if (self.args.fp16_full_eval or self.args.bf16_full_eval) and not self.is_in_train:
            cast_weights(self.model.to(self.args.device), dtype)
        with overriding(self.args, fp16_full_eval=False, bf16_full_eval=False):
            return super().evaluation_loop(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._sync_buffers()
        super()._save_checkpoint(model, trial)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._meet_the_others()
        self._end_the_round()
        self._merge_metrics()
        self._sync_buffers()
        return super()._finalize_training(*args, **kwargs)

    def _meet_the_others(self) -> None:
        """A worker whose data ended early is named at once, where the others would wait for its vote."""
        optimizer = unwrap_optimizer(self.optimizer)
        assert isinstance(optimizer, ReplicatedOptimizer)
        optimizer.meet(Activity.FINISH)

    def _sync_buffers(self) -> None:
        """DDP sends the first worker's buffers before every forward pass. They matter only when read."""
        if self.args.ddp_broadcast_buffers is not False:
            sync_model(self.model, self.group, buffers_only=True)


@taking_a_group
class AsyncTrainer(VotingMixin, Trainer):
    """`transformers.Trainer`, with Distributed Lion in place of DDP. It takes the same arguments.

    Pass `optimizers=(thinwire.Lion(...), scheduler)`, or let it build Lion from `learning_rate` and
    `weight_decay`. Use a rate 3 to 10 times below AdamW's. `Muon` and `LocalSGD` can be passed too, or
    asked for in `optim_args`, as in "optimizer=muon,overlap=True".

    With `group=`, a `thinwire.ElasticGroup`, training goes on when workers die, leave or join.
    """
