"""Downloads, with the real client against a stand-in for the Hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import ditlab
from support import NAMES, assert_is_tiny, random_vae, save_legacy_pipeline, stock_tiny

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        repo, _, name = path.removeprefix("/api/models").strip("/").partition(f"/resolve/{COMMIT}/")
        file = hub.root / repo / name
        if not (hub.root / repo).is_dir():
            self.reply(401, code="RepoNotFound")
        elif not name:
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT}).encode())
        elif hub.gated:
            self.reply(401, code="GatedRepo")
        elif not file.is_file():
            self.reply(404, code="EntryNotFound")
        else:
            self.reply(200, file.read_bytes())

    do_HEAD = do_GET

    def reply(self, status, body=b"", code=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.gated, server.cut_at = tmp_path / "hub", [], False, None
    save_legacy_pipeline(server.root / "facebook" / "DiT-XL-2-256")
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("source", ["xl-256", " XL-256", "facebook/DiT-XL-2-256"])
def test_downloads_once_then_asks_no_server(hub, source):
    assert ditlab.class_names(ditlab.load_dit(source)) == NAMES
    assert not any("vae" in path for path in hub.requests)
    hub.requests.clear()
    model = ditlab.load_dit(source, device="cpu")
    assert_is_tiny(model)
    assert ditlab.class_names(model) == NAMES
    assert hub.requests == []


def test_a_sharded_transformer_alone(hub):
    stock_tiny().save_pretrained(hub.root / "me" / "dit", max_shard_size="200KB")
    assert_is_tiny(ditlab.load_dit("me/dit", device="cpu"))


@pytest.mark.parametrize("name", ["ema", "mse"])
def test_vae_names(hub, name):
    original = random_vae()
    original.save_pretrained(hub.root / "stabilityai" / f"sd-vae-ft-{name}")
    ditlab.load_vae(name)
    hub.requests.clear()
    loaded = ditlab.load_vae(name, device="cpu")
    torch.testing.assert_close(loaded.state_dict(), original.state_dict())
    assert hub.requests == []


def test_a_broken_download_never_passes_for_whole(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.cut_at = 10_000
    for _ in range(2):
        with pytest.raises(OSError, match=r"Could not download.*try again"):
            ditlab.load_dit("xl-256")
    hub.cut_at = None
    assert_is_tiny(ditlab.load_dit("xl-256", device="cpu"))


def test_gated(hub):
    hub.gated = True
    with pytest.raises(PermissionError, match=r"accept its terms.*DiT-XL-2-256.*hf auth login"):
        ditlab.load_dit("xl-256")


def test_unknown_repository(hub):
    with pytest.raises(FileNotFoundError, match=r"DiT-XL-2-512.*spelling"):
        ditlab.load_dit("xl-512")


def test_a_repository_without_the_model(hub):
    with pytest.raises(FileNotFoundError, match="holds no diffusers vae"):
        ditlab.load_vae("facebook/DiT-XL-2-256")


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(OSError, match=r"not cached.*network"):
        ditlab.load_dit("xl-256")


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"not cached.*HF_HUB_OFFLINE"):
        ditlab.load_vae()
