"""A scheduler that was written for `optim_func`, on the voting optimizer that takes its place."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

# A group's rate, as a share of the scheduler's. It is saved with the group, so a resumed run keeps its own.
_SHARE = "lr_share"
_SETTING_RATES = ("step", "step_update", "load_state_dict")  # the second is timm's


def build_scheduler(build: Callable[[Optimizer], Any], optimizer: Optimizer, share: float) -> Any:
    """Returns `build(optimizer)`, whose rates are multiplied by `share`.

    Any argument of a scheduler may be a rate, as `max_lr` and `eta_min` are. So it is not the arguments
    that are converted: the scheduler is shown rates of its own size for as long as it works.
    """
    if share == 1:
        return build(optimizer)
    for group in optimizer.param_groups:
        group[_SHARE] = share
    is_shown = False

    @contextlib.contextmanager
    def own_rates() -> Iterator[None]:
        nonlocal is_shown
        groups = [] if is_shown else [group for group in optimizer.param_groups if _SHARE in group]
        was_shown, is_shown = is_shown, True  # one of these methods may call another
        for group in groups:
            group["lr"] /= group[_SHARE]
        try:
            yield
        finally:
            is_shown = was_shown
            for group in groups:
                group["lr"] *= group[_SHARE]

    with own_rates():
        scheduler = build(optimizer)
    kind = type(scheduler)
    methods = {name: own_rates()(getattr(kind, name)) for name in _SETTING_RATES if hasattr(kind, name)}
    methods["get_last_lr"] = lambda _: [group["lr"] for group in optimizer.param_groups]
    # On a subclass, since a scheduler's state dict holds all of its own attributes.
    scheduler.__class__ = type(kind.__name__, (kind,), methods)
    return scheduler
