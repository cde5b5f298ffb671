"""The base of every optimizer that has a step of its own. LocalSGD only wraps one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from thinwire._utils.optimizers import parameters_by_key, parameters_of
from thinwire._utils.shards import any_sharded, is_sharded
from thinwire.errors import InputError, warn
from thinwire.optim.signature import Signature
from thinwire.sync import is_trained
from thinwire.sync.model.modules import ModelWatcher


@dataclass(frozen=True)
class Stats:
    """This worker's totals since the optimizer was built."""

    bytes_sent: int = 0
    seconds_waited: float = 0.0
    members: int = 1
    skipped_steps: int = 0


class StateFormat(ABC):
    """What one method keeps in a parameter group, and in a parameter's state.

    Attributes:
        kept_on_load: the settings of a group that a saved group does not replace.
    """

    kept_on_load: tuple[str, ...] = ()

    @abstractmethod
    def check(self, settings: dict[str, Any]) -> None:
        """Raises if a group's settings cannot be used."""

    @abstractmethod
    def load(
        self, saved: dict[str, Any], param: Tensor, settings: dict[str, Any], key: Any
    ) -> dict[str, Any]:
        """A copy of one parameter's saved state, on its device and with its strides. Errors name `key`."""

    def for_saving(self, state: dict[str, Any], param: Tensor) -> dict[str, Any]:
        return state

    @abstractmethod
    def misfit(self, state: dict[str, Any], param: Tensor) -> Literal["resized", "moved"] | None:
        """What has happened to the parameter since its state was made. A cast counts as a move."""


class BaseOptimizer(Optimizer):
    """Counts steps, checks each group, never casts state, and restores the model's buffers after a skip.

    The count lives in the groups, because some wrappers keep nothing else of a state dict.
    """

    _format: StateFormat
    _COPIED: tuple[str, ...] = ()  # the attributes that a copy or a pickle keeps, beside torch's own

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self._model = ModelWatcher(parameters_of(self))
        self._signature: Signature | None = None
        self._has_stepped = False  # since the last zero_grad()

    @property
    def steps(self) -> int:
        """The steps applied so far. Skipped ones do not count."""
        self._settle()
        return int(self.param_groups[0]["step"]) if self.param_groups else 0

    @steps.setter
    def steps(self, steps: int) -> None:
        self._settle()
        for group in self.param_groups:
            group["step"] = steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        steps = self.steps
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # a refused group must not stay
        self._format.check(group)
        for param in group["params"]:
            if param.requires_grad:
                check_parameter(param)
        group["step"] = steps
        self.param_groups.append(group)

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not self._has_stepped:  # the loop itself, or a GradScaler, may have dropped a bad batch
            self._model.buffer_backup.restore(may_wait=False)
        self._has_stepped = False
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        def convert(_: Optimizer, saved: dict[str, Any]) -> None:
            for key, param in parameters_by_key(saved, self).items():
                if key in saved["state"]:
                    saved["state"][key] = self._format.for_saving(saved["state"][key], param)

        self._settle()
        self._fit_state()
        with self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our own state, or another library's for the same method.

        torch would cast all state to the parameter's dtype, so it is taken out of torch's way, after
        users' pre-hooks and before their post-hooks.
        """
        self._settle()
        state: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = saved["param_groups"]
            # Other libraries count in each parameter's state, where a direction may keep a count of its own.
            counts = [group["step"] for group in groups if group.get("step")]
            counts = counts or [entry.get("step", 0) for entry in saved["state"].values()]
            groups = [{**self.defaults, **group, "step": int(max(counts, default=0))} for group in groups]
            # torch itself refuses groups of other lengths, next.
            for theirs, ours in zip(groups, self.param_groups, strict=False):
                theirs.update({name: ours[name] for name in self._format.kept_on_load})
                self._format.check(theirs)
                for key, param in zip(theirs["params"], ours["params"], strict=False):
                    if entry := saved["state"].get(key):
                        state[param] = self._format.load(entry, param, theirs, key)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._model.buffer_backup.keep()

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._COPIED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch's `load_state_dict` comes this way too."""
        super().__setstate__(state)
        if "_model" not in vars(self):  # a copy's modules may be yet to come, so its first step looks
            self._model = ModelWatcher()
        self._signature, self._has_stepped = None, False

    def _begin_step(self) -> None:
        self._model.follow(params := parameters_of(self))
        if self.steps or any(is_trained(p) or self._may_move(p) for p in params):
            return
        problem = (
            f"{type(self).__name__} has no trainable parameter: the {len(params)} that it was given are all "
            "frozen. Call requires_grad_() on those that should learn, or build it after adding the adapters"
        )
        if not any(param.requires_grad for root in self._model.roots for param in root.parameters()):
            raise InputError(problem)
        warn(problem)  # another part of the model trains, so this one may be waiting for its turn

    def _end_step(self, *, skipped: bool) -> None:
        self._has_stepped = True
        if skipped:
            self._model.buffer_backup.restore()
        else:
            self._model.buffer_backup.keep()

    def _settle(self) -> None:
        """Waits to hear whether the last step was skipped, if a GPU has decided that by itself."""

    def _may_move(self, param: Tensor) -> bool:
        """Whether another worker may have a gradient for its shard, although this one has none."""
        return False

    def _fit_state(self) -> Signature:
        """State follows a parameter that was cast or moved, and starts anew for one that was resized."""
        params = parameters_of(self)
        if self._signature is not None and self._signature.fits(params):
            return self._signature
        entries = [(param, group) for group in self.param_groups for param in group["params"]]
        for key, (param, group) in enumerate(entries):
            state = self.state.get(param, {})
            if (misfit := self._format.misfit(state, param)) == "resized":
                self.state.pop(param, None)
            elif misfit and state and param.is_floating_point():
                self.state[param] = self._format.load(state, param, group, key)
        self._signature = Signature(params)
        return self._signature


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def check_factor(name: str, value: float) -> None:
    if not 0 <= value <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite in fp32 and at least 0, not {value}")


def check_parameter(param: Tensor) -> None:
    if param.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ValueError(f"this optimizer takes fp32, bf16, fp16 and fp64 parameters, not {param.dtype}")


def place_gradients(params: Collection[Any]) -> None:
    """Under tensor parallelism a gradient may be a partial sum, which its parameter is not."""
    for param in filter(is_sharded, params) if any_sharded(params) else ():
        if param.grad is not None and param.grad.placements != param.placements:
            param.grad = param.grad.redistribute(placements=param.placements)
