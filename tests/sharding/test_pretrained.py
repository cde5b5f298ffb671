"""Loading Hugging Face checkpoints shard by shard, against `from_pretrained`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.sharding.models import split_blocks, square
from tests.sharding.pretrained_folders import TOKENS, write
from tests.support.pool import on_ranks
from tests.support.toy import Toy, assert_close, weights
from thinwire import export
from thinwire.errors import CheckpointError, ThinwireWarning
from thinwire.sharding import shard
from thinwire.sharding.pretrained import PretrainedLoader


def exercise(model, rows):
    tokens = torch.tensor([TOKENS[row] for row in rows])
    text = model.eval().generate(tokens[:1], max_new_tokens=3, do_sample=False, pad_token_id=0).tolist()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.train()(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return text, weights(model)


def _load(rank, folder, stage):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    return exercise(shard(model, pretrained=folder, stage=stage, checkpoint_activations=True), [rank])


@pytest.mark.parametrize(
    ("kind", "stage"), [("neox, fp16, indexed", 3), ("neox, pickled", 1), ("gpt2, tied, no prefix", 2)]
)
def test_a_loaded_model_generates_and_trains_like_from_pretrained(kind, stage, tmp_path):
    expected = exercise(write(kind, tmp_path), [0, 1])
    assert_close(on_ranks(2, _load, tmp_path, stage)[0], expected)


def test_merged_experts_are_refused_with_a_remedy_that_works(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model = transformers.MixtralForCausalLM(config)
    with torch.device("meta"):
        empty = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="save_original_format=False"):
        PretrainedLoader(empty, tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    PretrainedLoader(empty, tmp_path)


def test_generation_settings_reach_the_export_unless_the_user_chose_others(tmp_path):
    source = write("neox, fp16, indexed", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4], "temperature": 0.6}')
    model = type(source)(source.config)
    PretrainedLoader(model, tmp_path)
    export(tmp_path / "export", model)
    settings = type(source).from_pretrained(tmp_path / "export").generation_config
    assert (settings.eos_token_id, settings.temperature) == ([3, 4], 0.6)

    model = type(source)(source.config)
    model.generation_config.eos_token_id = 7
    PretrainedLoader(model, tmp_path)
    assert model.generation_config.eos_token_id == 7


def write_toy(folder):
    state = {name: tensor.clone() for name, tensor in Toy().state_dict().items() if name != "embed.weight"}
    save_file(state, folder / "model.safetensors")


def empty_toy():
    with torch.device("meta"):
        return Toy()


def _load_split(rank, folder):
    mesh = square("shard", "tensor")
    return weights(shard(split_blocks(empty_toy(), mesh), mesh, pretrained=folder))


def test_slices_under_tensor_parallelism_with_ties_scalars_and_empty_shards(tmp_path):
    write_toy(tmp_path)
    assert_close(on_ranks(4, _load_split, tmp_path), [weights(Toy())] * 4, tolerance=0)


def _load_wrongly(rank, folder):
    def refused(reason, model, source=folder):
        with pytest.raises(CheckpointError, match=reason):
            shard(model, pretrained=source)

    refused("not a folder", empty_toy(), folder / "absent")
    model = empty_toy()
    model.extra = torch.nn.Linear(2, 2, device="meta")
    refused("lacks extra.weight, extra.bias", model)
    model.extra = torch.nn.Linear(2, 2)
    with pytest.warns(ThinwireWarning, match="keep the values"):
        shard(model, pretrained=folder)
    model = empty_toy()
    model.rare = torch.nn.Parameter(torch.empty(7, device="meta"))
    refused(r"rare is \(7,\) here, but \(6,\)", model)
    model = empty_toy()
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    refused("buffer table", model)

    file = folder / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items()} | {"spare": torch.ones(1)}, file)
    with pytest.warns(ThinwireWarning, match="no place for spare"):
        shard(empty_toy(), pretrained=folder)
    file.write_bytes(b"cut short")
    refused("cannot be read", empty_toy())
    file.unlink()
    refused("found none of", empty_toy())


def test_a_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path):
    write_toy(tmp_path)
    on_ranks(1, _load_wrongly, tmp_path)
