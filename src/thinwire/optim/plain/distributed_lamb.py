"""LAMB on plain tensors that are shards. A DTensor says how it is split, but of these only the user can."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import is_sharded, local
from thinwire.comm import FixedGroup, TorchGroup
from thinwire.errors import ThinwireError, warn
from thinwire.optim.plain.adam.batches import Piece
from thinwire.optim.plain.lamb import Lamb, is_marked


class DistributedLamb(Lamb):
    """`Lamb` under tensor parallelism and ZeRO, with the arguments of ColossalAI's DistributedLamb.

    DTensor parameters, from FSDP2 or `parallelize_module`, need no set-up. For plain tensors that are
    shards, call `setup_distributed`, as ColossalAI's Booster does by itself. All norms travel in one
    collective for each axis that splits a tensor. Arguments that are not listed here are those of `Lamb`.

    Args:
        bias_correction: as for `Lamb`, but on by default.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = DistributedLamb(model.parameters(), lr=1e-2, weight_decay=0.01)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
        >>> optimizer.steps
        1

    Paper: You et al., Large Batch Optimization for Deep Learning, arXiv 1904.00962.
    """

    _shards: "_PlainShards | None" = None
    _needs_setup = False
    _COPIED = (*Lamb._COPIED, "_needs_setup")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        bias_correction: bool = True,
        *,
        max_skips: int = 32,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, False, bias_correction, max_skips=max_skips)
        _derive_from_colossalai()

    def setup_distributed(
        self,
        tp_group: "dist.ProcessGroup | None" = None,
        dp_group: "dist.ProcessGroup | None" = None,
        shard_to_working_param: Mapping[int, Tensor] | None = None,
        padding_map: Mapping[int, int] | None = None,
        is_zero: bool = False,
        *,
        tp_split: Iterable[Tensor] | None = None,
    ) -> None:
        """Says how plain tensors are split. It does not communicate. Call it again on a copy.

        Args:
            tp_group: the workers that tensor-parallel parameters are split over.
            dp_group: the workers that ZeRO shards are split over. Without `is_zero` they hold equal
                copies, and nothing is sent.
            shard_to_working_param: from id(shard) to the parameter that the model computes with.
            padding_map: from id(working parameter), or id(shard), to the number of entries that were
                added to the flattened tensor's end. They are left alone.
            is_zero: every plain parameter here is a shard, split over `dp_group`.
            tp_split: the parameters, or working parameters, that are split over `tp_group`, beside
                those that ColossalAI has marked. The others are copies, and count once.
        """
        params = parameters_of(self)
        near = local(params[0]) if params else None
        tp, dp = _wrap("tp_group", tp_group, near), _wrap("dp_group", dp_group, near)
        working, padding = dict(shard_to_working_param or {}), dict(padding_map or {})
        if not all(isinstance(key, int) for key in (*working, *padding)):
            raise TypeError("the keys of shard_to_working_param and padding_map must be id(tensor)")
        if isinstance(tp_split, Tensor):
            raise TypeError("tp_split takes a list of parameters, not one tensor")
        shards = _PlainShards(tp, dp if is_zero else None, working, padding, set(tp_split or ()))
        if shards.split - {*params, *working.values()}:
            raise ValueError("tp_split has a tensor that is neither a parameter here nor a working parameter")
        if shards.split and tp is None:
            raise ValueError("tp_split needs tp_group, the group that those tensors are split over")
        plain = [param for param in params if not is_sharded(param)]
        for param in plain:
            shards.check(param)
        if not plain:
            warn("setup_distributed() has no effect: all parameters are DTensors, whose placements are used")
        elif is_zero and dp is None:
            warn("is_zero has no effect without dp_group")
        elif tp and tp.size > 1 and tp_split is None and not any(map(shards.is_split, plain)):
            warn("tp_group has no effect, since no parameter is marked as split: list them in tp_split=")
        self._shards, self._needs_setup = shards, True
        self._sums.forget_plan()

    def _axes_of(self, param: Tensor) -> Sequence[FixedGroup]:
        if self._shards is None and self._needs_setup:
            raise ThinwireError("a copy of DistributedLamb has no groups: call setup_distributed() again")
        if self._shards is None or is_sharded(param):
            return super()._axes_of(param)
        return self._shards.axes_of(param)

    def _may_move(self, param: Tensor) -> bool:
        if self._shards is None or is_sharded(param):
            return super()._may_move(param)
        return bool(self._shards.axes_of(param))  # not requires_grad: ZeRO's shards are detached

    def _own_entries(self, param: Tensor, piece: Piece) -> Piece:
        length = None if self._shards is None else self._shards.unpadded_length(param)
        return piece if length is None else Piece(piece.row, *(tensor[:length] for tensor in piece[1:]))


@dataclass
class _PlainShards:
    """What `setup_distributed` was told."""

    tp: FixedGroup | None
    zero: FixedGroup | None
    working: dict[int, Tensor]
    padding: dict[int, int]
    split: set[Tensor]

    def axes_of(self, param: Tensor) -> list[FixedGroup]:
        groups = (self.zero, self.tp if self.is_split(param) else None)
        return [group for group in groups if group is not None]

    def unpadded_length(self, shard: Tensor) -> int | None:
        """ZeRO pads the flattened tensor at its end, and deals equal shards in rank order."""
        if self.zero is None or not (padding := self._padding_of(shard)):
            return None
        from_here_on = (self.zero.size - self.zero.rank) * len(shard)
        return max(0, min(len(shard), from_here_on - padding))

    def _working_param(self, shard: Tensor) -> Tensor:
        return self.working.get(id(shard), shard)

    def _padding_of(self, shard: Tensor) -> int:
        return self.padding.get(id(self._working_param(shard)), self.padding.get(id(shard), 0))

    def is_split(self, shard: Tensor) -> bool:
        tensors = (shard, self._working_param(shard))
        return any(is_marked(tensor) or tensor in self.split for tensor in tensors)

    def check(self, shard: Tensor) -> None:
        whole, padding = self._working_param(shard).numel(), self._padding_of(shard)
        if self.zero is None and (whole != shard.numel() or padding):
            raise ValueError(
                "shard_to_working_param or padding_map describes ZeRO shards: pass dp_group and is_zero=True"
            )
        if self.zero is not None and padding:
            padded = self.zero.size * shard.numel()
            adds_up = whole + padding == padded if id(shard) in self.working else 0 < padding <= padded
            if shard.dim() != 1 or not adds_up:
                raise ValueError(
                    f"a padding of {padding} does not fit {self.zero.size} shards of shape "
                    f"{tuple(shard.shape)}: they must be flat, and add up to the padded working parameter"
                )


def _derive_from_colossalai() -> None:
    """Its Booster sets up only a subclass of its DistributedOptim. We cannot import that: it is optional."""
    base = getattr(sys.modules.get("colossalai.interface.optimizer"), "DistributedOptim", None)
    if base is not None and not issubclass(DistributedLamb, base):
        DistributedLamb.__bases__ += (base,)


def _wrap(name: str, group: "dist.ProcessGroup | None", near: Tensor | None) -> FixedGroup | None:
    if group is None:
        return None
    if not isinstance(group, TorchGroup):
        raise TypeError(f"{name} takes a torch process group that this worker belongs to, not {group!r}")
    return FixedGroup(group, near)
