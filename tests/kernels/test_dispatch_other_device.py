"""Whole runs with one worker on a device that has only the reference kernels, as MPS, and one on the CPU."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist

import thinwire
from tests.support import other_device
from thinwire.errors import ThinwireWarning

METHODS = {
    "vote": lambda model, group: thinwire.Lion(model.parameters(), lr=0.01, group=group),
    "8-bit vote": lambda model, group: thinwire.Lion(
        model.parameters(), lr=0.01, momentum_bits=8, group=group
    ),
    "streaming": lambda model, group: thinwire.StreamingMuon(model, lr=0.02, bits=2, group=group),
    "local steps": lambda model, group: thinwire.LocalSGD(
        torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False), sync_interval=2, group=group
    ),
}


def train(is_elastic, folder):
    rank = int(os.environ["RANK"])
    device = other_device.install() if rank else torch.device("cpu")
    warnings.filterwarnings("ignore", "there are no fused kernels for other tensors", ThinwireWarning)
    if rank:
        with pytest.raises(TypeError, match="float64"):
            torch.ones(2, device=device).double()
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2, device=device) + torch.ones(2)
    group = thinwire.ElasticGroup.from_env() if is_elastic else dist.init_process_group("gloo")
    torch.manual_seed(rank)
    results = {}
    for name, build in METHODS.items():
        with device:
            layers = [
                torch.nn.Linear(16, 32),
                torch.nn.Tanh(),
                torch.nn.Linear(32, 32),
                torch.nn.Linear(32, 4),
            ]
            model, inputs = torch.nn.Sequential(*layers), torch.randn(64, 16)
        optimizer, losses = build(model, group), []
        for step in range(12):
            (loss := (model(inputs) - inputs[:, :4]).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step == 5:
                thinwire.save(folder / name, model, optimizer)
                thinwire.load(folder / name, model, optimizer)
        getattr(optimizer, "sync", lambda: None)()
        weights = [param.detach().cpu().numpy().tobytes() for param in model.parameters()]
        results[name] = losses[-1] < losses[0], getattr(optimizer, "kernel", None), weights
    return results


@pytest.mark.slow
@pytest.mark.parametrize("is_elastic", [False, True], ids=["gloo", "elastic"])
def test_it_learns_saves_and_stays_identical_to_a_cpu_worker(crowd, tmp_path, is_elastic):
    crowd.found(2, train, is_elastic, tmp_path)
    on_cpu, on_device = crowd.results()
    assert on_device["vote"][1] == "reference"
    for name in METHODS:
        has_learned, _, weights = on_device[name]
        assert has_learned and weights == on_cpu[name][2], name
