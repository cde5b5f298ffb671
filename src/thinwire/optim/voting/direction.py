"""A direction says what a worker votes for. It is all that a new voting optimizer has to write."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

Settings = Mapping[str, Any]
State = dict[str, Tensor]


class Direction(Protocol):
    """Three methods, which are called for each trained parameter, without autograd.

    `settings` is the parameter's group. `grad` is this worker's own gradient, unscaled and in fp32 or wider,
    or zeros if it has none. For a sharded parameter they get DTensors, which compute as whole tensors do.
    """

    def init(self, param: Tensor, settings: Settings) -> State:
        """This worker's own state. A 16-bit `param` comes as fp32, so `torch.zeros_like(param)` will do."""

    def propose(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> Tensor:
        """A tensor of the parameter's shape, whose signs are the ballot. The weights move against them.

        It must change nothing, since a step may be skipped or tried again.
        """

    def commit(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        """Updates `state`, once the vote has succeeded and the weights have moved."""
