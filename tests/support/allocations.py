"""The most memory that one thread's torch operations hold at once. Unlike a process's, it repeats exactly."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """`peak` and `held` are the bytes of the tensors that were made inside the block."""

    peak = held = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        known = set(map(id, given := storages_in((args, kwargs))))
        for storage in storages_in(result):
            if id(storage) not in known:
                given.append(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)


def storages_in(tree):
    plain = (leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
    return [tensor.untyped_storage() for tensor in plain if not tensor.is_meta]
