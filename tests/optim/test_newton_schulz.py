"""The iteration, against its formula on singular values, and against torch's rounding errors in bf16."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.kernels.interpreter import NEEDS_A_GPU
from tests.optim.voting.muon_formulas import newton_schulz
from tests.support.ranks import noise
from thinwire.optim import newton_schulz as module
from thinwire.optim.newton_schulz import orthogonalize


@pytest.fixture(params=["one by one", "in batches"])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_ROWS_ON_CPU", 16)
    monkeypatch.setattr(module, "_BLOCK_ALIGNMENT", 4)
    monkeypatch.setattr(module, "_BATCH_VALUES_ON_CPU", 1 if request.param == "one by one" else 2**16)


def with_spectrum(values, columns, seed=0):
    """Matrices with these singular values, one for each row of `values`."""
    count, rows = values.shape
    left, right = (torch.linalg.qr(noise(count, size, rows, seed=(seed, size))).Q for size in (rows, columns))
    return left * values[:, None] @ right.mT


def like_a_gradient(rows, columns):
    """Its singular values fall as a power, and a few rows and columns are far larger than the rest."""
    short, long = sorted((rows, columns))
    matrix = with_spectrum(torch.arange(1.0, short + 1)[None] ** -1.2, long)[0]
    matrix = matrix * noise(short, 1, seed=1).exp() * noise(long, seed=2).exp()
    return (matrix.T if rows > columns else matrix).contiguous()


def by_torch(matrix):
    param = nn.Parameter(torch.zeros_like(matrix))
    param.grad = matrix
    torch.optim.Muon([param], 1.0, 0.0, 0.0, adjust_lr_fn="match_rms_adamw").step()
    return -param.detach() / (0.2 * max(matrix.shape) ** 0.5)


@pytest.mark.parametrize("shape", [(70, 70), (70, 90), (70, 200), (200, 70), (33, 130), (3, 40), (1, 5)])
def test_in_fp32_it_is_the_formula(monkeypatch, small_blocks, shape):
    monkeypatch.setattr(module, "CPU_HAS_BF16", False)
    matrices = torch.stack([like_a_gradient(*shape), 1e-20 * noise(*shape, seed=0), torch.zeros(shape)])
    before = matrices.clone()
    with torch.autocast("cpu"):
        results = orthogonalize(matrices)
    for result, matrix in zip(results[:2], matrices, strict=False):
        assert (result - newton_schulz(matrix)).norm() < 1e-3 * result.norm()
    assert not results[2].any() and torch.equal(matrices, before)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
@pytest.mark.parametrize("shape", [(96, 96), (96, 384), (288, 96)])
def test_in_bf16_it_is_as_close_to_the_formula_as_torchs(monkeypatch, small_blocks, shape, device):
    monkeypatch.setattr(module, "CPU_HAS_BF16", True)
    monkeypatch.setattr(module, "_BLOCK_ROWS_ON_GPU", 32)
    matrix = like_a_gradient(*shape)
    wanted, ours = newton_schulz(matrix), orthogonalize(matrix[None].to(device))[0].cpu()
    assert (ours - wanted).norm() < 1.2 * (by_torch(matrix) - wanted).norm()
    assert torch.linalg.svdvals(ours).max() < 1.22  # the formula's largest is 1.202
    assert (ours * matrix).sum() > 0.98 * (wanted * matrix).sum()


@pytest.mark.parametrize("has_bf16", [False, True])
@pytest.mark.parametrize("rows", [2, 8, 32])
def test_it_does_not_diverge_on_a_few_rows_that_are_nearly_alike(monkeypatch, rows, has_bf16):
    """Their Gram matrix's rounding errors do not average out. A restart too few gives values of 1e6 here."""
    monkeypatch.setattr(module, "CPU_HAS_BF16", has_bf16)
    count = 4000 // rows
    values = torch.arange(1.0, rows + 1) ** -torch.linspace(0, 8, count)[:, None]
    assert torch.linalg.svdvals(orthogonalize(with_spectrum(values, 2 * rows))).max() < 1.22


@pytest.mark.parametrize(("shape", "share"), [((64, 64), 0.76), ((64, 256), 0.59), ((256, 64), 0.59)])
def test_it_takes_less_arithmetic_than_torchs(monkeypatch, small_blocks, shape, share):
    monkeypatch.setattr(module, "CPU_HAS_BF16", True)
    with FlopCounterMode(display=False) as ours:
        orthogonalize(noise(1, *shape, seed=0))
    with FlopCounterMode(display=False) as theirs:
        by_torch(noise(*shape, seed=0))
    assert 0.5 < ours.get_total_flops() / theirs.get_total_flops() < share
