"""Accelerate's own Accelerator. Functions named `on_...` run on both workers of the pair."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, TensorDataset

import thinwire
from tests.support.accelerators import own_settings, step
from tests.support.convnet import KINDS, ConvNet, batch, optimizer_of
from tests.support.ranks import clones, raw_bytes, same_bits
from thinwire.errors import CheckpointError, ThinwireWarning

every_kind = pytest.mark.parametrize("kind", KINDS)


def released_loop(model, lion, scheduler, loader, epochs, folder):
    """As the docs of the first release showed it, with Accelerate's own class."""
    loading = DataLoaderConfiguration(dispatch_batches=False, use_seedable_sampler=True, data_seed=1)
    accelerator = Accelerator(
        cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2, dataloader_config=loading
    )
    model = accelerator.prepare_model(model, evaluation_mode=True)
    optimizer, loader, scheduler = accelerator.prepare(lion, loader, scheduler)
    thinwire.sync_model(model)

    done = 0
    if folder.exists():
        extra = thinwire.load(folder, model, optimizer)
        scheduler.load_state_dict(extra["scheduler"])
        done = extra["epochs"]
    for epoch in range(done, epochs):
        loader.set_epoch(epoch)
        for images, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        extra = {"scheduler": scheduler.state_dict(), "epochs": epoch + 1}
        thinwire.save(folder, model, optimizer, extra=extra)


def on_the_released_loop(rank, kind, folder):
    def run(epochs, name):
        model, seen = ConvNet(rank), []
        optimizer = optimizer_of(kind, model)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        loader = DataLoader(TensorDataset(*batch(0, size=64)), 4, shuffle=True)
        model.fc.register_forward_hook(
            lambda _, __, output: seen.append(
                (output.dtype, dist.group.WORLD._get_sequence_number_for_group())
            )
        )
        with own_settings():
            released_loop(model, optimizer, scheduler, loader, epochs, folder / name)
        return model, optimizer, seen

    model, optimizer, seen = run(2, "unbroken")
    run(1, "broken")
    resumed, resumed_optimizer, _ = run(2, "broken")
    assert same_bits(model.state_dict().values(), resumed.state_dict().values())
    assert optimizer.steps == resumed_optimizer.steps == 8
    dtypes, marks = zip(*seen, strict=True)
    assert set(dtypes) == {torch.bfloat16} and model.training
    if kind == "local_sgd":
        optimizer.sync()
    return torch.tensor(marks[8:]).diff().tolist(), list(map(raw_bytes, model.parameters()))


@every_kind
def test_the_released_loop_sends_no_gradients_and_resumes_exactly(pair, kind, tmp_path):
    (counts, weights), (_, other_weights) = pair(on_the_released_loop, kind, tmp_path)
    assert weights == other_weights != list(map(raw_bytes, ConvNet().parameters()))
    if kind == "local_sgd":  # of steps 5 to 7, the middle one ends a round
        assert counts[3] > 0 and not any(counts[:3] + counts[4:])
    else:
        assert counts == [0, 1, 0, 1, 0, 1, 0]


def on_habits(rank, kind):
    with own_settings():
        accelerator, model = Accelerator(cpu=True), ConvNet()
        model, optimizer = accelerator.prepare(model, optimizer_of(kind, model))
        with pytest.warns(ThinwireWarning, match="import Accelerator from thinwire.accelerate"):
            step(model, optimizer, rank)


@every_kind
def test_ddp_warns_with_the_remedy(pair, kind):
    pair(on_habits, kind)


def on_save_state(rank, kind, folder):
    def run(first, then):
        with own_settings():
            accelerator, model = Accelerator(cpu=True), ConvNet()
            optimizer = accelerator.prepare(optimizer_of(kind, model))
            model = accelerator.prepare_model(model, evaluation_mode=True)
            for _ in range(first):
                step(model, optimizer, rank)
            accelerator.save_state(folder) if first else accelerator.load_state(folder)
            accelerator.wait_for_everyone()
            for _ in range(then):
                step(model, optimizer, rank)
            return clones(model.state_dict().values())

    assert same_bits(run(4, 3), run(0, 3))
    if rank == 1:  # as if only the main process had called save_state
        next(folder.glob("optimizer_0_worker_1.*")).unlink()
        with pytest.raises(CheckpointError, match="state of worker 0, and worker 1 had its own"):
            run(0, 0)


@pytest.mark.parametrize("kind", [*KINDS, "streaming"])
def test_save_state_keeps_every_workers_momentum_weights_and_buffers(pair, kind, tmp_path):
    pair(on_save_state, kind, tmp_path)


@every_kind
def test_alone_prepare_and_save_state_keep_the_state_of_16_bit_weights(kind, tmp_path):
    model, twin = ConvNet().bfloat16(), ConvNet().bfloat16()
    optimizer, plain = optimizer_of(kind, model), optimizer_of(kind, twin)
    for _ in range(4):
        step(twin, plain, 0, torch.bfloat16)
    step(model, optimizer, 0, torch.bfloat16)
    with own_settings():
        accelerator = Accelerator(cpu=True)
        model, wrapper = accelerator.prepare(model, optimizer)
        accelerator.save_state(tmp_path)
        step(model, wrapper, 1, torch.bfloat16)
        accelerator.load_state(tmp_path)
        for _ in range(3):
            step(model, wrapper, 0, torch.bfloat16)
    assert optimizer.steps == 4 and same_bits(clones(model.parameters()), twin.parameters())
