"""As the optimizer of `deepspeed.initialize`. Functions named `on_...` run on both workers."""

from unittest import mock

import pytest
import torch
from torch import nn

import thinwire
from tests.support.isolated import import_deepspeed, needs
from tests.support.pool import Pool
from tests.support.ranks import noise, same_bits
from thinwire._utils import introspection
from thinwire.errors import InputError, ThinwireWarning

pytestmark = needs("deepspeed")

LR, BETAS, DECAYS = 0.01, (0.9, 0.99), {"weight": 0.5, "bias": 0.0}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


@pytest.fixture(scope="module")
def workers():
    """One launch for the whole file, since importing DeepSpeed takes seconds."""
    pool = Pool(2, as_torchrun=True)
    yield pool
    pool.close()


class Model(nn.Module):
    """Its gradients are small whole numbers, so that no order of summing, and no dtype, can flip a sign."""

    def __init__(self, seed=0):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 5) for _ in range(2))
        for index, param in enumerate(self.parameters()):
            param.data = noise(*param.shape, seed=(seed, index)).bfloat16().float()

    def forward(self, rank, step):
        loss = 0
        for index, layer in enumerate(self.layers):
            inputs, slopes = (noise(3, width, seed=(rank, step, index)).round() for width in (7, 5))
            loss = loss + (layer(inputs.to(layer.weight.dtype)) * slopes).sum()
        return loss


def expected_weights(steps):
    """Lion as its paper gives it, on the mean of both workers' gradients."""
    model, momenta = Model(), {}
    for step in range(steps):
        model.zero_grad()
        ((model(0, step) + model(1, step)) / 2).backward()
        for name, param in model.named_parameters():
            momentum, decay = momenta.get(name, 0), DECAYS[name.rpartition(".")[2]]
            direction = (BETAS[0] * momentum + (1 - BETAS[0]) * param.grad).sign()
            param.data -= LR * 0.5**step * (direction + decay * param.data)
            momenta[name] = BETAS[1] * momentum + (1 - BETAS[1]) * param.grad
    return [param.data for param in model.parameters()]


def fused_lion(model, **options):
    groups = [
        {"params": [getattr(layer, name) for layer in model.layers], "weight_decay": decay}
        for name, decay in DECAYS.items()
    ]
    return thinwire.FusedLion(groups, lr=LR, betas=BETAS, **options)


def engine_of(model, optimizer, zero, *, bf16=False):
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"reduce_bucket_size": 1000, **zero},
        "zero_allow_untested_optimizer": True,
    }
    if "offload_optimizer" in zero:
        config["zero_force_ds_cpu_optimizer"] = False
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    initialize = import_deepspeed().initialize
    return initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train(engine, rank, steps):
    for step in steps:
        engine.backward(engine(rank, step))
        engine.step()
    return [import_deepspeed().utils.safe_get_full_fp32_param(p).clone() for p in engine.parameters()]


def on_zero(rank, zero, bf16, folder):
    engine = engine_of(model := Model(), fused_lion(model), zero, bf16=bf16)
    with mock.patch.object(introspection, "_instances_of", side_effect=AssertionError("searched the heap")):
        train(engine, rank, range(3))
    engine.save_checkpoint(folder)
    unbroken = train(engine, rank, range(3, 6))
    torch.testing.assert_close(unbroken, expected_weights(6), rtol=0, atol=2e-6)

    engine = engine_of(model := Model(seed=1), fused_lion(model), zero, bf16=bf16)
    engine.load_checkpoint(folder)
    assert same_bits(unbroken, train(engine, rank, range(3, 6)))


@pytest.mark.parametrize(
    ("zero", "bf16"),
    [
        ({"stage": 1}, False),
        ({"stage": 2}, True),
        ({"stage": 3}, False),
        ({"stage": 3, "sub_group_size": 10}, True),
        ({"stage": 2, **OFFLOAD}, False),
        ({"stage": 3, **OFFLOAD, "offload_param": {"device": "cpu"}}, True),
    ],
    ids=str,
)
def test_zero_gives_lions_weights_and_resumes_exactly(workers, zero, bf16, tmp_path):
    workers(on_zero, zero, bf16, tmp_path)


def on_8_bit_momentum(rank, folder):
    engine = engine_of(model := Model(), fused_lion(model, momentum_bits=8), {"stage": 2})
    torch.testing.assert_close(train(engine, rank, range(1)), expected_weights(1), rtol=0, atol=2e-6)
    engine.save_checkpoint(folder)
    unbroken = train(engine, rank, range(1, 4))
    engine = engine_of(model := Model(), fused_lion(model, momentum_bits=8), {"stage": 2})
    engine.load_checkpoint(folder)
    assert same_bits(unbroken, train(engine, rank, range(1, 4)))


def test_8_bit_momentum_resumes_exactly(workers, tmp_path):
    workers(on_8_bit_momentum, tmp_path)


def on_other_optimizers(rank, stage):
    for build in (
        thinwire.Lion,
        lambda params: thinwire.LocalSGD(torch.optim.AdamW(params), sync_interval=2),
    ):
        engine = engine_of(model := Model(), build(model.parameters()), {"stage": stage})
        with pytest.raises(InputError, match="ZeRO has replaced the parameters.*thinwire.FusedLion"):
            train(engine, rank, range(1))
    engine = engine_of(model := Model(), thinwire.Lamb(model.parameters()), {"stage": stage})
    with pytest.warns(ThinwireWarning, match="norms cover only this worker's part"):
        train(engine, rank, range(1))


@pytest.mark.parametrize("stage", [1, 3])
def test_optimizers_that_cannot_work_on_flat_shards_say_so(workers, stage):
    workers(on_other_optimizers, stage)
