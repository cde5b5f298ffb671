"""Streaming in fixed groups, against the method's formulas in one process."""

import math
import threading

import pytest
import torch

import thinwire
from tests.optim.local_sgd.runs import assert_close, backward, build, sgd, train
from tests.support.ranks import clones, make_params, noise, run_ranks, same_bits
from thinwire._utils import memory
from thinwire.optim.local_sgd.streaming import pace
from thinwire.optim.newton_schulz import orthogonalize
from thinwire.optim.plain.muon import LocalMuon

SHAPES = ((384, 256), (384, 256), (384, 256))  # whole chunks for each of 2, 3, 4 or 8 workers


def signs(values):
    rows = values.reshape(-1, 256)
    return (rows.sign() * rows.abs().mean(1, keepdim=True).bfloat16().float()).view(values.shape)


def muon(params):
    return LocalMuon([{"params": params, "orthogonalize": True}], lr=0.02)


def coasting(momentum, steps):
    """What so many steps of `muon` would do with no more gradients."""
    return (
        -0.02 * sum(0.9**k for k in range(1, steps + 1)) * 0.2 * 384**0.5 * orthogonalize(momentum[None])[0]
    )


def by_formula(size, steps, flight, inner):
    """Each parameter is a fragment, and is in flight for so many steps."""
    workers, anchors = [make_params(*SHAPES) for _ in range(size)], clones(make_params(*SHAPES))
    velocities, owed = ([torch.zeros(shape) for shape in SHAPES] for _ in range(2))
    kept, landing = math.exp(-flight * len(SHAPES) / 44), None
    optimizers, momentum = list(map(inner, workers)), 0.45 if size <= 4 else 0.525
    for step in range(steps):
        for seed, params in enumerate(workers):
            backward(params, seed, step)
            optimizers[seed].step()
        if step % flight:
            continue
        if landing:
            index, anchors[landing[0]], changes = landing
            for params, change in zip(workers, changes, strict=True):
                params[index].data += change
        index = step // flight % len(SHAPES)
        moves = [anchors[index] - params[index].detach() for params in workers]
        for move, params, optimizer in zip(moves, workers, optimizers, strict=True) if inner is muon else ():
            move -= coasting(optimizer.state[params[index]]["exp_avg"], min(2 * flight, 10)).float()
        gain = 1 / 0.637 if inner is muon and size > 4 else 1
        sent = [signs(gain * move) for move in moves]
        for rank in range(size) if size > 2 else ():  # an owner need not encode its own slice
            sent[rank].chunk(size)[rank].copy_(gain * moves[rank].chunk(size)[rank])
        reply = mean = sum(sent) / size + kept * owed[index]
        if size > 2:
            reply = signs(mean * (1 + (1 - kept) * 0.363 / 0.637))
            owed[index] = mean - reply
        velocities[index] = momentum * velocities[index] + reply
        outer_step = reply + momentum * velocities[index]
        taken = sent if gain == 1 else moves
        landing = index, anchors[index] - outer_step, [own - outer_step for own in taken]
    return [clones(params) for params in workers]


@pytest.mark.parametrize(("size", "inner"), [(2, sgd), (4, sgd), (3, muon), (8, muon)])
def test_it_is_the_formula(monkeypatch, size, inner):
    least, bits = (0.07, 0.13) if inner is sgd else (0.12, 0.3)
    monkeypatch.setattr(pace, "_DELAY_COST", 9)  # for a fragment to each parameter
    monkeypatch.setattr(memory, "_LARGE_BYTES", 1)

    def worker(rank, group):
        params, optimizer = build(group, inner=inner, shapes=SHAPES, bits=bits)
        train(params, optimizer, rank, 1)
        flight = optimizer.state_dict()["param_groups"][0]["local_sgd"]["progress"]["flight"]
        assert flight["params"] == [0]
        train(params, optimizer, rank, (5 if inner is sgd else 4) * (steps := flight["due"] - 1) + 1)
        assert least < 8 * optimizer.stats.bytes_sent / optimizer.steps / (3 * 384 * 256) < bits
        return steps, optimizer.steps, clones(params)

    flights, steps, weights = zip(*run_ranks(size, worker), strict=True)
    for got, wanted in zip(weights, by_formula(size, steps[0], flights[0], inner), strict=True):
        # A value within rounding of zero may get the other sign, and a scale the next bf16.
        differences = (torch.stack(got) - torch.stack(wanted)).abs()
        typical = 1e-5 if inner is sgd else 5e-4  # Muon rounds to bf16
        assert differences.median() < typical and (differences > 5e-3).float().mean() < 0.01


@pytest.mark.parametrize("bits", [0.5, "auto"])
def test_no_step_waits_for_a_worker_that_is_behind_and_the_loop_keeps_its_own_collectives(bits):
    is_ahead = threading.Event()

    def worker(rank, group):
        params, optimizer = build(group, seed=rank, bits=bits)
        train(params, optimizer, rank, 1)
        assert rank == 0 or is_ahead.wait(20)
        train(params, optimizer, rank, 10)
        is_ahead.set()
        for step in range(11, 30):
            train(params, optimizer, rank, step)
            group.allreduce([total := torch.tensor([float(step)])]).wait()
            assert total == 3 * step
        optimizer.sync()
        return clones(params)

    assert same_bits(*run_ranks(3, worker))


def anchors_after_streaming(first_device, inner, dtype=torch.float32, **options):
    """Of three workers. The first has the device and the options, and reloads its state in mid-flight."""

    def worker(rank, group):
        start = make_params((40, 30), (300, 7), (5, 1), dtype=dtype)
        params = [
            torch.nn.Parameter(p.detach().to("cpu" if rank else first_device, copy=True)) for p in start
        ]
        optimizer = thinwire.LocalSGD(inner(params), bits=8.0, group=group, **({} if rank else options))
        for step in range(12):
            for index, param in enumerate(params):
                param.grad = noise(*param.shape, seed=(rank, step, index)).to(param)
            optimizer.step()
            if step == 6:
                optimizer.load_state_dict(optimizer.state_dict())
        optimizer.sync()
        assert not any(torch.equal(param.cpu(), old) for param, old in zip(params, start, strict=True))
        return [param.detach().cpu() for param in params]

    return run_ranks(3, worker)


def test_workers_may_differ_in_offload():
    assert same_bits(
        *anchors_after_streaming("cpu", muon, offload=False), *anchors_after_streaming("cpu", muon)
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("offload", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_among_cpus_changes_no_bit(offload, dtype):
    def exact(params):  # its products are exact, so a fused multiply-add rounds alike
        return torch.optim.SGD(params, lr=2**-5)

    on_cpus = anchors_after_streaming("cpu", exact, dtype)
    assert same_bits(*anchors_after_streaming("cuda", exact, dtype, offload=offload), *on_cpus)
    assert same_bits(*anchors_after_streaming("cuda", muon, dtype, offload=offload))


def test_short_vectors_and_16_bit_weights_without_masters_reach_the_mean():
    """Steps far below bf16's resolution, which thinwire's own optimizers add up in a residual."""

    def worker(rank, group):
        param = torch.nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
        optimizer = thinwire.LocalSGD(thinwire.FusedLion([param], lr=1e-3), bits=4000, group=group)
        for _ in range(200):
            param.grad = torch.tensor([1, 1, -1, 1, -1] if rank else [1, -1, -1, 1, 1], dtype=torch.bfloat16)
            optimizer.step()
        optimizer.sync()
        return param.detach().float()

    move = 200 * 1e-3 / (1 - 0.15)  # the outer momentum with a turn at every step
    wanted = 1 - move * torch.tensor([1.0, 0, -1, 1, 0])
    torch.testing.assert_close(run_ranks(2, worker), [wanted] * 2, atol=0.1 * move, rtol=0)


def test_alone_it_is_the_inner_optimizer_also_after_a_run_of_several(tmp_path):
    def worker(rank, group):
        params, optimizer = build(group, inner=sgd, shapes=SHAPES, bits=2.0)
        train(params, optimizer, rank, 6)
        thinwire.save(tmp_path, torch.nn.ParameterList(params), optimizer)
        return clones(params)

    mean = [
        torch.nn.Parameter((first + second) / 2) for first, second in zip(*run_ranks(2, worker), strict=True)
    ]
    params, optimizer = build(thinwire.SoloGroup(), seed=7, inner=sgd, shapes=SHAPES, bits=2.0)
    model = torch.nn.ParameterList(params)
    with pytest.warns(thinwire.errors.ThinwireWarning, match="saved by 2 workers"):
        thinwire.load(tmp_path, model, optimizer)
    train(params, optimizer, 0, 9)
    for step in range(6, 9):
        backward(mean, 0, step)
        sgd(mean).step()
    assert_close(list(model.eval().state_dict().values()), clones(mean))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"bits": bad}, "or a positive number") for bad in (0, -1, math.nan, math.inf, True, "0.2")),
        ({"bits": 1, "offload": "cpu"}, "offload must be True or False"),
        ({"sync_interval": 5, "offload": True}, "offload=True needs bits"),
        ({"bits": 1, "sync_interval": 5}, "bits cannot go with sync_interval"),
        ({"bits": "auto", "compress": "int4"}, "bits cannot go with compress"),
        ({"bits": 1, "outer_optim_class": torch.optim.Adam}, "bits cannot go with outer_optim_class"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        build(None, **options)
