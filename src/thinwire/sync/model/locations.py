"""Finds the tensors of a model that its optimizer was not given, under keys that all workers share."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from thinwire.sync.model.modules import ModelWatcher


class TensorLocation(NamedTuple):
    """Where a tensor is. `to()` and `load_state_dict()` may put another there."""

    name: str
    module: "weakref.ref[nn.Module]"
    attribute: str
    is_buffer: bool

    @property
    def tensor(self) -> Any:
        table = getattr(self.module(), "_buffers" if self.is_buffer else "_parameters", {})
        return table[self.attribute] if self.attribute in table else None  # noqa: SIM401 (TorchScript's)

    @property
    def is_in_state_dict(self) -> bool:
        return self.attribute not in getattr(self.module(), "_non_persistent_buffers_set", ())


def locate_untrained(model: ModelWatcher, left_out: Collection[int]) -> dict[str, TensorLocation]:
    """All tensors but the optimizer's parameters and those with an id in `left_out`.

    A key names a tensor from the smallest module that also holds one of the optimizer's parameters, so it
    does not depend on what a worker has wrapped its model in.
    """
    index_of = {id(param): index for index, param in enumerate(model.params)}
    names = {id(at.tensor): at.name for root in model.roots for at in _locations_in(root)}
    if names.keys() <= index_of.keys():
        return {}
    holders = []
    for module in model.modules:
        inside = list(_locations_in(module))
        if trained := [(index_of[id(at.tensor)], at.name) for at in inside if id(at.tensor) in index_of]:
            holders.append((len(inside), min(trained), inside))
    seen, found = {*index_of, *left_out}, []
    for _, (index, beside), inside in sorted(holders, key=lambda holder: holder[:2]):
        for at in inside:
            if id(at.tensor) not in seen:
                seen.add(id(at.tensor))
                key = f"{at.name}, beside {beside}, which is parameter {index}"
                found.append((key, at._replace(name=names.get(id(at.tensor), at.name))))
    counts = Counter(key for key, _ in found)
    return {key: at for key, at in found if counts[key] == 1}


def find_weight_copies(roots: Iterable[nn.Module], trained: Sequence[Tensor]) -> set[int]:
    """The ids of the parameters of copies of the trained weights, such as their moving average.

    A copy is an untrained module with the shapes of all that trains, or of a part. A single layer or a
    numbered block may be like a part by chance, as a frozen one in a stack is.
    """
    ids = set(map(id, trained))
    modules = [(path, one, list(one.parameters())) for root in roots for path, one in root.named_modules()]
    training = [params for _, _, params in modules if not ids.isdisjoint(map(id, params))]
    parts = set(map(_shapes_of, training))
    wholes = {_shapes_of(params) for params in (trained, *training) if ids.issubset(map(id, params))}
    found: set[int] = set()
    for path, module, params in modules:
        if ids.isdisjoint(map(id, params)):
            is_named_block = module._modules and not any(map(str.isdigit, path.split(".")))
            if (shapes := _shapes_of(params)) in wholes or (is_named_block and shapes in parts):
                found.update(map(id, params))
    return found


def _locations_in(holder: nn.Module) -> Iterator[TensorLocation]:
    for path, module in holder.named_modules():
        for table in (module._parameters, module._buffers):
            for attribute, tensor in table.items():
                if tensor is not None:
                    name = f"{path}.{attribute}".lstrip(".")
                    yield TensorLocation(name, weakref.ref(module), attribute, table is module._buffers)


def _shapes_of(params: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(() if nn.parameter.is_lazy(param) else tuple(param.shape) for param in params)
