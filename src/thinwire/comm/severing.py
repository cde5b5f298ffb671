"""Ends every wait on a Gloo group, from any thread."""

import contextlib
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

_UNUSED_TAG = 2**20


def close_connections(group: Any, interfaces: int = 1) -> None:
    """Neither abort() nor shutdown() does that, but a receive that times out closes all of an interface.

    One from a dead peer fails too early to time out, so each peer is tried. A tag selects the interface.
    """
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + interfaces):
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))


def gloo_of(group: Any) -> Any:
    """The Gloo backend that carries a torch process group's CPU tensors, or None."""
    if isinstance(group, dist.ProcessGroup):
        cpu = torch.device("cpu")
        group = group._get_backend(cpu) if cpu in cast(Any, group)._device_types else None
    return group if isinstance(group, dist.ProcessGroupGloo) else None


def close_gloo_connections(group: Any) -> None:
    """Those of any torch process group, on all its interfaces."""
    if (gloo := gloo_of(group)) is not None:
        close_connections(gloo, len(gloo.options._devices))
