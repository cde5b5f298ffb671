"""Votes with parameters on a GPU: staged through the host for Gloo, and on the device for NCCL."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist

import thinwire
from tests.kernels.interpreter import NEEDS_A_GPU
from tests.support.fleet import Fleet, Worker, assert_identical, train, train_until
from tests.support.ranks import make_params, noise, run_ranks, same_bits
from thinwire import Lion, Muon
from thinwire.comm import FixedGroup, SoloGroup
from thinwire.exchange import layout

pytestmark = NEEDS_A_GPU
SHAPES = [(300, 700), (5,), (0,), (64, 129), (1000, 333), (200, 200), (77,)]
STEPS = 6


@pytest.fixture(autouse=True)
def many_buckets(monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_WORDS", 1)
    monkeypatch.setattr(layout, "STREAMED_BUCKET_WORDS", 1)


class Trainee:
    """Its gradients are given, so that they are the same bits on every device."""

    def __init__(self, rank, device, group, *, kind=Lion, dtype=torch.float32, overlaps=False, **options):
        self.params = [
            param.detach().to(device).requires_grad_() for param in make_params(*SHAPES, dtype=dtype)
        ]
        named = [(f"layers.{index}", param) for index, param in enumerate(self.params)]
        self.optimizer, self.overlaps = kind(named, 0.01, weight_decay=0.1, group=group, **options), overlaps
        self.gradients = [
            [noise(*shape, seed=(rank, step, i)).to(device, dtype) for i, shape in enumerate(SHAPES)]
            for step in range(STEPS)
        ]
        for param in self.params if device == "cuda" else ():  # the host then runs ahead of every gradient
            param.register_hook(lambda _: torch.cuda._sleep(10**7))

    def step(self, number):
        self.optimizer.zero_grad()
        loss = sum((p * g).sum() for p, g in zip(self.params, self.gradients[number], strict=True))
        with self.optimizer.overlap() if self.overlaps else contextlib.nullcontext():
            loss.backward()
        self.optimizer.step()

    def train(self, steps=range(STEPS)):
        for number in steps:
            self.step(number)
        return [param.detach().cpu() for param in self.params]


def vote(devices, **options):
    return run_ranks(len(devices), lambda rank, group: Trainee(rank, devices[rank], group, **options).train())


@contextlib.contextmanager
def counting_waits(monkeypatch):
    """torch warns of each implicit wait. Those on events are counted by hand."""
    synchronize = torch.cuda.Event.synchronize
    waits = []
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda e: (waits.append("an event"), synchronize(e)))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield waits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits += [f"{one.filename}:{one.lineno}" for one in caught if "synchroniz" in str(one.message)]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (4, {}),
        (4, {"ties": "zero", "dtype": torch.bfloat16}),
        (3, {"aggregate": "average"}),
        (3, {"momentum_bits": 8}),
    ],
)
def test_cpu_and_gpu_workers_vote_together(size, options, overlaps):
    mixed = vote(["cuda", "cpu", "cuda", "cuda"][:size], overlaps=overlaps, check_every=2, **options)
    assert same_bits(vote(["cpu"] * size, **options)[0], *mixed)


def test_muon_is_identical_on_all_and_with_overlap():
    devices = ["cuda", "cpu", "cuda"]
    assert same_bits(*vote(devices, kind=Muon), *vote(devices, kind=Muon, overlaps=True))


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_nan_on_the_gpu_skips_the_step(overlaps):
    def worker(rank, group):
        trainee = Trainee(rank, ["cpu", "cpu", "cuda"][rank], group, overlaps=overlaps)
        before = [param.clone() for param in trainee.train([0, 1])]
        trainee.gradients[2][5][3, 3] = torch.nan if rank == 2 else 0
        return same_bits(before, trainee.train([2]))

    assert all(run_ranks(3, worker))


def test_an_edit_through_data_after_overlap_is_refused():
    def worker(rank, group):
        trainee = Trainee(rank, "cuda", group, overlaps=True)
        trainee.train([0, 1])
        trainee.optimizer.register_step_pre_hook(
            lambda *_: (trainee.params[5].grad.data.mul_(1 + rank), None)[1]
        )
        with pytest.raises(thinwire.ThinwireError, match="a gradient changed .* on worker 1"):
            trainee.step(2)

    run_ranks(2, worker)


@pytest.mark.parametrize("kind", [Lion, Muon])
def test_a_step_over_gloo_waits_for_the_gpu_once(monkeypatch, kind):
    def worker(rank, group):
        trainee = Trainee(rank, "cpu" if rank else "cuda", group, kind=kind)
        trainee.train([0, 1])
        with contextlib.nullcontext([]) if rank else counting_waits(monkeypatch) as waits:
            trainee.step(2)
        return waits

    waits = run_ranks(3, worker)[0]
    assert len(waits) == 1, waits


def test_a_step_alone_does_not_wait_for_the_gpu(monkeypatch):
    trainee = Trainee(0, "cuda", SoloGroup())
    trainee.train([0, 1])
    with counting_waits(monkeypatch) as waits:
        trainee.step(2)
    assert not waits and trainee.optimizer.steps == 3


class Echo:
    """Three members who all say what this one does. NCCL takes one rank to a GPU, and its all-to-all
    among one rank is a copy: on its own stream, as between any number."""

    def share(self, topic, value):
        return SoloGroup().share(topic, value) * 3


class EchoOnHost(Echo, SoloGroup):
    size = 3

    def is_same(self, other):
        return self is other


class EchoOverNccl(Echo, FixedGroup):
    def __init__(self):
        super().__init__(dist.new_group(), torch.empty(0, device="cuda"))
        self.size = 3


@pytest.fixture
def nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:every worker has the same gradients")
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("aggregate", ["vote", "average"])
def test_a_step_over_nccl_is_in_order_and_waits_once(nccl, monkeypatch, overlaps, aggregate):
    options = {"overlaps": overlaps, "aggregate": aggregate}
    expected = Trainee(0, "cpu", EchoOnHost(), **options).train()
    trainee = Trainee(0, "cuda", group := EchoOverNccl(), **options)
    trainee.train([0, 1])
    with counting_waits(monkeypatch) as waits:
        trainee.step(2)
    assert group.device.type == "cuda" and len(waits) == 1, waits
    assert same_bits(expected, trainee.train(range(3, STEPS)))


def test_the_other_collectives_run_over_nccl(nccl, tmp_path):
    model = torch.nn.Linear(3, 2).cuda()
    group, optimizer = FixedGroup(dist.group.WORLD, model.weight), Lion(model.parameters())
    assert group.share("a test", {"a": 1}) == [{"a": 1}]
    assert group.broadcast(torch.arange(3, dtype=torch.uint8)).tolist() == [0, 1, 2]
    model(torch.ones(3, device="cuda")).sum().backward()
    optimizer.step()
    thinwire.save(tmp_path, model, optimizer)
    weight = model.weight.detach().clone()
    optimizer.step()
    thinwire.load(tmp_path, model, optimizer)
    assert torch.equal(model.weight, weight) and optimizer.steps == 1


class OnGpu(Worker):
    def __init__(self, group, seed):
        super().__init__(group, seed, dtype=torch.bfloat16)
        self.device = "cpu" if seed == 1 else "cuda"
        for param in self.params:
            param.data = param.data.to(self.device)

    def step(self):
        for index, param in enumerate(self.params):
            param.grad = noise(*param.shape, seed=(self.seed, self.steps, index)).to(param)
        self.optimizer.step()
        self.voters[self.steps - 1] = [member.number for member in self.group.members]


def test_an_elastic_group_loses_one_gpu_worker_and_gains_another():
    fleet = Fleet()
    try:
        members = fleet.found(3, worker=OnGpu)
        train(members, 3)
        members.pop().kill()
        members.append(fleet.add(members[0], worker=OnGpu))
        train_until(members, lambda worker: [member.number for member in worker.group.members] == [0, 1, 3])
        for worker in members:
            worker.params = [param.cpu() for param in worker.params]
        assert_identical(members)
    finally:
        fleet.shut_down()
