"""Members of an elastic group that stream at speeds of their own."""

import gc
import threading
import time
import weakref

import pytest
import torch

import thinwire
from tests.optim.local_sgd.elastic_worker import Streamer, assert_in_step
from tests.support import fleet as elastic
from tests.support.machines import on_all
from tests.support.ranks import same_bits
from thinwire.errors import MismatchError
from thinwire.exchange.mean import Mean
from thinwire.optim.local_sgd.streaming import pace
from thinwire.optim.local_sgd.unequal import courier
from thinwire.optim.local_sgd.unequal.links import Division


class Walker(elastic.Worker):
    """Each step moves all its weights by `stride`, which one bit encodes exactly."""

    def __init__(self, group, seed):
        self.group, self.seed, self.calls, self._thaw = group, seed, 0, threading.Event()
        self.params = [torch.nn.Parameter(torch.zeros(2048))]
        self.optimizer = thinwire.LocalSGD(torch.optim.SGD(self.params, 1.0), bits="auto", group=group)

    @property
    def anchor(self):
        return self.optimizer.outer.param_groups[0]["params"][0]

    @property
    def courier(self):
        return self.optimizer._replica.own_pace._courier

    def step(self, stride=0.0):
        self.params[0].grad, self.calls = torch.full((2048,), -stride), self.calls + 1
        self.optimizer.step()


@pytest.fixture
def plain_means(monkeypatch):
    """The outer step is then the weighted mean of the moves, and nothing else."""
    monkeypatch.setattr(
        "thinwire.optim.local_sgd.rounds.fragment.outer_settings", lambda *_, **__: {"momentum": 0.0}
    )
    monkeypatch.setattr("thinwire.optim.local_sgd.rounds.fragment._STEPS_TO_RELEARN", float("inf"))


def step_until(worker, condition, *arguments):
    deadline = time.monotonic() + elastic.PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        worker.step(*arguments)
        time.sleep(0.001)


def start(fleet, size, worker=Walker, **options):
    workers = fleet.found(size, worker=worker, **options)
    on_all(workers, worker.step)
    return workers


def test_flights_go_on_without_a_member_whose_move_counts_later(fleet, plain_means):
    *others, late = workers = start(fleet, 3)
    on_all(others, lambda worker: worker.step(0.0))
    others[0].step(1.0)
    on_all(others, lambda worker: step_until(worker, lambda: worker.anchor[0] > 0))
    assert not late.anchor.any() and not late.params[0].any()

    before = others[0].anchor[0].item()
    elastic.wait_until(lambda: any(change.any() for change in list(late.courier.arrears.changes.values())))
    late.optimizer.batch_size = 10**6  # however many steps the others take, they do not water it down
    late.step(100.0)  # it also collects what has landed meanwhile, and keeps its own move
    late.optimizer.batch_size = 1
    assert late.anchor[0] > 0 and late.params[0][0].item() == pytest.approx(late.anchor[0].item() + 100)
    on_all(workers, lambda worker: step_until(worker, lambda: worker.anchor[0] > before + 90))
    on_all(workers, lambda worker: worker.optimizer.sync())
    assert same_bits(*(worker.params for worker in workers))


def test_moves_are_weighted_by_their_samples(fleet, plain_means, monkeypatch):
    monkeypatch.setattr(courier.Courier, "is_slow", False)

    def await_offer(self):
        elastic.wait_until(lambda: self._has_offer() or self._group._membership.is_stopped)

    monkeypatch.setattr(courier.Courier, "_await_offer", await_offer)
    workers = fleet.found(2, worker=Walker)
    workers[0].optimizer.batch_size, workers[1].optimizer.batch_size = 3, 1
    on_all(workers, Walker.step)
    on_all(workers, lambda w: elastic.wait_until(lambda: w.courier.arrears.flights))
    on_all(workers, lambda worker: worker.step([4.0, -8.0][worker.seed]))
    on_all(workers, lambda w: elastic.wait_until(lambda: w.courier.arrears.flights))
    on_all(workers, Walker.step)
    assert [worker.optimizer.global_batch_size for worker in workers] == [4, 4]
    torch.testing.assert_close(workers[0].anchor, torch.full((2048,), (3 * 4 - 8) / 4), atol=0.02, rtol=0)


def test_steps_count_all_samples_and_stop_at_every_mark(fleet):
    workers, seen = fleet.found(3, worker=Walker), {0: [], 1: [], 2: []}
    for worker in workers:
        worker.optimizer.batch_size = 2 + worker.seed

    def work(worker):
        optimizer, logs = worker.optimizer, 0
        while not optimizer.reached(120):
            if worker.seed == 2 and worker.calls:  # four of the first's steps, unless that waits for us
                first, wanted = workers[0], workers[0].calls + 4
                elastic.wait_until(lambda f=first, n=wanted: f.calls >= n or f.group.member.is_waiting)
            time.sleep(0.004)
            worker.step()
            logs += optimizer.every(2, together=False)
            for interval in (40, 25):
                if optimizer.every(interval):
                    seen[worker.seed].append(worker.group.share("a mark", optimizer.steps))
        optimizer.sync()
        return optimizer.steps, logs

    steps, logs = zip(*on_all(workers, work), strict=True)
    assert steps == (120, 120, 120) and 0 < logs[2] <= min(workers[2].calls, 60)
    assert all(marks == [[step] * 3 for step in (25, 40, 50, 75, 80, 100, 120)] for marks in seen.values())
    assert workers[2].calls < workers[0].calls
    samples = sum(worker.calls * worker.optimizer.batch_size for worker in workers)
    assert samples > 0.7 * 120 * (2 + 3 + 4)


def test_a_member_that_is_alone_counts_its_calls_and_a_joiner_adds_its_samples(fleet):
    [founder] = fleet.found(1, worker=Walker)
    founder.optimizer.batch_size = 4
    assert [(founder.step(), founder.steps)[1] for _ in range(20)] == list(range(1, 21))
    (joiner := fleet.add(founder, worker=Walker)).optimizer.batch_size = 400
    on_all([founder, joiner], lambda w: step_until(w, lambda: w.group.is_member and w.group.size == 2))
    assert joiner.steps == founder.steps and joiner.optimizer.global_batch_size == 4
    joined_at = founder.steps
    joiner.step()
    assert joiner.steps >= joined_at + 90


def test_one_long_step_does_not_make_the_count_run_away(fleet):
    paused, other = workers = start(fleet, 2)
    paused.optimizer._replica.clock.tick = lambda _: None
    paused.optimizer._replica.clock.step_seconds = 1000.0  # as after a compilation
    running = elastic.in_thread(lambda: step_until(other, lambda: other.calls > 100))
    step_until(paused, running.done)
    assert 2 * paused.steps < 3 * sum(worker.calls for worker in workers)


@pytest.mark.parametrize("call", ["save", "sync"])
def test_only_one_member_steps_between_two_calls(fleet, tmp_path, call):
    def work(worker):
        model = torch.nn.ParameterList(worker.params)
        thinwire.save(tmp_path, model, worker.optimizer) if call == "save" else worker.optimizer.sync()
        if worker.seed:
            worker.optimizer.batch_size = 1000
            worker.step(1.0)
        worker.optimizer.sync()

    on_all(workers := start(fleet, 2), work)
    assert same_bits(*(worker.params for worker in workers)) and workers[0].params[0].min() > 0.9


def test_a_member_at_work_is_no_straggler_however_long_the_others_wait(fleet):
    *done, busy = workers = start(fleet, 3)
    step_until(busy, lambda: busy.optimizer.notes)
    for worker in done:
        worker.group._membership.limits.straggler_timeout = 2.0
    syncing, until = (
        elastic.in_thread(lambda: on_all(done, lambda w: w.optimizer.sync())),
        time.monotonic() + 3.5,
    )
    step_until(busy, lambda: time.monotonic() > until)
    busy.optimizer.sync()
    syncing.result(elastic.PATIENCE)
    assert [worker.group.numbers for worker in workers] == [[0, 1, 2]] * 3


def test_loops_of_a_fixed_length_end_together(fleet):
    def work(worker):
        for _ in range([3, 40][worker.seed]):
            worker.step(1.0 + worker.seed)
        worker.optimizer.sync()

    on_all(workers := fleet.found(2, worker=Walker), work)
    assert workers[0].steps == workers[1].steps and same_bits(*(worker.params for worker in workers))


def test_a_meeting_does_not_upset_a_member_that_waits_for_the_end(fleet):
    done, busy = start(fleet, 2)
    syncing = elastic.in_thread(done.optimizer.sync)
    elastic.wait_until(lambda: done.group.member.is_waiting)
    busy.optimizer.note, busy.optimizer.note_is_urgent = [7], True
    for _ in range(2):
        busy.step(1.0)
        step_until(busy, lambda: busy.optimizer.notes and busy.optimizer.notes.rows[1][0] == 7, 1.0)
    busy.optimizer.sync()
    syncing.result(elastic.PATIENCE)
    assert done.anchor[0] > 0 and same_bits(done.params, busy.params)


def test_a_save_that_the_others_have_passed_is_named(fleet, tmp_path, caplog):
    stray, *others = start(fleet, 3, Streamer, heartbeat_timeout=2.0)
    saving = elastic.in_thread(lambda: thinwire.save(tmp_path, stray.model, stray.optimizer))
    on_all(others, lambda worker: step_until(worker, lambda: "under `if optimizer.every(n):`" in caplog.text))
    assert on_all(others, lambda worker: worker.group.share("a question", worker.seed)) == [[1, 2]] * 2
    assert isinstance(saving.exception(elastic.PATIENCE), MismatchError)
    assert_in_step(others)


def test_past_flights_and_memberships_are_freed_without_the_garbage_collector(fleet, monkeypatch, request):
    means, relay = weakref.WeakSet(), Mean.relay
    monkeypatch.setattr(Mean, "relay", lambda self, *a, **k: (means.add(self), relay(self, *a, **k))[1])
    gc.disable()
    request.addfinalizer(gc.enable)
    _, second = workers = start(fleet, 2)
    old, number = weakref.ref(second.courier), second.group.members[1].number
    second.group.member.step_out("a test", in_background=True)

    def work(worker):
        step_until(worker, lambda: [m.number for m in worker.group.members][1:] > [number])
        end = worker.optimizer.steps + 30  # a joiner comes in at the same step on all
        step_until(worker, lambda: worker.optimizer.reached(end), 1.0)
        worker.optimizer.sync()

    on_all(workers, work)
    assert old() is None and len(means) <= 2


def test_a_dead_link_ends_in_a_wait(fleet, monkeypatch):
    monkeypatch.setattr(pace, "LONGEST_LEAD", 20)
    monkeypatch.setattr("thinwire.optim.local_sgd.unequal.own_pace._HEARTBEAT_TIMEOUTS", 0)
    worker, frozen = start(fleet, 2, heartbeat_timeout=20.0)
    frozen.freeze()
    elastic.in_thread(lambda: step_until(worker, lambda: False, 1.0))
    elastic.wait_until(lambda: worker.group._membership.status.waits_to_land and worker.calls > 20)
    assert worker.params[0][0] - worker.anchor[0] <= 2 * 22


@pytest.mark.parametrize("drifted", ["a frozen weight", "the last fragment"])
def test_a_drift_is_mended(fleet, monkeypatch, drifted):
    monkeypatch.setattr(pace.Pace, "_fit_to_link", lambda *_: None)  # so that there are three fragments
    workers = start(fleet, 3, Streamer)
    on_all(workers, lambda worker: worker.optimizer.sync())
    anchors = workers[1].optimizer.outer.param_groups[0]["params"]
    (workers[1].model.frozen.data if drifted == "a frozen weight" else anchors[-1]).add_(1)
    on_all(workers, lambda worker: worker.train_until_notes_of([0, 2, 3]))
    assert_in_step(workers, [])
    assert same_bits(*([worker.model.frozen] for worker in workers))


@pytest.mark.parametrize(("size", "has_hub"), [(2, False), (4, False), (4, True)])
def test_a_slow_link_owns_nothing_and_sends_its_move_bit_by_bit(
    fleet, plain_means, monkeypatch, size, has_hub
):
    division = Division([0.75, 0.25, 0.0, 0.0][:size], [*[1] * (size - 1), 3])
    monkeypatch.setattr(pace.Pace, "is_probe", False)
    monkeypatch.setattr("thinwire.optim.local_sgd.unequal.pace._RISING", float("inf"))
    monkeypatch.setattr("thinwire.optim.local_sgd.unequal.pace.divide", lambda *_, **__: division)
    if has_hub:
        fleet.hub()
    workers = start(fleet, size, unreachable=range(size * has_hub))
    on_all(workers, lambda w: step_until(w, lambda: w.optimizer._worker.progress.pace.division.strides))
    slow, moved = workers[-1], []
    slow.optimizer.batch_size = 10**6  # beside which the others' last offers weigh nothing
    slow.step(8.0)

    def has_moved_all():
        moved.append(int((slow.anchor.view(8, -1) > 0).all(dim=1).sum()))
        return moved[-1] == 8

    step_until(slow, has_moved_all)  # it alone sends, so each flight needs one of its steps
    assert {2, 3} & set(moved)
    torch.testing.assert_close(slow.anchor, torch.full((2048,), 8.0), atol=0.1, rtol=0)
    on_all(workers, lambda worker: worker.optimizer.sync())
    assert same_bits(*(worker.params for worker in workers))


@pytest.mark.parametrize("follows", [True, False])
def test_a_scheduler_that_counts_calls_is_named(fleet, recwarn, follows):
    [worker] = start(fleet, 1)
    scheduler = torch.optim.lr_scheduler.LinearLR(worker.optimizer, 1.0, 0.0, total_iters=200)
    worker.optimizer.batch_size = 10
    for _ in range(10):
        worker.step()
        for _ in range(worker.steps - scheduler.last_epoch if follows else 1):
            scheduler.step()
    assert worker.steps == 101 and any("a scheduler at" in str(w.message) for w in recwarn) != follows


def test_marks_of_an_optimizer_that_steps_one_by_one():
    optimizer, seen = (
        thinwire.Lion(params := [torch.nn.Parameter(torch.ones(2))], group=thinwire.SoloGroup()),
        [],
    )
    while not optimizer.reached(6):
        params[0].grad = torch.full((2,), torch.nan if len(seen) == 3 else 1.0)
        optimizer.step()
        seen.append(optimizer.every(3))
    assert seen == [False, False, True, False, False, False, True]
    with pytest.raises(ValueError, match="batch_size must be a whole number"):
        optimizer.batch_size = 0
