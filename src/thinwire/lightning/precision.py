"""Gradient clipping in mixed precision.

thinwire's optimizers ask a GradScaler never to skip their step. Lightning takes any such optimizer for a
fused one, and refuses to unscale or clip its gradients, although these take them scaled or unscaled.
"""

import contextlib
from collections.abc import Iterator

from torch.optim import Optimizer

_REQUEST = "_step_supports_amp_scaling"


def allow_clipping(optimizer: Optimizer) -> None:
    """Withdraws the request, for a run with no GradScaler."""
    vars(optimizer)[_REQUEST] = False


@contextlib.contextmanager
def allowing_clipping(optimizer: Optimizer) -> Iterator[None]:
    """Withdraws it inside the block, where no GradScaler may step the optimizer."""
    own = vars(optimizer).get(_REQUEST)  # torch's fused optimizers have it there, and ours in their class
    if own is None:
        allow_clipping(optimizer)
    try:
        yield
    finally:
        if own is None:
            del vars(optimizer)[_REQUEST]
