"""The plain steps that the search measures first."""

import time

import torch

from tests.auto.runs import Net, dataset, loss_func
from tests.support.pool import on_ranks
from thinwire.auto.batches import Batches
from thinwire.auto.search.candidates import SearchSpace
from thinwire.auto.search.profile import profile
from thinwire.auto.task import Task
from thinwire.comm import resolve_group

CPU = torch.device("cpu")


def profiled_steps(rank):
    steps = []

    def loss(batch, output):
        steps.append(time.sleep(0.02 * rank))
        return loss_func(batch, output)

    task = Task(CPU, Batches(dataset(), batch_size=2), loss_func=loss)
    profile(Net(), task, resolve_group(None), SearchSpace({}, {}, ["module_replace", "amp_native"]), 0.1)
    return len(steps)


def test_ranks_profile_as_many_steps_so_that_a_loss_may_hold_a_collective():
    first, second = on_ranks(2, profiled_steps)
    assert first == second
