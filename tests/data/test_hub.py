"""Data sets on a hub, which a small server on loopback stands in for."""

import gzip
import hashlib
import http.server
import json
import threading
import urllib.parse
import uuid

import datasets
import huggingface_hub
import pytest

from thinwire.data import Source, hub
from thinwire.data.rows import load_rows
from thinwire.errors import InputError, ThinwireWarning

COMMIT = "a" * 40
TEXTS = ["007", "NA", "null", "1.10", "2024-03-04"]
CSV = "text\n" + "\n".join(TEXTS)
both_ways = pytest.mark.parametrize("streaming", [False, True])


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        request = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        name = path.partition("/resolve/")[2].partition("/")[2]
        if self.server.failing and self.server.failing in path:
            self.answer(503)
        elif name in files:
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            content = files[name][int(first) : int(last or 2**30) + 1]
            self.answer(200, content, ETag=hashlib.sha1(files[name]).hexdigest())
        elif path.endswith((f"/tree/{COMMIT}", "/tree/main")):
            self.answer(200, json.dumps(entries).encode())
        elif "/paths-info/" in path:
            wanted = [entry for entry in entries if entry["path"] in urllib.parse.unquote(request)]
            self.answer(200, json.dumps(wanted).encode())
        elif path.startswith("/api/datasets/") and "/tree/" not in path:
            self.answer(200, json.dumps({"id": self.server.name, "sha": COMMIT}).encode())
        else:
            self.answer(404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.name, server.failing = f"lab/{uuid.uuid4().hex}", None
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "datasets.config.HF_ENDPOINT": address,
            "datasets.config.HF_HUB_OFFLINE": False,
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
            "datasets.config.USE_PARQUET_EXPORT": False,
            "huggingface_hub.constants.ENDPOINT": address,
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "huggingface_hub.hf_api.api.endpoint": address,
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "downloads"),
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": address
            + "/{repo_id}/resolve/{revision}/{filename}",
            "time.sleep": lambda _: None,  # between retries
        }.items():
            monkeypatch.setattr(name, value)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def publish(server, files, card=""):
    files = {"README.md": f"---\nlicense: mit\n{card}\n---\n", **files}
    server.files = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
    return server.name


def texts(name, split="train", streaming=False):
    return [row["text"] for row in load_rows(Source(hub=name, split=split), "sft", streaming=streaming)]


@both_ways
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("train.csv", "text\n007\n1.10\n", ["007", "1.10"]),
        ("train.tsv", CSV, TEXTS),
        ("train.jsonl.gz", gzip.compress(b'{"text": "2024-03-04"}\n'), ["2024-03-04"]),
        ("train.json", '[{"text": 1.10}]', ["1.10"]),
    ],
    ids=["csv", "tsv", "jsonl", "json"],
)
def test_text_stays_text(server, streaming, name, content, expected):
    assert texts(publish(server, {name: content}), streaming=streaming) == expected


@both_ways
def test_a_card_may_name_the_columns(server, streaming):
    card = "configs:\n- config_name: default\n  data_files: train.csv\n  names: [id, text]"
    name = publish(server, {"train.csv": "1,007\n2,NA\n"}, card)
    assert texts(name, streaming=streaming) == ["007", "NA"]


def test_splits_may_be_sliced_and_joined(server):
    name = publish(server, {"train.csv": CSV, "test.csv": "text\n08\n09"})
    assert texts(name, "train[:40%]") == TEXTS[:2]
    assert texts(name, "test+train[-2:]") == ["08", "09", *TEXTS[-2:]]
    assert texts(name, "all") == [*TEXTS, "08", "09"]
    assert [hub.has_split(Source(hub=name, split=split)) for split in ("test", "validation")] == [True, False]
    with pytest.raises(InputError, match="its splits are train, test"):
        texts(name, "validation[:1]")


@pytest.mark.parametrize("failing", ["/", "README.md", "/api/", "/tree/", "train.csv"])
@pytest.mark.parametrize(("streaming", "form"), [(False, "csv"), (True, "csv"), (False, "txt")])
def test_a_failing_hub_is_not_a_missing_file(server, streaming, form, failing):
    name, server.failing = publish(server, {f"train.{form}": CSV}), failing.replace("csv", form)
    with pytest.raises(InputError, match="503") as error:
        texts(name, streaming=streaming)
    assert "Check its name" not in str(error.value)


def test_a_failing_hub_is_not_a_missing_split(server):
    name, server.failing = publish(server, {"train.csv": CSV, "validation.csv": CSV}), "/tree/"
    with pytest.raises(InputError, match="503"):
        hub.has_split(Source(hub=name, split="validation"))


@pytest.mark.parametrize("outage", ["failing", "offline"])
def test_what_was_downloaded_is_read_without_the_hub(server, monkeypatch, outage):
    name = publish(server, {"train.csv": CSV})
    texts(name)
    server.failing = "/"
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", outage == "offline")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline")
    with pytest.warns(ThinwireWarning, match="as it was last downloaded"):
        assert texts(name) == TEXTS
