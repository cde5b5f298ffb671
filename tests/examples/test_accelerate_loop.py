import runpy

import torch

from tests.support import ROOT
from tests.support.ranks import noise, raw_bytes


def on_worker(rank):
    torch.manual_seed(rank)
    model = runpy.run_path(str(ROOT / "examples/accelerate_loop.py"))["main"]().cpu()
    inputs = noise(500, 10, seed=0)
    assert (model(inputs).argmax(1) == inputs.argmax(1)).float().mean() > 0.8
    return list(map(raw_bytes, model.parameters()))


def test_it_learns_and_the_replicas_agree(pair):
    first, second = pair(on_worker)
    assert first == second
