"""How models are loaded and cast, also on a machine whose hub does not answer."""

import hashlib
import http.server
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import trl
from accelerate.state import AcceleratorState
from huggingface_hub import HfApi, constants
from trl.trainer.utils import create_model_from_path

import thinwire
from tests.hf.trainers import build, dataset
from tests.support import tiny
from tests.support.fleet import free_address
from thinwire.errors import InputError, ThinwireWarning
from thinwire.hf import AsyncDPOTrainer
from thinwire.train import pretrained as models


def cache_model(repository, kind, revision, commit):
    tiny.save_model(kind, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    return str(repository / "snapshots" / commit)


@pytest.fixture
def questions(monkeypatch):
    """The names that the hub was asked about, in vain."""
    names = []

    def fail(name, **_):
        names.append(name)
        raise ConnectionError("no route")

    monkeypatch.setattr(models, "model_info", fail)
    yield names
    models._name_or_cached_folder.cache_clear()


def test_a_cached_model_loads_when_the_hub_cannot_be_reached(tmp_path, monkeypatch, questions):
    folder = cache_model(tmp_path / "models--lab--tiny", "gpt2", "main", "0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.warns(ThinwireWarning, match=r"cannot be reached \(no route\), so lab/tiny is read"):
        assert models.readable("lab/tiny") == folder
    assert models.load_model("lab/tiny").name_or_path == "lab/tiny"  # an adapter records its base by that
    tokenizer = models.load_tokenizer("lab/tiny")
    assert (tokenizer.eos_token, tokenizer.name_or_path) == ("<end>", "lab/tiny")
    assert models.readable("lab/other") == "lab/other" and questions == ["lab/tiny"]


def test_the_revision_and_the_cache_are_those_asked_for(tmp_path, questions):
    cache_model(tmp_path / "models--lab--tiny", "gpt2", "main", "0" * 40)
    cache_model(tmp_path / "models--lab--tiny", "llama", "v2", "1" * 40)
    with pytest.warns(ThinwireWarning, match="cannot be reached"):
        config = models.load_config("lab/tiny", revision="v2", cache_dir=str(tmp_path))
    assert config.model_type == "llama"
    assert models.readable("lab/tiny", revision="v3", cache_dir=str(tmp_path)) == "lab/tiny"


def test_a_cache_without_the_weights_is_no_substitute(tmp_path, questions):
    folder = cache_model(tmp_path / "models--lab--tiny", "gpt2", "main", "0" * 40)
    Path(folder, "model.safetensors").unlink()
    assert models.readable("lab/tiny", cache_dir=str(tmp_path)) == "lab/tiny"


@pytest.fixture
def hub(monkeypatch):
    """A hub on loopback that serves `hub.folder`, and answers 503 where a path ends with `hub.failing`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file = server.folder / self.path.rpartition("/")[2]
            data = file.read_bytes() if file.is_file() else b""
            status = 503 if self.path.endswith(server.failing) else 200 if data else 404
            self.send_response(status)
            headers = {
                "X-Repo-Commit": "0" * 40,
                "ETag": f'"{hashlib.sha256(data).hexdigest()}"',
                "Content-Length": len(data),
            }
            for name, value in {
                **headers,
                **({"X-Error-Code": "EntryNotFound"} if status == 404 else {}),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(models, "model_info", HfApi(address).model_info)
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=lambda _: None))
    yield server
    server.shutdown()
    server.server_close()
    models._name_or_cached_folder.cache_clear()


def test_a_failing_hub_gives_way_to_the_cache(tmp_path, hub):
    folder = cache_model(tmp_path / "models--lab--tiny", "gpt2", "main", "0" * 40)
    hub.folder, hub.failing = tmp_path, ""
    with pytest.warns(ThinwireWarning, match="503.* so lab/tiny is read from the cache"):
        assert models.readable("lab/tiny", cache_dir=str(tmp_path)) == folder


def test_a_hubs_failure_is_not_a_missing_file(tmp_path, hub, gpt2):
    hub.folder, hub.failing = Path(gpt2), "generation_config.json"
    with pytest.raises(InputError, match=r"failed to give generation_config.json \(.*503"):
        models.load_model("lab/tiny", cache_dir=str(tmp_path))
    assert models.load_config("lab/tiny", cache_dir=str(tmp_path)).n_embd == 32


def test_evaluating_in_16_bits_leaves_the_rotary_table(tmp_path):
    trainer = build("plain", tmp_path, model=tiny.model("llama"), bf16_full_eval=True)
    trainer.evaluate(dataset("plain").select([0]))
    exact = 10000 ** -(torch.arange(0, 32, 2) / 32)
    assert trainer.model.dtype == torch.bfloat16
    torch.testing.assert_close(trainer.model.model.rotary_emb.inv_freq, exact)
    assert trainer.model.float()(torch.arange(4)[None]).logits.dtype == torch.float32


@pytest.mark.parametrize("by_name", [False, True])
def test_an_elastic_trainer_never_has_trl_spread_a_model_over_the_gpus(tmp_path, llama, by_name):
    model = llama if by_name else models.load_model(llama)
    config = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    with (
        mock.patch("trl.trainer.dpo_trainer.create_model_from_path", wraps=create_model_from_path) as create,
        thinwire.ElasticGroup(free_address(), rank=0, world_size=1) as group,
    ):
        AsyncDPOTrainer(model, args=config, train_dataset=dataset("dpo"), group=group)
    AcceleratorState._reset_state(True)
    assert [call.kwargs.get("device_map", "auto") for call in create.mock_calls] == [None] * (1 + by_name)
