"""Keeps every worker's state in a checkpoint of Accelerate, which need not be installed.

Accelerate's `save_state` writes only the first worker's state, so each of the others adds a file of its own.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from thinwire._utils.introspection import AccelerateCall, calling_accelerate
from thinwire._utils.tree import Encoder, decode
from thinwire.comm.agreement import kept_local


def save_own_state(state_dict: dict[str, Any], weights: Mapping[int, Tensor]) -> None:
    """Does nothing outside `save_state`. `weights` are those that differ between workers, by index."""
    if (call := calling_accelerate(saving=True)) is None or call.is_main_process:
        return
    encoder = Encoder()
    own = {"optimizer": state_dict, "weights": dict(weights), "buffers": _own_tensors(call)}
    tree = encoder.encode(own, "own")
    tensors = {name: t.to("cpu", copy=True).contiguous() for name, t in encoder.tensors.items()}
    save_file(tensors, _own_file(call), {"tree": json.dumps(tree)})


def load_own_state(state_dict: dict[str, Any], params: Sequence[Tensor]) -> dict[str, Any]:
    """Inside `load_state`, puts this worker's weights and buffers back, and returns its state dict."""
    if (call := calling_accelerate(saving=False)) is None or not _own_file(call).exists():
        return state_dict
    buffers = _own_tensors(call)
    with safe_open(_own_file(call), framework="pt") as file:
        own = decode(json.loads(file.metadata()["tree"]), lambda name: file.get_tensor(name).clone())
    if _steps_in(own["optimizer"]) != _steps_in(state_dict):  # from an earlier save to this folder
        return state_dict
    with torch.no_grad():
        for index, saved in own["weights"].items():
            params[index].copy_(saved)
        for name in buffers.keys() & own["buffers"].keys():
            buffers[name].copy_(own["buffers"][name])
    return dict(own["optimizer"])


def _own_file(call: AccelerateCall) -> Path:
    return call.folder / f"optimizer_{call.optimizer_index}_worker_{call.process_index}.safetensors"


def _own_tensors(call: AccelerateCall) -> dict[str, Tensor]:
    """This worker's buffers, and the weights that `keep_local` has marked."""
    buffers: dict[str, Tensor] = {}
    for index, model in enumerate(call.models):
        persistent = set(map(id, model.state_dict(keep_vars=True).values()))
        buffers |= {f"{index}.{name}": t for name, t in model.named_buffers() if id(t) in persistent}
        own = kept_local(model)
        buffers |= {f"{index}.{name}": p for name, p in model.named_parameters() if id(p) in own}
    return buffers


def _steps_in(state_dict: dict[str, Any]) -> Any:
    group = state_dict["param_groups"][0]
    return group["local_sgd"]["progress"]["steps"] if "local_sgd" in group else group.get("step")
