"""Fits a strategy to the ranks, the hardware and the model, before anything is changed."""

import copy
import math

from torch import nn

from thinwire.auto.apply.precision import obstacle_to_fp8
from thinwire.auto.apply.tensor_parallel import find_plan
from thinwire.auto.settings import INEXACT, STAGES, require_compatible
from thinwire.auto.strategy import RankGrid, Strategy
from thinwire.auto.task import Task
from thinwire.sharding.blocks import find_blocks


def resolve(wanted: Strategy, model: nn.Module, task: Task, world_size: int) -> Strategy:
    """A copy that can be applied here. It drops methods that cannot run, and raises on impossible ones."""
    strategy = copy.deepcopy(wanted)
    strategy.dropped = {}  # those of an earlier run
    _fit_layout(strategy, world_size)
    layout = strategy.layout
    task.batches.require_divisible(layout.readers)
    if (inexact := strategy.one_of(INEXACT)) and task.optim_func is None:
        raise ValueError(f"{inexact} is the optimizer's work, so it needs optim_func")
    if precision := strategy.one_of(["half", "amp_native"]):
        native = "fp16" if "bf16" in task.missing_features else "bf16"
        if strategy[precision].setdefault("dtype", native) == "bf16" != native:
            strategy.drop(precision, 'not every GPU has bf16: use {"dtype": "fp16"}')
    if "fp8" in strategy and (obstacle := obstacle_to_fp8(model, strategy["fp8"], task.missing_features)):
        strategy.drop("fp8", obstacle)
    if layout.tensor > 1 and not find_plan(model, layout.tensor, strategy["tensor_parallel"].get("plan")):
        raise ValueError(f"tensor_parallel found no Linear layer that divides among {layout.tensor} ranks")
    if sharding := strategy.one_of(STAGES):
        find_blocks(model, strategy[sharding].get("atorch_wrap_cls", []))  # raises on an unknown class
    if "checkpoint" in strategy and not find_blocks(model, strategy["checkpoint"].get("wrap_class")):
        strategy.drop("checkpoint", "found no blocks: name their classes")
    return strategy


def _fit_layout(strategy: Strategy, world_size: int) -> None:
    """Gives `parallel_mode` sizes for these ranks, and adds or drops the methods that they call for."""
    sharding = strategy.one_of(STAGES)
    is_explicit = "parallel_mode" in strategy and "dims" in strategy["parallel_mode"]
    layout = strategy.layout
    if not is_explicit:
        if sharding and "tensor_parallel" in strategy and world_size > 1:
            raise ValueError(
                f'{sharding} with tensor_parallel needs parallel_mode sizes for "zero" and "tensor"'
            )
        layout = RankGrid(tensor=world_size) if "tensor_parallel" in strategy else RankGrid(data=world_size)
    elif layout.world_size != world_size:
        if strategy.world_size is None:
            raise ValueError(
                f"parallel_mode's sizes multiply to {layout.world_size}, not to {world_size} ranks"
            )
        layout = _resized(layout, world_size)
        strategy.reasons["parallel_mode"] = f"fitted from {strategy.world_size} ranks to {world_size}"
    is_resized = strategy.world_size not in (None, world_size)
    names_zero = is_explicit and "zero" in dict(strategy["parallel_mode"]["dims"])
    if sharding and not names_zero:
        order = tuple({"data": "zero", "zero": "data"}.get(name, name) for name in layout.order)
        layout = RankGrid(1, layout.data, layout.tensor, order)
    if layout.zero > 1 and not sharding:
        raise ValueError('the "zero" dimension needs a stage: add zero1, zero2 or fsdp')
    if layout.tensor > 1 and "tensor_parallel" not in strategy:
        strategy.put("tensor_parallel", {}, 'parallel_mode has a "tensor" dimension')
    require_compatible(strategy)
    divided = None if "offload" in strategy else sharding  # under offload, a stage matters on one rank too
    for name, dimension in ((divided, "zero"), ("tensor_parallel", "tensor")):
        if name and name in strategy and getattr(layout, dimension) == 1:
            strategy.drop(name, f'the "{dimension}" dimension has one rank')
    if (inexact := strategy.one_of(INEXACT)) and layout.data == 1 < world_size and not is_resized:
        raise ValueError(
            f"{inexact} works between replicas, and these ranks hold only one: give parallel_mode a "
            '"data" dimension too, as in ([("zero", 4), ("data", 2)], None)'
        )
    if world_size > 1:
        reason = None if "parallel_mode" in strategy else f"{world_size} ranks train one model"
        strategy.put("parallel_mode", {"dims": layout.dims()}, reason)
    elif "parallel_mode" in strategy:
        strategy.drop("parallel_mode", "there is one rank")
    strategy.world_size = world_size


def _resized(layout: RankGrid, world_size: int) -> RankGrid:
    """Shard and tensor groups were sized for a memory and a fast link, so it is the replicas that vary."""
    tensor = math.gcd(layout.tensor, world_size)
    rest = world_size // tensor
    zero = rest if layout.data == 1 < layout.zero else math.gcd(layout.zero, rest)
    return RankGrid(rest // zero, zero, tensor, layout.order)
