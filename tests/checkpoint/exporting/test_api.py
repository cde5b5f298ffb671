"""Exported folders, against what transformers itself writes and opens."""

import json
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.checkpoint.sharded_runs import assert_same, build, mesh_of, on
from tests.support.pool import on_ranks
from thinwire.checkpoint import export
from thinwire.checkpoint.exporting import api
from thinwire.errors import CheckpointError


def tiny(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 16, "intermediate_size": 12, "bos_token_id": 0, "eos_token_id": 1}
    if family == "mixtral":  # its experts are one tensor in memory, and many on disk
        sizes |= {"num_key_value_heads": 2, "num_local_experts": 3}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))


def tensors_in(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def export_sharded(rank, family, folder):
    model = tiny(family)
    for block in next(module for module in model.modules() if isinstance(module, nn.ModuleList)):
        fully_shard(block, mesh=mesh_of("shard"))
    fully_shard(model, mesh=mesh_of("shard"))
    export(folder, model, max_file_bytes=1000)


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "mixtral"])
def test_a_sharded_model_is_written_as_save_pretrained_writes_it(tmp_path, family):
    pytest.importorskip("transformers")
    ours, theirs, model = tmp_path / "ours", tmp_path / "theirs", tiny(family)
    on_ranks(2, export_sharded, family, ours)
    model.save_pretrained(theirs)
    assert_same(tensors_in(ours), tensors_in(theirs))
    for name in ("config.json", "generation_config.json"):
        assert json.loads((ours / name).read_text()) == json.loads((theirs / name).read_text())
    files = [load_file(path).values() for path in ours.glob("*.safetensors")]
    assert len(files) > 2 and all(len(file) == 1 or sum(t.nbytes for t in file) <= 1000 for file in files)
    opened, info = type(model).from_pretrained(ours, output_loading_info=True)
    assert not any(info.values())
    assert_same(opened.state_dict(), model.state_dict())
    assert (opened.lm_head.weight is opened.get_input_embeddings().weight) == (family == "gpt2")


def test_an_export_replaces_the_last_one_and_leaves_other_files(tmp_path):
    pytest.importorskip("transformers")
    model = tiny("gpt_neox")
    tokenizer = SimpleNamespace(save_pretrained=lambda folder: (folder / "tokenizer.json").write_text("{}"))
    (tmp_path / "notes.txt").touch()
    export(tmp_path, model, max_file_bytes=1000)
    export(tmp_path, model, dtype=torch.bfloat16, tokenizer=tokenizer)
    names = "config.json generation_config.json model.safetensors notes.txt tokenizer.json"
    assert sorted(path.name for path in tmp_path.iterdir()) == names.split()
    assert model.dtype == torch.float32 and model.config.to_dict() == tiny("gpt_neox").config.to_dict()
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), model.bfloat16().state_dict())
    export(tmp_path, model, max_file_bytes=1000)
    assert not (tmp_path / "model.safetensors").exists()


def export_module(rank, layout, folder):
    def gather(tensor):
        assert sum(whole() is not None for whole in gathered) == 0
        whole = plain(tensor).clone()
        gathered.append(weakref.ref(whole))
        return whole

    (model, _), plain, gathered = build(layout), api._gather, []
    if layout != "replicas" or rank >= 2:  # the other replica takes no part
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(api, "_gather", gather)
            export(folder, model)


@pytest.mark.parametrize("layout", ["plain", "3", "tensor", "hybrid", "replicas"])
def test_a_plain_module_becomes_its_state_dict_a_tensor_at_a_time(tmp_path, layout):
    on(layout, export_module, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    assert_same(tensors_in(tmp_path), build("plain")[0].state_dict())


def export_overflowing(rank, layout, folder):
    model, _ = build(layout)
    model.down.bias.detach().fill_(1e6)
    with pytest.raises(CheckpointError, match="down.bias has values too large for float16"):
        export(folder, model, dtype=torch.float16, max_file_bytes=100)
    with pytest.raises(CheckpointError, match="is a file"):
        export(folder / "model.safetensors", model)


def test_a_failure_reaches_every_rank_and_keeps_the_last_export(tmp_path):
    export(tmp_path, nn.Linear(2, 2))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    on("tensor", export_overflowing, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_mixed_dtypes_and_empty_tensors_are_written_whole(tmp_path):
    model = nn.BatchNorm1d(3)
    model.register_buffer("mask", torch.tensor([True, False, True]))
    model.register_buffer("nothing", torch.zeros(0, 2))
    export(tmp_path, model, dtype=torch.float16)
    assert_same(tensors_in(tmp_path), model.half().state_dict())


def test_a_dtype_that_safetensors_lacks_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="weight has dtype torch.complex128"):
        export(tmp_path, nn.Linear(2, 2, bias=False, dtype=torch.complex128))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("device", "options", "match"),
    [
        ("cpu", {"dtype": torch.int8}, "dtype must be a floating-point"),
        ("cpu", {"max_file_bytes": "5GB"}, "max_file_bytes must be"),
        ("cpu", {"tokenizer": "gpt2"}, "tokenizer must have save_pretrained"),
        ("meta", {}, "weight is on the meta device"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, device, options, match):
    with pytest.raises((ValueError, TypeError), match=match):
        export(tmp_path, nn.Linear(2, 2, device=device), **options)
    assert not any(tmp_path.iterdir())
