"""The steps before workers go their own ways: all take the mean of their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from thinwire._utils.hashing import hash_json
from thinwire._utils.shards import local
from thinwire.comm.site import Site
from thinwire.exchange import Activity, Header, Standing
from thinwire.exchange.codec import Dense
from thinwire.optim.local_sgd.rounds.proposal import Contribution
from thinwire.optim.local_sgd.rounds.weighing import weigh
from thinwire.optim.local_sgd.state.flat import Flat
from thinwire.optim.local_sgd.state.inner import gradient_of
from thinwire.optim.local_sgd.state.worker import LocalWorker
from thinwire.optim.loss_scale import Scaling


def contribute_gradients(
    worker: LocalWorker, site: Site, scaling: Scaling, report: bytes, *, is_absent: bool
) -> Contribution:
    """Behind the gradients comes a 1 for each parameter that has one."""
    flat = Flat(worker.synced)
    values = flat.zeros(extra=len(flat.params))
    has_gradient = [param.grad is not None and not is_absent for param in flat.params]
    for param, view, has in zip(flat.params, flat.views(values), has_gradient, strict=True):
        if has and gradient_of(param).layout != torch.strided:
            raise NotImplementedError("the warm-up does not take sparse gradients: pass warmup_steps=0")
        if has:
            view.copy_(local(gradient_of(param)))
    values.mul_(1 / scaling.factor)
    values[flat.length :] = torch.tensor(has_gradient, device=values.device)
    if is_absent:
        standing = Standing.ABSENT
    elif site.any(scaling.overflowed or not values.isfinite().all()):
        standing = Standing.NON_FINITE
    else:
        standing = Standing.SOUND
    settings = worker.settings(inner=True, outer=False)
    step = worker.progress.steps
    own = Contribution(
        f"step {step + 1}", Dense(), settings, _all_or_none, expects_overflows=scaling.is_active
    )
    own.values, own.header = (
        values,
        Header(Activity.STEP, step, hash_json(settings), standing=standing, report=report),
    )
    return own


def take_gradients(worker: LocalWorker, mean: Tensor, scaling: Scaling) -> None:
    """They get this worker's loss scale back, so that fp16 can hold them."""
    flat = Flat(worker.synced)
    has_gradient = mean[flat.length :].tolist()
    for param, view, has in zip(flat.params, flat.views(mean * scaling.factor), has_gradient, strict=True):
        if not has:
            param.grad = None
            continue
        if param.grad is None:
            param.grad = torch.empty_like(param)
        local(gradient_of(param)).copy_(view)


def _all_or_none(headers: Sequence[Header]) -> list[float]:
    if any(header.standing is Standing.NON_FINITE for header in headers):
        return [0.0] * len(headers)
    return weigh(headers, None)
