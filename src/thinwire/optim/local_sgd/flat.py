"""Parameters as one flat fp32 buffer, whose layout is the same on all replicas and all shards."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.shards import largest_part, local
from thinwire.comm.site import Site


class Flat:
    """Each parameter starts on a chunk of its own, so all shards that hold a tensor encode it alike."""

    def __init__(self, params: list[Tensor], chunk: int = 1) -> None:
        self.params = params
        sizes = [-(-largest_part(param) // chunk) * chunk for param in params]
        *self._starts, self.length = itertools.accumulate(sizes, initial=0)

    def zeros(self, *, extra: int = 0) -> Tensor:
        return torch.zeros(self.length + extra, dtype=torch.float32, device=local(self.params[0]).device)

    def views(self, flat: Tensor) -> list[Tensor]:
        """In the shapes of this worker's parts."""
        parts = zip(self._starts, map(local, self.params), strict=True)
        return [flat[start : start + part.numel()].view(part.shape) for start, part in parts]

    def norm(self, flat: Tensor, site: Site) -> float:
        """Over the whole replica, with the same bits on every device. All of its shards must call it."""
        by_copies = defaultdict(list)
        for param, view in zip(self.params, self.views(flat), strict=True):
            by_copies[site.size // _distinct_parts(param)].append(view.flatten())
        own = sum(_sum_of_squares(torch.cat(parts)) / copies for copies, parts in by_copies.items())
        return math.sqrt(math.fsum(site.share("a norm", own)))


def split_evenly(params: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    """Deals whole parameters to the lightest fragment, largest first. So each has some of every depth."""
    if count > len(params):
        raise ValueError(f"fragments={count} is more than the {len(params)} parameters that are trained")
    loads, owners = [0] * count, {}
    for param in sorted(params, key=lambda param: param.numel(), reverse=True):
        owners[param] = loads.index(min(loads))
        loads[owners[param]] += max(param.numel(), 1)
    return [[param for param in params if owners[param] == fragment] for fragment in range(count)]


def _distinct_parts(param: Any) -> int:
    placements = enumerate(getattr(param, "placements", ()))
    return math.prod(param.device_mesh.size(axis) for axis, cut in placements if not cut.is_replicate())


def _sum_of_squares(values: Tensor) -> float:
    """Overwrites `values`. The order of torch's own sum depends on the device, so this folds in halves."""
    values.mul_(values)
    while (length := len(values)) > 1:
        half = length // 2
        values[:half] += values[length - half :]
        values = values[: length - half]
    return float(values.sum())
