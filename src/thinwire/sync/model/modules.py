"""Follows the modules around an optimizer's parameters, as the program changes them."""

import operator
import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from thinwire._utils.introspection import models_around, optimized_parameters
from thinwire._utils.shards import is_sharded
from thinwire.comm.same_call import check_bare_fsdp
from thinwire.errors import ThinwireError, warn
from thinwire.sync.model.buffer_backup import BufferBackup

_Name = tuple[int, str]  # the id of a root, and a name in it


class ModelWatcher:
    """Every module that holds one of the parameters, however deep, and all that is inside those.

    It lets go of them once the outermost one has gone.

    Attributes:
        params: the optimizer's.
        buffer_backup: a sound copy of the modules' buffers.
        changes: grows whenever they gain or lose a parameter, or a buffer's name.
        has_stand_ins: a wrapper such as ZeRO has put plain tensors of its own in place of all the parameters.
    """

    def __init__(self, params: Sequence[Tensor] = ()) -> None:
        self.params: list[Tensor] = []
        self.buffer_backup, self.changes = BufferBackup(), 0
        self.has_stand_ins = False
        self._roots: list[weakref.ref[nn.Module]] = []
        self._modules: list[weakref.ref[nn.Module]] = []
        self._contents = _Contents([])
        self._tensor_names: set[_Name] = set()
        self._param_ids: dict[_Name, int] = {}
        self.follow(params)

    @property
    def roots(self) -> list[nn.Module]:
        """The outermost modules."""
        return _still_alive(self._roots)

    @property
    def modules(self) -> list[nn.Module]:
        return _still_alive(self._modules)

    def follow(self, params: Sequence[Tensor]) -> None:
        """For each step: unless something has changed, all its loops run in C.

        Raises if the model has another parameter in the place of one of these, and nothing trains it.
        """
        if len(params) != len(self.params) or not all(map(operator.is_, params, self.params)):
            # ZeRO brings other tensors to each call of step(). No module holds them, so the search is spared.
            is_plain = not _any_parameter(params)
            self.has_stand_ins = is_plain and (self.has_stand_ins or _any_parameter(self.params))
            self._record(params, [] if is_plain else models_around(params))
        elif self._contents.have_changed():
            has_lost_a_root = len(self.roots) < len(self._roots)  # what a wrapper held lives on
            self._record(params, models_around(params, self.modules) if has_lost_a_root else self.roots)

    def search_again(self) -> None:
        """Finds modules that were built around the known ones since."""
        if self.modules:
            self._record(self.params, models_around(self.params))

    def _record(self, params: Sequence[Tensor], roots: list[nn.Module]) -> None:
        named = {
            (id(root), name): param
            for root in roots
            for name, param in root.named_parameters(remove_duplicate=False)
        }
        self._check_new_parameters(params, named)
        modules = list({id(module): module for root in roots for module in root.modules()}.values())
        names = {(id(root), name) for root in roots for name, _ in root.named_buffers()} | named.keys()
        if names != self._tensor_names or _with_parameters(modules) != _with_parameters(self.modules):
            self.changes += 1
        self.params, self._tensor_names, self._contents = list(params), names, _Contents(modules)
        self._param_ids = {name: id(param) for name, param in named.items()}
        self._roots = [weakref.ref(root, self._contents.release) for root in roots]
        self._modules = list(map(weakref.ref, modules))
        self.buffer_backup.watch(modules)
        if any(map(is_sharded, params)):
            check_bare_fsdp(modules)

    def _check_new_parameters(self, params: Sequence[Tensor], named: dict[_Name, nn.Parameter]) -> None:
        held, old_roots = {id(param): param for param in params}, {root for root, _ in self._param_ids}
        known, present = {*self._param_ids.values(), *held}, set(map(id, named.values()))
        replaced, added = {}, {}
        for name, param in named.items():
            old = held.get(self._param_ids.get(name, 0))
            # FSDP puts the whole tensor in its shard's place while it computes.
            if name[0] not in old_roots or not param.requires_grad or id(param) in known or is_sharded(old):
                continue
            if old is not None and id(old) not in present and old.requires_grad:
                replaced[id(param)] = name[1]
            elif param.grad is not None and (old is not None or name not in self._param_ids):
                added[id(param)] = name[1]
        trained = optimized_parameters() if replaced or added else set()
        if names := [name for key, name in replaced.items() if key not in trained]:
            raise ThinwireError(
                f"the model's {names[0]} was replaced after the optimizer was built, and the optimizer "
                "has the old tensor, so the new one would never train. Build the optimizer after "
                "changing the model, or give it the new parameters with add_param_group(). To load "
                "weights, call load_state_dict() without assign=True."
            )
        if names := [name for key, name in added.items() if key not in trained]:
            warn(f"the model has gained {names[0]}, which no optimizer trains: use add_param_group()")


class _Contents:
    """The parameters and children that some modules had."""

    def __init__(self, modules: list[nn.Module]) -> None:
        tables: list[Any] = [table for module in modules for table in (module._parameters, module._modules)]
        self._empty = [table for table in tables if not len(table)]  # about half, and far cheaper to check
        # Live views, and a mark for their end, since map() stops at the shorter list.
        self._views = [*(table.values() for table in tables if len(table)), [object()]]
        self._items = list(chain.from_iterable(self._views))

    def have_changed(self) -> bool:
        is_same = all(map(operator.is_, chain.from_iterable(self._views), self._items))
        return not is_same or not self._items or any(self._empty)

    def release(self, _: object) -> None:
        self._empty, self._views, self._items = [], [], []


def _any_parameter(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(tensor, nn.Parameter) for tensor in tensors)


def _with_parameters(modules: list[nn.Module]) -> set[int]:
    """The others do not count as a change: a forward pass may build its loss or activation anew each time."""
    return {id(module) for module in modules if len(module._parameters)}


def _still_alive(references: list["weakref.ref[nn.Module]"]) -> list[nn.Module]:
    return [module for reference in references if (module := reference()) is not None]
