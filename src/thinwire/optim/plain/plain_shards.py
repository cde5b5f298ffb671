"""How plain tensors are split, which only their user can say. A DTensor says it itself."""

from collections.abc import Iterable, Mapping

import torch.distributed as dist
from torch import Tensor

from thinwire._utils.shards import is_sharded, local
from thinwire.comm import FixedGroup, TorchGroup
from thinwire.errors import warn


def is_marked(tensor: Tensor) -> bool:
    """ColossalAI's marks on a tensor-parallel tensor: the usual one, and that of fused layers such as QKV."""
    return hasattr(tensor, "dist_layout") or (hasattr(tensor, "shard_fn") and hasattr(tensor, "gather_fn"))


class PlainShards:
    """The arguments of `DistributedLamb.setup_distributed`, checked against the optimizer's `params`."""

    def __init__(
        self,
        params: list[Tensor],
        tp_group: "dist.ProcessGroup | None",
        dp_group: "dist.ProcessGroup | None",
        working_params: Mapping[int, Tensor],
        padding: Mapping[int, int],
        is_zero: bool,
        tp_split: Iterable[Tensor] | None,
    ) -> None:
        near = local(params[0]) if params else None
        self._tp, dp = _wrap("tp_group", tp_group, near), _wrap("dp_group", dp_group, near)
        self._zero = dp if is_zero else None
        if not all(isinstance(key, int) for key in (*working_params, *padding)):
            raise TypeError("the keys of shard_to_working_param and padding_map must be id(tensor)")
        if isinstance(tp_split, Tensor):
            raise TypeError("tp_split takes a list of parameters, not one tensor")
        self._working, self._padding = dict(working_params), dict(padding)
        self._split = None if tp_split is None else set(tp_split)

        plain = [param for param in params if not is_sharded(param)]
        if (self._split or set()) - {*params, *self._working.values()}:
            raise ValueError("tp_split has a tensor that is neither a parameter here nor a working parameter")
        if self._split and self._tp is None:
            raise ValueError("tp_split needs tp_group, the group that those tensors are split over")
        for param in plain:
            self._check(param)
        if not plain:
            warn("setup_distributed() has no effect: all parameters are DTensors, whose placements are used")
        elif is_zero and dp is None:
            warn("is_zero has no effect without dp_group")
        elif self._tp and self._tp.size > 1 and tp_split is None and not any(map(self._is_split, plain)):
            warn("tp_group has no effect, since no parameter is marked as split: list them in tp_split=")

    def axes_of(self, param: Tensor) -> list[FixedGroup]:
        groups = (self._zero, self._tp if self._is_split(param) else None)
        return [group for group in groups if group is not None]

    def unpadded_length(self, shard: Tensor) -> int | None:
        """ZeRO pads the flattened tensor at its end, and deals equal shards in rank order."""
        if self._zero is None or not (padding := self._padding_of(shard)):
            return None
        from_here_on = (self._zero.size - self._zero.rank) * len(shard)
        return max(0, min(len(shard), from_here_on - padding))

    def _working_param(self, shard: Tensor) -> Tensor:
        return self._working.get(id(shard), shard)

    def _padding_of(self, shard: Tensor) -> int:
        return self._padding.get(id(self._working_param(shard)), self._padding.get(id(shard), 0))

    def _is_split(self, shard: Tensor) -> bool:
        tensors = (shard, self._working_param(shard))
        return any(is_marked(tensor) or tensor in (self._split or ()) for tensor in tensors)

    def _check(self, shard: Tensor) -> None:
        whole, padding = self._working_param(shard).numel(), self._padding_of(shard)
        if self._zero is None and (whole != shard.numel() or padding):
            raise ValueError(
                "shard_to_working_param or padding_map describes ZeRO shards: pass dp_group and is_zero=True"
            )
        if self._zero is not None and padding:
            padded = self._zero.size * shard.numel()
            adds_up = whole + padding == padded if id(shard) in self._working else 0 < padding <= padded
            if shard.dim() != 1 or not adds_up:
                raise ValueError(
                    f"a padding of {padding} does not fit {self._zero.size} shards of shape "
                    f"{tuple(shard.shape)}: they must be flat, and add up to the padded working parameter"
                )


def _wrap(name: str, group: "dist.ProcessGroup | None", near: Tensor | None) -> FixedGroup | None:
    if group is None:
        return None
    if not isinstance(group, TorchGroup):
        raise TypeError(f"{name} takes a torch process group that this worker belongs to, not {group!r}")
    return FixedGroup(group, near)
