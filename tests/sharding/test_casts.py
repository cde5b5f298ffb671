"""No 16-bit cast rounds the tables of rotary positions."""

import pytest
import torch
from torch import nn

import thinwire
from tests.support.pool import on_ranks

FREQUENCIES = 10_000 ** -(torch.arange(8) / 8)
ANGLES = torch.arange(600)[:, None] * FREQUENCIES
TABLES = {"frequencies": FREQUENCIES, "angles": ANGLES, "cos": ANGLES.cos(), "sin": ANGLES.sin()}


class Turn(nn.Linear):
    def forward(self, x, angles, mask):
        return super().forward(x * angles.cos().to(x.dtype) * mask)


class Rotary(nn.Module):
    """The tables lie beside a weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain, self.norm = nn.Parameter(torch.ones(8)), nn.BatchNorm1d(8)
        self.blocks, self.last = nn.ModuleList([Turn(8, 8)]), nn.Linear(8, 8)
        for name, table in TABLES.items():
            self.register_buffer(name, table.clone())

    def forward(self, x):
        angles = torch.arange(600)[:, None] * self.frequencies
        return self.blocks[0](x * self.gain, angles, torch.ones(600, 1, dtype=x.dtype))


class WithProjection(Rotary):
    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(8, 8) / 3)
        self.norm.eval().running_var.uniform_(1, 2)

    def forward(self, x):
        return self.norm(self.last(super().forward(x) @ self.projection + self.sin))


def cast(rank, how):
    kind = Rotary if how == "compute_dtype" else WithProjection
    model, x = kind(), torch.ones(600, 8)
    if how == "half":
        outer = thinwire.auto_accelerate(model, load_strategy=[("half", "bf16")], device="cpu")[1].model
    elif how == "Zero3Layer":
        outer = thinwire.Zero3Layer(model, rank, 2, "cpu", torch.bfloat16)
    else:
        outer = thinwire.shard(model, compute_dtype=torch.bfloat16, blocks=[Turn])
    with torch.no_grad():
        output = outer(x.bfloat16())
    assert output.dtype == torch.bfloat16
    assert all(model.get_buffer(name).equal(table) for name, table in TABLES.items())
    torch.testing.assert_close(output.float(), kind()(x), atol=0.03, rtol=0)


@pytest.mark.parametrize("how", ["half", "Zero3Layer", "compute_dtype"])
def test_late_positions_turn_as_in_fp32(how):
    on_ranks(2, cast, how)
