"""The base of optimizers with a step of their own: a count of steps, checked groups, and state never cast."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from thinwire._utils.optimizers import parameters_by_key, parameters_of
from thinwire.errors import InputError, warn
from thinwire.optim.signature import matches, signature_of
from thinwire.optim.voting import momentum
from thinwire.sync.model.modules import ModelWatcher


class CountingOptimizer(Optimizer):
    """The count lives in the groups, because some wrappers keep nothing else of a state dict."""

    _KEPT_ON_LOAD: tuple[str, ...] = ()  # the settings of a group that a saved one does not replace

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self._model = ModelWatcher(parameters_of(self))
        self._signature: list[object] | None = None
        self._has_stepped = False  # since the last zero_grad()

    @property
    def steps(self) -> int:
        """The steps applied so far. Skipped ones do not count."""
        return int(self.param_groups[0]["step"]) if self.param_groups else 0

    @steps.setter
    def steps(self, steps: int) -> None:
        for group in self.param_groups:
            group["step"] = steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        steps = self.steps
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # a refused group must not stay
        self._check_settings(group)
        for param in group["params"]:
            if param.requires_grad:
                self._check_parameter(param)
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
                    saved["state"][key] = self._for_saving(saved["state"][key], param)

        self._fit_state()
        with self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our own state, or another library's for the same method.

        torch would cast all state to the parameter's dtype, so it is taken out of torch's way, after
        users' pre-hooks and before their post-hooks.
        """
        state: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = saved["param_groups"]
            # Other libraries count in each parameter's state, where a direction may keep a count of its own.
            counts = [group["step"] for group in groups if group.get("step")]
            counts = counts or [entry.get("step", 0) for entry in saved["state"].values()]
            groups = [{**self.defaults, **group, "step": int(max(counts, default=0))} for group in groups]
            # torch itself refuses groups of other lengths, next.
            for theirs, ours in zip(groups, self.param_groups, strict=False):
                theirs.update({name: ours[name] for name in self._KEPT_ON_LOAD if name in ours})
                self._check_settings(theirs)
                for key, param in zip(theirs["params"], ours["params"], strict=False):
                    if entry := saved["state"].get(key):
                        state[param] = self._adopt(entry, param, theirs, key)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._model.buffer_backup.keep()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_model" not in vars(self):  # load_state_dict() comes this way too
            self._model = (
                ModelWatcher()
            )  # a copy's modules may be yet to come, so its first step looks for them
        self._signature, self._has_stepped = None, False

    def _begin_step(self) -> None:
        self._model.follow(params := parameters_of(self))
        if self.steps == 0 and not any(map(self._may_move, params)):
            require_trainable(self, self._model)

    def _end_step(self, *, skipped: bool) -> None:
        self._has_stepped = True
        if skipped:
            self._model.buffer_backup.restore()
        else:
            self._model.buffer_backup.keep()

    def _may_move(self, param: Tensor) -> bool:
        """Whether another worker may have a gradient for its shard, although this one has none."""
        return False

    def _fit_state(self) -> None:
        """State follows a parameter that was cast or moved, and starts anew for one that was resized."""
        if matches(self._signature, params := parameters_of(self)):
            return
        entries = [(param, group) for group in self.param_groups for param in group["params"]]
        for key, (param, group) in enumerate(entries):
            state = self.state.get(param, {})
            if (misfit := self._misfit(state, param)) == "resized":
                self.state.pop(param, None)
            elif misfit and state and param.is_floating_point():
                self.state[param] = self._adopt(state, param, group, key)
        self._signature = list(signature_of(params))

    def _misfit(self, state: dict[str, Any], param: Tensor) -> str | None:
        return momentum.misfit(state, param)

    def _for_saving(self, state: dict[str, Any], param: Tensor) -> dict[str, Any]:
        return state

    @abstractmethod
    def _check_settings(self, group: dict[str, Any]) -> None: ...

    @abstractmethod
    def _check_parameter(self, param: Tensor) -> None: ...

    @abstractmethod
    def _adopt(self, saved: dict[str, Any], param: Tensor, group: dict[str, Any], key: Any) -> dict[str, Any]:
        """A copy of one parameter's saved state, on its device and with its strides."""


def require_trainable(optimizer: Optimizer, model: ModelWatcher) -> None:
    """For the first step. If another part of the model trains, this one may be waiting for its turn."""
    params = parameters_of(optimizer)
    if any(param.requires_grad or param.grad is not None for param in params):
        return
    problem = (
        f"{type(optimizer).__name__} has no trainable parameter: the {len(params)} that it was given are all "
        "frozen. Call requires_grad_() on those that should learn, or build it after adding the adapters"
    )
    if not any(param.requires_grad for root in model.roots for param in root.parameters()):
        raise InputError(problem)
    warn(problem)
