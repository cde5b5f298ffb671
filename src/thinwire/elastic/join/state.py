"""What a joiner gets: the optimizer's state, and beside it models' buffers, samplers and counters."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from thinwire._utils.deferred import resolved
from thinwire._utils.shards import local
from thinwire.comm.agreement import describe_tensor, kept_local
from thinwire.errors import ThinwireError


class Joinable(Protocol):
    """The optimizer's side of a transfer. All calls come on the training thread, inside a step."""

    def begin_transfer(self) -> None:
        """Comes first, on both sides."""

    def facts(self) -> dict[str, Any]:
        """What must be equal on a joiner."""

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The live shared tensors: those that change, and frozen ones, which are too large to copy."""

    def own_weights(self) -> list[Tensor]:
        """The weights that the optimizer moves. Under local SGD they differ by worker, and are not sent."""

    def metadata(self, *, with_own_state: bool) -> Any:
        """The settings and the like. Own state, such as momentum, goes only with the first offer."""

    def load(self, tensors: Mapping[str, Tensor], metadata: Any) -> None:
        """Takes over `metadata`, and those shared tensors that differed. Any may be `Deferred`."""

    def replay(self, record: Any) -> None:
        """Applies a step that the members took."""


class TrackedState:
    """All that is sent: the optimizer's `Joinable` state, and the user's objects.

    Attributes:
        objects: modules, and anything else with `state_dict` and `load_state_dict`, by name.
        required: facts that a joiner must share.
    """

    def __init__(self, gathers: Mapping[Tensor, Any]) -> None:
        self.objects: dict[str, Any] = {}
        self.required: dict[str, Any] = {}
        self._gathers = gathers  # of the step in progress, in which a joiner must take part too
        self._claimant: Callable[[], Joinable | None] = lambda: None  # weak: a group may outlive it

    @property
    def optimizer(self) -> Joinable:
        claimant = self._claimant()
        assert claimant is not None
        return claimant

    def claim(self, optimizer: Joinable) -> None:
        if self._claimant() not in (None, optimizer):
            raise ThinwireError(
                "an ElasticGroup serves one optimizer, since a joiner could not catch up with two: give that "
                "one a parameter group for each model"
            )
        self._claimant = weakref.ref(optimizer)

    def add(self, objects: Mapping[str, Any]) -> None:
        for name, item in objects.items():
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                kind = type(item).__name__
                raise TypeError(f"{name} is a {kind}, which has no state_dict and load_state_dict")
        self.objects.update(objects)

    def add_numbered(self, kind: str, item: Any) -> str:
        names = (kind if count == 1 else f"{kind} {count}" for count in range(1, len(self.objects) + 2))
        name = next(name for name in names if self.objects.get(name, item) is item)
        self.objects[name] = item
        return name

    def facts(self) -> dict[str, Any]:
        shapes = {name: describe_tensor(local(tensor)) for name, tensor in self.module_tensors().items()}
        required = {
            **self.required,
            "what is gathered with a step": list(map(describe_tensor, self._gathers)),
        }
        return {**required, **self.optimizer.facts(), "what is tracked": sorted(self.objects), **shapes}

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        changing, frozen = self.optimizer.tensors()
        held = set(map(id, (*changing.values(), *frozen.values(), *self.optimizer.own_weights())))
        for name, tensor in self.module_tensors().items():
            if id(local(tensor)) not in held:
                is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
                (frozen if is_frozen else changing)[name] = local(tensor)
        return changing, frozen

    def metadata(self, *, with_own_state: bool) -> Any:
        are_due = [gather.is_due for gather in self._gathers.values()]
        return [self.optimizer.metadata(with_own_state=with_own_state), self.states(), are_due]

    def states(self) -> dict[str, Any]:
        """Of the objects that are not modules."""
        objects = self.objects.items()
        return {name: item.state_dict() for name, item in objects if not isinstance(item, nn.Module)}

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor], metadata: Any) -> None:
        own, (optimizers, states, are_due) = self.module_tensors(), metadata
        self.optimizer.load({name: tensor for name, tensor in tensors.items() if name not in own}, optimizers)
        for name in own.keys() & tensors.keys():
            local(own[name]).copy_(tensors[name])
        self.load_states(resolved(states))
        for gather, is_due in zip(self._gathers.values(), are_due, strict=True):
            gather.is_due = is_due

    def load_states(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            self.objects[name].load_state_dict(state)

    def replay(self, record: Any) -> None:
        self.optimizer.replay(record)

    def module_tensors(self) -> dict[str, Tensor]:
        """Buffers that a state dict leaves out are caches, and may have any size."""
        return {
            f"{name}.{key}": tensor
            for name, item in self.objects.items()
            if isinstance(item, nn.Module)
            for own in [kept_local(item)]
            for key, tensor in item.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and id(tensor) not in own
        }
