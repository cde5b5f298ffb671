"""The random state that a sandbox keeps."""

import torch

from thinwire.auto.apply.tensor_parallel import share_random_state
from thinwire.auto.search.sandbox import sandbox
from thinwire.comm import SoloGroup


def test_the_random_state_is_that_of_the_models_gpu(monkeypatch):
    gpu, calls = torch.device("cuda", 3), []
    monkeypatch.setattr(
        torch.cuda, "get_rng_state", lambda device="the current": torch.tensor([device == gpu])
    )
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, device=None: calls.append((state.item(), device))
    )
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    with sandbox(gpu):
        share_random_state(SoloGroup(), gpu)
    assert calls == [(True, gpu)] * 2
