"""Catches a second optimizer, such as AdamW beside Muon, that steps on each worker's own gradients.

Its steps are only noted, since the other workers may not be there. The notes are compared when the workers
next agree on the untrained tensors.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from thinwire._utils.hashing import hash_tensors
from thinwire._utils.tensors import parts_of
from thinwire.errors import MismatchError

_DOUBTS = 3  # steps after which a loop is taken to even out the weights by itself
_Entry = tuple[Tensor, dict[str, Any], str]  # a parameter, its group and its name


class OtherOptimizers:
    """What other optimizers have done to the untrained parameters since the last agreement. Keys are ids.

    Attributes:
        first_steps: for each parameter, the class of the optimizer and the hash of the gradient that it used.
    """

    def __init__(self) -> None:
        self.first_steps: dict[int, tuple[str, int]] = {}
        self._unaveraged: dict[int, int | None] = {}  # the hashes of gradients that differed between workers
        self._trusted: set[int] = set()  # these are not looked at again
        self._doubts: Counter[int] = Counter()
        # Each optimizer's number of parameters, and those of them that it has yet to step.
        self._unstepped: weakref.WeakKeyDictionary[Optimizer, tuple[int, list[_Entry]]]
        self._unstepped = weakref.WeakKeyDictionary()

    def note_step(self, optimizer: Optimizer, find_names: Callable[[], dict[int, str]]) -> bool:
        """Returns whether there is news for the other workers. `find_names` gives the untrained tensors."""
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        known_size, entries = self._unstepped.get(optimizer, (None, []))
        if known_size != size:
            names, groups = find_names(), optimizer.param_groups
            entries = [
                (p, group, names[id(p)]) for group in groups for p in group["params"] if id(p) in names
            ]
        left, kind, count = [], type(optimizer).__name__, len(self.first_steps)
        for param, group, name in entries:
            if id(param) in self.first_steps or id(param) in self._trusted:
                continue
            if group.get("lr") == 0 or (gradient := self.gradient_hash(param)) is None:
                left.append((param, group, name))
            elif self._unaveraged.get(id(param)) == gradient:
                self._unstepped.clear()
                raise unaveraged_error(kind, name)
            else:
                self.first_steps[id(param)] = kind, gradient
        self._unstepped[optimizer] = size, left
        return len(self.first_steps) > count

    def gradient_hash(self, param: Tensor) -> int | None:
        """None unless it could tell workers apart: LoRA's first gradient is zero on all of them."""
        parts = [] if param.grad is None or id(param) in self._trusted else parts_of(param.grad)
        return hash_tensors(parts) if parts and parts[-1].any() and parts[-1].isfinite().all() else None

    def note_agreement(self, doubted: set[int], unaveraged: dict[int, int | None]) -> None:
        """`doubted` were stepped on differing gradients, and are equal all the same.

        Adam's first steps are little more than signs, so that proves nothing yet.
        """
        self._doubts.update(doubted)
        self._trusted |= {
            key for key in self.first_steps if key not in doubted or self._doubts[key] > _DOUBTS
        }
        self.first_steps, self._unaveraged = {}, unaveraged
        self._unstepped.clear()


def unaveraged_error(kind: str, name: str) -> MismatchError:
    return MismatchError(
        f"{kind} steps {name} with each worker's own gradient, so the replicas would drift apart. Give all "
        "the model's parameters to thinwire's optimizer: Muon(model) looks after embeddings, head and "
        f"vectors too. Or average those gradients before {kind} steps. If each worker is meant to have "
        f"its own {name}, say so with thinwire.keep_local(module)."
    )
