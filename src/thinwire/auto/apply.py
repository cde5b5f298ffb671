"""Applies a strategy's methods to a model, always in the same order."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.auto import precision
from thinwire.auto.layout import Groups, Layout, fit_layout
from thinwire.auto.methods import DTYPES, INEXACT, STAGES
from thinwire.auto.optimizers import for_replicas
from thinwire.auto.outside import Outside
from thinwire.auto.replace import replace_modules
from thinwire.auto.scaling import HiddenScaling
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import Task, first_loss, map_tensors
from thinwire.auto.tensor import find_plan, share_random_state, split_layers
from thinwire.comm import SoloGroup, resolve_group, sync_model
from thinwire.comm.shards import TENSOR
from thinwire.errors import warn
from thinwire.optim import LocalSGD
from thinwire.optim.local_sgd.inner import compensates, gets_masters
from thinwire.sharding import shard
from thinwire.sharding.blocks import checkpoint_blocks, find_blocks, recompute
from thinwire.sharding.casts import cast_weights


@dataclass
class Training:
    task: Task
    model: nn.Module
    optimizer: Optimizer | None
    loss_func: Callable[[Any, Any], Any] | None
    prepare_input: Callable[[Any, torch.device], Any]
    rate_share: float = 1.0  # of the rate of `optim_func`
    scaler: torch.amp.GradScaler | None = None

    def loss(self, batch: Any) -> torch.Tensor:
        assert self.loss_func is not None
        batch = self.prepare_input(
            map_tensors(torch.Tensor.clone, batch), self.task.device
        )  # it is used again
        return first_loss(self.loss_func(batch, self.task.forward(self.model, batch)))


def settle(wanted: Strategy, model: nn.Module, task: Task, world_size: int) -> Strategy:
    """What can be applied here. It changes nothing, so that a refusal leaves the model as it was."""
    strategy = copy.deepcopy(wanted)
    strategy.dropped = {}  # those of an earlier run
    fit_layout(strategy, world_size)
    layout = Layout.of(strategy)
    if obstacle := task.obstacle_to(layout.readers):
        raise ValueError(obstacle)
    for name in filter(strategy.__contains__, INEXACT):
        if task.optim_func is None:
            raise ValueError(f"{name} is the optimizer's work, so it needs optim_func")
    for name in filter(strategy.__contains__, ("half", "amp_native")):
        native = "fp16" if "bf16" in task.lacks else "bf16"
        if strategy[name].setdefault("dtype", native) == "bf16" != native:
            strategy._drop(name, 'not every GPU has bf16: use {"dtype": "fp16"}')
    if "fp8" in strategy and (obstacle := precision.obstacle_to_fp8(model, strategy["fp8"], task.lacks)):
        strategy._drop("fp8", obstacle)
    if layout.tensor > 1 and not find_plan(model, layout.tensor, strategy["tensor_parallel"].get("plan")):
        raise ValueError(f"tensor_parallel found no Linear layer that divides among {layout.tensor} ranks")
    for name in filter(strategy.__contains__, STAGES):
        find_blocks(model, strategy[name].get("atorch_wrap_cls", []))
    if "checkpoint" in strategy and not find_blocks(model, strategy["checkpoint"].get("wrap_class")):
        strategy._drop("checkpoint", "found no blocks: name their classes")
    return strategy


def apply(strategy: Strategy, model: nn.Module, task: Task, groups: Groups) -> Training:
    """Changes `model` in place, and adds what it found to the reasons of `strategy`, which is settled."""
    layout, device = groups.layout, task.device
    _change_layers(strategy, model)
    is_sharded = layout.zero * layout.tensor > 1
    mesh = groups.mesh(device) if is_sharded else None
    if mesh is not None and layout.tensor > 1:
        plan = find_plan(model, layout.tensor, strategy["tensor_parallel"].get("plan"))
        split_layers(model, mesh[TENSOR], plan)
        share_random_state(groups.by_dimension["tensor"], device)
        strategy._add_reason("tensor_parallel", f"split {len(plan)} layers")
    if "checkpoint" in strategy:
        _checkpoint(strategy, model)
    amp = DTYPES[strategy["amp_native"]["dtype"]] if "amp_native" in strategy else None
    if amp is not None:
        precision.autocast_forward(model, device, amp)

    averages = not any(name in strategy for name in INEXACT)
    replicas, outer = groups.by_dimension.get("data"), model
    if is_sharded:
        method = next(filter(strategy.__contains__, STAGES), None)
        stage, blocks = (STAGES[method], strategy[method].get("atorch_wrap_cls")) if method else (1, None)
        syncs = averages or replicas is None
        shard(model, mesh, stage=stage, sync_replicas=syncs, blocks=blocks, compute_dtype=amp)
    else:
        model.to(device)
        if replicas is not None and averages:
            options: dict[str, Any] = {
                "find_unused_parameters": task.find_unused_parameters,
                "gradient_as_bucket_view": True,
            }
            sync_model(model, replicas)  # unlike DDP's broadcast, it sends nothing if they are equal
            outer = DistributedDataParallel(model, process_group=replicas, init_sync=False, **options)
        elif replicas is not None:
            sync_model(model, replicas)
    if "native_dynamo" in strategy:
        outer.compile(**strategy["native_dynamo"])

    training = Training(task, outer, task.optimizer(model), task.loss_func, task.prepare_input)
    if training.optimizer is not None:
        training.optimizer, training.rate_share = for_replicas(
            training.optimizer, model, strategy, replicas or SoloGroup(), is_scheduled=bool(task.scheduler)
        )
    if layout.world_size > 1 and not task.is_rehearsal:
        _cover_outside(training, model, groups, averages=averages)
    return _with_precision(training, model, strategy)


def _cover_outside(training: Training, model: nn.Module, groups: Groups, *, averages: bool) -> None:
    under_ddp = isinstance(training.model, DistributedDataParallel)
    # An optimizer that votes or meets in rounds looks after the whole model itself.
    reduced = [p for p in model.parameters() if not averages or (under_ddp and p.requires_grad)]
    lines = [
        line for name, line in groups.by_dimension.items() if line.size() > 1 and (averages or name != "data")
    ]
    world = resolve_group(None, near=torch.empty(0, device=training.task.device))
    outside = Outside(model, training.optimizer, training.task, world, reduced, lines)
    if training.loss_func is not None:
        training.loss_func = outside.around(training.loss_func)
    if training.optimizer is not None:  # so that it lives as long as either
        vars(training.optimizer)["_outside"] = outside


def _change_layers(strategy: Strategy, model: nn.Module) -> None:
    if "module_replace" in strategy:
        if done := replace_modules(model):
            listed = ", ".join(what + f" ({count})" * (count > 1) for what, count in done.items())
            strategy._add_reason("module_replace", f"replaced {listed}")
        else:
            strategy._drop(
                "module_replace", "the model has no plain attention or norm, nor a registered class"
            )
    if "half" in strategy:
        cast_weights(model, DTYPES[strategy["half"]["dtype"]])
    if "fp8" in strategy:
        strategy._add_reason("fp8", f"converted {precision.convert_to_fp8(model, strategy['fp8'])} layers")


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
    strategy._add_reason("checkpoint", f"recomputes {len(blocks)} blocks")


def _with_precision(training: Training, model: nn.Module, strategy: Strategy) -> Training:
    name = next(filter(strategy.__contains__, ("half", "amp_native")), None)
    if name is None:
        return training
    dtype, optimizer = DTYPES[strategy[name]["dtype"]], training.optimizer
    if name == "half":
        prepare = training.prepare_input
        training.prepare_input = lambda batch, device: map_tensors(
            lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, prepare(batch, device)
        )
    elif training.loss_func is not None:
        training.loss_func = precision.autocast(training.loss_func, training.task.device, dtype)
    inner = optimizer.inner if isinstance(optimizer, LocalSGD) else optimizer
    has_masters = isinstance(optimizer, LocalSGD) and gets_masters(optimizer.inner)
    if name == "half" and inner is not None and not (compensates(inner) or has_masters):
        warn(
            f"under half, {type(inner).__name__} steps in 16 bits with no loss scaling, so small updates "
            "are lost. thinwire's optimizers, such as AdamFP16, keep them"
        )
    elif dtype == torch.float16 and optimizer is not None and training.loss_func is not None:
        scaling = HiddenScaling(model, optimizer, training.task, reveals=name == "amp_native")
        training.loss_func, training.scaler = scaling.around(training.loss_func), scaling.scaler
    elif dtype == torch.float16:
        warn("fp16 losses are not scaled, since that needs both optim_func and loss_func")
    return training
