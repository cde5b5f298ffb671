"""Puts the weights that all workers have in common into the model, for evaluation and for saving.

Under `bits` no step leaves them there, and a user should not have to ask. So `model.eval()` shows them and
`model.train()` hides them again, and a state dict has them in place of the worker's own. None of this
communicates, or changes the run.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinwire._utils.deferred import copy_for_state_dict, is_deferring
from thinwire._utils.shards import is_sharded, local
from thinwire.sync.model.modules import ModelWatcher

_HOST = torch.device("cpu")


class CommonWeights:
    """The model refers to it weakly, and a copy or a pickle of the model does not refer to it.

    Args:
        weights: gives them by parameter, on the host.
        is_set: whether the loop has put other weights into a parameter, which then stay.
    """

    def __init__(
        self, weights: Callable[[], Mapping[Tensor, Tensor]], is_set: Callable[[Tensor], bool]
    ) -> None:
        self._weights, self._is_set = weights, is_set
        self._own: dict[Tensor, Tensor] = {}  # while the common ones are shown
        # Those in state dicts, so that tied weights stay tied.
        self._copies = weakref.WeakValueDictionary[tuple[int, bool], Tensor]()
        self._hooked = weakref.WeakSet[nn.Module]()
        self._sharded = weakref.WeakSet[nn.Module]()
        self._seen: tuple[Any, ...] = ()

    @property
    def are_shown(self) -> bool:
        return bool(self._own)

    def own(self, param: Tensor) -> Tensor:
        """This worker's weights, wherever they are just now."""
        return self._own.get(param, param)

    def attach(self, model: ModelWatcher) -> None:
        """For each step, and after whatever else may have changed them."""
        self._copies.clear()
        if (seen := (model.changes, len(self._weights()), *map(id, model.roots))) == self._seen:
            return
        self._seen = seen
        for root in model.roots:
            vars(root)["train"] = _Train(root, self)
        for module in model.modules:
            if hasattr(module, "reshard"):
                self._sharded.add(module)
            if module not in self._hooked and module._parameters:
                self._hooked.add(module)
                module._register_state_dict_hook(_Hook(self._save))
                module._register_load_state_dict_pre_hook(_Hook(self._load), with_module=True)

    @torch.no_grad()
    def show(self) -> None:
        if self._own:
            return
        self._reshard()
        for param, common in self._weights().items():
            if common.shape == param.shape and not self._is_set(param):
                self._own[param] = local(param).to(_HOST, copy=True)
                local(param).data.copy_(local(common))  # autograd must not take it for a change

    @torch.no_grad()
    def hide(self) -> None:
        if self._own:
            self._reshard()
        for param in list(self._own):
            own, common = self._own.pop(param), self._weights().get(param)
            if common is not None and _are_equal(param, common):  # or else the loop has set it meanwhile
                local(param).data.copy_(own)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Inside it the model has this worker's own weights, and the common ones may change."""
        were_shown = self.are_shown
        self.hide()
        try:
            yield
        finally:
            self._copies.clear()
            if were_shown:
                self.show()

    def _reshard(self) -> None:
        """After a forward pass with no backward one, FSDP keeps whole copies that it would use again."""
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]

    def _streamed_in(
        self, module: nn.Module, prefix: str, state: dict[str, Any]
    ) -> Iterator[tuple[str, Tensor]]:
        """The module's parameters for which the common weights stand, with their keys."""
        for name, param in module._parameters.items():
            common = self._weights().get(param) if param is not None else None
            if param is None or common is None or common.shape != param.shape:
                continue
            if state.get(prefix + name, param) is param:  # as with keep_vars
                continue
            if _are_equal(param, common) if param in self._own else not self._is_set(param):
                yield prefix + name, param

    @torch.no_grad()
    def _save(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, param in self._streamed_in(module, prefix, state):
            if (copy := self._copies.get(place := (id(param), is_deferring()))) is None:
                device = None if is_sharded(param) else _HOST  # a GPU may have no room for a second model
                common = partial(self._weights().__getitem__, param)
                copy = self._copies[place] = copy_for_state_dict(param, common, device)
            state[key] = copy

    @torch.no_grad()
    def _load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Loading the common weights changes nothing. So the model may be loaded after the optimizer."""
        for key, param in self._streamed_in(module, prefix, state):
            if torch.is_tensor(state[key]) and _are_equal(state[key], self._weights()[param]):
                state[key] = param.detach()


def _are_equal(tensor: Tensor, common: Tensor) -> bool:
    held = local(tensor)
    return torch.equal(held.detach(), local(common).to(held.dtype).to(held.device))


class _Hook:
    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = weakref.WeakMethod(method) if method else lambda: None

    def __call__(self, *arguments: Any) -> None:
        if method := self._method():
            method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Train:
    """Stands in for a module's `train`, which `eval` calls too. torch has no hook for them."""

    def __init__(self, module: nn.Module, common: CommonWeights) -> None:
        earlier = vars(module).get("train")
        others = earlier._commons if isinstance(earlier, _Train) else []
        self._users_own: Any = earlier._users_own if isinstance(earlier, _Train) else earlier
        self._module = weakref.ref(module)
        self._commons: list[weakref.ref[CommonWeights]] = [*{*others, weakref.ref(common)}]

    def __call__(self, mode: bool = True) -> Any:
        result = self._plain()(mode)
        for common in filter(None, (reference() for reference in self._commons)):
            common.hide() if mode else common.show()
        return result

    def _plain(self) -> Callable[[bool], Any]:
        module: Any = self._module()
        return self._users_own or partial(type(module).train, module)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._plain(),)
