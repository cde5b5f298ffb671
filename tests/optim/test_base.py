"""What loops do to a model or an optimizer in mid-run, and what a skipped batch leaves behind."""

import copy
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.support.convnet import ConvNet, batch
from tests.support.ranks import clones, noise, run_ranks, same_bits
from thinwire import AdamFP16, FusedLion, Lamb, Lion, Muon
from thinwire.errors import ThinwireError, ThinwireWarning
from thinwire.optim import VotingOptimizer

KINDS = [Lion, Muon, FusedLion, Lamb, AdamFP16]
every_kind = pytest.mark.parametrize("kind", KINDS)
alone_and_in_a_pair = pytest.mark.parametrize(("kind", "size"), [*((kind, 1) for kind in KINDS), (Muon, 2)])


def build(kind, model, group=None, **options):
    if issubclass(kind, VotingOptimizer):
        options["group"] = group
    if kind not in (Lamb, AdamFP16):
        options["kernel"] = "reference"  # which takes fp64 in silence
    return kind(model.named_parameters(), lr=0.01, **options)


def step(model, optimizer, *seed, scale=1.0, scaler=None):
    images, labels = batch(*seed)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model((images * scale).to(model.fc.weight)), labels)
    if scaler is None:
        loss.backward()
        optimizer.step()
    else:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@alone_and_in_a_pair
@pytest.mark.parametrize("scaled", [False, True])
def test_a_skipped_batch_leaves_no_trace_in_the_statistics(kind, size, scaled):
    def run(rank, group, bad_batches):
        model = ConvNet()
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        optimizer = build(kind, model, group)
        model.norm.running_mean.fill_(3)  # as if loaded after the optimizer was built
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0) if scaled or kind is FusedLion else None
        for index in range(3):
            if index in bad_batches:
                step(model, optimizer, 9, scale=torch.nan, scaler=scaler)
            step(model, optimizer, rank, index, scaler=scaler)
        return model.state_dict().values()

    assert all(run_ranks(size, lambda *args: same_bits(run(*args, (0, 2)), run(*args, ()))))


def test_statistics_are_sound_as_soon_as_the_step_is_skipped_also_after_a_cast():
    model = ConvNet()
    step(model, optimizer := build(Lion, model), 0)
    before = clones(model.double().buffers())
    model(batch(1)[0].double() * torch.inf).sum().backward()
    optimizer.step()
    assert same_bits(before, model.buffers())


@alone_and_in_a_pair
def test_a_model_trains_on_through_casts_resizing_and_freezing(kind, size):
    def resize(model):  # as transformers' resize_token_embeddings does
        for param in model.fc.parameters():
            param.data = torch.cat([param.data, param.data[:1] / 2])

    def worker(rank, group):
        model = ConvNet()
        step(model, optimizer := build(kind, model, group), rank)
        for change in (
            nn.Module.double,
            nn.Module.bfloat16,
            resize,
            nn.Module.float,
            lambda model: model.conv.requires_grad_(False),
            lambda model: model.to(memory_format=torch.channels_last).requires_grad_(True),
        ):
            change(model)
            before = model.fc.weight.detach().clone()
            step(model, optimizer, rank, optimizer.steps)
            assert not torch.equal(before, model.fc.weight)
        assert optimizer.steps == 7 and len(model.fc.weight) == 3
        return model.parameters()

    assert same_bits(*run_ranks(size, worker))


def test_momentum_follows_a_cast():
    param = nn.Parameter(torch.zeros(2))
    optimizer = FusedLion([param], betas=(0.9, 0.5), kernel="reference")
    for dtype in (torch.float32, torch.float64):
        param.data = param.data.to(dtype)
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert same_bits([optimizer.state[param]["exp_avg"]], [torch.full((2,), 0.75, dtype=torch.float64)])


@alone_and_in_a_pair
@pytest.mark.parametrize("how", ["assign", "new layer"])
def test_a_replaced_parameter_is_named_until_an_optimizer_has_it(kind, size, how):
    def worker(rank, group):
        model = ConvNet()
        step(model, optimizer := build(kind, model, group), rank)
        if how == "assign":
            model.fc.load_state_dict(ConvNet(rank + 1).fc.state_dict(), assign=True)
        else:
            model.fc = ConvNet(rank + 1).fc
        with pytest.raises(ThinwireError, match=r"fc\.weight was replaced.*add_param_group"):
            step(model, optimizer, rank)
        optimizer.add_param_group({"params": list(model.fc.named_parameters("fc"))})
        step(model, optimizer, rank)
        assert not torch.equal(model.fc.weight, ConvNet(1).fc.weight)
        return model.parameters()

    assert same_bits(*run_ranks(size, worker))


def test_an_added_layer_that_nothing_trains_is_named_and_made_equal():
    def worker(rank, group):
        model = ConvNet()
        step(model, optimizer := build(Lion, model, group), rank)
        model.block.append(ConvNet(rank + 1).block[0])
        step(model, optimizer, rank)
        return model.parameters()

    with pytest.warns(ThinwireWarning, match=r"gained block\.2\.weight"):
        assert same_bits(*run_ranks(2, worker))


@every_kind
def test_nothing_trainable_is_an_error_unless_another_part_trains(kind):
    model = ConvNet().requires_grad_(False)
    with pytest.raises(ValueError, match="no trainable parameter"):
        build(kind, model).step()
    model.fc.requires_grad_(True)
    with pytest.warns(ThinwireWarning, match="no trainable parameter"):
        build(kind, model.block).step()


@alone_and_in_a_pair
def test_a_compiled_step_is_the_plain_one(kind, size):
    def run(rank, group, is_compiled):
        model = ConvNet()
        optimizer = build(kind, model, group)
        if is_compiled:
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        for index in range(2):
            step(model, optimizer, rank, index)
        return model.parameters()

    assert all(run_ranks(size, lambda *args: same_bits(run(*args, True), run(*args, False))))


@pytest.mark.parametrize(("kind", "size"), [*((kind, 1) for kind in KINDS), (Lion, 2), (Muon, 3)])
def test_the_default_device_and_dtype_do_not_matter(kind, size):
    def run(rank, group, device):
        params = [nn.Parameter(noise(9, 8, seed=i).to(t)) for i, t in enumerate([torch.float, torch.half])]
        gradients = [noise(9, 8, seed=rank).to(param.dtype) for param in params]
        options = {"group": group, "check_every": 1} if issubclass(kind, VotingOptimizer) else {}
        groups = [{"params": [p], "orthogonalize": True, "momentum_bits": 8} for p in params]
        with torch.device(device):
            optimizers = [kind([one], lr=0.01, **options) for one in groups]
            for _ in range(2):
                for optimizer, param, gradient in zip(optimizers, params, gradients, strict=True):
                    param.grad = gradient
                    optimizer.step()
                    optimizer.load_state_dict(optimizer.state_dict())
        return params

    def noise(*shape, seed):
        return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))

    wanted = run_ranks(size, lambda *args: run(*args, "cpu"))
    torch.set_default_dtype(torch.float64)
    try:
        assert same_bits(*wanted, *run_ranks(size, lambda *args: run(*args, "meta")))
    finally:
        torch.set_default_dtype(torch.float32)


def test_scripted_lazy_and_copied_models_train():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    plain = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    *pairs, original = [(model, Lion(model.parameters())) for model in (scripted, lazy, plain)]
    for model, optimizer in (*pairs, copy.deepcopy(original)):
        for scale in (1.0, torch.nan):
            model(noise(4, 3, seed=0) * scale).square().sum().backward()
            optimizer.step()
            model.zero_grad()
        assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_looking_for_the_model_does_not_disturb_other_threads():
    def build_tuples():
        while not done.is_set():
            tuple(time.sleep(0) for _ in range(25))

    done, model = threading.Event(), ConvNet()
    gc.callbacks.append(yields := lambda *_: time.sleep(0))
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(build_tuples)
        try:
            for _ in range(5):
                Lion(model.parameters())
        finally:
            done.set()
            gc.callbacks.remove(yields)
    assert other.exception() is None


def test_an_optimizer_does_not_keep_its_model_alive():
    model = ConvNet()
    step(model, optimizer := build(Lion, model.fc), 0)
    frozen = weakref.ref(model.conv.weight)
    del model
    gc.collect()
    optimizer.step()
    assert frozen() is None


def test_the_model_is_still_looked_after_once_a_wrapper_has_gone():
    model = ConvNet()
    wrapper = nn.Sequential(model)
    step(model, optimizer := build(Lion, wrapper), 0)
    del wrapper
    step(model, optimizer, 1)
    before = clones(model.buffers())
    step(model, optimizer, 2, scale=torch.nan)
    assert same_bits(before, model.buffers())


def test_a_loss_module_that_is_built_at_each_step_costs_no_traffic():
    def run(rank, group, rebuilds):
        model = ConvNet()
        optimizer, sent = build(Lion, model, group), []
        for index in range(3):
            if rebuilds:
                model.criterion = nn.CrossEntropyLoss()
            step(model, optimizer, rank, index)
            sent.append(optimizer.stats.bytes_sent)
        return sent[2] - sent[1]

    assert all(run_ranks(2, lambda *args: run(*args, True) == run(*args, False)))


@pytest.mark.parametrize("through_data", [False, True])
def test_a_large_queue_loses_the_nans_of_a_skipped_batch(through_data):
    model = ConvNet()
    model.register_buffer("queue", torch.ones(4, 2**15))
    optimizer = build(Lion, model)
    for row, value in [(0, torch.nan), (1, 2.0), (2, 3.0), (1, 1.0 if through_data else torch.nan)]:
        (model.queue.data if through_data else model.queue)[row] = value
        step(model, optimizer, row, scale=value)
    assert model.queue.unique(dim=1).tolist() == [[1], [1 if through_data else 2], [3], [1]]


def test_only_spoilt_modules_go_back_also_after_an_evaluation_in_inference_mode():
    model = ConvNet()
    model.register_buffer("temperature", torch.tensor(1.0))
    model.register_buffer("positions", torch.zeros(3).expand(2, 3))
    model.metric = nn.Module()
    model.metric.register_buffer("total", torch.zeros(2, 2))
    model.metric.register_buffer("count", torch.tensor(0))
    step(model, optimizer := build(Lion, model), 0)
    before = clones(model.norm.buffers())
    model.temperature.fill_(2)
    with torch.inference_mode():
        model.metric.total, model.metric.count = model.metric.total + torch.nan, model.metric.count + 1
    step(model, optimizer, 1, scale=torch.nan)
    assert same_bits(before, model.norm.buffers()) and model.temperature == 2
    assert not model.metric.total.any() and model.metric.count == 0


def test_buffers_on_another_device_are_looked_after_without_reading_a_value(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_meta", False)  # a meta tensor has no value, so reading one raises
    model = ConvNet()
    model.norm.to("meta")
    optimizer = build(FusedLion, model.fc)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.zero_grad()
        optimizer.step()
