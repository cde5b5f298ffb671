"""Parameters as one flat fp32 buffer, whose layout is the same on all replicas and all shards."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.memory import zeros
from thinwire._utils.shards import largest_part, local
from thinwire.comm.site import Site
from thinwire.kernels.outer import sum_of_squares


class Flat:
    """Each parameter starts on a chunk of its own, so all shards that hold a tensor encode it alike."""

    def __init__(self, params: list[Tensor], chunk: int = 1, device: torch.device | None = None) -> None:
        self.params, self._chunk = params, chunk
        self._device = device
        self._shapes = [local(param).shape for param in params]
        sizes = [-(-largest_part(param) // chunk) * chunk for param in params]
        *self._starts, length = itertools.accumulate(sizes, initial=0)
        self.length = max(length, chunk)  # a fragment may have only empty parameters

    @property
    def device(self) -> torch.device:
        return self._device or local(self.params[0]).device

    def zeros(self, *, extra: int = 0) -> Tensor:
        return zeros(self.length + extra, self.device)

    def views(self, flat: Tensor) -> list[Tensor]:
        """In the shapes of this worker's parts."""
        parts = zip(self._starts, self._shapes, strict=True)
        return [flat[start : start + shape.numel()].view(shape) for start, shape in parts]

    def reach_into(self, span: slice) -> list[bool]:
        """For each parameter, whether any of its place is there. That is the same on all shards."""
        places = itertools.pairwise([*self._starts, self.length])
        return [start < span.stop and span.start < end for start, end in places]

    def repeat_into_padding(self, flat: Tensor) -> None:
        """So that a scale which is fitted to a parameter's last chunk is fitted to its values."""
        for start, shape in zip(self._starts, self._shapes, strict=True):
            if count := shape.numel() % self._chunk:
                last = flat[start + shape.numel() - count :][: self._chunk]
                last.copy_(last[:count].repeat(-(-self._chunk // count))[: self._chunk])

    def norm(self, flat: Tensor, site: Site) -> float:
        """Over the whole replica, with the same bits on every device. All of its shards must call it."""
        by_copies = defaultdict(list)
        for param, view in zip(self.params, self.views(flat), strict=True):
            by_copies[site.size // _distinct_parts(param)].append(view.flatten())
        own = sum(sum_of_squares(parts) / copies for copies, parts in by_copies.items())
        return math.sqrt(math.fsum(site.share("a norm", own)))


def split_evenly(params: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    """Whole parameters, in their order."""
    if count > len(params):
        raise ValueError(f"fragments={count} is more than the {len(params)} parameters that are trained")
    owners = deal([param.numel() for param in params], count)
    return [[p for p, owner in zip(params, owners, strict=True) if owner == each] for each in range(count)]


def deal(sizes: Sequence[int], count: int) -> list[int]:
    """The fragment of each size: the lightest so far, largest first. So each has some of every depth."""
    loads, owners = [0] * count, [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += max(sizes[index], 1)
    return owners


def _distinct_parts(param: Any) -> int:
    placements = enumerate(getattr(param, "placements", ()))
    return math.prod(param.device_mesh.size(axis) for axis, cut in placements if not cut.is_replicate())
