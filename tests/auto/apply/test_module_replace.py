"""Fused norms, and replacements that users register."""

import pytest
from torch import nn

import thinwire
from tests.auto.runs import (
    Block,
    Net,
    accelerate,
    train,
    train_plainly,
)
from thinwire.auto.apply import module_replace
from thinwire.errors import ThinwireWarning


def test_module_replace_fuses_norms_and_keeps_the_names():
    _, result, strategy = accelerate(load_strategy=["module_replace"])
    assert all(type(block.norm) is nn.RMSNorm for block in result.model.blocks)
    assert result.model.state_dict().keys() == Net().state_dict().keys()
    assert train(result) == pytest.approx(train_plainly(), rel=1e-5)
    assert "PlainRMSNorm by RMSNorm (3)" in str(strategy)


def test_a_norm_with_another_formula_stays():
    class OffsetRMSNorm(type(Block(4).norm)):
        def forward(self, x):
            return super().forward(x) + x

    model = Net()
    for block in model.blocks:
        block.norm = OffsetRMSNorm(16)
    with pytest.warns(ThinwireWarning, match="module_replace is not applied"):
        _, _, strategy = accelerate(model, load_strategy=["module_replace"])
    assert type(model.blocks[0].norm) is OffsetRMSNorm and "module_replace" not in strategy


def test_a_registered_pair_is_replaced(monkeypatch):
    monkeypatch.setattr(module_replace, "_PAIRS", {})
    thinwire.register_replace_pair(nn.GELU, lambda _: nn.GELU("tanh"))
    _, result, _ = accelerate(load_strategy=["module_replace"])
    assert [block.mlp[1].approximate for block in result.model.blocks] == ["tanh"] * 3
