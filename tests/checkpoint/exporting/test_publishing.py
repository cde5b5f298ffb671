"""Replacing a model or a folder. What is on the disk after each file operation is what a kill would leave."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

import thinwire
from tests.support.ranks import same_bits
from thinwire.checkpoint import durable


def after_each_change(patch, check):
    def watched(plain):
        return lambda *args, **kwargs: (plain(*args, **kwargs), check())[0]

    for name in ("replace", "rename", "unlink"):
        patch.setattr(Path, name, watched(getattr(Path, name)))


def llama(seed, width):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "width", "has_links"),
    [
        (1500, 1500, 8, True),
        (1500, 1500, 8, False),
        (1500, 10**6, 8, True),
        (10**6, 1500, 8, True),
        (10**6, 10**6, 4, True),
        (1500, 800, 4, True),
    ],
)
def test_the_old_or_the_new_model_opens_at_every_instant(tmp_path, old_bytes, new_bytes, width, has_links):
    def check():
        opened = type(old).from_pretrained(tmp_path / "model").state_dict().values()
        seen.append([same_bits(opened, model.state_dict().values()) for model in (old, new)].index(True))

    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    old, new, seen = llama(0, 8), llama(1, width), []
    thinwire.export(tmp_path / "model", old, max_file_bytes=old_bytes)
    with pytest.MonkeyPatch.context() as patch:
        if not has_links:
            patch.setattr(Path, "hardlink_to", refuse)
        after_each_change(patch, check)
        thinwire.export(tmp_path / "model", new, max_file_bytes=new_bytes)
    assert seen == sorted(seen) and seen[-1] == 1
    thinwire.export(tmp_path / "fresh", new, max_file_bytes=new_bytes)
    replaced, fresh = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("model", "fresh"))
    assert replaced == fresh


def test_the_draft_of_a_killed_export_goes_and_that_of_a_running_one_stays(tmp_path):
    with durable.draft_in(tmp_path) as running:
        (dead := tmp_path / ".export-0123abcd").mkdir()
        (dead / "model.safetensors").write_bytes(b"half")
        thinwire.export(tmp_path, torch.nn.Linear(2, 2))
        assert running.exists() and not dead.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_a_replaced_folder_can_be_had_whole_at_every_instant(tmp_path):
    def check():
        if not is_checking:
            is_checking.append(True)
            copy = shutil.copytree(tmp_path / "run", tmp_path / f"killed{len(seen)}")
            durable.restore_folders(copy)
            seen.append((copy / "target" / "file").read_text())
            is_checking.clear()

    seen, is_checking = [], []
    for name, text in (("target", "old"), ("draft", "new")):
        (tmp_path / "run" / name).mkdir(parents=True)
        (tmp_path / "run" / name / "file").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        after_each_change(patch, check)
        durable.replace_folder(tmp_path / "run" / "draft", tmp_path / "run" / "target")
    assert seen == ["old", "new", "new"] and [p.name for p in (tmp_path / "run").iterdir()] == ["target"]
