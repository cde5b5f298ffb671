"""Under ColossalAI's Booster, whose ZeRO needs a GPU. A stand-in for the device lets the rest run on CPUs."""

import contextlib
import pickle
import sys

import torch
from torch import nn

import thinwire
from tests.support.isolated import FOLDER, needs
from tests.support.ranks import noise, same_bits

pytestmark = needs("colossalai")

LR, BETAS, EPS, DECAY = 0.01, (0.9, 0.999), 1e-6, 0.1


def booster_on_cpus(stage):
    sys.path.append(str(FOLDER))
    from colossalai.accelerator import CpuAccelerator, set_accelerator
    from colossalai.booster import Booster
    from colossalai.booster.plugin import LowLevelZeroPlugin

    class WithoutStreams(CpuAccelerator):
        name = "cuda"
        Stream = current_stream = synchronize = lambda self: None
        stream = staticmethod(contextlib.nullcontext)

    set_accelerator(WithoutStreams())
    return Booster(plugin=LowLevelZeroPlugin(stage, precision="fp32", overlap_communication=False))


def new_model(seed=0):
    model = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3))  # odd sizes, which ZeRO pads
    for index, param in enumerate(model.parameters()):
        param.data = noise(*param.shape, seed=(seed, index))
    return model


def loss_of(model, rank, step):
    return model(noise(4, 7, seed=(rank, step))).square().mean()


def expected_weights(steps):
    """LAMB on whole tensors, with the mean of both workers' gradients."""
    model, moments = new_model(), {}
    for step in range(steps):
        model.zero_grad()
        ((loss_of(model, 0, step) + loss_of(model, 1, step)) / 2).backward()
        correction = (1 - BETAS[1] ** (step + 1)) ** 0.5 / (1 - BETAS[0] ** (step + 1))
        for param in model.parameters():
            m, v = moments.get(param, (0, 0))
            m, v = BETAS[0] * m + (1 - BETAS[0]) * param.grad, BETAS[1] * v + (1 - BETAS[1]) * param.grad**2
            update = m / (v.sqrt() + EPS) + DECAY * param.data
            param.data -= LR * correction * param.data.norm() / update.norm() * update
            moments[param] = m, v
    return [param.data for param in model.parameters()]


def check_stage(rank, stage, folder):
    booster = booster_on_cpus(stage)

    def boosted(seed):
        model = new_model(seed)
        return booster.boost(model, thinwire.DistributedLamb(model.parameters(), LR, BETAS, EPS, DECAY))[:2]

    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            booster.backward(loss_of(model, rank, step), optimizer)
            optimizer.step()
        return [param.detach().clone() for param in model.parameters()]

    model, optimizer = boosted(0)
    train(range(2))
    booster.save_model(model, f"{folder}/model{stage}.pt")
    booster.save_optimizer(optimizer, f"{folder}/optimizer{stage}.pt")
    unbroken = train(range(2, 5))
    torch.testing.assert_close(unbroken, expected_weights(5), rtol=0, atol=1e-5)
    assert pickle.loads(pickle.dumps(optimizer.optim)).steps == 5

    model, optimizer = boosted(1)
    booster.load_model(model, f"{folder}/model{stage}.pt")
    booster.load_optimizer(optimizer, f"{folder}/optimizer{stage}.pt")
    assert same_bits(unbroken, train(range(2, 5)))


def test_the_booster_sets_it_up_for_zero_and_resumes_it(pair, tmp_path):
    for stage in (1, 2):
        pair(check_stage, stage, tmp_path)
