"""For tests that use Accelerate without a trainer."""

import contextlib

import torch
from accelerate.state import AcceleratorState, GradientState

from tests.support.convnet import batch


@contextlib.contextmanager
def own_settings():
    """Accelerate keeps its settings in globals, and one test may make several Accelerators."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    try:
        yield
    finally:
        reset()


def step(model, optimizer, rank, dtype=torch.float32):
    images, labels = batch(rank)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images.to(dtype)), labels).backward()
    optimizer.step()
