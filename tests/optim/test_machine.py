"""A machine must step as one worker of a fixed group does, which is given the mean of its gradients."""

import copy
import logging

import pytest
import torch

import thinwire
from tests.support.fleet import run_all
from tests.support.machines import Net, kill, machines, on_all, set_gradients
from tests.support.ranks import clones, noise, run_ranks, same_bits
from thinwire.comm.machine import Machine, MachineError
from thinwire.errors import CheckpointError, InputError, MismatchError, ThinwireWarning
from thinwire.exchange import Activity


class Momentum:
    def init(self, param, settings):
        return {"m": torch.zeros_like(param)}

    def propose(self, param, grad, state, settings):
        return state["m"] + grad

    def commit(self, param, grad, state, settings):
        state["m"].mul_(0.5).add_(grad)


def local_sgd(model, group, **options):
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    return thinwire.LocalSGD(inner, sync_interval=3, group=group, **options)


OPTIMIZERS = {
    "lion": lambda model, group: thinwire.Lion(model.parameters(), 0.01, group=group, check_every=2),
    "muon": lambda model, group: thinwire.Muon(model, 0.01, group=group),
    "own": lambda model, group: thinwire.VotingOptimizer(model.parameters(), Momentum(), 0.01, group=group),
    "local": local_sgd,
    "streaming": lambda model, group: local_sgd(model, group, warmup_steps=2, delay=1, compress="int8"),
    "bits": lambda model, group: thinwire.StreamingMuon(model, 0.01, bits=32, group=group),
}

UNREPEATABLE = {"auto": lambda model, group: thinwire.StreamingMuon(model, 0.01, group=group)}


class Worker:
    def __init__(self, group, machine, kind="lion", seed=0, dtype=torch.float32):
        self.group, self.machine, self.model = group, machine, Net(seed, dtype)
        self.optimizer = (OPTIMIZERS | UNREPEATABLE)[kind](self.model, group)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.stands_for = [group.machine.rank] if isinstance(group, thinwire.ElasticGroup) else None
        self.before_step = lambda: None

    def step(self):
        set_gradients(self.model, self.machine, self.stands_for, self.optimizer.steps)
        self.before_step()
        self.optimizer.step()
        self.scheduler.step()

    def train(self, steps):
        while self.optimizer.steps < steps:
            self.step()
        self.optimizer.sync()
        return list(self.model.parameters())


@pytest.fixture
def run():
    with machines() as made:
        yield made


def workers_of(groups, *arguments, first=0, **options):
    return [Worker(g, i, *arguments, **options) for i, each in enumerate(groups, first) for g in each]


def fixed_run(counts, steps, kind="lion", dtype=torch.float32):
    def work(rank, group):
        worker = Worker(group, rank, kind, dtype=dtype)
        worker.stands_for = range(counts[rank])
        return worker.train(steps)

    return run_ranks(len(counts), work)[0]


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in OPTIMIZERS), ("lion", torch.bfloat16)]
)
def test_unequal_machines_train_to_the_bits_of_a_fixed_group(run, kind, dtype):
    workers = workers_of(run.found(3, 1, 2), kind, dtype=dtype)
    results = on_all(workers, lambda worker: worker.train(7))
    assert same_bits(fixed_run((3, 1, 2), 7, kind, dtype), *results)
    assert not same_bits(results[0], list(Net(dtype=dtype).parameters()))
    assert [bool(worker.optimizer.state) for worker in workers] == [True, False, False, True, True, False]


class OnGpu(torch.Tensor):
    """It stays there until it is sent to the host."""

    is_cpu = False

    def to(self, *arguments):
        result = super().to(*arguments)
        return result.as_subclass(torch.Tensor) if "cpu" in arguments else result


def test_anchors_on_a_gpu_reach_the_other_workers_through_the_host(run, monkeypatch):
    """As under offload=False. The first would else broadcast on NCCL, while the others wait on Gloo."""
    first, second = workers = workers_of(run.found(2), "bits")
    on_all(workers, lambda worker: worker.train(1))
    are_on_host, broadcast = [], Machine.broadcast

    def spy(machine, data):
        are_on_host.append(data.is_cpu)
        return broadcast(machine, data.as_subclass(torch.Tensor))

    monkeypatch.setattr(Machine, "broadcast", spy)
    anchor, copies = noise(70, seed=0), {}
    given = {first: ({first.model.vector: anchor.as_subclass(OnGpu)}, {}), second: ({}, copies)}
    on_all(workers, lambda worker: worker.optimizer.machine_step.copy_from_first(*given[worker]))
    assert are_on_host == [True, True] and torch.equal(copies[second.model.vector], anchor)


@pytest.mark.parametrize("kind", ["lion", "local"])
def test_the_bytes_that_cross_the_link_do_not_grow_with_the_workers(kind):
    def bytes_of_six_steps(*counts):
        with machines() as run:
            workers = workers_of(run.found(*counts), kind)
            on_all(workers, lambda worker: worker.train(3))
            before = workers[0].optimizer.stats.bytes_sent
            on_all(workers, lambda worker: [worker.step() for _ in range(6)])
            return {worker.optimizer.stats.bytes_sent - before for worker in workers[: counts[0]]}

    assert bytes_of_six_steps(4, 2) == bytes_of_six_steps(1, 1) != {0}


def test_one_workers_overflow_skips_the_step_and_lowers_the_scale_everywhere(run):
    def train(worker, spoilt):
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)
        for step in range(5):
            scale = scaler.scale(torch.ones(())).item()
            set_gradients(worker.model, worker.machine, worker.stands_for, step, scale)
            if spoilt and step == 1:
                worker.model.vector.grad[0] = torch.inf
            scaler.step(worker.optimizer)
            scaler.update()
        assert (scaler.get_scale(), worker.optimizer.steps) == (64.0, 4)
        assert worker.optimizer.stats.skipped_steps == 1
        return list(worker.model.parameters())

    def fixed(rank, group):
        worker = Worker(group, rank)
        worker.stands_for = range(2)
        return train(worker, rank == 1)

    workers = workers_of(run.found(2, 2))
    assert same_bits(run_ranks(2, fixed)[0], *on_all(workers, lambda w: train(w, w is workers[3])))


@pytest.mark.parametrize("kind", ["lion", "local", "bits", "auto"])
def test_a_machine_joins_as_one_and_every_worker_gets_the_state(run, kind):
    members = workers_of(run.found(2), kind)
    on_all(members, lambda worker: worker.train(4))
    joiners = workers_of([run.add(3, members[0].group)], kind, first=1, seed=5)
    workers, batches = [*members, *joiners], []
    assert [(w.group.rank, w.group.size, w.group.is_member) for w in joiners] == [
        (rank, 5, False) for rank in (2, 3, 4)
    ]

    def work(worker):
        worker.batches = iter(thinwire.ElasticSampler(range(10**6), 2, worker.group, shuffle=False))
        steps_together = 0
        while steps_together < 4:
            was_member, batch = worker.group.is_member, next(worker.batches)
            batches.extend(batch if was_member else ())
            worker.step()
            steps_together += worker.group.size == 5
        worker.saved = clones(worker.model.state_dict().values())
        worker.optimizer.sync()
        return worker.optimizer.steps, worker.scheduler.last_epoch, worker.optimizer.param_groups[0]["lr"]

    assert len(set(on_all(workers, work))) == 1
    assert same_bits(*(list(worker.model.parameters()) for worker in workers))
    assert same_bits(*(worker.saved for worker in joiners))
    assert len(set(batches)) == len(batches)
    assert kind == "auto" or max(batches) == len(batches) - 1  # at their own pace, they do not take turns
    assert [worker.group.numbers for worker in workers] == [[0, 0, 1, 1, 1]] * 5
    assert all([event.kind for event in w.group.take_events()] == ["joined"] for w in members)


@pytest.mark.parametrize("victim", [2, 3, 4])
def test_the_death_of_any_worker_ends_its_machine_and_the_others_go_on(run, victim):
    workers = workers_of(run.found(2, 3))
    on_all(workers, lambda worker: worker.train(2))
    kill(workers.pop(victim).group)
    results = run_all(workers, lambda worker: worker.train(5))
    assert same_bits(*results[:2]) and workers[1].group.size == 2
    for error in results[2:]:
        assert isinstance(error, MachineError) and "a worker of this machine has ended" in str(error)


def test_a_machine_that_loses_a_worker_leaves_cleanly_so_that_no_quorum_is_needed(run):
    first, victim, other = workers_of(run.found(2, 1))
    on_all([first, victim, other], lambda worker: worker.train(2))
    kill(victim.group)
    error, _ = run_all([first, other], lambda worker: worker.train(4))
    assert isinstance(error, MachineError) and other.optimizer.steps == 4
    assert [(e.kind, e.reason) for e in other.group.take_events()] == [("left", "it lost one of its workers")]


def test_a_machine_that_has_drifted_is_dropped_and_joins_again(run):
    workers = workers_of(run.found(1, 1, 2))
    on_all(workers, lambda worker: worker.train(2))
    for worker in workers[2:]:
        worker.model.vector.data += 1

    def work(worker):
        while worker.group.numbers != [0, 1, 3, 3]:
            worker.step()
        return list(worker.model.parameters())

    assert same_bits(*on_all(workers, work))


@pytest.mark.parametrize("name", ["vector", "frozen"])
def test_drift_inside_a_machine_is_mended_and_reported(run, caplog, name):
    workers = workers_of(run.found(2))
    on_all(workers, lambda worker: worker.train(1))
    with torch.no_grad(), caplog.at_level(logging.WARNING, "thinwire"):
        getattr(workers[1].model, name).add_(1)
        results = on_all(workers, lambda worker: worker.train(2))
    assert same_bits(*results) and "differed" in caplog.text


def test_frozen_weights_of_the_first_machine_reach_every_worker(run):
    groups = run.found(1, 2)
    workers = [Worker(group, 0, seed=seed) for seed, group in enumerate([*groups[0], *groups[1]])]
    workers[1].machine = workers[2].machine = 1
    assert same_bits(*on_all(workers, lambda worker: worker.train(1)))
    assert torch.equal(workers[2].model.frozen, Net(0).frozen)


def test_workers_with_other_parameters_or_calls_get_an_error(run, tmp_path):
    first, second = workers_of(run.found(2))
    on_all([first, second], lambda worker: worker.train(1))
    errors = run_all(
        [first.step, lambda: thinwire.save(tmp_path, second.model, second.optimizer)], lambda f: f()
    )
    assert all(isinstance(e, MismatchError) and "thinwire.save()" in str(e) for e in errors)
    second.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(2))]})
    errors = run_all([first, second], Worker.step)
    assert all(isinstance(e, MismatchError) and "the number of parameters" in str(e) for e in errors)


def test_what_a_machine_cannot_do_is_named(run):
    workers = workers_of(run.found(2))
    model, optimizer, group = workers[0].model, workers[0].optimizer, workers[0].group
    with pytest.warns(ThinwireWarning, match="overlap.. has no effect"), optimizer.overlap():
        pass
    with pytest.raises(ValueError, match="LBFGS"):
        thinwire.LocalSGD(torch.optim.LBFGS(Net().parameters()), sync_interval=2, group=group)
    workers[0].before_step = lambda: setattr(model.vector, "grad", model.vector.grad.to_sparse())
    assert all(isinstance(e, InputError) and "sparse" in str(e) for e in run_all(workers, Worker.step))


@pytest.mark.parametrize("kind", ["lion", "streaming", "bits"])
def test_a_checkpoint_resumes_exactly_and_opens_with_other_numbers_of_workers(tmp_path, kind):
    def load(worker):
        extra = thinwire.load(tmp_path, worker.model, worker.optimizer)
        worker.scheduler.load_state_dict(extra["scheduler"])
        return extra["rank"], worker.model.own[0].item(), worker.optimizer.steps

    def save(worker):
        for _ in range(5):
            worker.step()
        worker.model.own += worker.group.rank
        extra = {"rank": worker.group.rank, "scheduler": worker.scheduler.state_dict()}
        return thinwire.save(tmp_path, worker.model, worker.optimizer, extra=extra)

    with machines() as run:
        assert on_all(workers_of(run.found(3, 2), kind), save) == [True] * 5
    assert len(list(tmp_path.glob("*/worker-*"))) == 2
    with machines() as run:
        workers = workers_of(run.found(3, 2), kind, seed=1)
        assert on_all(workers, load) == [(rank, rank, 5) for rank in range(5)]
        assert same_bits(fixed_run((3, 2), 9, kind), *on_all(workers, lambda worker: worker.train(9)))
    with machines() as run:
        workers = workers_of(run.found(1, 3), kind, seed=1)
        with pytest.warns(ThinwireWarning, match="workers on this machine and is loaded by"):
            assert on_all(workers, load) == [(0, 0, 5), (3, 3, 5), (3, 3, 5), (3, 3, 5)]
        assert same_bits(*on_all(workers, lambda worker: worker.train(7)))
        alone = thinwire.SoloGroup()
        assert not thinwire.save(tmp_path / "alone", workers[2].model, workers[2].optimizer, group=alone)


@pytest.mark.parametrize("kind", ["lion", "local"])
def test_a_step_that_was_applied_returns_although_a_worker_has_died_meanwhile(run, kind):
    """Or the first worker would save weights that are a step ahead of its loop and its schedule."""
    first, victim = workers_of(run.found(2), kind)
    on_all([first, victim], lambda worker: worker.train(2))
    machine = first.group.machine
    news = machine.make_news
    machine.make_news = lambda: (kill(victim.group), news())[1]  # which comes just after the first's step

    def work(worker):
        gathered = worker.group.gather_with_step(torch.ones(1))
        worker.step()
        return gathered()

    assert run_all([first, victim], work)[0] is None
    assert first.optimizer.steps == first.scheduler.last_epoch == 3
    with pytest.raises(MachineError, match="step 4 was not"):
        first.step()


def test_a_joiner_gets_a_weight_that_the_run_has_frozen_on_every_worker(run):
    members = workers_of(run.found(1))
    members[0].model.vector.requires_grad_(False)
    members[0].train(1)
    workers = [*members, *workers_of([run.add(2, members[0].group)], first=1, seed=5)]

    def work(worker):
        while worker.group.numbers != [0, 1, 1]:
            worker.step()
        return worker.model.vector

    assert all(torch.equal(vector, Net(0).vector) for vector in on_all(workers, work))


def test_a_moving_average_begins_equal_on_every_worker_and_is_then_its_own(run):
    def work(group):
        model = torch.nn.ModuleDict({"net": Net(group.rank), "mean": Net(group.rank).requires_grad_(False)})
        optimizer, seen = thinwire.Lion(model.net.parameters(), group=group), []
        for step in range(2):
            set_gradients(model.net, group.rank, [0], step)
            optimizer.step()
            seen.append(model.mean.vector.clone())
            model.mean.vector += group.rank
            optimizer.load_state_dict(optimizer.state_dict())  # after which the machines agree again
        return seen

    for rank, seen in enumerate(on_all([group for each in run.found(1, 2) for group in each], work)):
        assert same_bits(seen, [Net(0).vector, Net(0).vector + rank])


def test_a_round_that_is_undone_for_a_nan_mends_the_buffers_of_every_worker(run):
    def work(group):
        model = torch.nn.Sequential(Net(), norm := torch.nn.BatchNorm1d(3))
        optimizer = local_sgd(model, group)
        for step in range(3):
            optimizer.zero_grad()
            batch = noise(4, 3, seed=(group.rank, step)) * (torch.nan if step == group.rank == 1 else 1)
            norm(batch).square().sum().backward()
            optimizer.step()
        return all(tensor.isfinite().all() for tensor in model.state_dict().values())

    assert on_all(run.found(2)[0], work) == [True, True]


@pytest.mark.parametrize("kind", ["lion", "local", "bits"])
def test_a_state_dict_is_its_machines_and_only_the_first_worker_has_it(run, kind):
    workers = workers_of(run.found(2, 1), kind)
    on_all(workers, lambda worker: worker.train(4))
    optimizers = [worker.optimizer for worker in workers]
    firsts, empty, others = (copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers)
    with pytest.raises(CheckpointError, match="state of worker 0, and worker 1 had its own"):
        optimizers[2].load_state_dict(firsts)
    with pytest.raises(CheckpointError, match="holds no momentum"):
        optimizers[0].load_state_dict(empty)
    optimizers[1].load_state_dict(empty)
    for optimizer, state_dict in zip(optimizers, (firsts, firsts, others), strict=True):
        optimizer.load_state_dict(state_dict)
    assert [bool(optimizer.state_dict()["state"]) for optimizer in optimizers] == [True, False, True]
    assert same_bits(*on_all(workers, lambda worker: worker.train(6)))


@pytest.mark.parametrize("kind", ["bits", "auto"])
def test_every_worker_shows_the_common_weights(run, tmp_path, kind):
    workers = workers_of(run.found(2, 1), kind)

    def work(worker):
        model, optimizer, seen = worker.model, worker.optimizer, {}

        def look(name):
            own, saved = clones(model.parameters()), clones(model.state_dict().values())[:4]
            assert same_bits(saved, list(model.eval().parameters()))
            assert same_bits(own, list(model.train().parameters()))
            seen[name] = own, saved

        for _ in range(6):
            worker.step()
        look("stepped")
        thinwire.save(tmp_path, model, optimizer)
        look("saved")
        worker.step()
        optimizer.meet(Activity.FINISH)
        look("met")
        thinwire.load(tmp_path, model, optimizer)
        look("loaded")
        worker.step()
        model.vector.data.fill_(7)
        look("set")
        worker.step()
        look("set earlier")
        optimizer.meet(Activity.FINISH)  # another's last step may be a meeting about those weights
        return seen

    first, second, other = on_all(workers, work)
    for name, (own, common) in first.items():
        assert same_bits(own, second[name][0]) and same_bits(common, second[name][1]), name
        assert not same_bits(own, common), name
    assert all(same_bits(first[name][1], other[name][1]) for name in ("saved", "met", "loaded"))
    assert all(map(same_bits, first["saved"], first["loaded"]))
    assert all(first[name][1][1].min() > 6 for name in ("set", "set earlier"))


def test_a_machines_first_worker_saves_alone_with_no_quorum(run, tmp_path):
    victim, first, second = workers = workers_of(run.found(1, 2), "auto")
    on_all(workers, Worker.step)
    kill(victim.group)
    assert thinwire.save(tmp_path, first.model, first.optimizer, group=thinwire.SoloGroup())
    thinwire.load(tmp_path, model := Net(1), None)
    assert same_bits(list(model.state_dict().values()), list(second.model.state_dict().values()))


def test_a_second_optimizer_that_would_part_a_machines_workers_is_refused(run):
    def work(group):
        model = Net()
        optimizers = thinwire.Lion([model.matrix], group=group), torch.optim.SGD([model.vector], lr=0.1)
        for step in range(2):
            set_gradients(model, 0, [group.rank], step)
            for optimizer in optimizers:
                optimizer.step()

    assert all(isinstance(e, MismatchError) and "SGD" in str(e) for e in run_all(run.found(2)[0], work))


def test_an_optimizer_that_lacks_its_group_under_the_launcher_warns(monkeypatch):
    monkeypatch.setenv("THINWIRE_MACHINE", "a file")
    with pytest.warns(ThinwireWarning, match="Lion has no group, so each worker trains alone"):
        thinwire.Lion(Net().parameters()).step()
