"""Small runs of LocalSGD on made-up gradients, and the same in one process by the papers' formulas."""

import torch

from tests.support.ranks import clones, make_params, noise, run_ranks
from thinwire import LocalSGD

SHAPES = ((33, 7), (5,), (130,), ())
LR = 0.05
NESTEROV = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
DILOCO = {"outer_optim_class": torch.optim.SGD, "outer_optim_kwargs": NESTEROV}


def adamw(params):
    return torch.optim.AdamW(params, lr=LR, weight_decay=0.1)


def sgd(params):
    return torch.optim.SGD(params, lr=LR)


def gradient(param, seed, step, index):
    """It depends on the weights, so that a worker that has the wrong ones goes on to more wrong ones."""
    return (noise(*param.shape, seed=(seed, step, index)) + 0.5 * param.detach().float()).to(param.dtype)


def backward(params, seed, step):
    for index, param in enumerate(params):
        param.grad = gradient(param, seed, step, index)


def build(group, *, seed=0, inner=adamw, dtype=torch.float32, shapes=SHAPES, **options):
    params = make_params(*shapes, seed=seed, dtype=dtype)
    return params, LocalSGD(inner(params), group=group, **options)


def train(params, optimizer, seed, until):
    while optimizer.steps < until:
        backward(params, seed, optimizer.steps)
        optimizer.step()


def final_weights(size, steps, *, sync=True, **options):
    """Of each rank. They set out from different weights."""

    def worker(rank, group):
        params, optimizer = build(group, seed=rank, **options)
        with torch.no_grad():  # the first gradients are those of worker 0's weights, as in `expected`
            backward(start := make_params(*SHAPES, dtype=params[0].dtype), rank, 0)
        for param, other in zip(params, start, strict=True):
            param.grad = other.grad
        optimizer.step()
        train(params, optimizer, rank, steps)
        if sync:
            optimizer.sync()
        return clones(params)

    return run_ranks(size, worker)


def plain_mean(deltas):
    return sum(deltas) / len(deltas)


def expected(
    size,
    steps,
    *,
    interval,
    warmup=0,
    outer=None,
    inner=adamw,
    combine=plain_mean,
    turns=None,
    delay=0,
    present=lambda step: None,
):
    """Returns each worker's weights.

    Args:
        combine: takes each worker's flat pseudo-gradient of a fragment.
        turns: for each step of an interval at which something is sent, the indices of the parameters.
        present: the workers whose part counts in what lands after a step. None is all.
    """
    workers = [make_params(*SHAPES) for _ in range(size)]
    optimizers, anchors, flights = [inner(params) for params in workers], make_params(*SHAPES), {}
    outer_optimizer = torch.optim.SGD(anchors, **(outer or {"lr": 1.0}))
    for step in range(1, steps + 1):
        for seed, params in enumerate(workers):
            backward(params, seed, step - 1)
        for copies in zip(*workers, strict=True) if step <= warmup else ():
            mean = plain_mean([param.grad for param in copies])
            for param in copies:
                param.grad = mean.clone()
        for optimizer in optimizers:
            optimizer.step()
        if step <= warmup:
            for anchor, param in zip(anchors, workers[0], strict=True):
                anchor.data.copy_(param)
            continue

        def land(indices, sent, step=step):
            counted = [sent[seed] for seed in present(step) or range(size)]
            mean = combine(
                [torch.cat([(anchors[i] - s[i]).detach().flatten() for i in indices]) for s in counted]
            )
            outer_optimizer.zero_grad()
            for index, part in zip(indices, mean.split([anchors[i].numel() for i in indices]), strict=True):
                anchors[index].grad = part.view_as(anchors[index])
            outer_optimizer.step()
            for params, then in zip(workers, sent, strict=True):
                for index in indices:
                    params[index].data.copy_(anchors[index] + (params[index] - then[index]))

        if step in flights:
            land(*flights.pop(step))
        if indices := (turns or {interval: range(len(SHAPES))}).get((step - warmup - 1) % interval + 1):
            flights[step + delay] = indices, [clones(params) for params in workers]
        if step in flights:
            land(*flights.pop(step))
    return [clones(params) for params in workers]


def assert_close(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=2e-5, rtol=2e-5)
