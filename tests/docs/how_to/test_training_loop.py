"""Each loop of the guide, on two workers."""

import itertools

import pytest
import torch
from torch import nn

import thinwire
from tests.docs.blocks import example
from tests.docs.loss_model import Model
from tests.support.fleet import Bare
from tests.support.machines import on_all
from tests.support.ranks import clones, noise, run_ranks, same_bits

PAGE, BATCH = "how-to/training-loop.md", noise(8, 4, seed=0)


@example(PAGE, "Write a training loop")
@pytest.mark.parametrize("kind", ["StreamingMuon", "Muon"])
def test_all_workers_save_and_end_at_the_same_steps(block, kind, fleet, folder):
    def work(worker):
        names = {"model": Model(), "group": worker.group, "batches": itertools.repeat(BATCH + worker.seed)}
        found = block.run({"10_000": "30", "every(500)": "every(10)", "StreamingMuon": kind}, **names)
        return found["optimizer"].steps, found["scheduler"].last_epoch, clones(names["model"].parameters())

    first, second = on_all(fleet.found(2, worker=Bare), work)
    assert first[:2] == second[:2] == (30, 30) and same_bits(first[2], second[2])
    assert any(folder.glob("checkpoint/*/manifest.json"))


@example(PAGE, "Share out the data")
def test_the_sampler_ends_the_loop_after_its_passes(block, fleet):
    def work(worker):
        optimizer = thinwire.StreamingMuon(model := Model(), group=worker.group)
        block.run(data=noise(64, 4, seed=0), group=worker.group, model=model, optimizer=optimizer)
        assert optimizer.steps == 2 * 64 / 16 and model(BATCH) < Model()(BATCH)
        return clones(model.parameters())

    assert same_bits(*on_all(fleet.found(2, worker=Bare), work))


@example(PAGE, "Log without waiting")
def test_notes_bring_each_workers_loss(block):
    def train(rank, group):
        model, printed = Model(), []
        model.spare = nn.Parameter(torch.zeros(50_000))  # or headers would use up the budget
        optimizer = thinwire.StreamingMuon(model, bits=2.0, group=group)
        block.run(model=model, optimizer=optimizer, batches=noise(5, 8, 4, seed=rank), print=printed.append)
        return printed

    first, second = run_ranks(2, train)
    assert first == second and first[0] == [Model()(noise(5, 8, 4, seed=rank)[0]).item() for rank in range(2)]


@example(PAGE, "Hide a vote behind the backward pass")
def test_overlap_gives_the_bits_of_the_plain_step(block):
    def train(rank, group, overlaps):
        model = Model()
        optimizer = thinwire.Lion(model.parameters(), lr=0.01, group=group)
        for step in range(3):
            optimizer.zero_grad()
            loss = model(noise(8, 4, seed=(rank, step)))
            if overlaps:
                block.run(optimizer=optimizer, loss=loss)
            else:
                loss.backward()
                optimizer.step()
        assert optimizer.steps == 3
        return clones(model.parameters())

    overlapped = run_ranks(2, lambda rank, group: train(rank, group, overlaps=True))
    assert same_bits(*overlapped, *run_ranks(2, lambda rank, group: train(rank, group, overlaps=False)))
