"""LocalSGD's state dict: the inner optimizer's, with more under keys that begin with "local_sgd".

Tensors lie beside the inner state of their parameter, which tells a checkpoint how they are sharded. The
rest lies in the first parameter group, because some wrappers keep no other part of a state dict.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.deferred import copy_for_state_dict, loadable_by
from thinwire._utils.memory import copy_like
from thinwire._utils.optimizers import parameters_by_key
from thinwire._utils.shards import local
from thinwire.errors import warn
from thinwire.optim.local_sgd.rounds.weighing import History
from thinwire.optim.local_sgd.state.edits import Changes
from thinwire.optim.local_sgd.state.worker import COUNT, LocalWorker, Progress

VERSION = 3  # 1 has no pace, and 2 one kind of it
_KEY = "local_sgd"
_OUTER = "outer."
ZERO_IF_MISSING: tuple[str, ...] = (f"{_KEY}.error", f"{_KEY}.unsent", f"{_KEY}.rounded_off")


def state_dict_of(worker: LocalWorker, own_weights: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    if not worker.is_agreed:
        worker.follow_parameters()
    saved, anchors = worker.inner.optimizer.state_dict(), worker.anchors
    state = dict(saved["state"])
    kinds = {
        "anchor": anchors.of,
        "master": worker.inner.masters,
        "error": worker.errors,
        "unsent": worker.unsent,
        "sent": worker.sent,
        "rounded_off": worker.rounded_off,
    }
    if worker.options.bits is not None:  # the model's state dict has the anchors in their place
        kinds["weights"] = {
            p: copy_for_state_dict(p, partial(own_weights, p), anchors.device) for p in anchors.of
        }
    for key, param in parameters_by_key(saved, worker.inner.optimizer).items():
        ours = {kind: tensors[param] for kind, tensors in kinds.items() if param in tensors}
        if param in anchors.of:
            ours |= {_OUTER + name: value for name, value in anchors.outer_state(param).items()}
        if ours:
            state[key] = {**state.get(key, {}), **{f"{_KEY}.{name}": value for name, value in ours.items()}}
    rest = {
        "version": VERSION,
        "progress": asdict(worker.progress),
        "fragments": worker.fragment_count,
        "outer": [type(anchors.outer).__name__, anchors.settings],
        "histories": {fragment: list(history) for fragment, history in worker.histories.items()},
        "is_absent": worker.is_absent,
    }
    if (edits := worker.edits.saved()) or worker.overwritten:
        changes = {index: list(edits[p]) for index, p in enumerate(worker.inner.params()) if p in edits}
        rest |= {"edits": changes, "overwritten": list(worker.overwritten)}
    first, *others = saved["param_groups"]
    return {**saved, "state": state, "param_groups": [{**first, _KEY: rest}, *others]}


def load_into(worker: LocalWorker, saved: dict[str, Any]) -> None:
    """The state dict of a bare inner optimizer begins a new run from it."""
    first, *others = saved["param_groups"]
    first, anchors = dict(first), worker.anchors
    rest = first.pop(_KEY, None)
    if rest is not None:
        _check(rest, worker)
    params, inner_state = parameters_by_key(saved, worker.inner.optimizer), {}
    kinds: dict[str, dict[Tensor, Tensor]] = defaultdict(dict)
    outer_state: dict[Tensor, dict[str, Any]] = {}
    for key, entry in saved["state"].items():
        ours = {name: value for name, value in entry.items() if str(name).startswith(f"{_KEY}.")}
        if len(ours) < len(entry):
            inner_state[key] = {name: value for name, value in entry.items() if name not in ours}
        for name, value in ours.items() if key in params else ():
            name, param = name.removeprefix(f"{_KEY}."), params[key]
            if name.startswith(_OUTER):
                outer_state.setdefault(param, {})[name.removeprefix(_OUTER)] = _copy_outer(
                    name, value, param, anchors.device
                )
            elif name == "weights":  # they go straight into the parameter
                kinds[name][param] = _checked(param, value, f"weights of parameter {key}")
            else:
                device = None if name == "master" else anchors.device
                kinds[name][param] = _checked_copy(param, value, f"{name} of parameter {key}", device)
    worker.follow_parameters()  # so that the indices of the saved flight are not taken for old ones
    inner = {**saved, "state": inner_state, "param_groups": [first, *others]}
    inner = loadable_by(worker.inner.optimizer, inner)
    worker.inner.load_state_dict(
        inner, kinds["master"], [params[key] for key in inner_state if key in params]
    )

    anchors.replace(kinds["anchor"], outer_state)
    has_feedback = worker.options.compress.error_decay or worker.options.bits is not None
    worker.errors, worker.sent = kinds["error"] if has_feedback else {}, kinds["sent"]
    worker.unsent, worker.rounded_off = kinds["unsent"], kinds["rounded_off"]
    for param, weights in kinds["weights"].items():
        local(param).copy_(local(weights))
    worker.progress, worker.histories, worker.is_absent = Progress(), {}, False
    edits, worker.overwritten = (rest or {}).get("edits", {}), list((rest or {}).get("overwritten", ()))
    worker.edits.load({worker.inner.params()[i]: Changes(tuple(c[0]), c[1]) for i, c in edits.items()})
    worker.forget_agreement()
    if rest is None:
        return
    anchors.settings, worker.is_absent = rest["outer"][1], rest["is_absent"]
    progress = worker.progress = Progress(**copy.deepcopy(rest["progress"]))
    if worker.options.bits is None:
        progress.pace = None
    worker.fragments = []
    if rest["fragments"] == worker.fragment_count:
        worker.histories = {fragment: History(*values) for fragment, values in rest["histories"].items()}
    elif progress.stale:
        progress.stale = list(range(worker.fragment_count))
    if kinds["error"] and not worker.errors:
        warn("what compression had yet to send was dropped, since this LocalSGD has no error feedback")


def load_weights(worker: LocalWorker, saved: dict[str, Any], anchors: dict[Tensor, Tensor]) -> None:
    """All that a machine's other workers need of its first's state, under `bits`."""
    for key, param in parameters_by_key(saved, worker.inner.optimizer).items():
        if f"{_KEY}.weights" in (entry := saved["state"].get(key, {})):
            param.copy_(entry[f"{_KEY}.weights"])
            anchors[param] = entry[f"{_KEY}.anchor"].to("cpu", param.dtype, copy=True)


def is_absent(param_groups: list[dict[str, Any]]) -> bool:
    """Whether the worker that saved these had no part in the fragment in flight."""
    return bool(param_groups[0][_KEY]["is_absent"])


def _check(rest: dict[str, Any], worker: LocalWorker) -> None:
    if rest["version"] > VERSION:
        raise ValueError(f"this state of LocalSGD has version {rest['version']}: upgrade thinwire")
    if (theirs := rest["outer"][0]) != (ours := type(worker.anchors.outer).__name__):
        raise ValueError(f"the saved outer optimizer is {theirs}, and this one is {ours}")
    had_bits, has_bits = bool(rest["progress"].get("pace")), worker.options.bits is not None
    fits = had_bits == has_bits and (has_bits or rest["fragments"] == worker.options.fragments)
    if rest["progress"]["agenda"] not in ([], [["average"], COUNT]) and not fits:
        needed = "bits" if had_bits else f"fragments={rest['fragments']}"
        raise ValueError(f"this state was saved in the middle of a step, and needs {needed}")


def _checked(param: Tensor, value: Tensor, what: str) -> Tensor:
    if (value.shape, local(value).shape) != (param.shape, local(param).shape):
        raise ValueError(
            f"the saved {what} has shape {tuple(local(value).shape)} on this worker, and the parameter has "
            f"{tuple(local(param).shape)}. If it is only sharded anew, use thinwire.load()"
        )
    return value


def _checked_copy(param: Tensor, value: Tensor, what: str, device: torch.device | None) -> Tensor:
    return copy_like(param, _checked(param, value, what), device=device)


def _copy_outer(name: str, value: Any, param: Tensor, device: torch.device | None) -> Any:
    if not torch.is_tensor(value) or name == f"{_OUTER}step":  # torch counts on the host
        return copy.deepcopy(value)
    if value.shape == param.shape:
        return _checked_copy(param, value, name, device)
    return value.to(device or param.device, copy=True)
