"""Functions named `on_...` run on both workers of the pair."""

import copy
import doctest
import itertools

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import thinwire
from tests.support.accelerators import own_settings, step
from tests.support.convnet import KINDS, ConvNet, batch, optimizer_of
from tests.support.fleet import free_address
from tests.support.ranks import clones, raw_bytes, same_bits
from thinwire.accelerate import Accelerator
from thinwire.errors import InputError, MismatchError, ThinwireWarning

EVERY_KIND = [*KINDS, "streaming"]


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def weights_of(model):
    return list(map(raw_bytes, model.parameters()))


def collectives_in_passes(accelerator_class):
    """In each forward and backward pass, with every second one under `no_sync`."""
    with own_settings():
        accelerator, model, counts = accelerator_class(cpu=True), ConvNet(), []
        model, _ = accelerator.prepare(model, optimizer_of("lion", model))
        for index in range(4):
            before = collectives()
            with accelerator.no_sync(model) if index % 2 else accelerator.autocast():
                accelerator.backward(model(batch(index)[0]).sum())
            counts.append(collectives() - before)
        return counts


def on_traffic(rank):
    assert collectives_in_passes(Accelerator) == [0, 0, 0, 0]
    assert all(collectives_in_passes(accelerate.Accelerator)[::2])  # so the count would see DDP


def test_the_passes_send_nothing(pair):
    pair(on_traffic)


def train(kind, rank, epochs, folder, *, resumes=False):
    with own_settings():
        accelerator = Accelerator(
            cpu=True,
            mixed_precision="bf16",
            gradient_accumulation_steps=2,
            dataloader_config=accelerate.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1),
        )
        bare = ConvNet(rank)
        optimizer = optimizer_of(kind, bare)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        loader = DataLoader(TensorDataset(*batch(0, size=64)), 4, shuffle=True)
        model, optimizer, loader, scheduler = accelerator.prepare(bare, optimizer, loader, scheduler)
        assert accelerator.unwrap_model(model) is bare
        assert same_bits(model.parameters(), ConvNet(0).parameters())
        if resumes:
            accelerator.load_state(folder)
        dtypes = set()
        model.fc.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
        for epoch in epochs:
            loader.set_epoch(epoch)
            for images, labels in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1e-3)
                        assert torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]) < 1.01e-3
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        optimizer.sync()
        assert dtypes == {torch.bfloat16} and optimizer.steps == 4 * epochs.stop
        assert optimizer.stats.members == 2

        uneven = accelerator.prepare(DataLoader(range(11), 4))
        assert torch.cat(list(map(accelerator.gather_for_metrics, uneven))).tolist() == list(range(11))
        return model


def on_the_usual_loop(rank, kind, folder):
    unbroken = train(kind, rank, range(2), folder / "unbroken")
    train(kind, rank, range(1), folder / "broken")
    resumed = train(kind, rank, range(1, 2), folder / "broken", resumes=True)
    assert same_bits(unbroken.state_dict().values(), resumed.state_dict().values())
    return weights_of(unbroken)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_the_usual_loop_keeps_replicas_equal_and_resumes_exactly(pair, kind, tmp_path):
    first, second = pair(on_the_usual_loop, kind, tmp_path)
    assert first == second != weights_of(ConvNet())


def on_two_models(rank):
    accelerator, models = Accelerator(cpu=True), [ConvNet(rank) for _ in range(3)]
    optimizers = [
        thinwire.Lion(models[0].parameters(), 0.01),
        torch.optim.SGD(models[1].parameters(), 0.1),
        thinwire.Lion(models[2].parameters(), 0.01, group=thinwire.SoloGroup()),
    ]
    prepared = accelerator.prepare(*models, *optimizers)
    assert [isinstance(model, DistributedDataParallel) for model in prepared[:3]] == [False, True, True]
    for _, (model, optimizer) in itertools.product(range(2), zip(prepared[:3], prepared[3:], strict=True)):
        step(model, optimizer, rank)
    return list(map(weights_of, models))


def test_a_model_with_an_ordinary_optimizer_keeps_ddp(pair):
    first, second = pair(on_two_models)
    assert first == second and weights_of(ConvNet()) not in first


def on_an_ordinary_optimizer_beside(rank):
    def build():
        model = ConvNet()
        body = [param for name, param in model.named_parameters() if not name.startswith("fc")]
        return model, thinwire.Lion(body, 0.01), torch.optim.SGD(model.fc.parameters(), 0.1)

    accelerator, refusal = Accelerator(cpu=True), r"SGD steps fc\.weight with each worker's own gradient"
    with pytest.raises(MismatchError, match=refusal):
        accelerator.prepare(*build())

    model, lion, sgd = build()
    model, lion = accelerator.prepare(model, lion)
    with pytest.raises(MismatchError, match=refusal):  # also in a later phase, with another Accelerator
        Accelerator(cpu=True).prepare(model, sgd)
    with pytest.raises(MismatchError, match=refusal):  # and if it is never prepared
        for _ in range(2):
            step(model, lion, rank)
            sgd.step()

    model, lion, sgd = build()
    thinwire.keep_local(model.fc)
    model, lion, sgd = Accelerator(cpu=True).prepare(model, lion, sgd)
    step(model, lion, rank)
    sgd.step()


def test_an_ordinary_optimizer_on_the_same_model_is_refused(pair):
    pair(on_an_ordinary_optimizer_beside)


def on_loading_first(rank, folder):
    model = ConvNet()
    step(model, optimizer := optimizer_of("local_sgd", model), rank)
    thinwire.save(folder, model, optimizer)
    own, model = clones(model.state_dict().values()), ConvNet()
    thinwire.load(folder, model, optimizer := optimizer_of("local_sgd", model))
    Accelerator(cpu=True).prepare(model, optimizer)
    assert same_bits(own, model.state_dict().values())


def test_workers_that_resumed_before_prepare_keep_their_own_weights(pair, tmp_path):
    pair(on_loading_first, tmp_path)


def on_mistakes(rank):
    with own_settings():
        accelerator = Accelerator(cpu=True)
        model = accelerator.prepare(ConvNet())
        with pytest.raises(InputError, match="prepared before its Lion"):
            accelerator.prepare(optimizer_of("lion", model))
    with own_settings(), pytest.warns(ThinwireWarning, match="DistributedDataParallelKwargs has no effect"):
        handler = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
        Accelerator(cpu=True, kwargs_handlers=[handler]).prepare(m := ConvNet(), optimizer_of("lion", m))
    with own_settings(), pytest.raises(InputError, match="turn off FSDP"):
        accelerator = Accelerator(cpu=True)
        accelerator.state.distributed_type = accelerate.DistributedType.FSDP  # which needs a GPU
        accelerator.prepare(model := ConvNet(), optimizer_of("lion", model))
    if not torch.accelerator.is_available():
        with own_settings(), pytest.raises(InputError, match=r"Accelerator\(cpu=True\)"):
            Accelerator().prepare(model := ConvNet(), optimizer_of("lion", model))


def test_mistakes_are_named(pair):
    pair(on_mistakes)


def test_an_elastic_group_is_refused():
    group = thinwire.ElasticGroup(free_address(), rank=0, world_size=1)
    with group, pytest.raises(InputError, match="cannot be used with an ElasticGroup"):
        Accelerator(cpu=True).prepare(model := ConvNet(), optimizer_of("lion", model, group))


def test_the_prepared_optimizer_can_be_copied():
    optimizer = Accelerator(cpu=True).prepare(optimizer_of("lion", model := ConvNet()))
    step(model, optimizer, 0)
    assert copy.deepcopy(optimizer).steps == 1 and not hasattr(optimizer, "_replica")


def test_what_the_loop_sets_reaches_the_optimizer_inside():
    bare = optimizer_of("streaming", ConvNet())
    optimizer = Accelerator(cpu=True).prepare(bare)
    optimizer.batch_size, optimizer.note, optimizer.checks_faults = 8, [0.5], False
    assert (bare.batch_size, bare.note[0], bare.checks_faults) == (8, 0.5, False)


def test_the_docstring_example():
    names = {"torch": torch, "thinwire": thinwire, "Accelerator": Accelerator}
    example = doctest.DocTestParser().get_doctest(Accelerator.__doc__, names, "Accelerator", None, None)
    assert doctest.DocTestRunner().run(example) == (0, 6)
