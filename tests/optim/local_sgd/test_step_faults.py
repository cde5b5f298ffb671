"""Workers that blow up, disagree or leave the others waiting."""

import math
import threading

import pytest
import torch

import thinwire
from tests.optim.local_sgd.runs import DILOCO, NESTEROV, assert_close, backward, build, expected, sgd, train
from tests.support.ranks import clones, run_ranks, same_bits
from thinwire.comm.groups import FixedGroup
from thinwire.errors import MismatchError, NonFiniteError, ThinwireWarning


def spoil(params, optimizer, rank, step, factor):
    train(params, optimizer, rank, step)
    backward(params, rank, step)
    for param in params:
        param.grad *= factor
    optimizer.step()


def test_a_worker_with_nan_weights_is_left_out_and_healed(caplog):
    def worker(rank, group):
        params, optimizer = build(group, inner=sgd, sync_interval=3, **DILOCO)
        spoil(params, optimizer, rank, 4, math.nan if rank == 1 else 1)
        train(params, optimizer, rank, 9)
        return clones(params)

    weights = run_ranks(3, worker)
    assert same_bits(*weights)
    assert_close(weights, expected(3, 9, interval=3, inner=sgd, outer=NESTEROV, present={6: [0, 2]}.get))
    assert caplog.messages == ["the round of step 6 left out an inf or NaN on worker 1"]


@pytest.mark.parametrize("inner", [torch.optim.AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize(
    "options", [{}, {"compress": "sparse", "fragments": 2, "delay": 2}, {"dtype": torch.bfloat16}]
)
def test_its_inner_state_does_not_poison_it_again(inner, options, caplog):
    def worker(rank, group):
        params, optimizer = build(group, inner=inner, sync_interval=4, **options)
        spoil(params, optimizer, rank, 4, math.inf if rank == 0 else 1)
        train(params, optimizer, rank, 15)
        assert all(param.isfinite().all() for param in params)
        optimizer.sync()
        return clones(params)

    assert same_bits(*run_ranks(2, worker)) and len(caplog.messages) == 1


def test_rounds_that_nobody_can_take_are_undone_and_then_raise():
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=1, max_skips=3, **DILOCO)
        train(params, optimizer, rank, 2)
        before = clones(params)
        with pytest.raises(NonFiniteError, match="3 times in a row, for an inf or NaN on workers 0, 1"):
            for step in range(2, 5):
                spoil(params, optimizer, rank, step, math.nan)
        assert same_bits(before, params) and optimizer.stats.skipped_steps == 3

    run_ranks(2, worker)


@pytest.mark.parametrize("skip_anomaly", [False, True])
def test_a_spike_is_left_out(skip_anomaly):
    def worker(rank, group):
        params, optimizer = build(group, inner=sgd, sync_interval=2, skip_anomaly=skip_anomaly)
        spoil(params, optimizer, rank, 14, 30 if rank == 2 else 1)
        train(params, optimizer, rank, 20)
        return clones(params)

    weights, without = run_ranks(3, worker), expected(3, 20, interval=2, inner=sgd, present={16: [0, 1]}.get)
    assert same_bits(*weights) and torch.allclose(weights[0][0], without[0][0], atol=1e-5) == skip_anomaly


def test_a_lasting_rise_becomes_normal():
    [param], optimizer = build(None, shapes=[(4,)], inner=sgd, sync_interval=1, skip_anomaly=True)
    for step in range(40):
        param.grad = torch.full((4,), 1.0 if step < 10 else 3.0)
        optimizer.step()
    assert 1 <= optimizer.stats.skipped_steps <= 8


def test_in_the_warm_up_a_nan_skips_the_step_on_all():
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=2, warmup_steps=2)
        spoil(params, optimizer, rank, 1, math.nan if rank == 1 else 1)
        assert (optimizer.steps, optimizer.stats.skipped_steps) == (1, 1)
        train(params, optimizer, rank, 4)
        return clones(params)

    assert_close(run_ranks(3, worker), expected(3, 4, interval=2, warmup=2))


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"sync_interval": 3}, "sync_interval, but it is 2 on worker 0 and 3 on worker 1"),
        ({"compress": "int8"}, "compress"),
        ({"shapes": [(33, 7), (6,), (130,), ()]}, "parameter 1"),
        (
            {"inner": lambda params: torch.optim.AdamW(params, lr=0.3)},
            "lr of parameter group 0, but it is 0.05",
        ),
        (DILOCO, "lr of the outer optimizer"),
    ],
)
def test_other_settings_raise_on_all_before_anything_moves(difference, message):
    def worker(rank, group):
        params, optimizer = build(group, **{"sync_interval": 2, **(difference if rank else {})})
        before = clones(params)
        with pytest.raises(MismatchError, match=message):
            train(params, optimizer, rank, 1)
        assert same_bits(before, params)

    run_ranks(2, worker)


def test_an_outer_lr_that_changes_on_one_worker_raises_and_the_step_can_be_finished():
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=2, **DILOCO)
        train(params, optimizer, rank, 3)
        optimizer.outer.param_groups[0]["lr"] = 0.5 if rank == 2 else 0.7
        with pytest.raises(
            MismatchError, match="lr of the outer optimizer, but it is 0.7 on worker 0 and 0.5"
        ):
            train(params, optimizer, rank, 4)
        optimizer.outer.param_groups[0]["lr"] = 0.7
        train(params, optimizer, rank, 6)
        return clones(params)

    assert_close(run_ranks(3, worker), expected(3, 6, interval=2, outer=NESTEROV))


@pytest.mark.parametrize("delay", [0, 2])
def test_drift_of_the_outer_state_is_caught(delay):
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=4, delay=delay, **DILOCO)
        train(params, optimizer, rank, 7)
        next(iter(optimizer.outer.state.values()))["momentum_buffer"][0] += rank == 1
        with pytest.raises(MismatchError, match="anchors of worker 1 have drifted"):
            train(params, optimizer, rank, 12)
        train(params, optimizer, rank, 14)
        return clones(params)

    assert_close(run_ranks(3, worker), expected(3, 14, interval=4, outer=NESTEROV, delay=delay))


@pytest.mark.parametrize("call", ["thinwire.save()", "optimizer.sync()"])
@pytest.mark.parametrize(("step", "delay"), [(1, 0), (3, 0), (3, 2), (6, 2)])
def test_a_call_on_one_worker_raises_on_all(call, step, delay, tmp_path):
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=4, warmup_steps=2, delay=delay)
        train(params, optimizer, rank, step)
        if (call, step) == ("optimizer.sync()", 1):
            message = "worker 0 is in a step after changing its state"
        else:
            message = f"worker 0 is in {call[:-2]}"
        with pytest.raises(MismatchError, match=message):
            if rank:
                train(params, optimizer, rank, 20)
            elif call == "optimizer.sync()":
                optimizer.sync()
            else:
                thinwire.save(tmp_path, torch.nn.ParameterList(params), optimizer)

    run_ranks(3, worker)


def test_gradients_that_are_already_averaged_get_a_warning():
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=2)
        with pytest.raises(ThinwireWarning, match="DistributedDataParallel"):  # the suite makes it an error
            train(params, optimizer, 0, 1)

    run_ranks(2, worker)


def test_a_run_of_nans_raises_also_if_each_flight_begins_as_the_last_one_lands():
    params, optimizer = build(None, sync_interval=2, delay=2, max_skips=3)
    with pytest.raises(NonFiniteError, match="3 times in a row, for an inf or NaN on worker 0"):
        for step in range(20):
            spoil(params, optimizer, 0, step, math.nan)


@pytest.mark.parametrize("norm_temperature", [None, 0.1])
def test_a_worker_that_has_just_started_anew_has_no_part_in_the_mean(norm_temperature):
    """Its pseudo-gradient of 0 would halve the mean, or with a temperature outweigh the other's."""

    def worker(rank, group):
        options = {"sync_interval": 8, "fragments": 2, "norm_temperature": norm_temperature}
        params, optimizer = build(group, inner=sgd, **options)
        spoil(params, optimizer, rank, 1, math.nan if rank else 1)
        own = clones(params)
        optimizer.sync()
        return own, clones(params)

    (own, first), (_, second) = run_ranks(2, worker)
    assert_close([first, second], [own, own])


def test_a_last_sync_compares_the_outer_settings_also_with_a_delay():
    def worker(rank, group):
        params, optimizer = build(group, sync_interval=4, delay=2, **DILOCO)
        train(params, optimizer, rank, 3)
        optimizer.outer.param_groups[0]["lr"] = 0.5 if rank else 0.7
        with pytest.raises(MismatchError, match="lr of the outer optimizer"):
            optimizer.sync()

    run_ranks(2, worker)


@pytest.mark.parametrize(("saves", "warmup"), [(False, 0), (True, 0), (False, 4), (True, 4)])
def test_after_ctrl_c_in_different_parts_of_a_round_the_run_is_intact(saves, warmup, tmp_path):
    options = {"sync_interval": 2, "warmup_steps": warmup, **DILOCO}

    class Interrupted(FixedGroup):
        waits_left = math.inf

        def _wait(self, work):
            self.waits_left -= 1
            if self.waits_left == 0:
                raise KeyboardInterrupt
            super()._wait(work)

    def worker(rank, group):
        params, optimizer = build(members := Interrupted(group), **options)
        train(params, optimizer, rank, 3)
        members.waits_left = rank + 1  # for the reports, the first hop, and the second
        with pytest.raises(KeyboardInterrupt):
            train(params, optimizer, rank, 4)
        if saves:
            thinwire.save(tmp_path, torch.nn.ParameterList(params), optimizer)
            params, optimizer = build(group, seed=9, **options)
            thinwire.load(tmp_path, torch.nn.ParameterList(params), optimizer)
        train(params, optimizer, rank, 6)
        return clones(params)

    assert_close(run_ranks(3, worker), expected(3, 6, interval=2, warmup=warmup, outer=NESTEROV))


@pytest.mark.parametrize(("size", "compress"), [(2, None), (3, thinwire.TopK(relay=False))])
def test_a_transfer_of_one_hop_has_the_whole_delay(size, compress):
    is_ahead = threading.Event()

    def worker(rank, group):
        params, optimizer = build(group, sync_interval=4, delay=4, compress=compress)
        train(params, optimizer, rank, 3)
        assert rank == 0 or is_ahead.wait(20)
        train(params, optimizer, rank, 7)
        is_ahead.set()
        optimizer.sync()
        return clones(params)

    assert same_bits(*run_ranks(size, worker))


def test_an_outer_sgd_without_a_rate_gets_a_warning():
    with pytest.warns(ThinwireWarning, match="default lr"):
        build(None, sync_interval=2, outer_optim_class=torch.optim.SGD)
