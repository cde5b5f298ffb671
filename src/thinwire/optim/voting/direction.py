"""A direction says what a worker votes for. It is all that a new voting optimizer has to write."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

Settings = Mapping[str, Any]
State = dict[str, Tensor]


class Direction(Protocol):
    """What a worker votes for. Give an object with these three methods to `VotingOptimizer`.

    They are called for each trained parameter, without autograd or autocast, and must not change it.

    - `settings` is the parameter's group. `settings["step"]` counts the steps applied, which in `commit`
      include this one.
    - `grad` is this worker's own gradient, without any loss scale, and in fp32 or wider. It is zeros if only
      other workers have one, and in a worker's first step after it joins.
    - For a sharded parameter the arguments are DTensors, so a norm or a mean is that of the whole tensor.
    - A worker that joins starts from a copy of another's state. A run that resumes with another number of
      workers starts from the mean of their states. State that differs between shards, and is not shaped
      like the parameter, can be loaded only with the mesh that saved it.
    """

    def init(self, param: Tensor, settings: Settings) -> State:
        """Returns this worker's own state, which may be empty. The name "residual" is reserved.

        A 16-bit `param` comes as fp32, so `torch.zeros_like(param)` can hold a slow average.
        """

    def propose(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> Tensor:
        """Returns a tensor of the parameter's shape. The weights move against the majority of its signs.

        It must change nothing, since a step may be skipped or tried again.
        """

    def commit(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> None:
        """Updates `state`, in place or by replacing entries, after the weights have moved.

        If it raises, the step still counts, and the state of some parameters is a step behind.
        """
