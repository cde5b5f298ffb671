import runpy
import sys

import torch

from tests.support import ROOT
from tests.support.isolated import import_deepspeed, needs
from tests.support.ranks import noise, raw_bytes

pytestmark = needs("deepspeed")


def on_worker(rank, words):
    import_deepspeed()
    torch.manual_seed(rank)
    sys.argv = [str(ROOT / "examples/deepspeed_zero.py"), *words]
    engine, inputs = runpy.run_path(sys.argv[0])["main"](), noise(500, 10, seed=0)
    with torch.no_grad():
        outputs = engine(inputs)
    assert (outputs.argmax(1) == inputs.argmax(1)).float().mean() > 0.7
    return raw_bytes(outputs)


def test_it_learns_and_the_workers_agree(pair):
    for words in ([], ["--stage", "3", "--offload"]):
        first, second = pair(on_worker, words)
        assert first == second
