"""Under "auto", what members must do together happens long before the bound."""

import random
import time

import pytest
import torch

import thinwire
from tests.optim.local_sgd.elastic_worker import Streamer, assert_in_step
from tests.optim.local_sgd.runs import train
from tests.support.fleet import PATIENCE
from tests.support.machines import Net, on_all
from tests.support.ranks import run_ranks
from thinwire.optim.local_sgd.streaming import pace


@pytest.fixture(autouse=True)
def far_bound(monkeypatch):
    monkeypatch.setattr(pace, "_FIRST_LEAD", 10**9)


@pytest.mark.parametrize("between_collectives", [1, 8])
def test_urgent_notes_come_after_the_same_step_on_all(between_collectives):
    """A worker that waited for another's loop would never come to the loop's collective."""

    def work(rank, group):
        model, pauses, heard = Net(), random.Random(rank), []
        optimizer = thinwire.StreamingMuon(model, 0.01, group=group)
        optimizer.note, optimizer.note_is_urgent = [rank], rank == 1
        while len(heard) < 12 and optimizer.steps < 2000:
            time.sleep(pauses.choice([0, 0.001, 0.004 * rank]))
            train(list(model.parameters())[:3], optimizer, rank, optimizer.steps + 1)
            if optimizer.steps % between_collectives == 0:  # with no bound, only this keeps them near
                group.allreduce([torch.zeros(1)]).wait()
            if optimizer.notes:
                heard.append((optimizer.steps, [row[0] for row in optimizer.notes.rows]))
        optimizer.sync()
        return heard

    first, *others = run_ranks(3, work)
    assert others == [first, first] and [notes for _, notes in first] == [[0, 1, 2]] * 12


def test_a_slower_worker_does_not_wait_for_min_workers_when_the_other_has_finished(fleet):
    fast, slow = workers = fleet.found(2, worker=Streamer, min_workers=2, timeout=1.0)
    on_all(workers, lambda worker: (worker.train(3), worker.optimizer.sync()))
    fast.train(9)
    fast.group.close()
    slow.train(9)
    assert slow.group.is_member


@pytest.mark.parametrize("saves", [False, True])
def test_a_joiner_gets_in_even_if_the_members_save_after_every_step(fleet, tmp_path, saves):
    def work(worker):
        while not (worker.group.is_member and worker.group.size == 3):
            assert time.monotonic() < deadline
            worker.step()
            if saves and worker.optimizer.every(1):
                thinwire.save(tmp_path, worker.model, worker.optimizer)

    members, deadline = fleet.found(2, worker=Streamer), time.monotonic() + PATIENCE
    on_all(members, Streamer.step)
    workers = [*members, fleet.add(members[0], worker=Streamer)]
    on_all(workers, work)
    assert len({worker.steps for worker in workers}) == 1
    assert_in_step(workers)
