"""Disks that fail or refuse, saves that were killed, and copies that did not finish."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

import thinwire
from tests.checkpoint.runs import assert_load_fails, build, load_run, save_run
from tests.support import RELEASED
from tests.support import fleet as elastic
from tests.support.ranks import clones, momenta, same_bits
from thinwire.checkpoint import DiskError, folder, saving, state
from thinwire.errors import CheckpointError, NoCheckpointError, ThinwireWarning


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def save_all(workers, folder_of):
    def save(worker):
        thinwire.save(
            folder_of(worker), torch.nn.ParameterList(worker.params), worker.optimizer, extra=worker.steps
        )

    return elastic.run_all(workers, save)


def load_all(workers, folder_of):
    def load(worker):
        return thinwire.load(folder_of(worker), torch.nn.ParameterList(worker.params), worker.optimizer)

    return elastic.run_all(workers, load)


def fail(monkeypatch, phase, is_broken, code=errno.ENOSPC):
    owner, name = (saving, "save_file") if phase in ("worker", "shared") else (Path, phase)
    plain = getattr(owner, name)

    def failing(*args, **kwargs):
        path = args[1] if owner is saving else args[0]
        is_due = phase in path.name if owner is saving else phase != "replace" or path.name == "unfinished"
        if is_due and is_broken(path):
            raise OSError(code, os.strerror(code))
        return plain(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("phase", ["iterdir", "mkdir", "worker", "shared", "write_text", "replace"])
def test_an_elastic_run_saves_past_a_failed_disk_and_resumes(fleet, tmp_path, monkeypatch, phase):
    def own(worker):
        return tmp_path / f"host{worker.seed}"

    workers = elastic.train(fleet.found(3), 2)
    save_all(workers, own)
    before, _ = contents(tmp_path / "host0"), elastic.train(workers, 4)
    with monkeypatch.context() as patch:
        fail(patch, phase, lambda path: "host0" in path.parts, errno.EROFS)
        with pytest.warns(
            ThinwireWarning, match="worker 0: .*host0 could not be written: .*Read-only"
        ) as said:
            assert save_all(workers, own) == [None] * 3
    assert len(said) == 1 and contents(tmp_path / "host0") == before
    weights, kept = clones(workers[0].params), [momenta(worker.optimizer) for worker in workers]
    elastic.assert_each_step_once(elastic.train(workers, 6), 6)
    with pytest.warns(ThinwireWarning, match="host0 lacks snapshot-000002.*state of worker 1"):
        assert load_all(workers, own) == [4] * 3
    assert same_bits(weights, *(worker.params for worker in workers))
    assert all(same_bits(momenta(w.optimizer), kept[max(w.seed, 1)]) for w in workers)
    elastic.assert_identical(elastic.train(workers, 6))


@pytest.mark.parametrize("phase", ["worker", "shared"])
def test_on_a_shared_disk_another_takes_over_from_one_that_cannot_write(fleet, tmp_path, monkeypatch, phase):
    workers, failures = elastic.train(fleet.found(3), 2), iter([True])
    fail(
        monkeypatch,
        phase,
        lambda p: "worker-00000" in p.name or (phase == "shared" and next(failures, False)),
    )
    with pytest.warns(ThinwireWarning, match="worker 0: .*No space left"):
        assert save_all(workers, lambda _: tmp_path) == [None] * 3
    kept = [momenta(worker.optimizer) for worker in workers]
    with pytest.warns(ThinwireWarning, match="mean of that of workers 1, 2"):
        assert load_all(workers, lambda _: tmp_path) == [2] * 3
    torch.testing.assert_close(
        momenta(workers[0].optimizer), [(a + b) / 2 for a, b in zip(*kept[1:], strict=True)]
    )
    assert same_bits(momenta(workers[2].optimizer), kept[2])


def test_if_every_disk_fails_all_raise_and_can_go_on(fleet, tmp_path, monkeypatch):
    workers = elastic.train(fleet.found(2), 2)
    save_all(workers, lambda _: tmp_path)
    before = contents(tmp_path)
    fail(monkeypatch, "shared", lambda _: True)
    for error in save_all(workers, lambda _: tmp_path):
        assert isinstance(error, DiskError) and f"{tmp_path} could not be written" in str(error)
    assert contents(tmp_path) == before
    elastic.assert_each_step_once(elastic.train(workers, 4), 4)


def test_a_host_that_has_come_further_is_not_overruled(fleet, tmp_path):
    workers = elastic.train(fleet.found(2), 1)
    for _ in range(2):
        save_all(workers, lambda _: tmp_path / "0")
    save_all(elastic.train(workers, 3), lambda _: tmp_path / "1")
    with pytest.warns(ThinwireWarning, match="lacks snapshot-000001"):
        assert load_all(workers, lambda worker: tmp_path / str(worker.seed)) == [3, 3]


@pytest.mark.parametrize("name", ["checkpoint-v1", "checkpoint-v2", None])
def test_an_unfinished_copy_is_an_error_and_outlives_later_saves(tmp_path, name):
    if name:
        shutil.copytree(RELEASED / name, tmp_path, dirs_exist_ok=True)
    else:
        save_run(1, lambda _: tmp_path)
    [copy] = tmp_path.iterdir()
    (copy / "manifest.json").unlink()
    before = contents(copy)
    for path in (tmp_path, copy):
        with pytest.raises(CheckpointError, match=f"{copy.name}/manifest.json is missing") as raised:
            thinwire.load(path, *build())
        assert not isinstance(raised.value, FileNotFoundError) and folder.has_saved_state(path)
    for _ in range(2):
        save_run(1, lambda _: tmp_path)
    assert contents(copy) == before and len(list(tmp_path.iterdir())) == 2


def test_an_unfinished_copy_that_follows_a_whole_snapshot_outlives_later_saves(tmp_path):
    save_run(1, lambda _: tmp_path)
    [whole] = tmp_path.iterdir()
    copy = shutil.copytree(whole, tmp_path / "snapshot-000009-0123abcd")
    (copy / "manifest.json").unlink()
    before = contents(copy)
    with pytest.warns(ThinwireWarning, match=f"{copy.name} is not complete.*finish it"):
        thinwire.load(tmp_path, *build())
    for _ in range(2):
        save_run(1, lambda _: tmp_path)
    assert contents(copy) == before and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("trace", ["unfinished", ".shared.safetensors.0123abcd"])
def test_the_debris_of_a_killed_save_is_no_checkpoint_and_goes_before_the_next(tmp_path, monkeypatch, trace):
    (debris := tmp_path / "snapshot-000001-0123abcd").mkdir()
    for name in (trace, "worker-00000.safetensors"):
        (debris / name).write_bytes(b"half")
    with pytest.warns(ThinwireWarning, match="what a killed save left"), pytest.raises(NoCheckpointError):
        thinwire.load(tmp_path, *build())
    fail(monkeypatch, "worker", lambda _: debris.exists())
    save_run(1, lambda _: tmp_path)
    assert load_run(1, lambda _: tmp_path)[0][1].steps == 3


def test_a_manifest_that_has_changed_is_named(tmp_path):
    save_run(2, lambda _: tmp_path)
    [path] = tmp_path.rglob("manifest.json")
    path.write_text(path.read_text().replace('"step": 3', '"step": 7'))
    assert_load_fails(2, lambda _: tmp_path, "manifest.json is damaged")


def test_a_file_system_may_refuse_a_chmod_and_a_folders_fsync_but_not_lose_a_write(tmp_path, monkeypatch):
    def refuse(code):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "chmod", lambda *_, **__: refuse(errno.EPERM))
    monkeypatch.setattr(os, "fsync", lambda fd: Path(f"/dev/fd/{fd}").is_dir() and refuse(errno.EINVAL))
    [(model, _)] = save_run(1, lambda _: tmp_path / "run")
    thinwire.export(tmp_path / "model", model)
    assert same_bits(model.parameters(), load_run(1, lambda _: tmp_path / "run")[0][0].parameters())
    monkeypatch.setattr(os, "fsync", lambda _: refuse(errno.EIO))
    with pytest.raises(DiskError, match="Input/output error"):
        thinwire.save(tmp_path / "run", model, None)


def test_the_random_state_is_that_of_the_models_gpu(monkeypatch):
    generators = {0: "of the current one", 1: "of the model's"}
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: generators[device.index])
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda value, device: generators.update({device.index: value})
    )
    state.restore_random(state.capture_random(torch.device("cuda:1")), torch.device("cuda:0"))
    assert generators[0] == "of the model's"


def test_the_default_device_does_not_matter(tmp_path):
    def on_meta(action):
        with torch.device("meta"):
            return action()

    saved = save_run(2, lambda _: tmp_path / "two")
    model, optimizer = build(seed=1)
    with pytest.warns(ThinwireWarning, match="loaded by 1"):
        on_meta(lambda: thinwire.load(tmp_path / "two", model, optimizer))
    on_meta(lambda: thinwire.save(tmp_path / "one", model, optimizer))
    on_meta(lambda: thinwire.export(tmp_path / "model", model))
    twin, loaded = build(seed=2)
    on_meta(lambda: thinwire.load(tmp_path / "one", twin, loaded))
    mean = [(a + b) / 2 for a, b in zip(*(momenta(o) for _, o in saved), strict=True)]
    torch.testing.assert_close(momenta(loaded), mean)
    assert same_bits(twin.parameters(), saved[0][0].parameters())
