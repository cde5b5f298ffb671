"""The loop around an optimizer that exchanges in the background."""

import time
from types import SimpleNamespace

import pytest
import torch

from tests.support.fleet import PATIENCE, in_thread, wait_until
from tests.support.machines import Net, machines
from tests.support.ranks import run_ranks, same_bits, set_gradients
from thinwire import LocalSGD
from thinwire.comm import FixedGroup, SoloGroup
from thinwire.optim.local_sgd.streaming import pace
from thinwire.train.job import Job
from thinwire.train.launcher import Ending, LaunchOptions, Worker
from thinwire.train.loop import TrainingLoop
from thinwire.train.run_record import RunRecord
from thinwire.train.stopping import Request, StopSignal

MODES = [{"bits": "auto"}, {"bits": 30}]


class ThreadWorker(SimpleNamespace):
    number = Worker.number


class StreamingJob(Job):
    folder, scaler, steps_flag = None, None, ""
    steps = eval_every = save_every = 10**6

    def __init__(self, group, launcher, mode, batch=1, **limits):
        place = {
            "group": group,
            "replica": SoloGroup(),
            "launcher_id": launcher,
            "device": torch.device("cpu"),
        }
        options = LaunchOptions(elastic=True, **limits)
        super().__init__(
            ThreadWorker(**place, options=options, stop=StopSignal(), local_rank=1, may_print=False)
        )
        self.tokens_a_step = self.samples_a_step = batch
        self.model, self.record = Net(), RunRecord("streaming", {}, {})
        self._trained = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer = LocalSGD(torch.optim.SGD(self._trained, 0.01), group=group, **mode)
        self.before_step, self.tokens_after = lambda step: None, {}

    def backward(self):
        self.model.train()
        self.tokens_after[self.totals.step] = self.totals.tokens
        self.before_step(self.totals.step + 1)
        set_gradients(self._trained, self.group.rank, self.totals.step)
        time.sleep(0.004)
        return 0.0

    def update(self):
        self.optimizer.step()

    def evaluate(self, *, briefly):
        self.model.eval()
        return sum(self.group.share("validation", 1.0))

    def describe_step(self, row, seconds):
        return ""

    def start_loop(self):
        self.ending = in_thread(TrainingLoop(self).run)
        return self

    def signal_in_next_step(self):
        def ask(step):
            self.steps_since_signal += 1
            self.worker.stop.ask(Request.SIGNAL)

        self.steps_since_signal, self.before_step = 0, ask

    def leave(self):
        """As its worker does when the loop has ended."""
        ending = self.ending.result(PATIENCE)
        self.group.close()
        return ending


@pytest.fixture(autouse=True)
def _short_lead(monkeypatch):
    monkeypatch.setattr(pace, "LONGEST_LEAD", 8)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_steps_make_no_collective_until_a_request_has_reached_all(mode):
    def worker(rank, group):
        job, collectives = StreamingJob(FixedGroup(group), rank, mode), []

        def before_step(step):
            collectives.append(group._get_sequence_number_for_group())
            if (rank, step) == (1, 20):
                job.worker.stop.ask(Request.SIGNAL)

        job.before_step = before_step
        assert TrainingLoop(job).run() is Ending.STOPPED
        assert len(set(collectives[1:])) == 1  # the first step compares the workers' models
        return job

    first, second = run_ranks(2, worker)
    assert first.totals.step == second.totals.step > 20
    assert first.totals.tokens == second.totals.tokens == 2 * first.totals.step
    assert same_bits(first.model.parameters(), second.model.parameters())


def test_the_others_follow_the_leaders_totals():
    def worker(rank, group):
        job = StreamingJob(FixedGroup(group), rank, {"bits": 30})
        job.steps, job.totals.bytes_sent = 30, 10**12 * (1 + rank)
        TrainingLoop(job).run()
        return job.totals.bytes_sent, job.optimizer.stats.bytes_sent

    (leaders, sent), (others, _) = run_ranks(2, worker)
    # A pair sends alike. The optimizer's count has the evaluations too.
    assert leaders == others == pytest.approx(10**12 + sent, abs=sent / 10)


def test_a_joiner_at_its_own_speed_counts_the_runs_steps_and_only_the_oldest_waits_to_leave():
    with machines() as fleet:
        [[group]] = fleet.found(1)
        oldest = StreamingJob(group, 0, MODES[0], batch=4).start_loop()
        wait_until(lambda: oldest.totals.step > 3)
        pair = [StreamingJob(each, 1, MODES[0], batch=1).start_loop() for each in fleet.add(2, group)]
        wait_until(lambda: len(pair[0].tokens_after) > 5)
        newest = StreamingJob(fleet.add(1, group)[0], 2, MODES[0], batch=9).start_loop()
        wait_until(lambda: len(newest.tokens_after) > 5)
        newest.signal_in_next_step()
        assert newest.leave() is Ending.LEFT and newest.steps_since_signal == 1
        oldest.signal_in_next_step()
        assert oldest.leave() is Ending.LEFT and oldest.steps_since_signal > 1
        wait_until(lambda: pair[0].group.size == 2)
        pair[1].signal_in_next_step()  # whose own note does not travel
        assert [job.ending.result(PATIENCE) for job in pair] == [Ending.STOPPED] * 2
    for job in (oldest, *pair, newest):
        assert all(tokens == 4 * step for step, tokens in job.tokens_after.items())


def test_joiners_count_as_the_members_do_and_only_the_oldest_waits_to_leave():
    mode = MODES[1]
    with machines() as fleet:
        [[group]] = fleet.found(1)
        oldest = StreamingJob(group, 0, mode).start_loop()
        wait_until(lambda: oldest.totals.step > 3)
        pair = [StreamingJob(each, 1, mode).start_loop() for each in fleet.add(2, group)]

        def last_step_counted(batches):
            tokens = list(pair[0].tokens_after.values())
            return len(tokens) > 3 and tokens[-1] - tokens[-2] == batches

        wait_until(lambda: last_step_counted(3))
        newest = StreamingJob(fleet.add(1, group)[0], 2, mode, batch=5).start_loop()
        wait_until(lambda: last_step_counted(8))
        newest.signal_in_next_step()
        assert newest.leave() is Ending.LEFT and newest.steps_since_signal == 1
        oldest.signal_in_next_step()
        assert oldest.leave() is Ending.LEFT and oldest.steps_since_signal > 1
        wait_until(lambda: last_step_counted(2))
        pair[1].signal_in_next_step()  # whose own note does not travel
        assert [job.ending.result(PATIENCE) for job in pair] == [Ending.STOPPED] * 2
    for job in (oldest, pair[1], newest):
        common = job.tokens_after.keys() & pair[0].tokens_after.keys()
        assert len(common) > 2 and all(
            job.tokens_after[step] == pair[0].tokens_after[step] for step in common
        )


@pytest.mark.parametrize(
    ("launchers", "min_workers", "savers"), [((0, 1, 2), 1, 1), ((0, 1, 2), 2, 2), ((0, 0, 0), 1, 3)]
)
def test_when_all_are_asked_enough_stay_to_stop_the_run(launchers, min_workers, savers):
    with machines() as fleet:
        founders = zip(fleet.found(1, 1, 1, min_workers=min_workers), launchers, strict=True)
        jobs = [StreamingJob(group, each, MODES[0], min_workers=min_workers) for [group], each in founders]

        def prepare(job):
            job.eval_every, job.has_heard, job.have_all_heard = 19, False, False

            def evaluate(*, briefly):  # until notes come, each takes all the others for its neighbours
                job.have_all_heard = all(job.group.share("the test", job.has_heard))
                job.eval_every = 10**6 if job.have_all_heard else 19
                return 0.0

            def before_step(step):
                job.has_heard |= job.optimizer.notes is not None
                if job.have_all_heard:
                    if job in jobs[:savers]:  # or its request could make the others' last step a meeting
                        wait_until(lambda: all(other.ending.done() for other in jobs[savers:]))
                    job.worker.stop.ask(Request.SIGNAL)

            job.evaluate, job.before_step = evaluate, before_step

        for job in jobs:
            prepare(job)
            job.start_loop()
        endings = [job.leave() for job in reversed(jobs)]
    assert endings == [Ending.LEFT] * (3 - savers) + [Ending.STOPPED] * savers
