"""Ballots that leave during the backward pass, against the plain step."""

import contextlib

import pytest
import torch
from torch import nn

import thinwire
from tests.optim.voting.overlapped import Net, always, never, run, state_of, step
from tests.support.ranks import clones, run_ranks, same_bits
from thinwire import Lion, Muon, ThinwireError
from thinwire.comm import FixedGroup
from thinwire.errors import ExchangeError, MismatchError, ThinwireWarning
from thinwire.exchange import Layout, layout


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(layout, "STREAMED_BUCKET_WORDS", 1)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        *((size, {}) for size in (1, 2, 3, 4)),
        (4, {"ties": "zero"}),
        (5, {"aggregate": "average"}),
        (4, {"max_grad_norm": 0.01}),
        (4, {"dtype": torch.bfloat16}),
        (4, {"kind": Muon}),
    ],
)
def test_the_result_is_that_of_the_plain_step(size, options):
    assert same_bits(run(size, always, **options), run(size, never, **options))


def test_workers_may_use_it_in_different_steps():
    assert same_bits(run(4, lambda rank, step: step > 1 and (rank + step) % 3 == 0), run(4, never))


@pytest.mark.parametrize("by_dimension", [False, True])
def test_most_ballots_leave_before_the_first_layer_has_its_gradient(by_dimension):
    def worker(rank, gloo):
        model, group, sent = Net(), FixedGroup(gloo), []
        params = sorted(model.parameters(), key=lambda param: -param.dim() * by_dimension)
        optimizer = Lion(params, group=group)
        model.embed.weight.register_hook(lambda _: sent.append(group.bytes_sent))
        for number in range(3):
            before = group.bytes_sent
            with optimizer.overlap():
                model((rank, number), uses_spare=True).backward()
            optimizer.step()
        ballots = 8 * sum(-(-param.numel() // 64) for param in params)
        return (sent[-1] - before) / ballots

    assert min(run_ranks(2, worker)) > 0.5


def test_buckets_follow_the_order_of_gradients_and_keep_their_positions():
    sizes = [6400] * 16 + [64] * 16  # matrices, and then their biases
    arrivals = [index for layer in reversed(range(16)) for index in (layer, layer + 16)]
    buckets = Layout(sizes, arrivals).buckets
    assert 15 in buckets[0].starts and 16 not in buckets[0].starts
    positions = {i: bucket.position + word for bucket in buckets for i, word in bucket.starts.items()}
    assert positions == {i: sum(sizes[:i]) // 64 for i in range(32)}


CHANGES = {
    "clipping": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
    "through .data": lambda model, _: model.layers[4].weight.grad.data.mul_(0.5),
    "in the last bucket": lambda model, _: model.embed.weight.grad.neg_(),
    "a new tensor": lambda model, _: setattr(model.layers[3].bias, "grad", -model.layers[3].bias.grad),
    "dropped": lambda model, _: model.layers[2].zero_grad(),
    "a second backward": lambda model, _: model(0).backward(),
    "betas": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.99)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_later_change_is_refused_on_all_workers(change, steps_before):
    def worker(rank, group):
        model = Net()
        optimizer = Lion(model.parameters(), group=group)
        for _ in range(steps_before):
            step(model, optimizer, rank)
        before = clones(model.parameters())
        changes = rank == 1 or change == "betas"
        with pytest.raises(ThinwireError, match=r"gradient changed .* on workers? (0, )?1.*Clipping"):
            step(model, optimizer, rank, between=lambda: changes and CHANGES[change](model, optimizer))
        assert same_bits(before, model.parameters()) and optimizer.steps == steps_before
        optimizer.step()  # plain, on the gradients as they are
        return clones(model.parameters())

    assert same_bits(*run_ranks(3, worker))


def test_a_grad_scaler_is_refused():
    def worker(rank, group):
        model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer = Lion(model.parameters(), group=group)
        with optimizer.overlap():
            scaler.scale(model(rank)).backward()
        with pytest.raises(ThinwireError, match="GradScaler"):
            scaler.step(optimizer)

    run_ranks(2, worker)


def test_a_nan_in_the_first_bucket_skips_the_step():
    def worker(rank, group):
        model = Net()
        optimizer = Lion(model.parameters(), group=group)
        step(model, optimizer, rank)
        before = state_of(model, optimizer)
        with model.layers[4].weight.register_hook(lambda grad: grad * (torch.nan if rank == 2 else 1)):
            step(model, optimizer, rank)
        assert same_bits(before, state_of(model, optimizer))
        step(model, optimizer, rank)
        return optimizer.steps, optimizer.stats.skipped_steps

    assert run_ranks(3, worker) == [(2, 1)] * 3


@pytest.mark.parametrize("fails", [False, True])
def test_a_pass_that_is_given_up_does_not_count(fails):
    def out_of_memory(_):
        raise MemoryError

    def with_a_false_start(model, optimizer, rank, *, overlaps):
        if rank == 1 and optimizer.steps == 2:
            hook = model.layers[1].weight.register_hook(out_of_memory if fails else lambda _: None)
            with contextlib.suppress(MemoryError), hook, optimizer.overlap():
                model(99, uses_spare=True).backward()
        step(model, optimizer, rank, overlaps=overlaps)

    assert same_bits(run(3, always, one_step=with_a_false_start), run(3, never))


def test_the_callers_collectives_may_come_before_the_step():
    def worker(rank, group):
        model, total = Net(), torch.ones(1)
        optimizer = Lion(model.parameters(), group=group)
        for _ in range(5):
            step(model, optimizer, rank, between=lambda: group.allreduce([total]).wait())
        return total.item()

    assert run_ranks(4, worker) == [4.0**5] * 4


def test_a_lone_save_is_named(tmp_path):
    def worker(rank, group):
        model = Net()
        optimizer = Lion(model.parameters(), group=group)
        step(model, optimizer, rank)
        with pytest.raises(MismatchError, match=r"worker 0 is in thinwire\.save"):
            step(model, optimizer, rank) if rank else thinwire.save(tmp_path, model, optimizer)

    run_ranks(3, worker)


def test_a_lost_worker_is_reported_by_the_step():
    def worker(rank, group):
        model = Net()
        optimizer = Lion(model.parameters(), group=group)
        step(model, optimizer, rank)
        if rank:
            before = state_of(model, optimizer)
            with pytest.raises(ExchangeError, match="step 2 was not applied"):
                step(model, optimizer, rank)
            assert same_bits(before, state_of(model, optimizer))

    run_ranks(3, worker, timeout=3)


def test_two_optimizers_in_one_group_are_warned_and_stay_right():
    def pair(overlaps):
        def worker(rank, group):
            models = [Net(), Net()]
            optimizers = [Lion(model.parameters(), group=group) for model in models]
            for model, optimizer in [*zip(models, optimizers, strict=True)] * 3:
                step(model, optimizer, rank, overlaps=overlaps)
            return clones(models[1].parameters())

        return run_ranks(3, worker)[0]

    with pytest.warns(ThinwireWarning, match="two optimizers"):
        assert same_bits(pair(True), pair(False))
