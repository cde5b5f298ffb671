"""Reads a strategy's methods as users write them, into one form that is plain JSON wherever it can be."""

import difflib
import inspect
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from thinwire.comm import GroupLike, SoloGroup
from thinwire.errors import warn
from thinwire.optim import Lion, LocalSGD
from thinwire.optim.methods import LION_OPTIONS, METHODS, methods_by_alias, voting_methods

Config = dict[str, Any]

STAGES = {"zero1": 1, "zero2": 2, "fsdp": 3}
# They take the place of averaged gradients, and so change the mathematics.
INEXACT = ("vote", "local_sgd", "streaming")
DIMENSIONS = ("tensor", "zero", "data")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
DEFAULT_INTERVAL = 50

_ALIASES = {"fsdp2": "fsdp"}
_RIVALS = {
    tuple(STAGES): "each is a stage of the same sharding",
    ("amp_native", "half"): "amp_native keeps fp32 weights, and half does not",
    INEXACT: "each is a way for replicas to stay equal",
    ("fp8", "tensor_parallel"): "fp8 layers cannot be split here",
}
_ATORCH_LOCAL_SGD = {
    "local_sgd_sync_interval": "sync_interval",
    "local_sgd_warmup_steps": "warmup_steps",
    **{key: key for key in ("outer_optim_class", "outer_optim_kwargs", "clip_pseudo_grad", "skip_anomaly")},
}
# ATorch's switches for FSDP1, for what `shard` always does.
_ALWAYS_ON = ("sync_module_states", "limit_all_gathers", "use_orig_params", "forward_prefetch")

# Each method's settings. Methods are applied in this order.
_KEYS = {
    "module_replace": [],
    "half": ["dtype"],
    "fp8": ["include", "exclude", "emulate"],
    "parallel_mode": ["dims"],
    "tensor_parallel": ["plan"],
    "checkpoint": ["wrap_class"],
    "amp_native": ["dtype"],
    **{
        name: ["atorch_wrap_cls", "cpu_offload", "use_local_sgd", *_ATORCH_LOCAL_SGD, *_ALWAYS_ON]
        for name in STAGES
    },
    "offload": [],
    "native_dynamo": list(inspect.signature(torch.compile).parameters)[1:],
    "vote": ["optimizer", "lr", "betas", "weight_decay"],
    "local_sgd": ["outer_optim_class", "outer_optim_kwargs"],
    "streaming": ["lr", "betas", "weight_decay"],
}
# The last three also take their options in the table of methods, except these.
_NOT_OFFERED = ("max_grad_norm", "outer_lr", "outer_momentum")
# The setting that is meant by a config that is not a dict, as in ("half", "fp16").
_BARE_VALUE = {"half": "dtype", "amp_native": "dtype", "checkpoint": "wrap_class", "parallel_mode": "dims"}


def require_known(what: str, name: Any, valid: Collection[str], error: type[Exception] = ValueError) -> None:
    if isinstance(name, str) and name in valid:
        return
    near = difflib.get_close_matches(str(name).lower(), valid, n=1, cutoff=0.5)
    advice = f"Did you mean {near[0]!r}?" if near else f"The choices are: {', '.join(valid) or 'none'}"
    raise error(f"{name!r} is not {what}. {advice}")


def method_name(name: Any) -> str:
    require_known("a method", name, [*_KEYS, *_ALIASES])
    return str(_ALIASES.get(name, name))


def read_methods(items: Iterable[Any]) -> dict[str, Config]:
    """From a list of `name` and `(name, config)`, as users write it."""
    methods: dict[str, Config] = {}
    items = [items] if isinstance(items, str) else items.items() if isinstance(items, Mapping) else items
    for item in items:
        name, *rest = item if isinstance(item, tuple | list) and item else [item]
        if len(rest) > 1 and rest[1:] not in ([True], [False]):  # ATorch's third entry, "tunable"
            raise ValueError(f"a method is a name or (name, config), not {item!r}")
        for found, config in _read(method_name(name), rest[0] if rest else None).items():
            if found in methods:
                raise ValueError(f"the method {found!r} is given twice")
            methods[found] = config
    return in_order(methods)


def in_order(methods: Mapping[str, Any]) -> dict[str, Any]:
    return {name: methods[name] for name in _KEYS if name in methods}


def require_compatible(names: Container[str]) -> None:
    for rivals, reason in _RIVALS.items():
        if len(present := [name for name in rivals if name in names]) > 1:
            raise ValueError(f"{present[0]} and {present[1]} cannot be mixed: {reason}")


def wrap_in_local_sgd(inner: Optimizer, config: Config, group: GroupLike = None) -> Optimizer:
    if isinstance(outer := config.get("outer_optim_class"), str):
        config = {**config, "outer_optim_class": getattr(torch.optim, outer)}
    return LocalSGD(inner, **config, group=group)


def stage_of(names: Container[str]) -> int | None:
    """The ZeRO stage that these methods call for. Only stage 3 keeps offloaded weights off the device."""
    return next((stage for name, stage in STAGES.items() if name in names), 3 if "offload" in names else None)


def bits_in(name: str, config: Config) -> float | str | None:
    """The budget of a method whose fragments are always in flight, or else None."""
    return config.get("bits", "auto" if name == "streaming" else None)


def _keys_of(name: str) -> list[str]:
    rows = list(voting_methods().values()) if name == "vote" else []
    rows += [methods_by_alias()[name]] if name in ("local_sgd", "streaming") else []
    options = (option for row in rows for option in row.options if option not in _NOT_OFFERED)
    return list(dict.fromkeys([*_KEYS[name], *options]))


def _read(name: str, given: Any) -> dict[str, Config]:
    if given is not None and not isinstance(given, Mapping):
        if name not in _BARE_VALUE:
            raise ValueError(f"the config of {name} is a dict, not {given!r}")
        given = {_BARE_VALUE[name]: given}
    for key in given or {}:
        require_known(f"a setting of {name}", key, _keys_of(name))
    config = {key: _value(name, key, value) for key, value in (given or {}).items() if value is not None}
    if name == "local_sgd":
        config = config if "bits" in config else {"sync_interval": DEFAULT_INTERVAL, **config}
        wrap_in_local_sgd(torch.optim.SGD([torch.zeros(1, device="cpu")]), config)  # refuses bad values early
    if name == "streaming":  # likewise
        matrix = torch.zeros(2, 2, device="cpu")
        METHODS[name].build([{"params": [matrix], "orthogonalize": True}], SoloGroup(), **config)
    if name == "vote":  # likewise, but for the kernel, which depends on the machine
        shared = config.keys() & {*LION_OPTIONS, "betas"} - {"kernel"}
        Lion([torch.zeros(1, device="cpu")], group=SoloGroup(), **{key: config[key] for key in shared})
    if name not in STAGES:
        return {name: config}
    if ignored := [key for key in _ALWAYS_ON if key in config and not config.pop(key)]:
        warn(f"{ignored[0]}=False has no effect on {name}")
    local = {ours: config.pop(theirs) for theirs, ours in _ATORCH_LOCAL_SGD.items() if theirs in config}
    methods = {name: config, "offload": {}} if config.pop("cpu_offload", False) else {name: config}
    if config.pop("use_local_sgd", False):
        return methods | _read("local_sgd", local)
    if local:
        warn(f"the local SGD settings of {name} have no effect without use_local_sgd=True")
    return methods


def _value(method: str, key: str, value: Any) -> Any:
    if key == "cpu_offload":
        value = getattr(value, "offload_params", value)  # of FSDP1's CPUOffload
        if not isinstance(value, bool):
            raise ValueError(f"cpu_offload of {method} must be True or False, not {value!r}")
    if key == "dtype":
        names = {str(dtype): name for name, dtype in DTYPES.items()}
        value = names.get(str(value), names.get(f"torch.{value}", value))
        require_known(f"a dtype of {method}", value, DTYPES)
    elif key in ("wrap_class", "atorch_wrap_cls", "include", "exclude"):
        values = value if isinstance(value, tuple | list | set | frozenset) else [value]
        if not all(isinstance(one, str | type) for one in values):
            raise ValueError(f"{key} of {method} takes classes or names, not {value!r}")
        return sorted(getattr(one, "__name__", one) for one in values)
    elif key == "dims":
        return _dims(value)
    elif key == "plan":
        if not isinstance(value, Mapping):
            raise ValueError(f'plan is a dict such as {{"layers.*.up": "colwise"}}, not {value!r}')
        for style in value.values():
            require_known("a way to split a layer", style, ["colwise", "rowwise", "gathered"])
    elif key == "optimizer":
        require_known("an optimizer that votes", value, voting_methods())
    elif key == "outer_optim_class":
        known = {name: kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
        if isinstance(value, str):
            value = {name.lower(): name for name in known}.get(value, value)
            require_known("one of torch's optimizers", value, known)
        return next((name for name, kind in known.items() if kind is value), value)
    return list(value) if isinstance(value, tuple) else dict(value) if isinstance(value, Mapping) else value


def _dims(value: Any) -> list[list[Any]]:
    form = 'parallel_mode takes ([(dimension, size), ...], None), such as ([("zero", 4), ("data", 2)], None)'
    try:
        if isinstance(value[0][0], tuple | list):
            value, *rest = value
            if any(rest):
                raise ValueError("a list of ranks is not supported")
        dims = [[name, size] for name, size in value]
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(f"{form}: {error}") from None
    for name, size in dims:
        require_known("a dimension of parallel_mode", name, DIMENSIONS)
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"the size of {name!r} must be a whole number from 1 up, not {size!r}")
    if len({name for name, _ in dims}) < len(dims):
        raise ValueError(f"parallel_mode names a dimension twice: {dims}")
    return dims
