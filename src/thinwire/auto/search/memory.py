"""Measures the most memory that tensors take during a dry run."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from thinwire._utils.shards import local


@contextlib.contextmanager
def watching_memory(model: nn.Module, device: torch.device, others: int) -> Iterator[Callable[[], int]]:
    """Yields a function for the peak so far. `others` is what `held_bytes` gave before the model was made."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device) - others
    else:
        with _Storages() as storages:
            storages.note([local(tensor) for tensor in (*model.parameters(), *model.buffers())])
            yield lambda: storages.peak


def held_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


class _Storages(TorchDispatchMode):
    """torch keeps no statistics of CPU memory, so this follows every storage that an operation touches."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._unsummed = 0
        self._live: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it then turns the operation into plain ones, which come back here
        result = func(*args, **(kwargs or {}))
        self.note(tree_leaves((args, result)))
        return result

    def note(self, values: list[Any]) -> None:
        for value in values:
            is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
            if is_plain and value.is_cpu and id(storage := value.untyped_storage()) not in self._live:
                self._live[id(storage)] = storage
                self._unsummed += storage.nbytes()
        # FSDP resizes storages in place, so only a new sum is right. One for each 1% keeps that cheap.
        if 100 * self._unsummed > self.peak:
            self._unsummed = 0
            self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self._live.values())))
