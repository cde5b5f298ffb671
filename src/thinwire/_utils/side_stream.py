"""Large copies between a GPU and the host, on streams of their own, so that the GPU computes meanwhile.

Lifetimes rest on torch's allocators. A pinned block is reused only once the copies that were queued on it
have ended, and a GPU's block only once the streams named by `record_stream` have passed its release.
"""

import functools
import weakref

import torch
from torch import Tensor

from thinwire._utils.memory import empty_like
from thinwire._utils.shards import local
from thinwire.errors import warn

MOST_PINNED_BYTES = 2**32  # in use at once. Pinned memory cannot be swapped out
_HOST = torch.device("cpu")
_pinned_bytes: dict[int, int] = {}  # by the id of a storage
# By device. With one for each direction, an upload does not queue behind a download that waits for a step.
_downloads: dict[torch.device, torch.cuda.Stream] = {}
_uploads: dict[torch.device, torch.cuda.Stream] = {}


def pinned_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """On the host, with the same strides and shards. Past the limit it is not pinned, and its copies wait."""
    result = empty_like(tensor, dtype, _HOST)
    if not (part := local(result)).nbytes:
        return result
    size = 1 << (part.nbytes - 1).bit_length()  # as torch rounds it
    if sum(_pinned_bytes.copy().values()) + size > MOST_PINNED_BYTES:
        _warn_of_limit()
        return result
    storage = _pin(part.nbytes)
    _pinned_bytes[id(storage)] = size
    weakref.finalize(storage, _pinned_bytes.pop, id(storage))
    part.set_(storage, 0, part.shape, part.stride())
    return result


def start_download(tensor: Tensor) -> Tensor:
    """A copy on the host, to be read only after `await_downloads`. Until then, do not write to `tensor`."""
    source, result = local(tensor), pinned_like(tensor)
    side = _stream_in(_downloads, source.device)
    side.wait_stream(torch.cuda.current_stream(source.device))
    with torch.cuda.stream(side):
        local(result).copy_(source, non_blocking=True)
    source.record_stream(side)
    return result


def await_downloads() -> None:
    """Those that any thread has started so far."""
    for device, side in _downloads.copy().items():
        with torch.cuda.device(device):  # or a new thread would open the first GPU
            side.record_event(
                torch.cuda.Event(blocking=True)
            ).synchronize()  # which sleeps, and does not spin


def start_upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that the device's current stream may use at once. `tensor` may be dropped, but not written."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    side, current = _stream_in(_uploads, device), torch.cuda.current_stream(device)
    with torch.cuda.stream(side):  # it is allocated there too, where no queued kernel still uses its memory
        result = tensor.to(device, non_blocking=True)
    current.wait_stream(side)
    result.record_stream(current)
    return result


def _stream_in(streams: dict[torch.device, torch.cuda.Stream], device: torch.device) -> torch.cuda.Stream:
    return streams[device] if device in streams else streams.setdefault(device, torch.cuda.Stream(device))


def _pin(nbytes: int) -> torch.UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=_HOST, pin_memory=True).untyped_storage()


@functools.cache
def _warn_of_limit() -> None:
    warn(
        f"the fragments on their way need over {MOST_PINNED_BYTES / 2**30:g} GiB of pinned memory, so some "
        "steps will wait for a copy between the GPU and the host"
    )
