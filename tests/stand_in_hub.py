"""A stand-in for the Hub on this machine, which serves the folders under its `root`."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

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
            files = [one for one in file.rglob("*") if one.is_file()]
            listed = [
                {"rfilename": str(f.relative_to(file)), "size": f.stat().st_size} for f in files
            ]
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": listed}).encode())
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
def empty_hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.gated, server.cut_at = tmp_path / "hub", [], False, None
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
