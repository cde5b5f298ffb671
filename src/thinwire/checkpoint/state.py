"""What a checkpoint takes from a live worker, and how it is checked and put back."""

import random
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from thinwire._utils.deferred import Deferred, deferred, deferring, loadable_by
from thinwire._utils.optimizers import parameters_by_key, parameters_of, unwrap_optimizer
from thinwire._utils.shards import is_sharded, local
from thinwire.comm.agreement import kept_local
from thinwire.errors import warn
from thinwire.optim import ReplicatedOptimizer
from thinwire.optim.ownership import unmarked

_LAMBS = {"Lamb", "DistributedLamb"}  # which keep the same state


@deferring()
def capture(model: nn.Module, optimizer: Optimizer | None, extra: Any) -> dict[str, Any]:
    """It copies nothing, so it holds only until the next step."""
    model = unwrap(model)
    weights = model.state_dict()
    return {
        "model": {_unwrapped_name(name): value for name, value in weights.items()},
        "module_versions": getattr(weights, "_metadata", {}),
        "optimizer": None if optimizer is None else _optimizer_state(optimizer),
        "optimizer_layout": None if optimizer is None else _layout(model, optimizer),
        "random": capture_random(device_of(model, optimizer)),
        "extra": extra,
    }


def check_fits(saved: dict[str, Any], model: nn.Module, optimizer: Optimizer | None) -> None:
    """Raises ValueError if `restore` would fail halfway, or put state on the wrong parameter."""
    model = unwrap(model)
    live, stored = weights_of(model), saved["model"]
    for name in [*live, *stored]:
        if name not in live or name not in stored:
            raise ValueError(f"{name} is only in the {'model' if name in live else 'checkpoint'}")
        ours, theirs = live[name], stored[name]
        if isinstance(ours, Tensor) and not is_lazy(ours) and ours.shape != theirs.shape:
            raise ValueError(
                f"{name} has shape {tuple(ours.shape)} in the model and {tuple(theirs.shape)} on disk"
            )
    if optimizer is not None:
        ours, theirs = _layout(model, optimizer), saved["optimizer_layout"]
        if theirs is None or (ours["kind"] != theirs["kind"] and {ours["kind"], theirs["kind"]} != _LAMBS):
            raise ValueError(
                f"the checkpoint has no {ours['kind']} state: pass optimizer=None to load only the model"
            )
        groups = [[name and _unwrapped_name(name) for name in group] for group in theirs["groups"]]
        if ours["groups"] != groups:
            raise ValueError(
                "the optimizer has other parameters, groups or order than the one that was saved"
            )
    for name, ours in live.items():
        if isinstance(ours, Tensor) and ours.dtype != stored[name].dtype:
            warn(f"weights are cast as they load, such as {name} from {stored[name].dtype} to {ours.dtype}")
            break


def restore(saved: dict[str, Any], model: nn.Module, optimizer: Optimizer | None) -> None:
    """The optimizer comes last, since it takes note of the model's weights and buffers as it loads."""
    # All directions are of one kind, so only a trial shows that one refuses this state, before any change.
    is_built = not any(map(is_lazy, parameters_of(optimizer)))
    if optimizer is not None and is_built and "VotingOptimizer" in _kind_of(optimizer):
        optimizer.load_state_dict(loadable_by(unwrap_optimizer(optimizer), saved["optimizer"]))
        optimizer.state.clear()  # or the device would need room for it twice
    model, weights = unwrap(model), OrderedDict()
    with deferring():
        held = model.state_dict()
    for name, live in held.items():
        value = weights[name] = saved["model"][_unwrapped_name(name)]
        if is_sharded(live):
            weights[name] = shard_like(live, value) if isinstance(live, Deferred) else _fill(live, value)
    weights._metadata = saved["module_versions"]  # type: ignore[attr-defined]
    model.load_state_dict(weights)
    if optimizer is not None:
        optimizer.load_state_dict(loadable_by(unwrap_optimizer(optimizer), saved["optimizer"]))
    if isinstance(inner := unwrap_optimizer(optimizer), ReplicatedOptimizer):
        inner.note_weights()  # which go with its state, unlike any that are loaded later


def shard_like(param: Tensor, block: Tensor) -> Tensor:
    """A deferred copy of `block`, which is this worker's part of a tensor that is split as `param` is."""
    if not is_sharded(param):
        return block if isinstance(block, Deferred) else block.clone()
    return deferred(param, lambda: _fill(torch.empty_like(param, dtype=block.dtype), block), block.dtype)


def _fill(sharded: Tensor, block: Tensor) -> Tensor:
    """Overwrites this worker's part of `sharded`, and returns it."""
    with torch.no_grad():
        local(sharded).copy_(block.reshape(local(sharded).shape))  # an empty part may have any shape
    return sharded


@deferring()
def weights_of(model: nn.Module) -> dict[str, Any]:
    return {_unwrapped_name(name): value for name, value in unwrap(model).state_dict().items()}


def copied_on_load(model: nn.Module) -> set[str]:
    """The tensors that torch itself loads, by a copy.

    A module's own code might keep or change what it is given, which includes its children's tensors.
    """
    model = unwrap(model)
    if type(model).load_state_dict is not nn.Module.load_state_dict:
        return set()
    modules = dict(model.named_modules(remove_duplicate=False))
    own = tuple(f"{prefix}." if prefix else "" for prefix, module in modules.items() if _loads_itself(module))
    return {
        _unwrapped_name(name)
        for prefix, module in modules.items()
        for members in (module.named_parameters, module.named_buffers)
        for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
        if (type(tensor) in (Tensor, nn.Parameter) or is_sharded(tensor)) and not name.startswith(own)
    }


def _loads_itself(module: nn.Module) -> bool:
    """The hooks of sharding and of streaming only read."""
    origins = (getattr(hook, "__module__", None) or "" for hook in module._load_state_dict_pre_hooks.values())
    has_own_hook = not all(origin.startswith(("torch.distributed.", "thinwire.")) for origin in origins)
    return has_own_hook or type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def device_of(model: nn.Module, optimizer: Optimizer | None) -> torch.device | None:
    """The model's first accelerator, which need not be the current one."""
    params = [*model.parameters(), *parameters_of(optimizer)]
    return next((param.device for param in params if param.device.type not in ("cpu", "meta")), None)


def capture_random(device: torch.device | None = None) -> dict[str, Any]:
    """`device` is the model's. Without an accelerator there, as under offloading, it is the current GPU."""
    states = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    if device is not None and device.type != "cpu":
        return {"cuda": None, **states, device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None, **states}


def restore_random(states: dict[str, Any], device: torch.device | None = None) -> None:
    torch.set_rng_state(states["torch"])
    if device is not None and device.type != "cpu":
        if states.get(device.type) is not None:
            torch.get_device_module(device).set_rng_state(states[device.type], device)
    elif states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])


def replicated_parameters(model: nn.Module) -> dict[str, Tensor]:
    """By name, without those that `keep_local` has marked as each worker's own."""
    own, named = kept_local(model), unwrap(model).named_parameters(remove_duplicate=False)
    return {_unwrapped_name(name): param for name, param in named if id(param) not in own}


def has_own_weights(optimizer: Optimizer | None) -> bool:
    """Whether replicas are meant to differ between two exchanges."""
    inner = unwrap_optimizer(optimizer)
    return isinstance(inner, ReplicatedOptimizer) and inner.has_own_weights


def _optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """Refuses now what could not be loaded later, when only the parameters tell how state is cut."""
    state_dict = unmarked(optimizer.state_dict())
    if any(map(is_sharded, parameters_of(optimizer))):
        for key, param in parameters_by_key(state_dict, optimizer).items():
            for name, value in state_dict["state"].get(key, {}).items():
                if is_sharded(value) and _cut_of(value) != _cut_of(param):
                    raise ValueError(
                        f"{name} of parameter {key} cannot be saved: sharded optimizer state must have "
                        "the shape and the placements of its parameter"
                    )
    return state_dict


def _cut_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, getattr(tensor, "placements", None)


def _layout(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """torch matches optimizer state to parameters by position alone, so their names are kept beside it."""
    names = {param: _unwrapped_name(name) for name, param in model.named_parameters()}
    return {
        "kind": _kind_of(optimizer),
        "groups": [[names.get(param) for param in group["params"]] for group in optimizer.param_groups],
    }


def _kind_of(optimizer: Optimizer) -> str:
    inner = unwrap_optimizer(optimizer)
    return getattr(inner, "state_kind", type(inner).__name__)


def unwrap(model: nn.Module) -> nn.Module:
    model = getattr(model, "_orig_mod", model)
    return unwrap(model.module) if isinstance(model, DistributedDataParallel) else model


def _unwrapped_name(name: str) -> str:
    """The name without the marks of torch.compile and of activation checkpointing."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
