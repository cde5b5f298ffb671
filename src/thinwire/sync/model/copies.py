"""Finds copies of the trained weights inside a model, such as their moving average."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn


def twins_in(roots: Iterable[nn.Module], trained: Sequence[Tensor]) -> set[int]:
    """The ids of the parameters of untrained modules that have the shapes of all that trains, or of a part.

    A single layer or a numbered block may be like a part by chance, as a frozen one in a stack is.
    """
    ids = set(map(id, trained))
    modules = [(path, one, list(one.parameters())) for root in roots for path, one in root.named_modules()]
    training = [params for _, _, params in modules if not ids.isdisjoint(map(id, params))]
    parts = set(map(_shapes_of, training))
    wholes = {_shapes_of(params) for params in (trained, *training) if ids.issubset(map(id, params))}
    found: set[int] = set()
    for path, module, params in modules:
        if ids.isdisjoint(map(id, params)):
            is_telling = module._modules and not any(map(str.isdigit, path.split(".")))
            if (shapes := _shapes_of(params)) in wholes or (is_telling and shapes in parts):
                found.update(map(id, params))
    return found


def _shapes_of(params: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(() if nn.parameter.is_lazy(param) else tuple(param.shape) for param in params)
