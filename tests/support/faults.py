"""Gradients that workers agree on, as real ones do, and the ways in which one worker's can be odd."""

import functools
import math

import torch

from tests.support.ranks import noise

SHAPES = ((24, 40), (40,), (20, 24))
REPORT_BYTES = 19 * 8  # in each header among three or more workers, by docs/explanation/vote.md


@functools.cache
def _outer(shape, seed):
    return (noise(shape[0], 1, seed=(*seed, 0)) * noise(math.prod(shape[1:]), seed=(*seed, 1))).view(shape)


def gradient(shape, index, rank, step, kind="sound"):
    """A part that lasts and a part that turns are the same on all, and the batch's part is each one's own."""
    lasting, first, second = (_outer(shape, (index, part, kind == "unrelated")) for part in range(3))
    turning = math.cos(step / 8) * first + math.sin(step / 8) * second
    batch = _outer(shape, (index, 3, rank, step))
    match kind:
        case "random":
            return noise(*shape, seed=(index, rank, step)) + 2
        case "stale":
            return gradient(shape, index, rank, 0)
        case "stale, rescaled":
            return gradient(shape, index, rank, 0) * (1 + step % 5 / 3)
        case "stale, with noise":
            frozen = gradient(shape, index, rank, 0, "unrelated") / 1000
            return (frozen + noise(*shape, seed=(index, rank, step)) / 10) * (1 + step % 5 / 3)
        case "large batch":  # of inputs that are white noise
            return 5 * lasting + noise(*shape, seed=(index, rank, step)) / 10
        case "one row":  # as of an embedding, with a batch of one
            row = torch.arange(shape[0]) == step * 7 % shape[0]
            return noise(*shape, seed=(index, rank, step)) * row.view(-1, *[1] * (len(shape) - 1)) * 5
        case "against":  # its data has nothing in common with theirs, but for pulling the other way
            return -3 * lasting + batch
        case "opposed":  # as when its labels are other classes
            return -3 * lasting + turning + batch
        case "small batch":
            return lasting + turning + 6 * batch
    return {"flipped": -1, "huge": 1000, "unrelated": 1000}.get(kind, 1) * (lasting + turning + batch)


def set_gradients(params, rank, step, kind="sound"):
    for index, param in enumerate(params):
        param.grad = gradient(tuple(param.shape), index, rank, step, kind).to(param.dtype)
