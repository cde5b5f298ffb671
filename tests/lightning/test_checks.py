import pytest
import torch

import thinwire
from tests.lightning.modules import Module, loader, trainer
from tests.support.fleet import free_address
from thinwire.elastic.membership import founding
from thinwire.errors import InputError
from thinwire.lightning import ThinwireFabricStrategy, ThinwireStrategy


@pytest.mark.parametrize("strategy", [ThinwireStrategy, ThinwireFabricStrategy])
def test_thinwire_run_is_refused_with_the_alternatives(strategy, monkeypatch):
    monkeypatch.setenv("THINWIRE_MACHINE", "somewhere")
    with pytest.raises(InputError, match="`thinwire run`.*torchrun.*ElasticSampler"):
        strategy()


def fit_with(make_optimizer, **options):
    model = Module()
    model.configure_optimizers = lambda: make_optimizer(model.parameters())
    trainer(**options).fit(model, loader())


def refuse(rank):
    for plain in (torch.optim.AdamW, thinwire.FusedLion):
        with pytest.raises(InputError, match=f"{plain.__name__} would step on each worker's own gradients"):
            fit_with(plain)
    with pytest.raises(InputError, match="has 1 of Lightning's 2 workers"):
        fit_with(lambda params: thinwire.Lion(params, group=thinwire.SoloGroup()))
    with pytest.raises(InputError, match="sync_batchnorm"):
        fit_with(thinwire.Lion, sync_batchnorm=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(founding, "_LISTEN_SECONDS", 0.0)
        with (
            thinwire.ElasticGroup(free_address(), rank=0, world_size=1) as group,
            pytest.raises(InputError, match="cannot have an ElasticGroup.*torchrun"),
        ):
            fit_with(lambda params: thinwire.Lion(params, group=group))


@pytest.mark.slow
def test_what_would_drift_or_hang_is_refused_before_training(lightning_pair):
    lightning_pair(refuse)
