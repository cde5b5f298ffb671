"""Sends each tensor to the kernels that can take it, whatever its device, dtype and strides."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from thinwire._utils.memory import empty
from thinwire.errors import warn
from thinwire.kernels import reference
from thinwire.kernels.coins import Voter
from thinwire.kernels.columns import Checked, Route, is_contiguous, route_of
from thinwire.kernels.levels import CHUNK, chunk_bytes
from thinwire.kernels.native import DTYPE_CODES, NativeBackend
from thinwire.kernels.types import Backend, Slot, TallyRule

try:
    from thinwire.kernels import _native

    _VARIANTS = _native.variants()
except ImportError:
    _VARIANTS = []

_NO_C = "thinwire was installed without its C kernels (install GCC or Clang, then reinstall it)"


def available_kernels() -> list[str]:
    """The kernels that can run on this machine's CPU, fastest first."""
    return [*_VARIANTS, "reference"]


class Kernels:
    """The kernels of `reference`, for any dense tensors.

    On a GPU they are queued on the current stream, and only `gradients_finite` waits for them. Slots
    that come as `Columns` take the host the least time.

    Args:
        name: one of `available_kernels()`, for CPU tensors. None takes the fastest. CUDA tensors run
            on Triton, unless this is "reference".
    """

    def __init__(self, name: str | None = None) -> None:
        if name is not None and name not in available_kernels():
            raise ValueError(f"kernel={name!r} cannot run here: choose from {available_kernels()}")
        self.name = name or available_kernels()[0]
        self._native = None if self.name == "reference" else NativeBackend(_native, self.name)
        self._choice = name

    def __reduce__(self) -> tuple[type["Kernels"], tuple[str | None]]:
        return Kernels, (self._choice,)  # a copy may be opened on another CPU

    def name_for(self, params: list[Tensor]) -> str:
        """The kernels that these parameters run on, joined by "+" if they differ."""
        chosen = {self._choose(Route(param.device, param.dtype, None, type(param))) for param in params}
        names = {
            "reference" if isinstance(backend, str) else self.name if backend is self._native else "triton"
            for backend in chosen
        }
        return "+".join(sorted(names))

    def local_step(self, slots: Sequence[Slot], only_if: bool | Tensor = True) -> None:
        """`only_if` may be an answer of `finite_flag`. A GPU then reads it, and the host does not wait."""
        for backend, batch in self._batches(slots, writes=True, in_any_order=True):
            if isinstance(only_if, Tensor) and hasattr(backend, "local_step_if"):
                backend.local_step_if(batch, only_if)
            elif only_if:
                backend.local_step(batch)

    def gradients_finite(self, slots: Sequence[Slot]) -> bool:
        return bool(self.finite_flag(slots))

    def finite_flag(self, slots: Sequence[Slot]) -> bool | Tensor:
        """`gradients_finite`, without the wait: for CUDA slots it is a 0-dim tensor on their device."""
        finite: bool | Tensor = True
        for backend, batch in self._batches(slots, in_any_order=True):
            finite = _both(finite, backend.gradients_finite(batch))
        return finite

    def propose(self, slots: Sequence[Slot], ballots: Tensor, position: int, voter: Voter) -> bool | Tensor:
        """For CUDA slots the answer is a 0-dim tensor on their device: the caller decides when to wait."""
        finite: bool | Tensor = True
        nearby = ballots
        for backend, batch in self._batches(slots):
            nearby = nearby.to(batch[0].param.device)
            finite = _both(finite, backend.propose(batch, nearby, position, voter))
        if nearby is not ballots:
            ballots.copy_(nearby)
        return finite

    def encode_levels(self, values: Tensor, bits: int) -> Tensor:
        data = values.new_empty(len(values), chunk_bytes(bits), dtype=torch.uint8)
        self._backend_for(Route(values.device)).encode_levels(_aligned(values), bits, data)
        return data

    def decode_levels(
        self,
        data: Tensor,
        bits: int,
        factor: float = 1.0,
        onto: Tensor | None = None,
        *,
        in_place: bool = False,
    ) -> Tensor:
        """Returns onto + factor * decoded. `in_place` lets it use the memory of `onto`."""
        onto = None if onto is None else _aligned(onto)
        values = (
            onto if in_place and onto is not None else empty(len(data) * CHUNK, data.device).view(-1, CHUNK)
        )
        self._backend_for(Route(data.device)).decode_levels(data.contiguous(), bits, factor, onto, values)
        return values

    def tally(self, ballots: Tensor, position: int, step: int, rule: TallyRule) -> Tensor:
        backend = self._choose(Route(ballots.device))
        return (reference if isinstance(backend, str) else backend).tally(ballots, position, step, rule)

    def apply(self, slots: Sequence[Slot], levels: Tensor, top_level: int) -> None:
        for backend, batch in self._batches(slots, writes=True):
            levels = levels.to(batch[0].param.device)
            backend.apply(batch, levels, top_level)

    def _batches(
        self, slots: Sequence[Slot], *, writes: bool = False, in_any_order: bool = False
    ) -> Iterator[tuple[Backend, Sequence[Slot]]]:
        """Yields one batch a backend and device."""
        checked = Checked.of(slots)
        targets = {(self._backend_for(route), route.device) for route in checked.form.routes}
        if len(targets) == 1 and checked.form.is_contiguous:
            yield targets.pop()[0], checked
        else:
            yield from self._slot_by_slot(checked, writes=writes, in_any_order=in_any_order)
        if writes:
            # Autograd must hear of writes through pointers, to refuse a backward over stale weights.
            torch.autograd.graph.increment_version(checked.columns.params)

    def _slot_by_slot(
        self, slots: Sequence[Slot], *, writes: bool, in_any_order: bool
    ) -> Iterator[tuple[Backend, list[Slot]]]:
        """A strided slot comes alone, as contiguous copies."""
        routes: dict[Route, list[Slot]] = {}
        for slot in slots:
            route = route_of(slot)
            if is_contiguous(slot) or (in_any_order and is_contiguous(slot := _in_memory_order(slot))):
                routes.setdefault(route, []).append(slot)
                continue
            staged = _mapped(slot, Tensor.contiguous)
            yield self._backend_for(route), [staged]
            if writes:
                for original, copy in zip(_tensors(slot), _tensors(staged), strict=True):
                    if original is not slot.grad:
                        original.copy_(copy)
        batches: dict[tuple[Backend, torch.device], list[Slot]] = {}
        for route, alike in routes.items():
            batches.setdefault((self._backend_for(route), route.device), []).extend(alike)
        for (backend, _), batch in batches.items():
            yield backend, batch

    def _backend_for(self, route: Route) -> Backend:
        backend = self._choose(route)
        if not isinstance(backend, str):
            return backend
        if self._choice != "reference":
            _warn_of_fallback(backend)
        return reference

    def _choose(self, route: Route) -> Backend | str:
        """The fused kernels for such tensors, or the reason why there are none."""
        if self._choice == "reference":
            return "they were not asked for"
        if route.device.type not in ("cpu", "cuda"):
            return f"there are no fused kernels for {route.device.type} tensors"
        if route.param_dtype not in DTYPE_CODES or route.grad_dtype not in (None, *DTYPE_CODES):
            return "the fused kernels take only fp32, bf16 and fp16"
        if route.tensor_class.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return f"the fused kernels cannot reach the memory of a {route.tensor_class.__name__}"
        if route.device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return "a CUDA graph would outlive the Triton kernels' tables"
            return _triton_for(route.device)
        return self._native or _NO_C


_triton: dict[torch.device, Backend | str] = {}


def _triton_for(device: torch.device) -> Backend | str:
    """Triton takes a second to import, so that waits for the first CUDA tensor."""

    def give_up(error: Exception) -> None:
        cause = (str(error).strip().splitlines() or [""])[-1]
        reason = f"Triton could not build its kernels ({type(error).__name__}: {cause})"
        if not isinstance(_triton[device], str):
            _triton[device] = reason
            _warn_of_fallback(reason)

    if device not in _triton:
        if torch.version.hip:
            return "the Triton kernels are only for NVIDIA's GPUs"
        try:
            from thinwire.kernels.triton import TritonBackend
        except Exception as error:  # a Triton that does not suit this machine fails in many ways
            _triton[device] = f"Triton, of the extra thinwire[gpu], could not be imported ({error})"
        else:
            _triton[device] = TritonBackend(device, on_failure=give_up)
    return _triton[device]


def warn_of_missing_c() -> None:
    _warn_of_fallback(_NO_C)


@functools.cache
def _warn_of_fallback(reason: str) -> None:
    warn(f"{reason}, so the slower reference kernels run")


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.data_ptr() % 16 == 0 else tensor.clone().contiguous()


def _both(first: bool | Tensor, second: bool | Tensor) -> bool | Tensor:
    """`first and second`, without reading a flag that is on a GPU."""
    if isinstance(first, bool):
        return second if first else second & False
    return first & (second if isinstance(second, bool) else second.to(first.device))


def _tensors(slot: Slot) -> list[Tensor]:
    return [tensor for tensor in (slot.param, slot.grad, slot.exp_avg, slot.residual) if tensor is not None]


def _mapped(slot: Slot, change: Callable[[Tensor], Tensor]) -> Slot:
    grad, residual = (None if tensor is None else change(tensor) for tensor in (slot.grad, slot.residual))
    return replace(slot, param=change(slot.param), grad=grad, exp_avg=change(slot.exp_avg), residual=residual)


def _in_memory_order(slot: Slot) -> Slot:
    """Where the order of elements is free, a permuted view spares channels-last tensors a copy."""
    if slot.param.is_contiguous() or slot.scales is not None:  # blocks of 8-bit momentum fix the order
        return slot
    order = sorted(range(slot.param.dim()), key=slot.param.stride, reverse=True)
    return _mapped(slot, lambda tensor: tensor.permute(order))
