"""Overlapped backward passes that are not one plain sweep: repeated, broken off, or sharing buffers."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.optim.voting.overlapped import Net, always, never, run, step
from tests.support.ranks import clones, make_params, noise, run_ranks, same_bits, set_gradients
from thinwire import Lion, Muon, ThinwireError
from thinwire.comm import FixedGroup
from thinwire.exchange import layout
from thinwire.optim import muon_batches
from thinwire.optim.voting.overlap import Backward


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(layout, "STREAMED_BUCKET_WORDS", 1)


def block(optimizer, overlaps):
    return optimizer.overlap() if overlaps else contextlib.nullcontext()


def looping(is_reentrant, rounds):
    """Under reentrant checkpointing, each use of a layer adds to its gradient by itself."""

    def one_step(model, optimizer, rank, *, overlaps):
        optimizer.zero_grad()
        x = model.embed.weight + noise(13, 12, seed=(rank, optimizer.steps))
        for layer in [*model.layers] * rounds(rank, optimizer.steps):
            x = checkpoint(layer, x, use_reentrant=is_reentrant).tanh()
        with block(optimizer, overlaps):
            x.square().mean().backward()
        optimizer.step()

    return one_step


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("rounds", [lambda *_: 2, lambda rank, step: 1 + (rank + step) % 4])
def test_checkpointed_layers_may_be_shared(is_reentrant, rounds):
    one_step = looping(is_reentrant, rounds)
    assert same_bits(run(3, always, one_step=one_step), run(3, never, one_step=one_step))


def test_passes_that_repeat_in_every_step_cost_no_second_vote():
    def worker(rank, group):
        model, sent = Net(), []
        optimizer = Lion(model.parameters(), group=group)
        for overlaps in (True, True, False):
            optimizer.zero_grad()
            with block(optimizer, overlaps):
                for part in range(2):
                    model((rank, part), uses_spare=True).backward()
                early = optimizer.stats.bytes_sent
            optimizer.step()
            sent.append((early, optimizer.stats.bytes_sent))
        (_, first), (early, second), (_, third) = sent
        return first < early and second - first == third - second

    assert all(run_ranks(3, worker))


def test_gradients_may_be_parts_of_one_buffer():
    """They share a version counter, which the arrival of each moves."""

    def one_step(model, optimizer, rank, *, overlaps):
        params = list(model.parameters())
        sizes = [param.numel() for param in params]
        for param, part in zip(params, torch.zeros(sum(sizes)).split(sizes), strict=True):
            param.grad = part.view_as(param)
        with block(optimizer, overlaps):
            model((rank, optimizer.steps)).backward()
        optimizer.step()

    assert same_bits(run(3, always, one_step=one_step), run(3, never, one_step=one_step))


@pytest.mark.parametrize("change", [torch.Tensor.neg_, None], ids=["negated", "dropped"])
def test_a_change_inside_the_block_is_refused_once_the_ballot_has_left(change):
    def worker(rank, group):
        model = Net()
        optimizer = Lion(model.parameters(), group=group)
        step(model, optimizer, rank)
        with optimizer.overlap():
            model(rank, uses_spare=True).backward()
            weight = model.layers[4].weight
            weight.grad = change and change(weight.grad)
        with pytest.raises(ThinwireError, match="a gradient changed"):
            optimizer.step()

    run_ranks(2, worker)


def test_a_gradient_in_fp64_does_not_make_the_others_look_changed():
    large, wide = torch.zeros(2**22), torch.zeros(1, dtype=torch.float64)
    large.grad, wide.grad = torch.full_like(large, 0.1), torch.ones_like(wide)
    backward = Backward(None, {})
    backward.seal([large])
    backward.seal([wide])
    assert backward.is_current(None)


def test_gradients_from_two_threads_are_taken_in_turn():
    """Autograd has a thread for each device."""
    params, meeting = make_params((1,), (1,)), threading.Barrier(2)

    def on_arrival():
        with pytest.raises(threading.BrokenBarrierError):
            meeting.wait(0.2)

    with Backward(None, {}).watching(params, on_arrival), ThreadPoolExecutor(2) as pool:
        list(pool.map(torch.Tensor.backward, params))


@pytest.mark.parametrize("mishap", ["forward", "backward", "new state"])
def test_the_callers_collectives_may_follow_a_mishap_on_one_worker(mishap):
    def out_of_memory(*_):
        raise MemoryError

    def train(overlaps):
        def worker(rank, gloo):
            model = Net()
            optimizer = Lion(model.parameters(), 0.01, group=FixedGroup(gloo))
            for number in range(4):
                optimizer.zero_grad()
                with contextlib.ExitStack() as stack:
                    if (rank, number) == (1, 2) and mishap == "new state":
                        optimizer.load_state_dict(optimizer.state_dict())
                    elif (rank, number) == (1, 2):
                        layer = model.layers[2]
                        hook = (
                            layer.register_forward_hook if mishap == "forward" else layer.bias.register_hook
                        )
                        stack.enter_context(hook(out_of_memory))
                    with contextlib.suppress(MemoryError), block(optimizer, overlaps):
                        model((rank, number)).backward()
                gloo.allreduce([total := torch.ones(1)]).wait()
                optimizer.step()
                assert total == 3
            return clones(model.parameters())

        return run_ranks(3, worker, timeout=10)

    assert same_bits(*train(True), *train(False))


def test_a_step_that_ran_out_of_memory_on_one_worker_can_be_repeated(monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_WORDS", 1)
    shapes, orthogonalize, failures = (
        [(30, 40), (20, 20), (9, 9)],
        muon_batches.orthogonalize_,
        [MemoryError()],
    )
    unlucky = threading.local()

    def failing(matrices):
        if matrices.shape[1] == 9 and unlucky.is_set and failures:
            raise failures.pop()
        return orthogonalize(matrices)

    def worker(rank, group):
        params = make_params(*shapes)
        optimizer = Muon([{"params": params, "orthogonalize": True}], 0.01, group=group)
        while optimizer.steps < 3:
            unlucky.is_set = (rank, optimizer.steps) == (1, 1)
            set_gradients(params, rank, optimizer.steps)
            with contextlib.suppress(MemoryError):
                optimizer.step()
        return params

    undisturbed = run_ranks(3, worker)
    monkeypatch.setattr(muon_batches, "orthogonalize_", failing)
    assert same_bits(*undisturbed, *run_ranks(3, worker)) and not failures
