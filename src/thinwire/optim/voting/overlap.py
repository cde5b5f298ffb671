"""Watches a backward pass, so that ballots can leave as soon as their gradients are final."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from thinwire._utils.shards import is_sharded, local
from thinwire.exchange import Flag

OUTDATED = (
    "a gradient changed between `with optimizer.overlap()` and step() on {workers}, or a setting did, when "
    "its ballots may have left already. Nothing was applied. Clipping, unscaling, a GradScaler, a second "
    "backward(), new betas and, for a direction of your own, any new setting cannot follow an overlapped "
    "backward pass: leave them out, or leave out overlap()."
)
_Mark = tuple[weakref.ref[Tensor], int] | None  # a gradient, and its version


class Backward:
    """What autograd does inside one `overlap()` block.

    Args:
        repeats: the most times that a parameter's gradient grew in one block, where that was more than once,
            as for a shared layer under reentrant checkpointing. This block adds what it sees.

    Attributes:
        arrived: how often each gradient has grown, in the order of the last time.
        is_over: it ended without an error, so all gradients are final.
        is_void: it raised, or added to a gradient that was sealed. Ballots that have left must not count.
    """

    def __init__(self, scaling: object, repeats: dict[Tensor, int]) -> None:
        self.arrived: dict[Tensor, int] = {}
        self.is_over = self.is_void = False
        self._scaling, self._repeats = scaling, repeats
        self._final: set[Tensor] = set()
        self._marks: dict[Tensor, _Mark] = {}
        self._norms: dict[Tensor, Tensor] = {}
        self._streams: set[torch.cuda.Stream] = set()

    @contextlib.contextmanager
    def watching(self, params: Iterable[Tensor], on_arrival: Callable[[], None]) -> Iterator[None]:
        lock = threading.Lock()  # autograd has a thread for each device

        @torch._disable_dynamo
        @torch.no_grad()
        def hook(param: Tensor) -> None:
            if not is_sharded(param) or param.grad.placements == param.placements:  # type: ignore[attr-defined, union-attr]
                with lock:
                    self._note(param)
                    on_arrival()

        with contextlib.ExitStack() as hooks:
            for param in params:
                if param.requires_grad:
                    hooks.callback(param.register_post_accumulate_grad_hook(hook).remove)
            yield

    def _note(self, param: Tensor) -> None:
        count = self.arrived[param] = self.arrived.pop(param, 0) + 1
        if count >= self._repeats.get(param, 1):
            self._final.add(param)
            if count > 1:
                self._repeats[param] = count
        if param in self._marks:
            self.is_void = True
            self._marks.clear()
            self._norms.clear()
        if (part := local(param)).is_cuda:
            self._streams.add(torch.cuda.current_stream(part.device))
        elif (mesh := getattr(param, "device_mesh", None)) is not None and mesh.device_type == "cuda":
            torch.cuda.current_stream().synchronize()  # an offloaded gradient may still be on its way

    def has_passed(self, params: Iterable[Tensor]) -> bool:
        return self.is_over or all(param in self._final or not param.requires_grad for param in params)

    def join_streams(self) -> None:
        """Lets the current stream read gradients that others made, as FSDP's or a model's own do."""
        for stream in self._streams:
            if (current := torch.cuda.current_stream(stream.device)) != stream:
                current.wait_stream(stream)

    def seal(self, params: Iterable[Tensor]) -> None:
        """Notes these gradients as they are now, if that was not done before."""
        params = [param for param in params if param not in self._marks]
        self._marks.update((param, _mark_of(param.grad)) for param in params)
        self._norms.update(_norms(params))

    def close(self, params: Iterable[Tensor]) -> None:
        """Seals the rest. Up to here, the norms alone judge two changes that a backward pass itself makes.

        Parts of one buffer, such as FSDP's, share a version, which the arrival of each moves. And `shard`
        drops the zeros that stood in for the gradient of an unused parameter.
        """
        for param, mark in self._marks.items():
            if mark is None or _is_untouched(grad := param.grad, mark):
                continue
            if grad is None or (mark[0]() is grad and _shares_a_buffer(grad)):
                self._marks[param] = _mark_of(grad)
        self.seal(params)

    def is_current(self, scaling: object) -> Flag:
        """Whether the sealed gradients, and the factors in `scaling`, are as they were."""
        if scaling != self._scaling or not all(
            _is_untouched(p.grad, mark) for p, mark in self._marks.items()
        ):
            return False
        if not self._norms:
            return True
        # An edit through `.data` leaves no mark but in the values.
        norms = _norms(self._norms)
        both = [*self._norms.values()]
        both += [norms[p] if p in norms else torch.zeros_like(old) for p, old in self._norms.items()]
        before, now = torch.stack([norm.to(both[0].device) for norm in both]).view(2, -1)
        # The tolerance is for sums in another order. Gradients that are not finite have their own flag.
        return torch.all(torch.isclose(before, now, rtol=1e-5, atol=0) | ~before.isfinite())


def _mark_of(grad: Tensor | None) -> _Mark:
    return None if grad is None else (weakref.ref(grad), local(grad)._version)


def _is_untouched(grad: Tensor | None, mark: _Mark) -> bool:
    if grad is None or mark is None:
        return grad is None and mark is None
    return mark[0]() is grad and mark[1] == local(grad)._version


def _shares_a_buffer(grad: Tensor) -> bool:
    part = local(grad)
    return part.layout == torch.strided and part.untyped_storage().nbytes() > part.nbytes


def _norms(params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Of the dense gradients. Each one's precision depends on its own dtype, and not on its company."""
    by_dtype: dict[torch.dtype, dict[Tensor, Tensor]] = {torch.float32: {}, torch.float64: {}}
    for param in params:
        if (grad := param.grad) is not None and grad.layout == torch.strided:
            by_dtype[torch.float64 if grad.dtype == torch.float64 else torch.float32][param] = local(grad)
    norms: dict[Tensor, Tensor] = {}
    for dtype, gradients in by_dtype.items():
        if gradients:
            norms.update(
                zip(gradients, torch._foreach_norm([*gradients.values()], 2, dtype=dtype), strict=True)
            )
    return norms
