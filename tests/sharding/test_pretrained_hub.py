"""Only a hub's "not found" means that a file is absent. The hub is a mock on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.sharding.pretrained_folders import write
from thinwire.errors import CheckpointError, ThinwireWarning
from thinwire.sharding.pretrained import PretrainedLoader

constants = pytest.importorskip("huggingface_hub.constants")
GENERATION = "generation_config.json"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.folder / self.path.rpartition("/")[2]
        content = path.read_bytes() if path.is_file() else b""
        failures = self.server.failures
        status = failures.get(path.name) or failures.get("all") or (200 if content else 404)
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content) if status == 200 else 0))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return content if status == 200 else b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.failures = tmp_path / "hub", {}
    server.model = write("neox, fp16, indexed", server.folder)
    (server.folder / GENERATION).write_text('{"eos_token_id": [3, 7]}')
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # between retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def stop_tokens(hub):
    model = type(hub.model)(hub.model.config)
    PretrainedLoader(model, "someone/model")
    return model.generation_config.eos_token_id


@pytest.mark.parametrize("status", [503, 429, 403])
@pytest.mark.parametrize("name", [GENERATION, "model.safetensors"])
def test_a_failure_is_not_absence(hub, name, status):
    hub.failures[name] = status
    with pytest.raises(CheckpointError, match=f"(?s){name}.*{status}"):
        stop_tokens(hub)
    hub.failures.clear()
    assert stop_tokens(hub) == [3, 7]


@pytest.mark.parametrize("exists", [True, False])
def test_the_cache_answers_for_a_hub_that_is_down(hub, exists):
    if not exists:
        (hub.folder / GENERATION).unlink()
    first = stop_tokens(hub)
    hub.failures["all"] = 503
    assert first == stop_tokens(hub) == ([3, 7] if exists else 0)


def test_offline_a_cache_with_only_weights_serves_with_a_warning(hub, monkeypatch):
    from huggingface_hub import hf_hub_download

    for path in hub.folder.glob("model*"):
        hf_hub_download("someone/model", path.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(ThinwireWarning, match=GENERATION):
        assert stop_tokens(hub) == 0
