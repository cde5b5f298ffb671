"""Which group a trainer has, and what TrainingArguments mean when its members may change."""

import functools
import inspect
import json
from typing import Any, TypeVar

from transformers import TrainingArguments

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, warn
from thinwire.optim import ReplicatedOptimizer

T = TypeVar("T", bound=type)

# Whatever decides a worker's data, its rate, or when it calls on the others.
_EQUAL_ON_ALL = (
    *("max_steps", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("seed", "data_seed", "train_sampling_strategy", "lr_scheduler_type", "lr_scheduler_kwargs"),
    *("warmup_steps", "logging_strategy", "logging_steps", "logging_first_step", "eval_strategy"),
    *("eval_steps", "eval_delay", "save_strategy", "save_steps", "save_only_model", "save_total_limit"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better", "ddp_broadcast_buffers"),
    *("include_num_input_tokens_seen", "max_grad_norm"),
)


def taking_a_group(trainer_class: T) -> T:
    """Adds the keyword `group` to a trainer's constructor, which otherwise keeps its signature."""
    construct = trainer_class.__init__  # type: ignore[misc]
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, group: ElasticGroup | None = None, **kwargs: Any) -> None:
        if group is not None and not isinstance(group, ElasticGroup):
            raise InputError(f"group= takes a thinwire.ElasticGroup, not a {type(group).__name__}")
        arguments = signature.bind(self, *args, **kwargs).arguments
        self.group = group or _group_in(arguments)
        if self.group is not None and isinstance(arguments.get("model"), str):
            load_on_one_device(arguments.get("args"))
        construct(self, *args, **kwargs)

    keyword = inspect.Parameter(
        "group", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ElasticGroup | None
    )
    parameters = [*signature.parameters.values(), keyword]
    vars(__init__)["__signature__"] = signature.replace(parameters=parameters)
    trainer_class.__init__ = __init__  # type: ignore[misc]
    return trainer_class


def load_on_one_device(args: Any) -> None:
    """TRL spreads a model that it loads over all GPUs, unless it sees a process group."""
    if hasattr(args, "model_init_kwargs"):
        options = args.model_init_kwargs or {}
        if options.get("device_map", "auto") == "auto":
            args.model_init_kwargs = {**options, "device_map": None}


def _group_in(arguments: dict[str, Any]) -> ElasticGroup | None:
    recipe = arguments.get("optimizer_cls_and_kwargs")
    if recipe and isinstance(group := recipe[1].get("group"), ElasticGroup):
        return group
    return elastic_group_of(arguments.get("optimizers", [None])[0])


def elastic_group_of(optimizer: Any) -> ElasticGroup | None:
    inner = unwrap_optimizer(optimizer)
    group = inner.group_argument if isinstance(inner, ReplicatedOptimizer) else None
    return group if isinstance(group, ElasticGroup) else None


def check_arguments(args: TrainingArguments) -> None:
    accelerate, dealt = args.accelerator_config, "the group deals the batches"
    sampling = args.train_sampling_strategy
    refused = [
        (args.fsdp or args.deepspeed, "FSDP or DeepSpeed", "each voting worker holds the whole model"),
        (args.auto_find_batch_size, "auto_find_batch_size", "it would restart one worker alone"),
        (args.enable_jit_checkpoint, "enable_jit_checkpoint", "on SIGTERM a worker leaves, and others go on"),
        (sampling not in ("random", "sequential"), f"train_sampling_strategy={sampling}", dealt),
        (accelerate.split_batches, "split_batches", dealt),
        (accelerate.dispatch_batches, "dispatch_batches", dealt),
        (not args.dataloader_in_order, "dataloader_in_order=False", "batches would be skipped or repeated"),
        (args.ignore_data_skip, "ignore_data_skip", "a run resumes at its position in the data"),
    ]
    for is_set, name, reason in refused:
        if is_set:
            raise InputError(f"{name} cannot go with an ElasticGroup: {reason}")
    if args.dataloader_drop_last:
        warn("dataloader_drop_last has no effect on training: an epoch's last batch is filled from the next")
    if args.ddp_timeout != TrainingArguments.ddp_timeout:
        warn("ddp_timeout has no effect on an ElasticGroup: give it straggler_timeout")


def equal_on_all(args: TrainingArguments) -> dict[str, Any]:
    return dict(json.loads(json.dumps({name: getattr(args, name) for name in _EQUAL_ON_ALL}, default=str)))
