"""Undoes what a skipped batch did to running statistics, such as BatchNorm's."""

import logging
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

logger = logging.getLogger(__name__)

_SMALL = 2**16  # elements. Larger buffers are mostly tables and masks, too costly to copy at each step
_LARGEST = 2**26  # a buffer with more elements is not restored
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64)
_JOINS: dict[int, Callable[[list[Tensor]], Tensor]] = {0: torch.stack, 1: torch.cat}  # these need no views
_NORMS = 0  # the owner that stands for all norm layers


class _Buffer(NamedTuple):
    table: Any  # its module's buffers, where `to()` or the forward pass may put another tensor
    name: str
    owner: int  # whose buffers are put back together: all norm layers as one, or any other module

    @property
    def key(self) -> tuple[int, str]:
        return id(self.table), self.name

    @property
    def tensor(self) -> Any:
        return self.table[self.name] if self.name in self.table else None  # noqa: SIM401 (TorchScript's)


class _FlatCopy:
    """Of the small buffers that have one dtype, device and number of dimensions, end to end."""

    def __init__(self, buffers: list[_Buffer], values: list[Tensor]) -> None:
        self.buffers, self._shapes = buffers, [value.shape for value in values]
        self._tables, self._names, owners = zip(*buffers, strict=True)
        self._join = _JOINS.get(values[0].dim(), _flatten_dense_tensors)
        self.flat = torch.cat([value.flatten() for value in values])
        pairs = zip(values, owners, strict=True)
        self.owners = torch.cat([v.new_full([v.numel()], owner, dtype=torch.int32) for v, owner in pairs])

    def current(self) -> Tensor | None:
        """None if one of them has gone, or was cast, moved or resized."""
        try:
            flat = self._join(self._tensors())
        except (KeyError, TypeError, RuntimeError):
            return None
        return flat if _form_of(flat) == _form_of(self.flat) else None

    def fits(self) -> bool:
        """Finer than `current`, which sees only their total size."""
        tensors = [buffer.tensor for buffer in self.buffers]
        return all(map(_is_plain, tensors)) and [tensor.shape for tensor in tensors] == self._shapes

    def spoilt(self, now: Tensor) -> Tensor:
        """Outside a norm layer an inf may be meant, as in a mask."""
        return (now.isnan() | now.isinf() & (self.owners == _NORMS)) & ~self.flat.isnan()

    def write(self, flat: Tensor) -> None:
        # Through `data`, since a backward pass may be pending, which checks their versions.
        torch._foreach_copy_([tensor.data for tensor in self._tensors()], self.split(flat))

    def split(self, flat: Tensor) -> list[Tensor]:
        return list(map(Tensor.view, flat.split([shape.numel() for shape in self._shapes]), self._shapes))

    def _tensors(self) -> list[Any]:
        return list(map(operator.getitem, self._tables, self._names))


class _LargeCopy:
    """Of a large buffer, such as a queue. It stays in host memory for as long as the buffer is constant."""

    def __init__(self, buffer: _Buffer) -> None:
        self._buffer, self._stamp, self._changes = buffer, _stamp_of(buffer.tensor), 0
        self._value = buffer.tensor.to("cpu", copy=True)

    def keep(self) -> None:
        if _is_plain(now := self._buffer.tensor) and _stamp_of(now) != self._stamp:
            self._stamp, self._changes = _stamp_of(now), self._changes + 1
            is_constant = self._changes <= 2  # a to() and a load change even a constant one
            self._value = self._sound(now).to("cpu" if is_constant else now.device)

    def restore(self, *, may_wait: bool) -> None:
        """Only its values show a write through `data`."""
        now = self._buffer.tensor
        if _is_plain(now) and (_stamp_of(now) != self._stamp or (may_wait and now.isnan().any())):
            now.data.copy_(self._sound(now))

    def _sound(self, now: Tensor) -> Tensor:
        return torch.where(now.isnan(), self._value.to(now) if self._value.shape == now.shape else now, now)


class BufferBackup:
    """The forward pass has changed them by the time that a step is skipped, so a copy is kept."""

    def __init__(self) -> None:
        self._copies: list[_FlatCopy] = []
        self._large: dict[tuple[int, str], _LargeCopy] = {}
        self._buffers: list[_Buffer] = []
        self._is_new = False
        self.restores = 0  # so that the other workers of a machine can follow its first

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffers)

    def watch(self, modules: Iterable[nn.Module]) -> None:
        self._buffers = [
            _Buffer(module._buffers, name, _NORMS if hasattr(module, "track_running_stats") else number)
            for number, module in enumerate(modules, 1)
            for name, _ in module._buffers.items()
            if name not in getattr(module, "_non_persistent_buffers_set", ())
        ]
        self._is_new = True  # lazy modules fill theirs at the first forward pass
        self._arrange()

    def keep(self) -> None:
        """Copies their finite values. It does not wait for a GPU."""
        if not self._buffers:
            return
        with torch.inference_mode():
            for copy, now in self._pairs():
                if now.is_floating_point():  # isfinite() takes twice as many launches
                    torch.where(now.abs() < math.inf, now, copy.flat, out=copy.flat)
                else:
                    copy.flat.copy_(now)
            for large in self._large.values():
                large.keep()

    def restore(self, *, may_wait: bool = True) -> None:
        """An owner with a spoilt buffer gets all of its buffers back. The others keep theirs."""
        self.restores += 1
        if not self._buffers:
            return
        with torch.inference_mode():  # an evaluation may have left tensors that nothing else can write to
            self._is_new |= not all(copy.fits() for copy in self._copies)
            pairs = self._pairs()
            for device in {now.device for _, now in pairs}:
                here = [(copy, now) for copy, now in pairs if now.device == device]
                self._put_back(here, may_wait=may_wait or device.type == "cpu")
            for large in self._large.values():
                large.restore(may_wait=may_wait)
        self.keep()

    def _put_back(self, pairs: list[tuple[_FlatCopy, Tensor]], *, may_wait: bool) -> None:
        spoilt = pairs[0][1].new_zeros(1 + max(buffer.owner for buffer in self._buffers), dtype=torch.int32)
        for copy, now in pairs:
            spoilt.index_add_(0, copy.owners, copy.spoilt(now).int())
        if may_wait:
            if not spoilt.any():
                return
            logger.info("a skipped batch left inf or NaN in the model's buffers, which were put back")
        for copy, now in pairs:
            copy.write(torch.where(spoilt.index_select(0, copy.owners) > 0, copy.flat, now))

    def _pairs(self) -> list[tuple[_FlatCopy, Tensor]]:
        pairs = [(copy, now) for copy in self._copies if (now := copy.current()) is not None]
        if len(pairs) == len(self._copies) and not self._is_new:
            return pairs
        self._is_new = False
        self._arrange()
        return self._pairs()

    @torch.inference_mode()
    def _arrange(self) -> None:
        known = {
            buffer.key: value
            for copy in self._copies
            for buffer, value in zip(copy.buffers, copy.split(copy.flat), strict=True)
        }
        kinds: dict[tuple[Any, ...], tuple[list[_Buffer], list[Tensor]]] = {}
        large = {}
        for buffer in self._buffers:
            if not _is_plain(tensor := buffer.tensor):
                continue
            if tensor.numel() <= _SMALL:
                value = known.get(buffer.key, tensor)
                alike, values = kinds.setdefault(
                    (tensor.dtype, tensor.device, min(tensor.dim(), 2)), ([], [])
                )
                alike.append(buffer)
                values.append(value.to(tensor) if value.shape == tensor.shape else tensor)
            elif tensor.is_floating_point():
                large[buffer.key] = self._large.get(buffer.key) or _LargeCopy(buffer)
        self._copies, self._large = [_FlatCopy(*kind) for kind in kinds.values()], large


def _is_plain(tensor: Any) -> bool:
    """A stride of 0 is that of an expanded constant, which cannot be written to."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta:
        return False
    is_writable = tensor.is_contiguous() or all(tensor.stride())
    return is_writable and tensor.dtype in _DTYPES and tensor.numel() <= _LARGEST


def _form_of(tensor: Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.dtype, tensor.device


def _stamp_of(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
