"""Applies a strategy's methods to a model, always in the same order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire._utils.shards import TENSOR
from thinwire.auto.apply import precision
from thinwire.auto.apply.extra_parameters import ExtraParameters
from thinwire.auto.apply.loss_scaling import LossScaling
from thinwire.auto.apply.module_replace import replace_modules
from thinwire.auto.apply.optimizer import adapt_optimizer
from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.apply.tensor_parallel import find_plan, share_random_state, split_layers
from thinwire.auto.batches import map_tensors
from thinwire.auto.settings import DTYPES, INEXACT, STAGES
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import LossFunc, Task
from thinwire.comm import SoloGroup, sync_model
from thinwire.errors import warn
from thinwire.optim.local_sgd.inner import compensates, gets_masters
from thinwire.sharding import shard
from thinwire.sharding.blocks import checkpoint_blocks, find_blocks, recompute
from thinwire.sharding.casts import cast_weights


@dataclass
class Applied:
    """The model, optimizer and functions that a loop uses under a strategy."""

    model: nn.Module
    optimizer: Optimizer | None
    loss_func: LossFunc | None
    prepare_input: Callable[[Any, torch.device], Any]
    rate_share: float = 1.0  # of the rate of `optim_func`
    scaler: torch.amp.GradScaler | None = None


def apply(strategy: Strategy, model: nn.Module, task: Task, groups: ProcessGroups) -> Applied:
    """Changes `model` in place, and adds what it found to the reasons of `strategy`, which is resolved."""
    _change_layers(strategy, model)
    outer = _distribute(strategy, model, task, groups)
    if "native_dynamo" in strategy:
        outer.compile(**strategy["native_dynamo"])
    applied = Applied(outer, task.build_optimizer(model), task.loss_func, task.prepare_input)
    if applied.optimizer is not None:
        replicas = groups.by_dimension.get("data") or SoloGroup()
        applied.optimizer, applied.rate_share = adapt_optimizer(
            applied.optimizer, model, strategy, replicas, has_scheduler=task.has_scheduler
        )
    if groups.by_dimension and not task.is_dry_run:
        extra = ExtraParameters(outer, applied.optimizer, task, groups, averages=not strategy.one_of(INEXACT))
        applied.loss_func = None if task.loss_func is None else extra.around(task.loss_func)
    if name := strategy.one_of(["half", "amp_native"]):
        _use_16_bits(applied, model, task, DTYPES[strategy[name]["dtype"]], is_half=name == "half")
    return applied


def _distribute(strategy: Strategy, model: nn.Module, task: Task, groups: ProcessGroups) -> nn.Module:
    """Returns the model, or DDP around it. Checkpointing and autocast go between splitting and sharding."""
    layout, replicas = strategy.layout, groups.by_dimension.get("data")
    mesh = groups.mesh() if layout.zero * layout.tensor > 1 else None
    if mesh is not None and layout.tensor > 1:
        plan = find_plan(model, layout.tensor, strategy["tensor_parallel"].get("plan"))
        split_layers(model, mesh[TENSOR], plan)
        share_random_state(groups.by_dimension["tensor"], task.device)
        strategy.add_reason("tensor_parallel", f"split {len(plan)} layers")
    if "checkpoint" in strategy:
        _checkpoint(strategy, model)
    amp = DTYPES[strategy["amp_native"]["dtype"]] if "amp_native" in strategy else None
    if amp is not None:
        precision.autocast_forward(model, task.device, amp)

    averages = replicas is None or not strategy.one_of(INEXACT)
    if mesh is not None:
        method = strategy.one_of(STAGES)
        stage, blocks = (STAGES[method], strategy[method].get("atorch_wrap_cls")) if method else (1, None)
        return shard(model, mesh, stage=stage, sync_replicas=averages, blocks=blocks, compute_dtype=amp)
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


def _change_layers(strategy: Strategy, model: nn.Module) -> None:
    if "module_replace" in strategy:
        if done := replace_modules(model):
            listed = ", ".join(what + f" ({count})" * (count > 1) for what, count in done.items())
            strategy.add_reason("module_replace", f"replaced {listed}")
        else:
            strategy.drop(
                "module_replace", "the model has no plain attention or norm, nor a registered class"
            )
    if "half" in strategy:
        cast_weights(model, DTYPES[strategy["half"]["dtype"]])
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


def _use_16_bits(applied: Applied, model: nn.Module, task: Task, dtype: torch.dtype, is_half: bool) -> None:
    """Casts the inputs under `half`, or autocasts the loss under `amp_native`. Scales an fp16 loss."""
    optimizer = applied.optimizer
    if is_half:
        applied.prepare_input = lambda batch, device: map_tensors(
            lambda t: t.to(dtype) if t.is_floating_point() else t, task.prepare_input(batch, device)
        )
    elif applied.loss_func is not None:
        applied.loss_func = precision.autocast(applied.loss_func, task.device, dtype)
    inner = getattr(optimizer, "inner", optimizer)  # local SGD keeps fp32 weights for most inner optimizers
    if is_half and inner and not (compensates(inner) or (inner is not optimizer and gets_masters(inner))):
        warn(
            f"under half, {type(inner).__name__} steps in 16 bits with no loss scaling, so small updates "
            "are lost. thinwire's optimizers, such as AdamFP16, keep them"
        )
    elif dtype == torch.float16 and optimizer is not None and applied.loss_func is not None:
        scaling = LossScaling(model, optimizer, task, unscales=not is_half)
        applied.loss_func, applied.scaler = scaling.around(applied.loss_func), scaling.scaler
    elif dtype == torch.float16:
        warn("fp16 losses are not scaled, since that needs both optim_func and loss_func")
