"""Downloads, from a mock of the hub on loopback. Like some mirrors, it lacks a file, and cannot list a commit."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ortserve.child import Children
from ortserve.errors import SourceError

COMMIT = "a" * 40
NOT_MIRRORED = "extra.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_listing = self.path.startswith("/api/")
            status, headers = server.refuse(is_listing) or (
                200,
                {"ETag": f'"{hash(self.path)}"', "X-Repo-Commit": COMMIT},
            )
            described = [{"rfilename": name} for name in (*server.files, NOT_MIRRORED)]
            content = {"id": "org/m", "sha": COMMIT, "siblings": described}
            if "/tree/main" in self.path:
                content = [{"type": "file", "path": name, "size": 2, "oid": name} for name in server.files]
            elif "/tree/" in self.path or self.path.endswith(NOT_MIRRORED):
                status = 404
            body = json.dumps(content if is_listing else {}).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.refuse = ["config.json", "model.safetensors"], lambda is_listing: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        yield server
        server.shutdown()


def download(tmp_path):
    arguments = {"hub_id": "org/m", "revision": "main", "with_code": False}
    folder = tmp_path / Children().call("ortserve.builder.hub:download", arguments, print)["folder"]
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def test_a_gated_model_whose_files_are_refused_says_what_to_do(hub, tmp_path):
    hub.refuse = lambda is_listing: not is_listing and (401, {"X-Error-Code": "GatedRepo"})
    with pytest.raises(SourceError, match="accept its terms on the hub, and set HF_TOKEN"):
        download(tmp_path)


def test_a_busy_hub_is_asked_again_and_onnx_files_are_taken_when_there_are_no_weights(hub, tmp_path):
    refusals = [(429, {"Retry-After": 0})] * 2
    hub.refuse = lambda is_listing: refusals and refusals.pop()
    hub.files = ["config.json", "onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_int8.onnx"]
    assert download(tmp_path) == hub.files[:3]
    assert not refusals
