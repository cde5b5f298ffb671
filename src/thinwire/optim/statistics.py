"""Undoes what a skipped batch did to running statistics, such as BatchNorm's."""

import logging
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

logger = logging.getLogger(__name__)

_LARGEST = 2**16  # elements. Larger buffers are tables and masks, and too dear to copy at each step
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64)
_FORMS = [operator.attrgetter(name) for name in ("shape", "dtype", "device")]


class _Buffer(NamedTuple):
    table: Any  # its module's buffers, where `to()` or the forward pass may put another tensor
    name: str
    is_of_a_norm: bool  # elsewhere an inf may be meant, as in a mask


class _Copy:
    """Of the buffers that have one dtype and device, end to end."""

    def __init__(self, buffers: list[_Buffer], values: list[Tensor]) -> None:
        self.buffers = buffers
        self._tables, self._names, _ = zip(*buffers, strict=True)
        self._forms = _forms_of(live := self._tensors())
        self.flat = torch.cat([value.to(now).flatten() for value, now in zip(values, live, strict=True)])

    def live(self) -> list[Tensor] | None:
        """None if one of them has gone, or was cast, moved or resized."""
        try:
            tensors = self._tensors()
            return tensors if _forms_of(tensors) == self._forms else None
        except (KeyError, AttributeError):
            return None

    def _tensors(self) -> list[Any]:
        return list(map(operator.getitem, self._tables, self._names))

    def values(self) -> list[Tensor]:
        shapes = self._forms[0]
        return list(map(Tensor.view, self.flat.split([shape.numel() for shape in shapes]), shapes))


class Statistics:
    """The forward pass has changed them by the time that a step is skipped, so a copy is kept."""

    def __init__(self) -> None:
        self._copies: list[_Copy] = []
        self._buffers: list[_Buffer] = []
        self._is_new = False

    def watch(self, modules: Iterable[nn.Module]) -> None:
        self._buffers = [
            _Buffer(module._buffers, name, hasattr(module, "track_running_stats"))
            for module in modules
            for name, _ in module._buffers.items()
            if name not in getattr(module, "_non_persistent_buffers_set", ())
        ]
        self._is_new = True  # lazy modules fill theirs at the first forward pass
        self._arrange()

    @torch.no_grad()
    def keep(self) -> None:
        """Copies their finite values. It does not wait for a GPU."""
        for copy, live in self._pairs():
            flat = _flatten_dense_tensors(live)
            copy.flat = torch.where(flat.isfinite(), flat, copy.flat)

    @torch.no_grad()
    def restore(self) -> None:
        """If one of them has been spoilt, all go back to the copy. Else they are kept."""
        pairs = self._pairs()
        if name := next(filter(None, (_first_spoilt(*pair) for pair in pairs)), None):
            logger.info("a skipped batch left inf or NaN in a %s: the model's buffers were put back", name)
            for copy, live in pairs:
                for tensor, value in zip(live, copy.values(), strict=True):
                    tensor.data.copy_(value)  # a backward pass may be pending, which checks their versions
        self.keep()

    def _pairs(self) -> list[tuple[_Copy, list[Tensor]]]:
        pairs = [(copy, live) for copy in self._copies if (live := copy.live())]
        if len(pairs) == len(self._copies) and not self._is_new:
            return pairs
        self._is_new = False
        self._arrange()
        return self._pairs()

    @torch.no_grad()
    def _arrange(self) -> None:
        known = {
            (id(buffer.table), buffer.name): value
            for copy in self._copies
            for buffer, value in zip(copy.buffers, copy.values(), strict=True)
        }
        kinds: dict[tuple[torch.dtype, torch.device], tuple[list[_Buffer], list[Tensor]]] = {}
        for buffer in self._buffers:
            if buffer.name in buffer.table and _is_small(tensor := buffer.table[buffer.name]):
                value = known.get((id(buffer.table), buffer.name), tensor)
                alike, values = kinds.setdefault((tensor.dtype, tensor.device), ([], []))
                alike.append(buffer)
                values.append(value if value.shape == tensor.shape else tensor)
        self._copies = [_Copy(*kind) for kind in kinds.values()]


def _is_small(tensor: Any) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return bool(is_plain and tensor.dtype in _DTYPES and tensor.numel() <= _LARGEST)


def _forms_of(tensors: list[Tensor]) -> list[list[Any]]:
    return [list(map(form, tensors)) for form in _FORMS]


def _first_spoilt(copy: _Copy, live: list[Tensor]) -> str | None:
    if _flatten_dense_tensors(live).isfinite().all():
        return None
    for buffer, now, before in zip(copy.buffers, live, copy.values(), strict=True):
        if ((~now.isfinite() if buffer.is_of_a_norm else now.isnan()) & ~before.isnan()).any():
            return buffer.name
    return None
