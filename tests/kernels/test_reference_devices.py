"""The reference on GPU tensors. Fake ones compute nothing, but refuse to mix devices as real ones do."""

import copy

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.kernels.slots import assert_same_bits, every_kind_of_slot
from thinwire.kernels import Coefficients, Kernels, Slot, TallyRule, Voter, reference


def vote(slots, words, wire, rule):
    kernels, ballots = Kernels("reference"), torch.zeros(4, words, dtype=torch.int64, device=wire)
    kernels.propose(slots, ballots[0], 0, Voter(1, 0, 4))
    levels = kernels.tally(ballots, 0, 1, rule)
    kernels.apply(slots, levels, rule.top_level(4))
    kernels.local_step(slots)
    return levels


@pytest.mark.parametrize("wire", ["cpu", "meta"], ids=["as under gloo", "as under nccl"])
@pytest.mark.parametrize("rule", TallyRule)
def test_no_operation_mixes_devices(monkeypatch, wire, rule):
    monkeypatch.setattr(reference, "_all", bool)  # a fake flag has no value to read
    with FakeTensorMode():
        param, grad, exp_avg, residual = (
            torch.zeros(70, dtype=dtype, device="meta")
            for dtype in (torch.bfloat16, torch.bfloat16, torch.float32, torch.int16)
        )
        coefficients = Coefficients.from_settings(0.1, (0.9, 0.99), 0.1, max_grad_norm=1.0)
        levels = vote([Slot(param, grad, exp_avg, residual, coefficients)], 2, wire, rule)
        assert levels.device.type == wire
        with pytest.raises(RuntimeError, match="device"):
            param + torch.zeros(70)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("wire", ["cpu", "cuda"])
@pytest.mark.parametrize("rule", TallyRule)
def test_a_gpu_gives_the_bits_of_the_cpu(wire, rule):
    expected, words = every_kind_of_slot(max_grad_norm=0.01)
    slots = copy.deepcopy(expected)

    def move(device):
        for slot in slots:
            for name in ("param", "grad", "exp_avg", "residual"):
                if getattr(slot, name) is not None:
                    setattr(slot, name, getattr(slot, name).to(device))

    move("cuda")
    assert torch.equal(vote(slots, words, wire, rule).cpu(), vote(expected, words, "cpu", rule))
    move("cpu")
    assert_same_bits(slots, expected)
