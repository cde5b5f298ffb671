"""The modules around an optimizer's parameters. torch gives an optimizer no way back to them."""

import operator
import weakref
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from thinwire._utils.introspection import models_around, optimized_parameters
from thinwire.comm.same_call import check_bare_fsdp
from thinwire.comm.shards import is_sharded
from thinwire.errors import ThinwireError, warn
from thinwire.sync.model.statistics import Statistics


class Model:
    """Every module that holds one of the parameters, however deep, and all that is inside those.

    It lets go of them once the outermost one has gone.

    Attributes:
        statistics: a sound copy of their buffers.
        changes: grows whenever they gain or lose a parameter, or a buffer's name.
    """

    def __init__(self, params: Sequence[Tensor] = ()) -> None:
        self.params: list[Tensor] = []
        self.statistics, self.changes = Statistics(), 0
        self._roots: list[weakref.ref[nn.Module]] = []
        self._modules: list[weakref.ref[nn.Module]] = []
        self._views: list[Iterable[Any]] = []  # of their parameters and children, as those change
        self._contents: list[int] = []
        self._outline: set[tuple[int, str]] = set()
        self._names: dict[tuple[int, str], int] = {}  # from a root and a name to the parameter, by id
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
            self._survey(params, models_around(params) if params else [])
        elif self._contents != _ids_in(self._views):
            self._survey(params, models_around(params, self.modules) if self._has_lost_a_root else self.roots)

    def search_again(self) -> None:
        """Finds modules that were built around the known ones since."""
        if self.modules:
            self._survey(self.params, models_around(self.params))

    @property
    def _has_lost_a_root(self) -> bool:
        """Such as a wrapper that was garbage. What it held lives on."""
        return len(self.roots) < len(self._roots)

    def _survey(self, params: Sequence[Tensor], roots: list[nn.Module]) -> None:
        named = {
            (id(root), name): param
            for root in roots
            for name, param in root.named_parameters(remove_duplicate=False)
        }
        self._check_newcomers(params, named)
        modules = list({id(module): module for root in roots for module in root.modules()}.values())
        # Not a module without weights: a forward pass may build its loss or activation anew each time.
        outline = {(id(root), name) for root in roots for name, _ in root.named_buffers()} | named.keys()
        holders = [{id(one) for one in of if len(one._parameters)} for of in (modules, self.modules)]
        if outline != self._outline or holders[0] != holders[1]:
            self.changes += 1
        self.params, self._names = list(params), {place: id(param) for place, param in named.items()}
        views: list[Any] = [table.values() for one in modules for table in (one._parameters, one._modules)]
        self._roots = [weakref.ref(root, lambda _: views.clear()) for root in roots]
        self._modules, self._outline = list(map(weakref.ref, modules)), outline
        self._views, self._contents = views, _ids_in(views)
        self.statistics.watch(modules)
        if any(map(is_sharded, params)):
            check_bare_fsdp(modules)

    def _check_newcomers(self, params: Sequence[Tensor], named: dict[tuple[int, str], nn.Parameter]) -> None:
        held, known = {id(param): param for param in params}, set(self._names.values())
        roots, present = {root for root, _ in self._names}, set(map(id, named.values()))
        new = {
            place: param
            for place, param in named.items()
            if place[0] in roots and param.requires_grad and id(param) not in known and id(param) not in held
        }
        # FSDP puts the whole tensor in its shard's place while it computes.
        new = {place: p for place, p in new.items() if not is_sharded(held.get(self._names.get(place, 0)))}
        if not new:
            return
        trained = optimized_parameters()
        for place, param in new.items():
            old = held.get(self._names.get(place, 0))
            if id(param) in trained:
                continue
            if old is not None and id(old) not in present and old.requires_grad:
                raise ThinwireError(
                    f"the model's {place[1]} was replaced after the optimizer was built, and the optimizer "
                    "has the old tensor, so the new one would never train. Build the optimizer after "
                    "changing the model, or give it the new parameters with add_param_group(). To load "
                    "weights, call load_state_dict() without assign=True."
                )
            if param.grad is not None and (old is not None or place not in self._names):
                warn(f"the model has gained {place[1]}, which no optimizer trains: use add_param_group()")
                return


def _ids_in(views: list[Iterable[Any]]) -> list[int]:
    return list(map(id, chain.from_iterable(views)))


def _still_alive(references: list["weakref.ref[nn.Module]"]) -> list[nn.Module]:
    return [module for reference in references if (module := reference()) is not None]
