"""Saving and loading in the middle of a round."""

import copy
import math

import pytest
import torch
from safetensors import safe_open

import thinwire
from tests.optim.local_sgd.runs import DILOCO, adamw, assert_close, build, final_weights, sgd, train
from tests.support.ranks import clones, make_params, run_ranks, same_bits
from thinwire.errors import CheckpointError, ThinwireWarning

STREAMING = {"sync_interval": 6, "fragments": 2, "delay": 3, "skip_anomaly": True, **DILOCO}


def muon(params):
    named = [(f"block.{index}.weight", param) for index, param in enumerate(params)]
    return thinwire.Muon(named, lr=0.01, momentum_bits=8, group=thinwire.SoloGroup())


def model_of(params):
    return torch.nn.ParameterList(params)


def finish(params, optimizer, rank):
    train(params, optimizer, rank, 21)
    optimizer.sync()
    return clones(params)


@pytest.mark.parametrize(
    ("step", "options"),
    [
        *[(step, {"sync_interval": 5, "warmup_steps": 10, **DILOCO}) for step in (4, 10, 13, 15)],
        *[(step, {"compress": "int4", **STREAMING}) for step in (9, 10, 11)],
        (9, {"compress": "sparse", "dtype": torch.bfloat16, **STREAMING}),
        (10, {"compress": "sparse", "sync_interval": 5}),
        (10, {**STREAMING, "outer_optim_class": torch.optim.Adam, "outer_optim_kwargs": {}}),
        (10, {"inner": muon, **STREAMING}),
        (10, {"inner": thinwire.FusedLion, "dtype": torch.bfloat16, **STREAMING}),
    ],
)
def test_resume_equals_the_unbroken_run_and_saving_changes_nothing(step, options, tmp_path):
    def worker(rank, group):
        unbroken = finish(*build(group, **options), rank)
        params, optimizer = build(group, **options)
        train(params, optimizer, rank, step)
        thinwire.save(tmp_path, model_of(params), optimizer)
        saved = finish(params, optimizer, rank)
        thinwire.load(tmp_path, model_of(params), optimizer)
        rewound = finish(params, optimizer, rank)
        params, optimizer = build(group, seed=9, **options)
        thinwire.load(tmp_path, model_of(params), optimizer)
        assert optimizer.steps == step
        return unbroken, saved, rewound, finish(params, optimizer, rank)

    assert same_bits(*(weights for results in run_ranks(3, worker) for weights in results))


def test_state_dict_on_one_worker_sends_nothing_and_a_transfer_in_flight_can_be_rewound():
    def worker(rank, group):
        params, optimizer = build(group, compress="int8", **STREAMING)
        train(params, optimizer, rank, 9)
        sent, weights, state = (
            optimizer.stats.bytes_sent,
            clones(params),
            copy.deepcopy(optimizer.state_dict()),
        )
        assert optimizer.stats.bytes_sent == sent
        train(params, optimizer, rank, 12)
        optimizer.load_state_dict(state)
        for param, weight in zip(params, weights, strict=True):
            param.data.copy_(weight)
        return finish(params, optimizer, rank)

    assert same_bits(*run_ranks(3, worker), *final_weights(3, 21, compress="int8", **STREAMING))


def test_the_anchor_and_the_outer_state_are_stored_once(tmp_path):
    def worker(rank, group):
        params, optimizer = build(group, compress="int8", **STREAMING)
        train(params, optimizer, rank, 10)
        thinwire.save(tmp_path, model_of(params), optimizer)

    def kinds(file):
        [path] = tmp_path.glob(f"*/{file}.safetensors")
        names = safe_open(path, "pt").keys()
        return {name.partition("local_sgd.")[2] for name in names if "/0/local_sgd." in name}

    run_ranks(2, worker)
    assert kinds("shared") == {"anchor", "outer.momentum_buffer"} and kinds("worker-00001") == {
        "error",
        "sent",
    }


@pytest.mark.filterwarnings("ignore:.*was saved by 3 workers")
@pytest.mark.parametrize("size", [1, 2, 4])
def test_another_number_of_workers_take_the_mean_and_lose_no_progress(size, tmp_path):
    def save(rank, group):
        params, optimizer = build(group, **STREAMING)
        train(params, optimizer, rank, 10)
        thinwire.save(tmp_path, model_of(params), optimizer)
        weights = clones(params)
        optimizer.sync()
        return weights, clones(params)

    def resume(rank, group):
        params, optimizer = build(group, seed=5, **STREAMING)
        thinwire.load(tmp_path, model_of(params), optimizer)
        weights = clones(params)
        optimizer.sync()
        return weights, clones(params)

    own, synced = zip(*run_ranks(3, save), strict=True)
    mean = [sum(copies) / 3 for copies in zip(*own, strict=True)]
    assert_close(run_ranks(size, resume), [(mean, synced[0])] * size)


def save_after_the_first_worker_blew_up(folder, steps, **options):
    """Returns each of three workers' weights, and the state of its first parameter."""

    def worker(rank, group):
        params, optimizer = build(group, sync_interval=2, **options)
        train(params, optimizer, rank, 1)
        if rank == 0:
            params[0].data.fill_(math.nan)
        train(params, optimizer, rank, steps)
        thinwire.save(folder, model_of(params), optimizer)
        return clones(params), optimizer.state_dict()["state"][0]

    return zip(*run_ranks(3, worker), strict=True)


@pytest.mark.filterwarnings("ignore:.*was saved by 3 workers")
@pytest.mark.parametrize(("compress", "owed"), [("int4", "local_sgd.error"), ("sparse", "local_sgd.unsent")])
def test_state_that_the_first_worker_lacks_comes_from_the_others(compress, owed, tmp_path):
    _, (first, *others) = save_after_the_first_worker_blew_up(tmp_path, 2, compress=compress)
    assert first.keys().isdisjoint([owed, "exp_avg"])
    params, optimizer = build(None, sync_interval=2, compress=compress)
    thinwire.load(tmp_path, model_of(params), optimizer)
    state = optimizer.state_dict()["state"][0]
    assert_close(state["exp_avg"], sum(other["exp_avg"] for other in others) / 2)
    assert_close(state[owed], sum(other[owed] for other in others) / 3)  # the first owes nothing


@pytest.mark.filterwarnings("ignore:.*was saved by 3 workers")
def test_a_round_that_the_first_worker_sits_out_keeps_the_progress_of_the_others(tmp_path):
    weights, _ = save_after_the_first_worker_blew_up(tmp_path, 4, delay=2)
    params, optimizer = build(None, sync_interval=2, delay=2)
    thinwire.load(tmp_path, model_of(params), optimizer)
    optimizer.sync()
    assert_close(clones(params), [sum(copies) / 3 for copies in zip(*weights, strict=True)])


@pytest.mark.filterwarnings("ignore:what compression had yet to send")
@pytest.mark.parametrize("options", [{"sync_interval": 4}, {"sync_interval": 9, "fragments": 3, "delay": 1}])
def test_a_transfer_in_flight_lands_under_another_schedule(options, tmp_path):
    def worker(rank, group):
        params, optimizer = build(group, compress="int8", **STREAMING)
        train(params, optimizer, rank, 10)
        thinwire.save(tmp_path, model_of(params), optimizer)
        params, optimizer = build(group, **options, **DILOCO)
        thinwire.load(tmp_path, model_of(params), optimizer)
        return finish(params, optimizer, rank)

    assert same_bits(*run_ranks(3, worker))


def test_the_mean_of_the_weights_is_announced(tmp_path):
    def save(rank, group):
        params, optimizer = build(group, sync_interval=4)
        train(params, optimizer, rank, 2)
        thinwire.save(tmp_path, model_of(params), optimizer)

    run_ranks(2, save)
    params, optimizer = build(None, sync_interval=4)
    with pytest.warns(ThinwireWarning, match="mean of that of workers 0, 1, as are the weights"):
        thinwire.load(tmp_path, model_of(params), optimizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inner": sgd}, r"has no LocalSGD\(SGD, outer SGD\) state"),
        ({"outer_optim_class": torch.optim.Adam}, "AdamW, outer Adam"),
    ],
)
def test_another_optimizer_is_refused_and_nothing_is_loaded(options, message, tmp_path):
    params, optimizer = build(None, sync_interval=2)
    train(params, optimizer, 0, 3)
    thinwire.save(tmp_path, model_of(params), optimizer)
    params, optimizer = build(None, sync_interval=2, **options)
    before = clones(params)
    with pytest.raises(CheckpointError, match=message):
        thinwire.load(tmp_path, model_of(params), optimizer)
    assert same_bits(before, params)


def test_the_state_of_a_bare_optimizer_begins_a_run():
    params, optimizer = build(None, sync_interval=2)
    bare = adamw(others := make_params(*(param.shape for param in params)))
    for other in others:
        other.grad = torch.ones_like(other)
    bare.step()
    optimizer.load_state_dict(bare.state_dict())
    train(params, optimizer, 0, 2)
    assert optimizer.state[params[0]]["step"] == 3


@pytest.mark.filterwarnings("ignore:weights are cast as they load")
@pytest.mark.parametrize(
    ("before", "after"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)]
)
def test_a_run_resumes_in_another_dtype_with_its_fp32_state_and_still_syncs(before, after, tmp_path):
    def worker(rank, group):
        params, optimizer = build(group, dtype=before, **STREAMING)
        train(params, optimizer, rank, 10)
        thinwire.save(tmp_path, model_of(params), optimizer)
        moments = clones(optimizer.state[param]["exp_avg_sq"] for param in params)
        params, optimizer = build(group, seed=9, dtype=after, **STREAMING)
        thinwire.load(tmp_path, model_of(params), optimizer)
        assert same_bits(moments, [optimizer.state[param]["exp_avg_sq"] for param in params])
        return finish(params, optimizer, rank)

    weights = run_ranks(2, worker)
    assert same_bits(*weights)
    for ours, unbroken in zip(weights[0], final_weights(2, 21, **STREAMING)[0], strict=True):
        torch.testing.assert_close(ours.float(), unbroken, atol=0.05, rtol=0)


def test_a_model_that_is_cast_to_fp32_in_mid_run_still_syncs():
    def worker(rank, group):
        params, optimizer = build(group, dtype=torch.bfloat16, sync_interval=4)
        train(params, optimizer, rank, 5)
        model_of(params).float()
        return finish(params, optimizer, rank)

    assert same_bits(*run_ranks(2, worker))
