"""When the workers wait for each other's losses and requests."""

import time
from types import SimpleNamespace

import pytest
import torch

from tests.support.fleet import PATIENCE, Worker, in_thread, wait_until
from tests.support.ranks import run_ranks, same_bits, set_gradients
from thinwire import LocalSGD
from thinwire.comm import FixedGroup
from thinwire.train.coordinator import Coordinator
from thinwire.train.job import Totals
from thinwire.train.stopping import Request, StopSignal


def coordinator_in(group, stop, launcher_id=0):
    return Coordinator(SimpleNamespace(group=group, stop=stop, launcher_id=launcher_id))


@pytest.mark.parametrize(
    ("step_seconds", "local_steps", "polls"),
    [(0.001, 0, range(12)), (0.001, 5, [0, 5, 10]), (0.25, 50, [0, 4, 8]), (9.0, 50, range(12))],
)
def test_local_steps_meet_every_two_seconds_of_the_slowest(step_seconds, local_steps, polls):
    def worker(rank, group):
        stop, met, stops, losses = StopSignal(), [], [], set()
        coordinator = coordinator_in(FixedGroup(group), stop)
        for step in range(12):
            if (rank, step) == (1, 6):
                stop.ask(Request.SIGNAL)
            before = group._get_sequence_number_for_group()
            report = coordinator.start_report(float(rank), Totals(), step_seconds * (1 + rank), local_steps)()
            met += [step] * (group._get_sequence_number_for_group() - before)
            stops += [step] * report.run_stops
            losses.add((report.loss, report.batches))
        return met, stops, losses

    for rank, (met, stops, losses) in enumerate(run_ranks(2, worker)):
        assert met == list(polls) and stops == [step for step in polls if step >= 6]
        assert losses == {(rank if local_steps else 0.5, 2)}


def test_the_others_follow_the_leaders_totals():
    def worker(rank, group):
        own = Totals(seconds=600.5 - 300 * rank, bytes_sent=10**12 + 1 + rank, seconds_waited=0.1 + rank)
        report = coordinator_in(FixedGroup(group), StopSignal()).start_report(1.0, own, 0.1, 0)()
        totals = Totals(seconds=1.0, bytes_sent=10**13, seconds_waited=99.0)
        report.follow_leader(totals)
        return totals

    assert run_ranks(3, worker) == [Totals(seconds=600.5, bytes_sent=10**12 + 1, seconds_waited=0.1)] * 3


@pytest.mark.parametrize("options", [{}, {"fragments": 2, "delay": 2}])
def test_elastic_workers_of_unequal_speed_stop_together_after_a_loss_and_a_join(fleet, options):
    class Local(Worker):
        def __init__(self, group, seed):
            super().__init__(group, seed)
            inner = torch.optim.SGD(self.params, 0.1)
            self.optimizer = LocalSGD(inner, sync_interval=10, group=group, **options)
            self.stop = StopSignal()
            self.coordinator = coordinator_in(group, self.stop, launcher_id=seed)

        def run(self):
            while (self.seed, self.steps) != (0, 7):
                set_gradients(self.params, self.seed, self.steps)
                read_report = self.coordinator.start_report(
                    1.0, Totals(), 0.1 * (1 + (self.seed + self.steps) % 7), 10
                )
                self.optimizer.step()
                if (report := read_report()).run_stops:
                    self.optimizer.sync()
                    return self.steps, report.batches
                if self.group.members[-1].number == 4 and self.steps % 10 == 3:
                    self.stop.ask(Request.SIGNAL)
                time.sleep(0.002)
            self.kill()

    founders = fleet.found(4, worker=Local)
    running = [in_thread(founder.run) for founder in founders]
    wait_until(lambda: founders[1].steps > 12)
    running.append(in_thread(fleet.add(founders[1], worker=Local).run))
    _, (steps, batches), *others = (future.result(PATIENCE) for future in running)
    assert others == [(steps, batches)] * 3 and batches == 4
    assert same_bits(*(worker.params for worker in fleet.workers[1:]))
