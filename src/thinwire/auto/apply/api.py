"""Applies a strategy's methods to a model, always in the same order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire._utils.shards import TENSOR
from thinwire.auto.apply import precision
from thinwire.auto.apply.extra_parameters import ExtraParameters
from thinwire.auto.apply.loss_scaling import LossScaling
from thinwire.auto.apply.module_replace import replace_modules
from thinwire.auto.apply.optimizer import build_optimizer
from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.apply.scheduler import build_scheduler
from thinwire.auto.apply.tensor_parallel import find_plan, share_random_state, split_layers
from thinwire.auto.batches import Loader
from thinwire.auto.settings import DTYPES, INEXACT, STAGES, stage_of
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import LossFunc, Task
from thinwire.comm import sync_model
from thinwire.errors import warn
from thinwire.optim.local_sgd.state.inner import compensates, gets_masters
from thinwire.sharding import shard
from thinwire.sharding.blocks import checkpoint_blocks, find_blocks, recompute
from thinwire.sharding.casts import cast_weights
from thinwire.sharding.mesh import default_mesh


class Result(NamedTuple):
    """What the training loop needs. It unpacks in this order, and a part that was not asked for is None.

    Attributes:
        model: the module to call. Under DDP it wraps yours, so read your own attributes from yours.
        optim: the optimizer.
        dataloader: this rank's batches. Call its `set_epoch(epoch)` to shuffle anew.
        loss_func: takes the same two arguments as yours, and adds autocast and fp16 loss scaling. Add any
            other terms to its result, and call `backward()` once, on the sum.
        prepare_input: `prepare_input(batch, device)` moves a batch, and keeps its type.
        lr_scheduler: the scheduler.
        args: has "device", "grad_scaler" for fp16, and "data_rank" and "data_size", which take the place of
            the rank and the world size in a sampler of your own.
    """

    model: nn.Module
    optim: Optimizer | None
    dataloader: Loader | None
    loss_func: LossFunc | None
    prepare_input: Callable[[Any, torch.device], Any]
    lr_scheduler: Any
    args: dict[str, Any]


def apply(strategy: Strategy, model: nn.Module, task: Task, groups: ProcessGroups) -> Result:
    """Changes `model` in place, and adds what it found to the reasons of `strategy`, which is resolved.

    The result has no loader yet.
    """
    half, amp = (DTYPES[strategy[m]["dtype"]] if m in strategy else None for m in ("half", "amp_native"))
    _change_layers(strategy, model, half)
    outer = _distribute(strategy, model, task, groups, amp)
    if "native_dynamo" in strategy:
        outer.compile(**strategy["native_dynamo"])
    optimizer, rate_share = build_optimizer(strategy, model, task, groups.by_dimension.get("data"))

    loss_func, scaler, scheduler = task.loss_func, None, None
    if groups.by_dimension and not task.is_dry_run:
        extra = ExtraParameters(outer, optimizer, task, groups, averages=not strategy.one_of(INEXACT))
        loss_func = None if loss_func is None else extra.around(loss_func)
    if amp is not None and loss_func is not None:
        loss_func = precision.autocast(loss_func, task.device, amp)
    if half is not None and optimizer is not None and (rounding := _rounding_optimizer(optimizer)):
        warn(
            f"under half, {type(rounding).__name__} steps in 16 bits with no loss scaling, so small updates "
            "are lost. thinwire's optimizers, such as AdamFP16, keep them"
        )
    elif torch.float16 in (half, amp) and optimizer is not None and loss_func is not None:
        scaling = LossScaling(model, optimizer, task, unscales=half is None)
        loss_func, scaler = scaling.around(loss_func), scaling.scaler
    elif torch.float16 in (half, amp):
        warn("fp16 losses are not scaled, since that needs both optim_func and loss_func")

    if task.scheduler_func is not None and optimizer is not None:
        scheduler = build_scheduler(task.scheduler_func, optimizer, rate_share)
    prepare_input = task.prepare_input if half is None else precision.casting(task.prepare_input, half)
    args = {"device": task.device, "grad_scaler": scaler}
    return Result(outer, optimizer, None, loss_func, prepare_input, scheduler, args)


def _distribute(
    strategy: Strategy, model: nn.Module, task: Task, groups: ProcessGroups, amp: torch.dtype | None
) -> nn.Module:
    """Returns the model, or DDP around it. Checkpointing and autocast go between splitting and sharding."""
    layout, replicas = strategy.layout, groups.by_dimension.get("data")
    offload = "offload" in strategy
    mesh = groups.mesh() if "zero" in groups.by_dimension else None
    if mesh is None and offload:  # a worker alone
        mesh = default_mesh(task.device, offload=True)
    if mesh is not None and layout.tensor > 1:
        plan = find_plan(model, layout.tensor, strategy["tensor_parallel"].get("plan"))
        split_layers(model, mesh[TENSOR], plan)
        share_random_state(groups.by_dimension["tensor"], task.device)
        strategy.add_reason("tensor_parallel", f"split {len(plan)} layers")
    if "checkpoint" in strategy:
        _checkpoint(strategy, model)
    if amp is not None:
        precision.autocast_forward(model, task.device, amp)

    averages = replicas is None or not strategy.one_of(INEXACT)
    if mesh is not None:
        method = strategy.one_of(STAGES)
        stage, blocks = stage_of(strategy) or 1, strategy[method].get("atorch_wrap_cls") if method else None
        return shard(
            model,
            mesh,
            stage=stage,
            sync_replicas=averages,
            blocks=blocks,
            compute_dtype=amp,
            offload=offload,
        )
    model.to(task.device)
    if replicas is not None:
        sync_model(model, replicas)  # unlike DDP's broadcast, it sends nothing if they are equal
    if replicas is None or not averages:
        return model
    return DistributedDataParallel(
        model,
        process_group=replicas,
        init_sync=False,
        find_unused_parameters=task.find_unused_parameters,
        gradient_as_bucket_view=True,
    )


def _change_layers(strategy: Strategy, model: nn.Module, half: torch.dtype | None) -> None:
    if "module_replace" in strategy:
        if done := replace_modules(model):
            listed = ", ".join(what + f" ({count})" * (count > 1) for what, count in done.items())
            strategy.add_reason("module_replace", f"replaced {listed}")
        else:
            strategy.drop(
                "module_replace", "the model has no plain attention or norm, nor a registered class"
            )
    if half is not None:
        cast_weights(model, half)
    if "fp8" in strategy:
        strategy.add_reason("fp8", f"converted {precision.convert_to_fp8(model, strategy['fp8'])} layers")


def _checkpoint(strategy: Strategy, model: nn.Module) -> None:
    classes = strategy["checkpoint"].get("wrap_class")
    blocks = find_blocks(model, classes)
    # transformers' layers write to a cache, which only its own checkpointing turns off.
    are_its_layers = classes is None or all(hasattr(block, "gradient_checkpointing") for block in blocks)
    if are_its_layers and getattr(model, "supports_gradient_checkpointing", False):
        checkpoint_blocks(model, blocks)
        if not model.training:
            warn("the model is in eval mode, where transformers recomputes nothing: call model.train()")
    else:
        recompute(blocks)
        for module in model.modules():
            if getattr(config := getattr(module, "config", None), "use_cache", False):
                config.use_cache = False  # type: ignore[union-attr]
    strategy.add_reason("checkpoint", f"recomputes {len(blocks)} blocks")


def _rounding_optimizer(optimizer: Optimizer) -> Optimizer | None:
    """The one that would step 16-bit weights as they are. Local SGD keeps fp32 ones for most optimizers."""
    inner = getattr(optimizer, "inner", optimizer)
    return None if compensates(inner) or (inner is not optimizer and gets_masters(inner)) else inner
