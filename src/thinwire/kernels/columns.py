"""Many slots at once, so that a step has no loop over its tensors in Python.

What follows from the tensors' dtypes, devices, shapes and strides is worked out once, as their `Form`.
No address lasts from step to step: each pass over the tensors checks their form, and reads them anew.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import add, is_not, mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinwire._utils.guards import guard_of
from thinwire.kernels.types import WORD_BITS, Coefficients, Slot, address_of, words_for

KEPT_FORMS = 64


@dataclass(slots=True, eq=False)
class Columns(Sequence[Slot]):
    """Slots, as a list for each field. `grads`, `residuals` and `scales` may be empty if all are None.

    A caller that has just checked `params` spares them a second check by giving `forms`: a list that it keeps
    for as long as their classes, dtypes, devices, shapes and strides stay the same.
    """

    params: list[Tensor]
    grads: list[Any]
    exp_avgs: list[Tensor]
    residuals: list[Any]
    scales: list[Any]
    settings: list[Coefficients]
    places: list[int]  # of each slot's coefficients in `settings`
    words: list[int]
    draws: list[int]
    forms: "list[Form] | None" = None

    @staticmethod
    def of(slots: Sequence[Slot]) -> "Columns":
        if isinstance(slots, Columns):
            return slots
        settings: list[Coefficients] = []
        places = []
        for slot in slots:
            if not settings or slot.coefficients is not settings[-1]:  # a group's slots share one object
                settings.append(slot.coefficients)
            places.append(len(settings) - 1)
        return Columns(
            [slot.param for slot in slots],
            [slot.grad for slot in slots],
            [slot.exp_avg for slot in slots],
            [slot.residual for slot in slots],
            [slot.scales for slot in slots],
            settings,
            places,
            [slot.word for slot in slots],
            [slot.draw for slot in slots],
        )

    @property
    def tensors(self) -> tuple[list[Any], ...]:
        return self.params, self.grads, self.exp_avgs, self.residuals, self.scales

    def placed(self, starts: dict[int, int]) -> "Columns":
        """Those with these indices, each with its first word in a bucket."""
        params, grads, exp_avgs, residuals, scales, places, draws = (
            _pick(column, starts) for column in (*self.tensors, self.places, self.draws)
        )
        words = list(starts.values())
        return Columns(params, grads, exp_avgs, residuals, scales, self.settings, places, words, draws)

    def __len__(self) -> int:
        return len(self.params)

    def __getitem__(self, index: Any) -> Any:
        """A copy: changing it changes nothing here."""
        param, grad, exp_avg, residual, scales = (each[index] if each else None for each in self.tensors)
        setting, word = self.settings[self.places[index]], self.words[index]
        return Slot(param, grad, exp_avg, residual, setting, word, scales, self.draws[index])  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Slot]:
        params, grads, exp_avgs, residuals, scales = (each or [None] * len(self) for each in self.tensors)
        settings = map(self.settings.__getitem__, self.places)
        return map(Slot, params, grads, exp_avgs, residuals, settings, self.words, scales, self.draws)


class Route(NamedTuple):
    """All that the choice of kernels depends on."""

    device: torch.device
    param_dtype: torch.dtype = torch.float32
    grad_dtype: torch.dtype | None = None
    tensor_class: type[Tensor] = Tensor


def route_of(slot: Slot) -> Route:
    param, grad = slot.param, slot.grad
    return Route(param.device, param.dtype, None if grad is None else grad.dtype, type(param))


def require_dense(grad: Tensor | None) -> None:
    if grad is not None and grad.layout is not torch.strided:
        raise NotImplementedError(
            "this optimizer does not take sparse gradients: build the layer with sparse=False"
        )


def is_contiguous(slot: Slot) -> bool:
    grad, residual = slot.grad, slot.residual
    return (
        slot.param.is_contiguous()
        and slot.exp_avg.is_contiguous()
        and (grad is None or grad.is_contiguous())
        and (residual is None or residual.is_contiguous())
    )


class Kind(NamedTuple):
    """The dtype of each of a slot's tensors, or None if it has none."""

    param: torch.dtype
    grad: torch.dtype | None
    exp_avg: torch.dtype
    residual: torch.dtype | None
    scales: torch.dtype | None


class Batch(NamedTuple):
    """The slots of one kind that are not empty, as they lie at this moment."""

    kind: Kind
    members: Sequence[int]  # their places among the slots
    sizes: tuple[int, ...]
    addresses: tuple[tuple[int, ...], ...]  # for each field of `kind`, and empty where that is None
    places: list[int]
    words: list[int]
    draws: list[int]


class Form:
    """It keeps no tensor and no address."""

    def __init__(self, slots: Columns, lengths: list[int], tensors: list[Any]) -> None:
        for grad in slots.grads:
            require_dense(grad)
        self._lengths, self._present = lengths, [tensor is not None for tensor in tensors]
        self._guard, self._has_all = guard_of(list(compress(tensors, self._present))), all(self._present)
        self.routes = set(map(route_of, slots))
        self.is_contiguous = all(map(is_contiguous, slots))
        self._kinds: dict[torch.device | None, list[tuple[Kind, Sequence[int], tuple[int, ...]]]] = {}

    def fits(self, lengths: list[int], tensors: list[Any]) -> bool:
        """Takes the lengths of all columns, and those columns that need a check, end to end."""
        if lengths != self._lengths or self._guard is None:
            return False
        if self._has_all:
            return self._guard(*tensors)  # which refuses None too
        present = list(map(is_not, tensors, repeat(None)))
        return present == self._present and self._guard(*compress(tensors, present))

    def kinds(
        self, slots: Columns, device: torch.device | None
    ) -> list[tuple[Kind, Sequence[int], tuple[int, ...]]]:
        """Each with its members and their sizes. Raises unless a kernel on `device` can take all tensors."""
        if device not in self._kinds:
            sizes: dict[Kind, dict[int, int]] = {}
            for index, slot in enumerate(slots):
                kind = _checked_kind(slot, device)
                if size := slot.param.numel():
                    sizes.setdefault(kind, {})[index] = size
            self._kinds[device] = [
                (kind, range(len(slots)) if len(each) == len(slots) else list(each), tuple(each.values()))
                for kind, each in sizes.items()
            ]
        return self._kinds[device]


class Checked(Sequence[Slot]):
    """Slots with their form. It holds addresses, so it serves only until other code may touch a tensor."""

    _forms: list[Form] = []  # noqa: RUF012 (threads may share it, since any form that fits will do)

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.columns = columns = Columns.of(slots)
        tensors: list[Any] = []
        for column in columns.tensors if columns.forms is None else columns.tensors[1:]:
            tensors += column
        forms = Checked._forms if columns.forms is None else columns.forms
        lengths = list(map(len, columns.tensors))
        for form in forms:
            if form.fits(lengths, tensors):
                break
        else:
            form = Form(columns, lengths, tensors)
            if form.fits(lengths, tensors):
                forms[:] = [form, *forms[: KEPT_FORMS - 1]]
        self.form = form
        self._batches: dict[torch.device | None, list[Batch]] = {}
        self.tables: dict[int, bytes] = {}  # the C kernels', by top level, for another pass over the same

    @staticmethod
    def of(slots: Sequence[Slot]) -> "Checked":
        return slots if isinstance(slots, Checked) else Checked(slots)

    def batches(self, device: torch.device | None = None) -> list[Batch]:
        """Raises unless a kernel on `device`, or else on the CPU, can take all tensors."""
        if device not in self._batches:
            self._batches[device] = self._read(device)
        return self._batches[device]

    def _read(self, device: torch.device | None) -> list[Batch]:
        columns, batches = self.columns, []
        for kind, members, sizes in self.form.kinds(columns, device):
            addresses = tuple(
                () if dtype is None else tuple(map(Tensor.data_ptr, _pick(column, members)))
                for dtype, column in zip(kind, columns.tensors, strict=True)
            )
            if not all(map(all, addresses)):  # a storage that was freed leaves the form as it was
                for slot in columns:
                    _checked_kind(slot, device)
            rest = (_pick(column, members) for column in (columns.places, columns.words, columns.draws))
            batches.append(Batch(kind, members, sizes, addresses, *rest))
        return batches

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, index: Any) -> Any:
        return self.columns[index]

    def __iter__(self) -> Iterator[Slot]:
        return iter(self.columns)


def bits_address(bits: Tensor, planes: int, batches: list[Batch], device: torch.device | None = None) -> int:
    """Checks a bucket's ballots or levels, and that the batches' words lie inside it."""
    words = bits.shape[0]
    for batch in batches:
        ends = map(add, map(mul, batch.words, repeat(WORD_BITS)), batch.sizes)
        if min(batch.words) < 0 or max(ends) > words * WORD_BITS:
            raise ValueError(f"a parameter's bits lie outside a bucket of {words} words")
    return address_of(bits, words * planes, torch.int64, device)


def _checked_kind(slot: Slot, device: torch.device | None) -> Kind:
    size, is_coded = slot.param.numel(), slot.scales is not None
    kind = Kind(
        slot.param.dtype,
        None if slot.grad is None else slot.grad.dtype,
        torch.int8 if is_coded else torch.float32,
        None if slot.residual is None else torch.int16,
        torch.float32 if is_coded else None,
    )
    tensors = (slot.param, slot.grad, slot.exp_avg, slot.residual, slot.scales)
    for tensor, length, dtype in zip(tensors, (size, size, size, size, words_for(size)), kind, strict=True):
        if tensor is not None and dtype is not None:
            address_of(tensor, length, dtype, device)
    return kind


def _pick(column: list[Any], indices: Collection[int]) -> list[Any]:
    """A range stands for all."""
    return column if not column or type(indices) is range else list(map(column.__getitem__, indices))
