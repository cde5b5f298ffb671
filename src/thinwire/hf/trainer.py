"""The mixin that makes a Trainer vote. It leaves the training loop alone, and hands the work to callbacks."""

import contextlib
import functools
import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError
from thinwire.hf.arguments import adapt_to_voting, check_own_data, load_on_one_device
from thinwire.hf.balance import BalancedSteps
from thinwire.hf.checkpoints.loading import CheckpointLoader
from thinwire.hf.checkpoints.saving import CheckpointSaver
from thinwire.hf.data.balanced import BalancedProgress
from thinwire.hf.data.counted_progress import CountedProgress
from thinwire.hf.data.elastic_progress import ElasticProgress
from thinwire.hf.data.fixed_progress import fixed_progress
from thinwire.hf.data.progress import DataProgress
from thinwire.hf.evaluation import SharedEvaluation
from thinwire.hf.gradients import GradientNorm
from thinwire.hf.membership import MembershipCallback
from thinwire.hf.metrics import LocalMetrics
from thinwire.hf.optimizers import (
    OptimizerFactory,
    check_optimizer,
    elastic_group_of,
    optimizer_cls_and_kwargs,
)
from thinwire.hf.private_api import PrivateHooks, overriding
from thinwire.hf.replicas import has_common_weights, sync_buffers, sync_models
from thinwire.sharding.casts import cast_weights
from thinwire.train.balance import AccumulationBalancer
from thinwire.train.metric_names import PASSES

T = TypeVar("T", bound=type)


class ThinwireMixin(PrivateHooks):
    """Put it before a Trainer class.

    Attributes:
        votes: gradients stay on each worker, and the optimizer alone talks. If False, the trainer keeps DDP
            and any optimizer, and gains only the safe checkpoints and the place in the data.
        group: None means torch's default process group.
        own_data: each machine of an elastic run may have other training data. All must say the same.
        balance: under a vote, passes move from slow workers to fast ones. All must say the same.
        balancer: of the run in progress, with `balance`.
    """

    votes = True
    balancer: AccumulationBalancer | None = None
    model_wrapped: nn.Module

    def __init__(
        self,
        *args: Any,
        group: ElasticGroup | None = None,
        own_data: bool = False,
        balance: bool = False,
        **kwargs: Any,
    ) -> None:
        if group is not None and not isinstance(group, ElasticGroup):
            raise InputError(f"group= takes a thinwire.ElasticGroup, not a {type(group).__name__}")
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        optimizer, _ = given.get("optimizers", (None, None))
        self.group = group or elastic_group_of(optimizer, given.get("optimizer_cls_and_kwargs"))
        if self.group is not None and isinstance(given.get("model"), str):
            load_on_one_device(given.get("args"))
        self.own_data, self.balance = own_data, balance
        self._shared_evaluation = SharedEvaluation(self)
        self._checkpoint_saver = CheckpointSaver(self)
        self._checkpoint_loader = CheckpointLoader(self)
        self._optimizer_factory = OptimizerFactory(self)
        self._local_metrics = LocalMetrics(self)
        self._gradient_norm = GradientNorm(self)
        self._membership = MembershipCallback(self, self._local_metrics)
        self._own_callbacks: list[Any] = []
        super().__init__(*args, **kwargs)
        if own_data:
            check_own_data(self.args, self.group)
        self._progress = DataProgress(self, None, self._checkpoint_loader)  # each run replaces it
        if self.votes and self.optimizer is not None:
            check_optimizer(self)

    def create_accelerator_and_postprocess(self) -> None:
        # The first hook of the constructor, and the last moment at which the arguments can change.
        if self.votes:
            adapt_to_voting(self.args, self.group)
        super().create_accelerator_and_postprocess()
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled or self.accelerator.parallelism_config
        if self.votes and is_sharded:
            raise InputError(
                "each voting worker holds the whole model: turn off FSDP, DeepSpeed and parallelism_config"
            )

    @classmethod
    def get_optimizer_cls_and_kwargs(cls, args: TrainingArguments, model: Any = None) -> Any:
        choose = optimizer_cls_and_kwargs if cls.votes else super().get_optimizer_cls_and_kwargs
        return choose(args, model)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        create = functools.partial(super().create_optimizer, *args, **kwargs)
        return self._optimizer_factory.create(create) if self.votes else create()

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        self._progress.scheduler_is_given = self.lr_scheduler is not None
        return super().create_scheduler(*args, **kwargs)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._checkpoint_loader.choose(resume_from_checkpoint)
        self._checkpoint_saver.save_on_every_disk()
        return super().train(checkpoint, *args, **kwargs)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """The first hook of each run that sees the loader."""
        self._balanced_steps = steps = BalancedSteps(self) if self.balance else None
        self.balancer = steps.balancer if steps else None
        follow: Any = BalancedProgress if self.balance else fixed_progress
        if self.group is not None:
            optimizer = unwrap_optimizer(self.optimizer or self.create_optimizer())
            follow = CountedProgress if getattr(optimizer, "counts_samples", False) else ElasticProgress
        self._progress = follow(self, dataloader, self._checkpoint_loader)
        # They begin in this order, and before the user's callbacks, which then see the resumed run.
        own: list[Any] = [] if self.group is None else [self._membership]
        own += [self._checkpoint_loader, self._progress]
        own += [self._local_metrics, self._gradient_norm] if self.votes else []
        own += [steps] if steps else []
        callbacks = self.callback_handler.callbacks
        callbacks[:] = own + [each for each in callbacks if each not in self._own_callbacks]
        self._own_callbacks = own
        if self.votes:
            sync_models(self)
        if self.votes and args.world_size > 1:
            # "Evaluation mode" gives autocast and torch.compile. The Trainer then adds no DDP.
            self.model_wrapped = self.accelerator.prepare_model(self.model_wrapped, evaluation_mode=True)
        return self._progress.plan(functools.partial(super().set_initial_training_values, args, dataloader))

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaging_locally():
            batches, tokens = super().get_batch_samples(*args, **kwargs)
        self._progress.count(len(batches))
        self._local_metrics.weight_of_step = len(batches) * self.args.train_batch_size
        if not (self.votes and isinstance(tokens, Tensor)):
            return batches, tokens
        if batches and self.args.average_tokens_across_devices:
            self._local_metrics.weight_of_step = tokens.sum()
        return batches, tokens.clamp(min=1)  # with no labelled token the loss is 0, and not 0 / 0

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = unwrap_optimizer(self.optimizer)
        overlaps = self._optimizer_factory.overlaps and self.accelerator.sync_gradients
        with optimizer.overlap() if overlaps else contextlib.nullcontext(), self._averaging_locally():
            return super().training_step(*args, **kwargs)

    def _averaging_locally(self) -> contextlib.AbstractContextManager[None]:
        """Scaling a worker's loss does not change its signs, so the tokens of all matter only to a log."""
        return overriding(self.args, **({"average_tokens_across_devices": False} if self.votes else {}))

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with self._local_metrics.measuring(inputs) if self.votes else contextlib.nullcontext():
            return super().compute_loss(model, inputs, *args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        count = super().floating_point_ops
        return self._local_metrics.count_flops(inputs, count) if self.votes else int(count(inputs))

    def store_flos(self) -> None:
        if not self.votes:  # otherwise they are merged with the other counts
            super().store_flos()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.group is not None:
            self._membership.follow_first_member()
        self._local_metrics.add_traffic(logs)
        if self.balancer is not None and "loss" in logs:
            logs[PASSES] = self.current_gradient_accumulation_steps
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        def loop(loader: Any) -> Any:
            return super(ThinwireMixin, self).evaluation_loop(loader, description, *args, **kwargs)

        if not self.votes:
            return loop(dataloader)
        if (self.args.fp16_full_eval or self.args.bf16_full_eval) and not self.is_in_train:
            # The Trainer's own cast would round the rotary tables.
            dtype = torch.float16 if self.args.fp16_full_eval else torch.bfloat16
            cast_weights(self.model.to(self.args.device), dtype)
        sync_buffers(self)
        if has_common_weights(self):
            self.model_wrapped.eval()  # the optimizer watches this one, and the Trainer may go past it
        with overriding(self.args, fp16_full_eval=False, bf16_full_eval=False):
            if self.group is None:
                return loop(dataloader)
            # A subclass may hide `compute_metrics`, and work on the predictions itself.
            only_loss = kwargs.get("prediction_loss_only") or any(args[:1]) or self.args.prediction_loss_only
            predicts = description != "Evaluation" or (self.compute_metrics is None and not only_loss)
            prefix = kwargs.get("metric_key_prefix", "eval")
            return self._shared_evaluation.run(loop, dataloader, prefix, needs_predictions=predicts)


def with_parent_signature(trainer_class: T) -> T:
    """Makes `help` and `inspect` show the arguments of the Trainer class, and the mixin's own."""
    parent = trainer_class.__bases__[-1].__init__  # type: ignore[misc]

    @functools.wraps(parent)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        ThinwireMixin.__init__(self, *args, **kwargs)

    signature = inspect.signature(parent)
    own = [
        each
        for each in inspect.signature(ThinwireMixin).parameters.values()
        if each.kind is each.KEYWORD_ONLY
    ]
    vars(__init__)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), *own])
    trainer_class.__init__ = __init__  # type: ignore[misc]
    return trainer_class


@functools.cache
def resumable(trainer_class: type) -> type:
    """That Trainer class with DDP as it is, and with the Async trainers' checkpoints and resume."""
    return type(trainer_class.__name__, (ThinwireMixin, trainer_class), {"votes": False})


@with_parent_signature
class AsyncTrainer(ThinwireMixin, Trainer):
    """`transformers.Trainer` for slow links: gradients stay on each worker, and there is no DDP.

    It takes the Trainer's arguments, and three more, which must be the same on every worker. It builds the
    optimizer that `optim_args` names, by default `Lion`. You may pass any `VotingOptimizer`, `StreamingMuon`
    or `LocalSGD` instead, in `optimizers=` or `optimizer_cls_and_kwargs=`. Any other is refused, since the
    workers' weights would drift apart, and so is one that misses a trainable parameter.

    Some `TrainingArguments` change their meaning:

    - `max_grad_norm` clips each worker's own gradient.
    - `average_tokens_across_devices` applies only to logs and evaluation.
    - `adam_beta1` and `adam_beta2` become `betas`. If `adam_beta2` is left at 0.999, the optimizer's own
      default is used.
    - `optim` names the inner optimizer of local SGD. Other methods warn that it has no effect.
    - `use_cpu` is set under torchrun without a GPU, and `save_on_each_node` if hosts share no disk.
    - `dispatch_batches` is off unless you turn it on.
    - FSDP, DeepSpeed, `parallelism_config` and `auto_find_batch_size` are refused.

    A step that is skipped for an inf or NaN counts towards `max_steps`. A callback that stops the run must
    decide alike on all workers, for example by the step or by an evaluation's metrics. Under streaming, the
    trainer uses all but the first five numbers of `optimizer.note`.

    Args:
        group: an `ElasticGroup`, with which training goes on when workers die, leave or join. Your own
            sampler or training loader is then refused. A new worker reads no checkpoint: the others send it
            the weights, the `TrainerState` and the state of callbacks. It is refused if its seeds, length
            of data, schedule or intervals differ.
        own_data: each machine of an elastic run may have another `train_dataset`. Such a run has no epochs,
            so it needs `max_steps`, and must log, evaluate and save by steps.
        balance: under a vote, moves forward passes from slow workers to fast ones. Each worker takes at
            least one, so give a small batch and a `gradient_accumulation_steps` above 1. The weights then
            depend on the timing, and do not repeat bit for bit.

    Examples:
        ```python
        args = TrainingArguments("out", optim_args="optimizer=streaming")
        AsyncTrainer(model=model, args=args, train_dataset=data).train()
        ```
    """
