"""Finds the objects around an optimizer that neither torch nor Accelerate hands over.

Only this module searches the heap or the call stack, or keeps a registry in which optimizers find each other.
Each function names the documented behaviour that needs it, and why no public hook serves.
"""

import contextlib
import gc
import inspect
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, starmap
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from thinwire._utils.optimizers import parameters_of, unwrap_optimizer

T = TypeVar("T")

_lock = threading.RLock()
_registry: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextlib.contextmanager
def _one_thread_at_a_time() -> Iterator[None]:
    """Workers may be threads, and one's search would keep another's garbage alive through a collection."""
    with _lock:
        yield


@_one_thread_at_a_time()
def models_around(params: Sequence[Tensor], among: Sequence[nn.Module] | None = None) -> list[nn.Module]:
    """The outermost modules that hold any of `params`. By default all modules are searched, garbage too.

    Frozen weights and buffers are kept equal on all workers, but an optimizer is given only parameters.
    torch's registration hooks miss a model that was copied, unpickled or built before our import.
    """
    holders: defaultdict[int, list[nn.Module]] = defaultdict(list)
    for module in _instances_of(nn.Module) if among is None else among:
        for table in ("_parameters", "_modules"):  # another thread may be building it
            for item in list(vars(module).get(table, {}).values()):
                holders[id(item)].append(module)
    found: dict[int, nn.Module] = {}
    climbing: list[object] = list(params)
    while climbing:
        for module in holders.get(id(climbing.pop()), ()):
            if id(module) not in found:
                found[id(module)] = module
                climbing.append(module)
    return [module for key, module in found.items() if key not in holders]


@_one_thread_at_a_time()
def schedulers_of(*optimizers: Optimizer) -> list[LRScheduler]:
    """Their outermost schedulers, in an order that is the same on every worker.

    A joiner takes over the run's schedule, and a scheduler does not register with its optimizer.
    """
    found = [
        weakref.ref(scheduler)
        for optimizer in optimizers
        for scheduler in sorted(_instances_of(LRScheduler), key=lambda each: type(each).__name__)
        if unwrap_optimizer(vars(scheduler).get("optimizer")) is optimizer
    ]
    if found:
        collect_garbage()
    live = [scheduler for reference in found if (scheduler := reference()) is not None]
    parts = {id(part) for scheduler in live for part in getattr(scheduler, "_schedulers", ())}
    return [scheduler for scheduler in live if id(scheduler) not in parts]


@_one_thread_at_a_time()
def has_instance(kind: type) -> bool:
    return any(True for _ in _instances_of(kind))


@_one_thread_at_a_time()
def optimized_parameters() -> set[int]:
    """The ids of the parameters of all optimizers.

    A parameter that is replaced in mid-run is an error until some optimizer has it, which may be before that
    optimizer's first step, when torch's step hooks would show it.
    """
    collect_garbage()
    built = [optimizer for optimizer in _instances_of(Optimizer) if hasattr(optimizer, "param_groups")]
    return {id(param) for optimizer in built for param in parameters_of(optimizer)}


@_one_thread_at_a_time()
def register(part: object) -> None:
    """Lets other optimizers find this part of an optimizer, for as long as it lives.

    Two may share a model or a process group, as a GAN's do. Users build them apart, and neither is handed the
    other. torch's step hooks would show one only at its first step, which may come after the other's.
    """
    _registry.add(part)


@_one_thread_at_a_time()
def registered(kind: type[T], where: Callable[[T], bool]) -> list[T]:
    return [part for part in _registry if isinstance(part, kind) and where(part)]


@_one_thread_at_a_time()
def with_subclasses(*kinds: type) -> list[type]:
    """These classes, and all that derive from them at any depth."""
    found = list(kinds)
    for kind in found:
        found += kind.__subclasses__()
    return found


def collect_garbage() -> None:
    """A search also finds what the program has dropped, which workers would free at different times."""
    gc.collect()


def calling_scaler() -> GradScaler | None:
    """The GradScaler whose `step()` we are inside.

    Every worker's loss scale moves when one overflows, and a joiner takes the run's. `found_inf` is only a
    copy, and the `grad_scaler` argument is deprecated and hidden by Accelerate's wrapper.
    """
    return next((caller for caller in _stepping_callers() if isinstance(caller, GradScaler)), None)


def calling_wrappers(optimizer: Optimizer) -> list[Any]:
    """Accelerate's wrappers of `optimizer` whose `step()` we are inside.

    `step_was_skipped` is true after a skipped step, and the optimizer has no reference to its wrapper.
    """
    wrappers = (caller for caller in _stepping_callers() if hasattr(caller, "step_was_skipped"))
    return [wrapper for wrapper in wrappers if getattr(wrapper, "optimizer", None) is optimizer]


class AccelerateCall(NamedTuple):
    """A call of `Accelerator.save_state` or `load_state`, at one of its optimizers."""

    folder: Path
    optimizer_index: int
    process_index: int
    is_main_process: bool
    models: list[nn.Module]


def calling_accelerate(*, saving: bool) -> AccelerateCall | None:
    """The `save_state` or `load_state` that we are inside.

    They keep every worker's momentum. Their hooks are on the Accelerator, which no optimizer is given.
    """
    function = "save_accelerator_state" if saving else "load_accelerator_state"
    frames = _frames()
    if (frame := next((each for each in frames if each.f_code.co_name == function), None)) is None:
        return None
    names, accelerator = frame.f_locals, next(frames).f_locals["self"]
    folder, is_main = Path(names["output_dir" if saving else "input_dir"]), accelerator.is_main_process
    return AccelerateCall(folder, names["i"], names["process_index"], is_main, accelerator._models)


def _instances_of(kind: type[T]) -> list[T]:
    """Asks the garbage collector, in one call that runs no bytecode and starts no collection.

    A thread that ran while we held all objects would fail to finish a tuple that it had begun.
    """
    kinds, unseen = {kind}, [kind]
    while unseen:
        subclasses = set(type.__subclasses__(unseen.pop())) - kinds
        kinds |= subclasses
        unseen += subclasses
    objects: list[Any] = []
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    pick = compress(objects, map(kinds.__contains__, map(type, objects)))
    release = starmap(objects.clear, [()])
    found: list[Any] = list(chain(fill, pick, release))
    return found[1:-1]


def _stepping_callers() -> Iterator[Any]:
    """The objects whose `step()` we are inside. torch.compile resumes one under another name."""
    for frame in _frames():
        if (name := frame.f_code.co_name) == "step" or "_resume_in_step" in name:
            yield frame.f_locals.get("self")


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
