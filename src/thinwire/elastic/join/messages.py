"""What a donor and a joiner say to each other, over a Gloo group of two.

    donor                                     joiner
    "offer": facts, and a hash per tensor     the names of those that it lacks, or a refusal
    those tensors, and the rest of the state
    "steps", those taken since                replays them
    "drained"                                 answers once it has got this far
    a second "offer", while the donor holds   checks every hash, and takes the newest settings
    the next step back

If the replay was exact, the second offer sends no weights, so the others wait only for its round trips.
A joiner that is further behind than the state is large gets a first offer again, in place of the steps.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire.comm.agreement import describe_tensor

DONOR, JOINER = 0, 1


class Replicated(Protocol):
    """The optimizer's side of a transfer. All calls come on the training thread, inside a step."""

    def begin_transfer(self) -> None:
        """Comes first, on both sides."""

    def facts(self) -> dict[str, Any]:
        """What must be equal on a joiner."""

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The live shared tensors: those that change, and frozen ones, which are too large to copy."""

    def rest(self, *, with_own_state: bool) -> Any:
        """The settings and the like. Own state, such as momentum, goes only with the first offer."""

    def load(self, tensors: Mapping[str, Tensor], rest: Any) -> None:
        """Takes over `rest`, and those shared tensors that differed."""

    def replay(self, record: Any) -> None:
        """Applies a step that the members took."""


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: hash_json([describe_tensor(t), hash_tensors([t])]) for name, t in tensors.items()}
