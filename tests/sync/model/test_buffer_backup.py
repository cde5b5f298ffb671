"""A convolutional net with BatchNorm, whose running statistics are each worker's own."""

import time

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import thinwire
from tests.docs.blocks import example
from tests.support.convnet import KINDS, ConvNet, batch, optimizer_of
from tests.support.fleet import PATIENCE, Worker, in_thread, run_all, train_until, wait_until
from tests.support.ranks import clones, run_ranks, same_bits
from thinwire.errors import MismatchError, ThinwireWarning

LAYOUTS = [torch.channels_last, torch.contiguous_format]
every_kind = pytest.mark.parametrize("kind", KINDS)


def step(model, optimizer, rank):
    images, labels = batch(rank, optimizer.steps)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()


@every_kind
@example("how-to/training-loop.md", "Evaluate")
def test_the_documented_loop_ends_with_one_model_whatever_the_layouts(block, kind, tmp_path):
    def worker(rank, group):
        model = ConvNet(rank, LAYOUTS[rank])
        optimizer = optimizer_of(kind, model, group)
        for _ in range(4):
            step(model, optimizer, rank)
        block.run(model=model, optimizer=optimizer, group=group)
        thinwire.export(tmp_path / str(rank), model)
        return model.state_dict()

    first, second = run_ranks(2, worker)
    exported = load_file(tmp_path / "1/model.safetensors")
    assert same_bits(first.values(), second.values(), [exported[name] for name in first])
    assert first["norm.num_batches_tracked"] == 4 and not first["conv.weight"].equal(ConvNet().conv.weight)


def test_buffers_only_spares_the_round_in_progress_and_caches():
    def worker(rank, group):
        model = ConvNet()
        model.register_buffer("cache", torch.zeros(rank + 1), persistent=False)
        step(model, optimizer_of("local_sgd", model, group), rank)
        weights, statistics = clones(model.parameters()), clones(model.norm.buffers())
        thinwire.sync_model(model, group, buffers_only=True)
        assert same_bits(weights, model.parameters())
        return weights, statistics, clones(model.norm.buffers())

    (weights, before, after), (other_weights, other_before, other_after) = run_ranks(2, worker)
    assert not same_bits(weights, other_weights) and not same_bits(before, other_before)
    assert same_bits(before, after, other_after)


def test_buffers_only_reaches_into_wrappers_that_rename_the_state_dict():
    def worker(rank, group):
        norm = torch.nn.BatchNorm1d(2)
        norm.running_mean.fill_(5 + rank)
        thinwire.sync_model(torch.nn.Sequential(checkpoint_wrapper(norm)), group, buffers_only=True)
        return norm.running_mean.tolist()

    assert run_ranks(2, worker) == [[5, 5], [5, 5]]


@pytest.mark.parametrize("unlucky", [0, 1])
def test_statistics_that_a_bad_batch_spoilt_are_repaired_and_never_spread(unlucky, caplog):
    def worker(rank, group):
        model = ConvNet()
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        optimizer = optimizer_of("lion", model, group)
        step(model, optimizer, rank)
        model(batch(rank)[0] * (torch.nan if rank == unlucky else 1.0))
        before = clones(model.buffers())
        thinwire.sync_model(model, group, buffers_only=True)
        return before, clones(model.buffers())

    before, after = zip(*run_ranks(2, worker), strict=True)
    assert same_bits(before[1 - unlucky], *after)
    assert ("all now hold those of worker 1" in caplog.text) == (unlucky == 0)
    assert "no worker had sound buffers" not in caplog.text


def test_statistics_that_are_spoilt_on_all_are_named(caplog):
    def worker(rank, group):
        model = ConvNet()
        model(batch(rank)[0] * torch.nan)
        thinwire.sync_model(model, group, buffers_only=True)

    run_ranks(2, worker)
    assert "all now have NaN in norm.running_mean" in caplog.text


def test_buffers_of_other_shapes_are_named_on_all():
    def worker(rank, group):
        with pytest.raises(MismatchError, match=r"running_mean, but it is shape \(2,\)"):
            thinwire.sync_model(torch.nn.BatchNorm1d(2 + rank), group, buffers_only=True)

    run_ranks(2, worker)


@every_kind
def test_each_worker_resumes_with_its_own_statistics_and_one_alone_with_the_firsts(kind, tmp_path):
    def start(group, layout):
        model = ConvNet(layout=layout)
        optimizer = optimizer_of(kind, model, group)
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10)

    def train(rank, model, optimizer, scheduler):
        for _ in range(2):
            step(model, optimizer, rank)
            scheduler.step()

    def worker(rank, group):
        model, optimizer, scheduler = unbroken = start(group, torch.channels_last)
        train(rank, *unbroken)
        thinwire.save(tmp_path, model, optimizer, extra=scheduler.state_dict())
        saved = clones(model.buffers())
        train(rank, *unbroken)
        twin, optimizer, scheduler = resumed = start(group, torch.channels_last)
        scheduler.load_state_dict(thinwire.load(tmp_path, twin, optimizer))
        train(rank, *resumed)
        assert same_bits(model.state_dict().values(), twin.state_dict().values())
        return saved

    first, second = run_ranks(2, worker)
    model, optimizer, _ = start(None, torch.contiguous_format)
    with pytest.warns(ThinwireWarning, match="buffers and extra are those of worker 0"):
        thinwire.load(tmp_path, model, optimizer)
    assert same_bits(model.buffers(), first) and not same_bits(first, second)


@pytest.mark.parametrize(("kind", "synced"), [("lion", True), ("local_sgd", True), ("muon", False)])
def test_a_joiner_gets_running_statistics(fleet, kind, synced):
    class Learner(Worker):
        def __init__(self, group, seed):
            super().__init__(group, seed)
            self.model = ConvNet(seed, LAYOUTS[seed % 2])
            self.optimizer = optimizer_of(kind, self.model, group)

        def run(self):
            if synced:
                thinwire.sync_model(self.model, self.group)
            while not (self.group.is_member and self.group.size == 3):
                step(self.model, self.optimizer, self.seed)
                time.sleep(0.002)
            batches = int(self.model.norm.num_batches_tracked)
            thinwire.sync_model(self.model, self.group, buffers_only=True)
            return batches, clones(self.model.buffers())

    founders = fleet.found(2, worker=Learner)
    running = [in_thread(founder.run) for founder in founders]
    wait_until(lambda: founders[0].steps > 3)
    running.append(in_thread(fleet.add(founders[0], worker=Learner).run))
    batches, buffers = zip(*(future.result(PATIENCE) for future in running), strict=True)
    assert batches[2] > 3 and same_bits(*buffers)


def test_a_worker_can_join_after_the_members_have_synced_buffers(fleet):
    founders = fleet.found(2)

    def evaluate(worker):
        worker.train(2)
        thinwire.sync_model(torch.nn.BatchNorm1d(2), worker.group, buffers_only=True)

    assert run_all(founders, evaluate) == [None, None]
    joiner = fleet.add(founders[0])
    joining = in_thread(joiner.step)
    train_until(founders, lambda worker: worker.group.size == 3 or joining.done(), more=0)
    joining.result(PATIENCE)
    assert same_bits(joiner.params, *(founder.params for founder in founders))
