import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import thinwire
from tests.checkpoint.runs import assert_load_fails, build, everything, load_run, save_run, train
from tests.support import RELEASED
from tests.support.interpreters import forked
from tests.support.ranks import clones, momenta, noise, run_ranks, same_bits
from thinwire.checkpoint import saving
from thinwire.errors import CheckpointError, ThinwireWarning


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("hosts", ["a", "aaa", "abc", "abab"])
def test_a_resumed_run_equals_the_unbroken_one_whoever_shares_a_disk(tmp_path, hosts, dtype):
    def unbroken(rank, group):
        model, optimizer = build(group, dtype=dtype)
        train(model, optimizer, rank, 5)
        thinwire.save(tmp_path / hosts[rank], model, optimizer, extra=rank)
        return train(model, optimizer, rank, 10)

    def resumed(rank, group):
        model, optimizer = build(group, seed=1, dtype=dtype)
        assert thinwire.load(tmp_path / hosts[rank], model, optimizer) == rank
        assert optimizer.steps == 5 and model[2].weight is model[0].weight
        return train(model, optimizer, rank, 10)

    expected = run_ranks(len(hosts), unbroken)
    assert all(map(same_bits, expected, run_ranks(len(hosts), resumed)))
    assert len(hosts) == 1 or not same_bits(*expected)
    assert len(list(tmp_path.rglob("shared.safetensors"))) == len(set(hosts))


def test_weights_are_stored_once_and_momentum_for_each(tmp_path):
    save_run(2, lambda _: tmp_path)
    [snapshot] = tmp_path.iterdir()
    shared, own = (set(load_file(snapshot / f"{name}.safetensors")) for name in ("shared", "worker-00001"))
    assert "model/0.weight" in shared - own and "model/2.weight" not in shared | own
    assert {"optimizer/state/0/exp_avg", "model/1.running_mean"} <= own - shared
    assert {path.stat().st_mode for path in snapshot.iterdir()} == {
        (snapshot / "manifest.json").stat().st_mode
    }


@pytest.mark.parametrize("size", [1, 2, 6])
def test_another_worker_count_takes_the_mean_momentum_and_says_so(tmp_path, size):
    saved = save_run(4, lambda _: tmp_path)
    with pytest.warns(ThinwireWarning, match=f"saved by 4 workers and is loaded by {size}.*mean"):
        loaded = load_run(size, lambda _: tmp_path)
    mean = [torch.stack(column).mean(0) for column in zip(*(momenta(o) for _, o in saved), strict=True)]
    for model, optimizer, extra in loaded:
        assert same_bits(model.state_dict().values(), saved[0][0].state_dict().values())
        torch.testing.assert_close(momenta(optimizer), mean)
        assert (optimizer.steps, extra) == (3, {"rank": 0})


def test_surviving_hosts_resume_from_their_own_folders(tmp_path):
    saved = save_run(3, lambda rank: tmp_path / str(rank))
    with pytest.warns(ThinwireWarning, match="loaded by 2"):
        loaded = load_run(2, lambda rank: tmp_path / str(rank + 1))
    assert all(
        same_bits(momenta(new[1]), momenta(old[1])) for new, old in zip(loaded, saved[1:], strict=True)
    )
    assert_load_fails(4, lambda rank: tmp_path / str(rank), "missing on worker 3.*needs a copy")
    assert_load_fails(
        3, lambda rank: tmp_path / str(2 - rank), "worker-00000.safetensors is missing: another host"
    )


@pytest.mark.parametrize("size", [3, 2])
@pytest.mark.parametrize("name", ["worker-00002.safetensors", "shared.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "cut short", "damaged"])
def test_a_bad_file_is_named_on_all_workers(tmp_path, size, name, damage):
    save_run(3, lambda _: tmp_path)
    [path] = tmp_path.rglob(name)
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[:-1] + (b"" if damage == "cut short" else bytes([data[-1] ^ 1])))
    assert_load_fails(size, lambda _: tmp_path, f"{name} is {damage}")


@pytest.mark.parametrize(
    ("edit", "match"),
    [
        (lambda text: text.replace('"version": 2', '"version": 99'), "format version 99.*upgrade"),
        (lambda text: text[:40], "manifest.json is damaged"),
        (lambda text: "[]", "manifest.json is damaged"),
    ],
)
def test_a_bad_manifest_is_named(tmp_path, edit, match):
    save_run(1, lambda _: tmp_path)
    [path] = tmp_path.rglob("manifest.json")
    path.write_text(edit(path.read_text()))
    assert_load_fails(1, lambda _: tmp_path, match)


def test_no_checkpoint_is_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        thinwire.load(tmp_path / "absent", *build())


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    save_run(1, lambda _: tmp_path)
    model, _ = build(seed=1)
    before = clones(model.parameters())
    wider = torch.nn.Sequential(*model[:2], torch.nn.Linear(6, 7))
    for candidate, optimizer, match in [
        (model, torch.optim.AdamW(model.parameters()), "no AdamW state"),
        (model, thinwire.Lion(list(model.parameters())[::-1]), "other parameters, groups or order"),
        (wider, None, r"2.weight has shape \(7, 6\)"),
        (model[:2], None, "2.weight is only in the checkpoint"),
    ]:
        with pytest.raises(CheckpointError, match=match):
            thinwire.load(tmp_path, candidate, optimizer)
    assert same_bits(before, model.parameters())


@pytest.mark.parametrize("failing", ["worker-00001", "shared"])
def test_a_full_disk_on_one_host_keeps_the_last_checkpoint_on_all(tmp_path, monkeypatch, failing):
    def fill_up(tensors, path, metadata):
        if failing in path.name and path.parts[-3] == "1":
            path.write_bytes(b"half")
            raise OSError(28, "No space left on device")
        save_file(tensors, path, metadata)

    def worker(rank, group):
        model, optimizer = build(group)
        train(model, optimizer, rank, 5)
        with pytest.raises(CheckpointError, match="on worker 1: .*No space left"):
            thinwire.save(tmp_path / str(rank), model, optimizer)
        train(model, optimizer, rank, 6)

    save_run(2, lambda rank: tmp_path / str(rank))
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(saving, "save_file", fill_up)
    run_ranks(2, worker)
    assert sorted(tmp_path.rglob("*")) == before
    assert [optimizer.steps for _, optimizer, _ in load_run(2, lambda rank: tmp_path / str(rank))] == [3, 3]


def test_a_snapshot_that_only_some_hosts_committed_is_passed_over(tmp_path):
    for steps in (3, 4):
        save_run(2, lambda rank: tmp_path / str(rank), steps, keep=2)
    max((tmp_path / "1").rglob("manifest.json")).unlink()
    with pytest.warns(ThinwireWarning, match="not complete on all workers"):
        loaded = load_run(2, lambda rank: tmp_path / str(rank))
    assert [optimizer.steps for _, optimizer, _ in loaded] == [3, 3]


KILLED_SAVES = """
import itertools, os, shutil, signal, sys, torch, thinwire
torch.set_num_threads(1)
model = torch.nn.Linear(2, 2)
for countdown in itertools.count(1):
    folder = f"{sys.argv[1]}/{countdown}"
    thinwire.save(folder, model, None, extra="old")
    if not os.fork():
        calls = itertools.count(1)
        def die(event, _):
            if event.startswith(("open", "os.")) and event != "os.kill" and next(calls) == countdown:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        thinwire.save(folder, model, None, extra="new")
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@forked()
def test_a_kill_at_any_file_operation_leaves_a_whole_checkpoint(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_SAVES, tmp_path], check=True)
    model, folders = torch.nn.Linear(2, 2), sorted(tmp_path.iterdir(), key=lambda path: int(path.name))
    found = [thinwire.load(path, model, None) for path in folders]
    assert found == sorted(found, reverse=True) and min(Counter(found).values()) > 5 and len(set(found)) == 2
    for path in folders:
        thinwire.save(path, model, None)
        assert len(list(path.iterdir())) == 1


def test_keep_removes_only_our_own_old_snapshots(tmp_path):
    (tmp_path / "snapshot-notes").mkdir()
    model, optimizer = build()
    for number in range(4):
        thinwire.save(tmp_path, model, optimizer, extra=number, keep=2)
    older, newer, foreign = sorted(tmp_path.iterdir())
    assert foreign.name == "snapshot-notes"
    assert [thinwire.load(path, model, optimizer) for path in (older, newer, tmp_path)] == [2, 3, 3]


def test_extra_comes_back_with_its_types(tmp_path):
    model, optimizer = build()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    plain = {
        "scheduler": scheduler.state_dict(),
        1: (None, True, "naïve\n", float("-inf"), 2**70, b"\0", {3}),
        "tensor": {"dict": []},
    }
    whole = torch.arange(6)
    arrays = {1: whole[:2], "1": whole[1::2], "empty": torch.zeros(0), "numpy": np.arange(3, dtype=np.uint32)}
    thinwire.save(tmp_path, model, optimizer, extra=[plain, arrays])
    loaded_plain, loaded_arrays = thinwire.load(tmp_path, model, optimizer)
    assert loaded_plain == plain and type(loaded_plain["scheduler"]["milestones"]) is Counter
    assert [value.tolist() for value in loaded_arrays.values()] == [[0, 1], [1, 3, 5], [], [0, 1, 2]]
    assert loaded_arrays["numpy"].dtype == np.uint32


def test_peek_gives_the_newest_extra_without_a_model(tmp_path):
    assert thinwire.checkpoint.peek(tmp_path) is None
    for epoch in (1, 2):
        thinwire.save(tmp_path, *build(), extra={"epoch": epoch}, keep=2)
    assert thinwire.checkpoint.peek(tmp_path)["extra"] == {"epoch": 2}


def test_what_needs_pickle_is_refused_on_all_workers(tmp_path):
    def worker(rank, group):
        with pytest.raises(CheckpointError, match="worker 1: extra/hook is a function"):
            thinwire.save(tmp_path, *build(group), extra={"hook": build if rank else None})

    run_ranks(2, worker)
    assert not any(tmp_path.iterdir())


def test_random_state_is_restored(tmp_path):
    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    model, optimizer = build()
    thinwire.save(tmp_path, model, optimizer)
    expected = draw()
    thinwire.load(tmp_path, model, optimizer)
    assert draw() == expected


def test_any_torch_optimizer_and_a_compiled_model(tmp_path):
    (model, _), (twin, _) = build(), build(seed=1)
    optimizer, twin_optimizer = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(twin.parameters())
    model(noise(5, 6, seed=0)).sin().sum().backward()
    optimizer.step()
    thinwire.save(tmp_path, torch.compile(model), optimizer)
    thinwire.load(tmp_path, twin, twin_optimizer)
    assert same_bits(everything(model, optimizer), everything(twin, twin_optimizer))


def test_weights_that_differ_between_workers_are_all_kept_and_pointed_out(tmp_path):
    with pytest.warns(ThinwireWarning, match="different weights"):
        run_ranks(2, lambda rank, group: thinwire.save(tmp_path, *build(group, seed=5 + rank)))
    for rank, (model, *_) in enumerate(load_run(2, lambda _: tmp_path)):
        assert same_bits(model.parameters(), build(seed=5 + rank)[0].parameters())


def test_saving_into_a_snapshot_is_refused_and_a_users_manifest_is_no_snapshot(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    model, optimizer = build()
    thinwire.save(tmp_path, model, optimizer, extra="ours")
    assert thinwire.load(tmp_path, model, optimizer) == "ours"
    with pytest.raises(CheckpointError, match="is one snapshot"):
        thinwire.save(next(tmp_path.glob("snapshot-*")), model, optimizer)


def test_format_version_1_still_opens_whole():
    """Two workers saved it after one step of 0.25 from bf16 ones, with gradients of rank + 1."""

    def worker(rank, group):
        model = torch.nn.Linear(3, 1, bias=False, dtype=torch.bfloat16)
        optimizer = thinwire.Lion(model.parameters(), group=group)
        assert thinwire.load(RELEASED / "checkpoint-v1", model, optimizer) == {"epoch": (7, rank)}
        state = optimizer.state[model.weight]
        assert model.weight.tolist() == [[0.75] * 3] and state["exp_avg"].tolist() == [[(rank + 1) / 2] * 3]
        assert state["residual"].tolist() == [[-(2**14)] * 3]  # the decay of 2^-10, in units of 2^-24
        assert (optimizer.steps, optimizer.param_groups[0]["betas"]) == (1, (0.9, 0.5))

    run_ranks(2, worker)


def test_weights_that_are_meant_to_differ_are_kept_without_a_word(tmp_path):
    def worker(rank, group):
        model, optimizer = build(group)
        model[1].weight.data.fill_(rank)
        thinwire.keep_local(model[1])
        thinwire.save(tmp_path, model, optimizer)

    run_ranks(2, worker)
    assert [model[1].weight[0].item() for model, *_ in load_run(2, lambda _: tmp_path)] == [0, 1]
