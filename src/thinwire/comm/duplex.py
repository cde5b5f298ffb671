"""An all-to-all over Gloo that uses both directions of a link at once.

Gloo sends a message only when the receiver has asked for it, and its own all-to-all sends before it asks.
So the last worker's requests queue behind its data, and the two directions take turns: up to twice the
time. Here every request goes out first.

Gloo's point-to-point transfers cannot be polled, and a wait that times out closes the connection. So a
tiny collective, the fence, follows them down the same connections. When it ends they have ended, and it is
the one that is polled or cut. The rows go in pieces, by which the watchdog sees progress.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.comm.lending import lend
from thinwire.comm.severing import gloo_of

LEAST_ROW_BYTES = 2**14  # below this, the extra messages cost more than taking turns
_TAG = 0x7417  # transfers with one tag pair up in order


def can_be_duplex(group: Any) -> bool:
    """Over several interfaces, Gloo may send the fence down other connections than the data."""
    return (gloo := gloo_of(group)) is not None and len(gloo.options._devices) == 1


def start_duplex(
    group: Any, sent: Tensor, received: Tensor, piece_bytes: int, options: dist.AllToAllOptions
) -> tuple[dist.Work, list[dist.Work]]:
    """Returns the fence, and the pieces in the order in which they travel. Keep them until it has ended."""
    rank, size = group.rank(), group.size()
    peers = [(rank + offset) % size for offset in range(1, size)]

    def post(transfer: Any, rows: Tensor) -> list[dist.Work]:
        cut = [rows[peer].contiguous().view(-1).view(torch.uint8).split(piece_bytes) for peer in peers]
        return [
            transfer([piece], peer, _TAG)
            for pieces in zip(*cut, strict=True)
            for peer, piece in zip(peers, pieces, strict=True)
        ]

    receives, sends = post(group.recv, received), post(group.send, sent)
    outbox, inbox = (lend(torch.zeros(size, dtype=torch.uint8, device="cpu")) for _ in range(2))
    fence = group.alltoall_base(inbox, outbox, [], [], options)
    received[rank] = sent[rank]
    return fence, [piece for pair in zip(receives, sends, strict=True) for piece in pair]
