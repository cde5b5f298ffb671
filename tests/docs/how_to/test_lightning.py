import contextlib

import pytest
import torch

from tests.docs.blocks import example

PAGE = "how-to/lightning.md"
pytestmark = pytest.mark.slow


def run(rank, block, folder):
    from tests.lightning.modules import Module, bits, loader, network

    given = {"MyLightningModule": Module, "model": network(rank), "loss_function": torch.nn.MSELoss()}
    with contextlib.chdir(folder):
        names = block.run({"devices=2": "accelerator='cpu', devices=2"}, train_loader=loader(), **given)
    if "trainer" in names:
        return names["trainer"].optimizers[0].steps, bits(names["trainer"].model)
    return names["optimizer"].steps, bits(names["model"])[:6]


@example(PAGE, "Use Lightning")
def test_the_trainer(block, lightning_pair, tmp_path):
    first, second = lightning_pair(run, block, tmp_path)
    assert first == second and first[0] == 18


@example(PAGE, "Fabric")
def test_fabric(block, lightning_pair, tmp_path):
    first, second = lightning_pair(run, block, tmp_path)
    assert first == second and first[0] == 6 and (tmp_path / "last.ckpt.workers").is_dir()
