"""Checkpoints of Lightning's Trainer keep every worker's state."""

import contextlib
import shutil

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

import thinwire
from tests.lightning.modules import Module, bits, in_order, loader, loss_of, trainer
from thinwire.errors import CheckpointError, InputError, ThinwireWarning

pytestmark = pytest.mark.slow


def fit(model, data, path=None, **options):
    trainer(**options).fit(model, data, loader(), ckpt_path=path)
    return bits(model)


def resume(rank, folder, method, processes):
    def run(path=None, **options):
        data = loader(
            shuffle=True, num_workers=processes, multiprocessing_context="fork" if processes else None
        )
        return fit(Module(method, dropout=0.2), data, path, max_epochs=3, **options)

    unbroken = run(callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)])
    return unbroken, run(folder / "epoch=1.ckpt")


@pytest.mark.parametrize(("method", "processes"), [("lion", 1), ("local", 0), ("streaming", 0)])
def test_a_resumed_run_equals_an_unbroken_one(lightning_pair, tmp_path, method, processes):
    (unbroken, first), (_, second) = lightning_pair(resume, tmp_path, method, processes)
    assert first == second == unbroken


class Stateful:
    """A loader that can resume. Each worker's begins at another batch, and each pass draws a seed."""

    def __init__(self):
        self.batches, self.taken = list(in_order()), 2 * dist.get_rank()

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        torch.rand(())
        return self

    def __next__(self):
        self.taken += 1
        return self.batches[self.taken % len(self)]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def resume_in_mid_epoch(rank, folder):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=4)
    unbroken = fit(Module("streaming", dropout=0.2), Stateful(), callbacks=[saver])
    return unbroken, fit(Module("streaming", dropout=0.2), Stateful(), folder / "step=8.ckpt")


def test_each_worker_resumes_at_its_own_place_in_an_epoch(lightning_pair, tmp_path):
    (unbroken, first), (_, second) = lightning_pair(resume_in_mid_epoch, tmp_path)
    assert first == second == unbroken


class Scored(Module):
    """The second worker would rank the epochs otherwise."""

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.log("score", [[1.0, 4.0, 2.0, 9.0], [4.5, 1.5, 2.5, 9.5]][self.global_rank][self.current_epoch])


def keep_the_best(rank, folder, save_last):
    saver = ModelCheckpoint(folder, "{score:.1f}", "score", save_top_k=2, save_last=save_last)
    run = trainer(max_epochs=4, callbacks=[saver])
    run.fit(model := Scored("streaming"), loader(), loader())
    names = sorted(path.name for path in folder.iterdir())
    trainer(max_epochs=3).fit(
        again := Scored("streaming"), loader(), loader(), ckpt_path=folder / "last.ckpt"
    )
    return names, model.validated, bits(again)


@pytest.mark.parametrize("save_last", [True, "link"])
def test_top_k_last_and_inference(lightning_pair, tmp_path, save_last):
    (names, validated, resumed), (_, _, others) = lightning_pair(keep_the_best, tmp_path, save_last)
    files = ["score=1.0.ckpt", "score=2.0.ckpt", "last.ckpt"]
    folders = [f"{name}.workers" for name in files if not (tmp_path / name).is_symlink()]
    assert names == sorted(files + folders) and resumed == others
    assert all(len(list(part.iterdir())) == 1 for part in tmp_path.glob("*.workers/*"))
    for name in folders:
        shutil.rmtree(tmp_path / name)
    assert bits(Scored.load_from_checkpoint(tmp_path / "score=2.0.ckpt")) == validated[2]


def evaluate_the_best(rank, folder):
    run = trainer(max_epochs=3, callbacks=[ModelCheckpoint(folder, "{score:.1f}", "score")])
    run.fit(model := Scored("streaming"), loader(), loader())
    run.validate(model, loader(), ckpt_path="best", verbose=False)
    return model.validated


def test_the_best_model_replaces_the_common_weights_after_fit(lightning_pair, tmp_path):
    for best, _, last, evaluated in lightning_pair(evaluate_the_best, tmp_path):
        assert evaluated == best != last


class Personal(Module):
    """Each worker has a head of its own, which AdamW trains."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        thinwire.keep_local(self.net[-1])

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(loss_of(self.net, batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return thinwire.Lion(self.net[:-1].parameters()), torch.optim.AdamW(self.net[-1].parameters())


class Rotation(Callback):
    """Saves to a relative path, which ModelCheckpoint would replace by the first worker's."""

    def on_train_epoch_end(self, trainer, _):
        trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")
        if trainer.current_epoch:
            trainer.strategy.remove_checkpoint(f"{trainer.current_epoch - 1}.ckpt")


def on_two_disks(rank, folder):
    (disk := folder / str(rank)).mkdir()
    with contextlib.chdir(disk):
        unbroken = fit(Personal(), loader(), max_epochs=3)
        fit(Personal(), loader(), callbacks=[Rotation()])
        resumed = fit(Personal(), loader(), "1.ckpt", max_epochs=3)
    return unbroken, resumed, sorted(path.name for path in disk.iterdir())


def test_hosts_with_their_own_disks_and_heads(lightning_pair, tmp_path):
    first, second = lightning_pair(on_two_disks, tmp_path)
    for unbroken, resumed, names in (first, second):
        assert resumed == unbroken and names == ["1.ckpt", "1.ckpt.workers"]
    assert first[0] != second[0]


class FullDisk(TorchCheckpointIO):
    is_full = False

    def save_checkpoint(self, *args, **kwargs):
        if self.is_full:
            raise OSError("no space left")
        super().save_checkpoint(*args, **kwargs)


def fail_to_overwrite(rank, path):
    io = FullDisk()

    class Saver(Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.save_checkpoint(path)
            io.is_full = True

    with pytest.raises(CheckpointError, match="on worker 0: no space left"):
        fit(Module(), loader(), callbacks=[Saver()], plugins=io)
    return fit(Module(), loader(), path), fit(Module(), loader())


def test_a_failed_save_raises_on_all_and_spares_the_last_checkpoint(lightning_pair, tmp_path):
    for resumed, unbroken in lightning_pair(fail_to_overwrite, tmp_path / "last.ckpt"):
        assert resumed == unbroken


def save_after_fit(rank, folder):
    run = trainer()
    run.fit(model := Module("streaming"), loader())
    run.save_checkpoint(folder / "run" / "final.ckpt")
    if rank == 0:
        shutil.copy(folder / "run" / "final.ckpt", folder)
    dist.barrier()
    with pytest.raises(CheckpointError, match="is missing on worker 0: to resume, keep the folder"):
        fit(Module("streaming"), loader(), folder / "final.ckpt")
    with pytest.warns(ThinwireWarning, match="is missing"):
        trainer().validate(alone := Module(), loader(), ckpt_path=folder / "final.ckpt", verbose=False)
    with pytest.raises(FileNotFoundError):
        fit(Module(), loader(), folder / "none.ckpt")
    with pytest.raises(CheckpointError, match="each worker's optimizer state is in final.ckpt.workers"):
        fit(Module("streaming"), loader(), folder / "final.ckpt", strategy="ddp")
    return bits(model), bits(alone)


def resume_alone(path):
    with pytest.warns(ThinwireWarning, match="saved by 2 workers and is loaded by 1"):
        (run := trainer(devices=1, max_epochs=3)).fit(Module("streaming"), loader(), ckpt_path=path)
    return run.optimizers[0].steps


def test_the_file_alone_evaluates_and_the_folder_resumes_on_fewer_workers(lightning_pair, tmp_path):
    for final, evaluated in lightning_pair(save_after_fit, tmp_path):
        assert evaluated == final
    assert resume_alone(tmp_path / "run" / "final.ckpt") == 12 + 12


def test_a_remote_folder_is_refused_before_training():
    with pytest.raises(InputError, match="memory://runs must be a local or mounted path"):
        trainer(devices=1, callbacks=[ModelCheckpoint("memory://runs")]).fit(Module(), loader())
