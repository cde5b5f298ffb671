"""Sharded checkpoints. The oracle is a whole tensor, gathered by torch or held by one process."""

import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, distribute_tensor

import thinwire
from tests.checkpoint.sharded_runs import WORKERS, Net, assert_same, build, mesh_of, on, train, wholes
from tests.support import RELEASED
from thinwire.checkpoint import saving
from thinwire.checkpoint.format import reader
from thinwire.errors import CheckpointError, ThinwireWarning


def saved(rank, layout, root, hosts="aaaa", kind="AdamW", more_steps=0):
    model, optimizer = build(layout, kind=kind)
    torch.manual_seed(rank // 2 if layout == "tensor" else rank)
    train(model, optimizer, 3)
    thinwire.save(root / hosts[rank], model, optimizer, extra=rank)
    train(model, optimizer, more_steps)
    return wholes(model, optimizer)


def loaded(rank, layout, root, hosts="aaaa", kind="AdamW", more_steps=0):
    model, optimizer = build(layout, seed=1, kind=kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        extra = thinwire.load(root / hosts[rank], model, optimizer)
    assert model.head.weight is model.embed.weight
    train(model, optimizer, more_steps)
    result = wholes(model, optimizer)
    train(model, optimizer, 1)  # the state has the layout that a step needs
    return result, extra, [str(w.message) for w in caught if w.category is ThinwireWarning]


def fails_to_load(rank, layout, root, hosts, match):
    model, optimizer = build(layout, seed=1)
    before = wholes(model, optimizer)
    with pytest.raises(CheckpointError, match=match):
        thinwire.load(root / hosts[rank], model, optimizer)
    assert_same(wholes(model, optimizer), before)


def stored_elements(folder, prefix):
    files = map(load_file, folder.rglob("blocks-*.safetensors"))
    return sum(block.numel() for file in files for name, block in file.items() if name.startswith(prefix))


@pytest.mark.parametrize(
    ("layout", "hosts", "kind"),
    [
        ("2", "aa", "AdamW"),
        ("3", "abc", "AdamW"),
        ("tensor", "abab", "AdamW"),
        ("hybrid", "abba", "AdamW"),
        ("replicas", "aaaa", "AdamW"),
        ("replicas", "aabb", "Lion"),
    ],
)
def test_a_resumed_run_with_dropout_equals_the_unbroken_one(tmp_path, layout, hosts, kind):
    expected = on(layout, saved, tmp_path, hosts, kind, 2)
    for rank, (result, extra, notices) in enumerate(on(layout, loaded, tmp_path, hosts, kind, 2)):
        assert_same(result, expected[rank])
        assert (extra, notices) == (rank, [])


@pytest.mark.parametrize(
    ("before", "afters"),
    [
        ("4", ["2", "plain", "3", "tensor", "replicas"]),
        ("tensor", ["plain", "3", "hybrid"]),
        ("plain", ["3", "tensor"]),
    ],
)
def test_another_mesh_gets_every_element_exactly(tmp_path, before, afters):
    expected = on(before, saved, tmp_path)[0]
    for after in afters:
        for result, extra, [notice] in on(after, loaded, tmp_path):
            assert_same(result, expected)
            assert extra == 0 and f"loaded by {WORKERS[after]}, with its shards split anew" in notice


@pytest.mark.parametrize(("kind", "after"), [("AdamW", "3"), ("Lion", "2"), ("Lion", "plain")])
def test_momentum_that_differed_between_replicas_becomes_its_mean(tmp_path, kind, after):
    first, _, second, _ = on("replicas", saved, tmp_path, "aaaa", kind)
    assert not torch.equal(first["up.weight/exp_avg"], second["up.weight/exp_avg"])
    mean = {name: ((t.double() + second[name].double()) / 2).to(t.dtype) for name, t in first.items()}
    for result, _, [notice] in on(after, loaded, tmp_path, "aaaa", kind):
        assert_same(result, mean)
        assert "mean" in notice


def test_a_replica_resumes_alone_from_its_own_disk(tmp_path):
    expected = on("replicas", saved, tmp_path, "aabb")[2]
    assert_same(on("3", loaded, tmp_path, "bbb")[0][0], expected)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_equal_blocks_are_stored_once_for_each_disk(tmp_path, hosts):
    on("replicas", saved, tmp_path, hosts)
    elements = sum(param.numel() for param in Net().parameters())
    for host in set(hosts):
        assert stored_elements(tmp_path / host, "model/") == elements
    assert stored_elements(tmp_path, "optimizer/") == 2 * 2 * elements


def bytes_hashed(rank, layout, root):
    sizes, plain = [], reader.hash_block
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "hash_block", lambda block: sizes.append(block.nbytes) or plain(block))
        thinwire.load(root / "a", build(layout)[0], None)
    return sum(sizes)


def test_the_blocks_that_are_needed_are_hashed_once_and_no_others(tmp_path):
    on("2", saved, tmp_path)
    assert sum(on("4", bytes_hashed, tmp_path)) == sum(param.nbytes for param in Net().parameters())


def test_a_block_on_another_disk_is_named_and_can_be_copied_in(tmp_path):
    expected = on("2", saved, tmp_path, "ab")[0]
    on("3", fails_to_load, tmp_path, "aaa", "blocks-00001.safetensors is missing: another host wrote it")
    shutil.copy(next((tmp_path / "b").rglob("blocks-00001.safetensors")), next((tmp_path / "a").iterdir()))
    assert_same(on("3", loaded, tmp_path, "aaa")[0][0], expected)


@pytest.mark.parametrize("name", ["blocks-00002.safetensors", "blocks.json"])
def test_a_bad_file_is_named_though_another_replica_has_that_shard(tmp_path, name):
    on("replicas", saved, tmp_path)
    [path] = tmp_path.rglob(name)
    data = path.read_bytes()
    for damage, content in [
        ("cut short", data[:-1]),
        ("damaged", data[:-1] + bytes([data[-1] ^ 1])),
        ("damaged", data[:8] + b"?" + data[9:]),
        ("missing", None),
    ]:
        path.unlink() if content is None else path.write_bytes(content)
        for layout in ("replicas", "2"):
            on(layout, fails_to_load, tmp_path, "aaaa", f"{name} is {damage}")


def refused_saves(rank, layout, root):
    def fill_up(path, *arguments):
        if path.name.startswith("blocks-00001"):
            raise OSError(28, "No space left on device")
        write(path, *arguments)

    (model, optimizer), write = build(layout), saving.write_tensors
    with pytest.raises(CheckpointError, match="incomplete: model/.* is sharded"):
        thinwire.save(root, model, optimizer, group=thinwire.SoloGroup())
    with pytest.raises(CheckpointError, match="extra/average is sharded"):
        thinwire.save(root, model, optimizer, extra={"average": model.gain})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="worker 1: .*No space"):
        patch.setattr(saving, "write_tensors", fill_up)
        thinwire.save(root, model, optimizer)
    optimizer.state[model.gain]["rows"] = distribute_tensor(torch.ones(4), mesh_of("shard"))
    with pytest.raises(CheckpointError, match="rows of parameter 0 cannot be saved"):
        thinwire.save(root, model, optimizer)
    model.scale = DTensor.from_local(torch.ones(2), mesh_of("shard"), [Partial()])
    with pytest.raises(CheckpointError, match="scale is a partial sum"):
        thinwire.save(root, model, None)


def test_a_save_that_cannot_be_whole_fails_on_all_and_keeps_the_last(tmp_path):
    on("2", saved, tmp_path)
    before = sorted(tmp_path.rglob("*"))
    on("2", refused_saves, tmp_path / "a")
    assert sorted(tmp_path.rglob("*")) == before


def opens_version_2(rank, layout):
    model = nn.Linear(2, 3, bias=False)
    if layout == "replicas":
        fully_shard(model, mesh=mesh_of("replica", "shard")["shard"])
    optimizer = torch.optim.SGD(model.parameters())
    assert thinwire.load(RELEASED / "checkpoint-v2", model, optimizer) == {"rank": rank}
    state, weight = wholes(model, optimizer), torch.arange(6.0).view(3, 2)
    assert torch.equal(state["weight"], weight)
    assert torch.equal(
        state["weight/momentum_buffer"], weight * (1.5 if layout == "plain" else rank // 2 + 1)
    )


def test_format_version_2_still_opens():
    """Two replicas of two shards saved it, with the weight times (replica + 1) as SGD's momentum."""
    on("replicas", opens_version_2)
    with pytest.warns(ThinwireWarning, match="saved by 4 workers"):
        on("plain", opens_version_2)
