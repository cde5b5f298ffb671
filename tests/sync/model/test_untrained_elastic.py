"""In an elastic group too, the tensors that the optimizer does not train are equal, or all are told."""

import pytest
import torch
from torch import nn

from tests.support.fleet import Worker, run_all, train_until
from tests.support.joining import has_members
from tests.support.ranks import same_bits
from tests.sync.model.nets import Net, backward, muon_and_adamw, with_frozen_base
from thinwire import Lion, keep_local
from thinwire.errors import MismatchError


@pytest.mark.parametrize("given", [True, False])
def test_founders_and_a_joiner_come_to_one_frozen_base_and_mend_it(fleet, given):
    class Learner(Worker):
        def __init__(self, group, seed):
            super().__init__(group, seed)
            self.model, self.optimizer = with_frozen_base(seed, group, given, check_every=2)

        def step(self):
            backward(self.model, self.seed, self.steps)
            self.optimizer.step()
            self.voters[self.steps - 1] = None

    def are_equal():
        return same_bits(*(worker.model.state_dict().values() for worker in fleet.workers))

    founders = fleet.found(2, worker=Learner)
    assert run_all(founders, lambda worker: worker.train(1)) == [None, None] and are_equal()
    joiner = fleet.add(founders[0], worker=Learner)
    train_until(fleet.workers, lambda worker: worker.group.is_member and worker.group.size == 3)
    assert are_equal()
    joiner.model.base.weight.data += 1
    later = joiner.steps + 3
    train_until(fleet.workers, lambda w: w.steps > later and w.group.is_member and w.group.size == 3)
    assert are_equal() and torch.equal(joiner.model.base.weight, Net(founders[0].seed).base.weight)


@pytest.mark.parametrize("adamw_first", [True, False])
def test_adamw_beside_the_vote_is_refused(fleet, adamw_first):
    def step(worker):
        optimizers = muon_and_adamw(model := Net(0), worker.group, adamw_first)
        backward(model, worker.seed)
        with pytest.raises(MismatchError, match="AdamW steps"):
            for optimizer in optimizers:
                optimizer.step()

    assert run_all(fleet.found(2), step) == [None, None]


def test_a_joiner_keeps_its_own_part_of_a_tracked_model(fleet):
    def make(group, seed):
        worker = Worker(group, seed)
        worker.model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(3 + seed))
        for tensor in worker.model.state_dict().values():
            tensor.fill_(seed)
        keep_local(worker.model[1])
        group.track(model=worker.model)
        return worker

    [first] = fleet.found(1, worker=make)
    shared, own = fleet.add(first, worker=make).model
    train_until(fleet.workers, has_members(2))
    assert all((tensor == 0).all() for tensor in shared.state_dict().values())
    assert all((tensor == 1).all() for tensor in own.state_dict().values())


def test_a_joiner_gets_a_teacher_that_was_added_after_the_optimizer_whatever_else_differs(fleet):
    class Learner(Worker):
        def __init__(self, group, seed):
            super().__init__(group, seed)
            self.model = Net(seed)
            self.model.register_buffer("history", torch.zeros(0))
            garbage = nn.Sequential(self.model, nn.Linear(1, 1 + seed))
            garbage.cycle = [garbage]
            self.optimizer = Lion(self.model.parameters(), group=group, check_every=1)
            self.task = nn.ModuleDict({"net": self.model, "teacher": Net(seed).head})

        def step(self):
            self.model.history = torch.zeros(1 + self.seed + self.steps)
            backward(self.model, self.seed, self.steps)
            self.optimizer.step()
            self.voters[self.steps - 1] = None

    founders = fleet.found(2, worker=Learner)
    assert run_all(founders, lambda worker: worker.train(1)) == [None, None]
    fleet.add(founders[0], worker=Learner)
    train_until(fleet.workers, lambda worker: worker.group.is_member and worker.group.size == 3)
    assert same_bits(*(worker.task.parameters() for worker in fleet.workers))
