"""Measures the model's plain training step, which is what the cost model starts from."""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.apply.resolve import resolve
from thinwire.auto.apply.tensor_parallel import find_plan, is_linear
from thinwire.auto.cost.cluster import clock
from thinwire.auto.cost.workload import TensorSplit, Workload
from thinwire.auto.search.candidates import SearchSpace, divisors
from thinwire.auto.search.sandbox import TrialModel, describe, sandbox
from thinwire.auto.settings import STAGES, Config
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import Task
from thinwire.comm import Group
from thinwire.errors import ThinwireError
from thinwire.sharding.blocks import find_blocks

T = TypeVar("T")

OPTIMIZER_SAMPLE = 2**24  # parameters
_LAYER_METHODS = ("module_replace", "half", "fp8", "amp_native")
_TOPIC, _OUT_OF_MEMORY = "the profile", "out of memory"


@dataclass(frozen=True)
class ModelProfile:
    """It is equal on all ranks.

    Attributes:
        extras: methods that seldom hurt. Every candidate has them, and then the best is tried without each.
        obstacle: why there can be no dry run.
    """

    workload: Workload
    extras: dict[str, Config] = field(default_factory=dict)
    obstacle: str | None = None
    notes: list[str] = field(default_factory=list)


def profile(model: nn.Module, task: Task, world: Group, space: SearchSpace, seconds: float) -> ModelProfile:
    """Times plain steps for about `seconds`. If they fail, so does this, since no strategy would help."""

    def start(strategy: Strategy) -> _Profiler:
        trial = TrialModel(strategy, model, task, ProcessGroups(strategy, task.device), world.size)
        return _Profiler(trial, _blocks(trial.model, space), task.device)

    with sandbox(task.device):
        plans = _tensor_plans(model, task, space, world.size)
        unmeasured = Workload.of_model(model, _blocks(model, space))
        unmeasured = replace(unmeasured, splits=dict.fromkeys(plans, TensorSplit()))
        if obstacle := next(filter(None, world.share(_TOPIC, _obstacle(model, task))), None):
            return ModelProfile(unmeasured, obstacle=obstacle)
        suits_amp = "fast 16 bits" not in task.missing_features and "half" not in space.forced
        names = ["module_replace", "amp_native"] if suits_amp else ["module_replace"]
        extras: dict[str, Config] = {n: {} for n in names if n not in (*space.excluded, *space.forced)}
        layers = {name: config for name, config in space.forced.items() if name in _LAYER_METHODS}
        notes: list[str] = []
        while True:
            strategy = resolve(Strategy({**extras, **layers}), model, task, 1)
            try:
                workload = _time(_on_all(world, partial(start, strategy)), world, plans, seconds)
                return ModelProfile(workload, {name: {} for name in extras if name in strategy}, notes=notes)
            except torch.OutOfMemoryError:
                note = "A plain step does not fit, so compute is not predicted."
                return ModelProfile(unmeasured, extras, notes=[note])
            except Exception as error:
                if not extras:
                    raise
                cause = world.share(_TOPIC, describe(error))[0]
                notes.append(f"Left out {extras.popitem()[0]}, since a step failed: {cause}")


def _obstacle(model: nn.Module, task: Task) -> str | None:
    """Why this rank cannot train a copy of the model. The test copy shares the weights, to need no memory."""
    if not task.can_run:
        return "that needs loss_func, and sample_batch or an indexed dataset"
    try:
        copy.deepcopy(model, {id(t): t for t in model.parameters() if type(t) is nn.Parameter})
    except (RuntimeError, TypeError) as error:
        return f"the model cannot be copied ({describe(error)})"
    return None


def _time(profiler: "_Profiler", world: Group, plans: dict[int, dict[str, str]], seconds: float) -> Workload:
    """Returns the times of the slowest rank, with the memory of the fullest."""
    began, steps, count = time.monotonic(), 0, 1
    while count > 0:  # all take as many steps, since the model or the loss may hold collectives of its own
        _on_all(world, partial(profiler.time_steps, count))
        steps, spent = steps + count, max(world.share(_TOPIC, time.monotonic() - began))
        count = min(4 * steps, int((seconds - spent) * steps / spent))
    everyone = world.share(_TOPIC, asdict(own := profiler.result(plans)))
    slowest = max(everyone, key=lambda one: one["forward"] + one["backward"] + one["optimizer"])
    figures = {key: slowest[key] for key in ("forward", "backward", "optimizer")}
    for key in ("state_size", "activations", "block_activations"):
        figures[key] = max(one[key] for one in everyone)
    figures["splits"] = {int(size): TensorSplit(**one) for size, one in slowest["splits"].items()}
    return replace(own, **figures)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _on_all(world: Group, action: Callable[[], T]) -> T:
    """If it fails on any rank it raises on all, and on that one with its own traceback."""
    try:
        result = action()
    except Exception as error:
        reports = world.share(_TOPIC, _OUT_OF_MEMORY if _is_out_of_memory(error) else describe(error))
        if not _is_out_of_memory(error):
            raise
    else:
        reports = world.share(_TOPIC, None)
    for rank, report in enumerate(reports):
        if report not in (None, _OUT_OF_MEMORY):
            raise ThinwireError(f"a plain training step failed on rank {rank}: {report}")
    if any(reports):
        raise torch.OutOfMemoryError
    return result


def _blocks(model: nn.Module, space: SearchSpace) -> list[nn.Module]:
    named = (space.forced[name].get("atorch_wrap_cls") for name in STAGES if name in space.forced)
    return find_blocks(model, next(named, None))


def _tensor_plans(
    model: nn.Module, task: Task, space: SearchSpace, workers: int
) -> dict[int, dict[str, str]]:
    # A loader of the user's own would give the ranks of a tensor group different batches.
    # And a sample_batch would not grow with the group, which would then seem to be faster than it is.
    is_ruled_out = task.batches.dataset is None or task.batches.sample_batch is not None
    is_ruled_out |= "fp8" in space.forced or "tensor_parallel" in space.excluded
    if is_ruled_out and "tensor_parallel" not in space.forced:
        return {}
    plans, given = {}, space.forced.get("tensor_parallel", {}).get("plan")
    for size in divisors(workers)[1:]:
        try:
            plans[size] = find_plan(model, size, given)
        except ValueError:  # the given plan does not divide so
            if not plans and size == workers:
                raise
    return {size: plan for size, plan in plans.items() if plan}


class _Profiler:
    """Runs a model on one rank. It holds weights and activations, but only a sample of the gradients."""

    def __init__(self, trial: TrialModel, blocks: list[nn.Module], device: torch.device) -> None:
        self._trial, self._model, self._blocks, self._device = trial, trial.model, blocks, device
        self._layers: dict[str, list[tuple[int, int, int]]] = {}  # each call's bytes in and out, and its work
        self._times: list[tuple[float, float, float]] = []
        trained = [param for param in self._model.parameters() if param.requires_grad]
        stride = max(1, sum(param.numel() for param in trained) // OPTIMIZER_SAMPLE) | 1
        self._sample = trained[::stride]
        for param in set(trained).difference(self._sample):
            param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
        self._workload = self._first_step(Workload.of_model(self._model, blocks))

    def _first_step(self, workload: Workload) -> Workload:
        """Adds the sizes of the activations and of the optimizer's state."""
        with self._counting_activations() as saved, self._recording_layers():
            loss = self._trial.forward()
        self._trial.backward(loss)
        workload = replace(workload, activations=saved.total(), block_activations=saved["blocks"])
        sampled = sum(param.numel() for param in self._sample if param.grad is not None)
        if (optimizer := self._trial.result.optim) is None or not sampled:
            return workload
        optimizer.step()
        held = sum(
            value.nbytes for value in tree_leaves(list(optimizer.state.values())) if torch.is_tensor(value)
        )
        may_have_skipped = not held and self._trial.result.args["grad_scaler"] is not None
        return workload if may_have_skipped else replace(workload, state_size=held / sampled)

    def time_steps(self, count: int) -> None:
        for _ in range(count):
            began = clock(self._device)
            loss = self._trial.forward()
            forward = clock(self._device)
            self._trial.backward(loss)
            backward = clock(self._device)
            self._trial.update()
            self._times.append((forward - began, backward - forward, clock(self._device) - backward))

    def result(self, plans: dict[int, dict[str, str]]) -> Workload:
        """`plans` has tensor parallelism's plan for each number of ranks."""
        forward, backward, optimizer = map(statistics.mean, zip(*self._times, strict=True))
        trained = self._workload.parameters * self._workload.trained_share
        optimizer *= trained / max(1, sum(param.numel() for param in self._sample))
        splits = {size: self._split(plan) for size, plan in plans.items()}
        return replace(self._workload, forward=forward, backward=backward, optimizer=optimizer, splits=splits)

    def _split(self, plan: dict[str, str]) -> TensorSplit:
        messages, work = [], 0
        for name, style in plan.items():
            for bytes_in, bytes_out, operations in self._layers.get(name, []):
                both = [bytes_in, bytes_out // 2]
                messages += {"colwise": [bytes_in], "rowwise": [bytes_out], "gathered": both}[style]
                work += operations
        all_work = sum(call[2] for calls in self._layers.values() for call in calls)
        layers = map(self._model.get_submodule, plan)
        parameters = sum(param.numel() for layer in layers for param in layer.parameters())
        return TensorSplit(parameters, tuple(messages), work / max(1, all_work))

    @contextmanager
    def _recording_layers(self) -> Iterator[None]:
        def record(name: str, inputs: Any, output: Tensor) -> None:
            if inputs:
                call = inputs[0].nbytes, output.nbytes, inputs[0].numel() * output.shape[-1]
                self._layers.setdefault(name, []).append(call)

        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if is_linear(module):
                    hooks.enter_context(module.register_forward_hook(lambda _, x, y, n=name: record(n, x, y)))
            yield

    @contextmanager
    def _counting_activations(self) -> Iterator[Counter[str]]:
        saved: Counter[str] = Counter()
        seen = {param.untyped_storage().data_ptr() for param in self._model.parameters()}
        place = ["rest"]

        def count(tensor: Tensor) -> Tensor:
            if type(tensor) is Tensor and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                saved[place[-1]] += storage.nbytes() * (storage.data_ptr() not in seen)
                seen.add(storage.data_ptr())
            return tensor.detach()

        def enter(_: nn.Module, inputs: Any) -> None:
            for value in tree_leaves(inputs):  # checkpointing keeps these
                if isinstance(value, Tensor):
                    count(value)
            place.append("blocks")

        def leave(*_: Any) -> None:
            place.pop()

        with ExitStack() as hooks, torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            for block in self._blocks:
                hooks.enter_context(block.register_forward_pre_hook(enter))
                hooks.enter_context(block.register_forward_hook(leave))
            yield saved
