"""Models in an object store, against a real S3 server."""

import hashlib
import socket
import sys
from unittest import mock

import numpy as np
import onnx
import pytest

import ortserve
from ortserve.bundle.upkeep import list_entries
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.errors import ConfigError, SourceError, StoreError
from ortserve.storage.downloads import Downloads
from ortserve.storage.store import Store
from tests.support import tiny
from tests.support.in_process import fill_cache
from tests.support.s3 import fetched, nobody, s3_server
from tests.support.server import ortserve as command
from tests.support.server import serving, wait_until

pytestmark = pytest.mark.slow

QUICK = {"ORTSERVE_STORE_SECONDS": "0.1", "ORTSERVE_WATCH_SECONDS": "0.1"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def bucket(s3, monkeypatch):
    for name, value in (s3[0] | QUICK).items():
        monkeypatch.setenv(name, value)
    return s3[1]


def test_only_what_changed_is_downloaded_and_what_was_deleted_goes(bucket, tmp_path):
    large = bytes(range(256)) * 70_000  # more than one piece
    for key, content in {"a/model.yaml": b"1", "a/w é.bin": large, "a/empty": b"", "b/model.yaml": b"2"}.items():
        bucket.put(f"sync/{key}", content)
    bucket.put("sync-other/model.yaml", b"a neighbour with the same prefix")
    files = fetched("s3://models/sync/", tmp_path)
    assert files == {"a/model.yaml": b"1", "a/w é.bin": large, "a/empty": b"", "b/model.yaml": b"2"}
    bucket.put("sync/a/model.yaml", b"3")
    bucket.delete(["sync/b/model.yaml", "sync/a/empty"])
    with mock.patch.object(Store, "download", autospec=True, side_effect=Store.download) as download:
        assert fetched("S3://models/sync", tmp_path) == {"a/model.yaml": b"3", "a/w é.bin": large}
    assert [call.args[1].key for call in download.call_args_list] == ["sync/a/model.yaml"]
    assert [(x.source, x.size_bytes) for x in list_entries(tmp_path)] == [("sync", len(large) + 1)]


def test_a_model_that_changes_while_it_is_downloaded_is_not_taken(bucket, tmp_path):
    def download_beside_an_upload(store, file, to):
        bucket.put(f"moving/m/{late}", b"newer")
        return real_download(store, file, to)

    real_download = Store.download
    bucket.put("moving/m/model.yaml", b"old")
    assert fetched("s3://models/moving", tmp_path) == {"m/model.yaml": b"old"}
    for late in ("weights", "model.yaml"):
        bucket.put("moving/m/model.yaml", f"new, before {late}".encode())
        with mock.patch.object(Store, "download", download_beside_an_upload):
            assert fetched("s3://models/moving", tmp_path) == {"m/model.yaml": b"old"}
    assert fetched("s3://models/moving", tmp_path) == {"m/model.yaml": b"newer", "m/weights": b"newer"}


@pytest.mark.parametrize(("small", "weights"), [("a.onnx", "a.onnx.data"), ("b/config.json", "b/model.safetensors")])
def test_an_overwritten_model_waits_for_its_weights(bucket, tmp_path, small, weights):
    url, old = f"s3://models/{(prefix := f'over-{small[0]}')}", {small: b"old", weights: b"old"}
    for name, content in old.items():
        bucket.put(f"{prefix}/{name}", content)
    assert fetched(url, tmp_path) == old
    bucket.put(f"{prefix}/{small}", b"new")
    assert fetched(url, tmp_path) == old
    bucket.put(f"{prefix}/{weights}", b"new")
    assert fetched(url, tmp_path) == {small: b"new", weights: b"new"}


def test_a_store_that_hangs_is_waited_for_once_and_a_corrected_url_is_forgotten(bucket, tmp_path, monkeypatch):
    bucket.put("hangs/m.onnx", b"graph")
    bucket.put("hangs/n.onnx", b"graph")
    config = "versions: {a: {source: s3://models/hangs/m.onnx}, b: {source: s3://models/hangs/n.onnx}}"
    selection = Selection([str(tiny.write_model(tmp_path / "m", config))])
    Downloads(settings := Settings(cache_dir=tmp_path)).refresh(selection)
    monkeypatch.setattr("ortserve.storage.store._LIST_S", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        mock.patch.object(Store, "files", autospec=True, side_effect=Store.files) as listing,
    ):
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        (downloads := Downloads(settings)).refresh(selection)
        downloads.fetch_entry(selection.entries()[0].versions()["a"])
    assert (listing.call_count, len(downloads.failing)) == (1, 2)
    tiny.write_model(tmp_path / "m", "source: local.onnx")
    downloads.refresh(selection, is_poll=True)
    assert not downloads.failing


def test_a_request_loads_from_a_store_only_the_model_that_it_names(bucket, tmp_path, cache):
    for name in "abc":
        bucket.put(f"control/{name}.onnx", file := tiny.save_scaler(tmp_path / f"{name}.onnx"))
    bucket.put("control/half/bundle.json", b"{}")
    fill_cache(file, cache=cache, provider="cpu")
    flags = ("--provider", "cpu", "--model", "a", "--allow-control", "--api-key", "k")
    with serving("s3://models/control", *flags, cache=cache) as server:
        server.http.headers["Authorization"] = "Bearer k"
        assert [row["name"] for row in server.http.post("/v2/repository/index").json()] == ["a", "b", "c", "half"]
        assert server.http.post("/v2/repository/models/b/load").status_code == 200
        assert "not fully uploaded" in server.http.post("/v2/repository/models/half/load").json()["error"]
        assert (server.predict("b", [[1, 1, 1]]), "control/c.onnx" in server.log) == ([[2, 2, 2]], False)


def test_a_folder_with_checksums_is_taken_only_when_they_all_hold(bucket, tmp_path):
    files = {"config.json": b"{}", "sub/weights": b"right"}
    sums = "".join(f"{hashlib.sha256(content).hexdigest()}  ./{name}\r\n" for name, content in files.items())
    sums += f"{'0' * 64}  .gitattributes\n"  # which is never downloaded
    for name, content in (("SHA256SUMS", sums.encode()), ("config.json", b"{}"), ("sub/weights", b"wrong")):
        bucket.put(f"summed/{name}", content)
        with pytest.raises(SourceError, match="is not served, because it is not fully uploaded"):
            fetched("s3://models/summed", tmp_path)
    bucket.put("summed/sub/weights", b"right")
    assert files.items() < fetched("s3://models/summed", tmp_path).items()


def test_mistakes_are_named(bucket, tmp_path, monkeypatch):
    with pytest.raises(SourceError, match="there is nothing at s3://models/typo"):
        fetched("s3://models/typo", tmp_path)
    for url in ("s3://", "s3://models/../x", "s3://key:secret@models/x"):
        with pytest.raises(ConfigError, match="expected a URL such as") as refusal:
            fetched(url, tmp_path)
        assert "secret" not in str(refusal.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(StoreError, match=r"cannot list s3://models/x: .*403") as refusal:
        fetched("s3://models/x", tmp_path)
    assert "not-the-secret" not in str(refusal.value)
    monkeypatch.setitem(sys.modules, "obstore.exceptions", None)
    with pytest.raises(ConfigError, match=r"pip install 'ortserve\[cloud\]'"):
        fetched("s3://models/x", tmp_path)


@pytest.mark.usefixtures("own_cache")
def test_a_source_may_be_a_file_in_a_store(bucket, tmp_path, monkeypatch):
    model = onnx.load(tiny.save_scaler(tmp_path / "m.onnx", 3))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.full(3, 5, "f"), "k"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data", size_threshold=0)
    for name in ("m.onnx", "m.onnx.data"):
        bucket.put(f"files/{name}", tmp_path / name)
    folder = tiny.write_model(tmp_path / "local", "source: s3://models/files/m.onnx")
    for endpoint in (None, nobody()):
        if endpoint:
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with ortserve.load(folder, provider="cpu") as loaded:
            assert loaded.predict([[1, 1, 1]]) == [[5, 5, 5]]
    with pytest.raises(StoreError, match="cannot list s3://models/never-seen"):
        ortserve.load("s3://models/never-seen")


def test_build_to_a_store_and_serve_from_it(bucket, tmp_path, cache):
    def build(factor, out):
        fill_cache(file := tiny.save_scaler(tmp_path / "m.onnx", factor), cache=cache, provider="cpu")
        result = command("build", file, "--out", out, cache=cache, env=QUICK)
        return result.returncode, result.stdout + result.stderr

    bucket.put("taken/m/notes.txt", b"mine")
    assert "is not a bundle, so it is left alone" in build(2, "s3://models/taken")[1]
    assert build(2, "s3://models/prod")[0] == build(3, tmp_path / "next")[0] == 0
    *first, last = sorted((tmp_path / "next/m").iterdir(), key=lambda file: file.name == "bundle.json")
    flags = {"cache": cache, "env": QUICK}
    with serving("s3://models/prod", "--provider", "cpu", "--watch", **flags) as server:
        for file in first:
            bucket.put(f"prod/m/{file.name}", file)
            bucket.put(f"prod/second/{file.name}", file)
        server.wait_for_log("prod/m stays at its earlier copy, because it is not fully uploaded")
        server.wait_for_log("prod/second is not served, because it is not fully uploaded")
        assert "prod/second is not served" in command("serve", "s3://models/prod", "--port", 0, **flags).stderr
        assert (server.predict("m", [[1, 1, 1]]), server.post("second", [[1, 1, 1]]).status_code) == ([[2, 2, 2]], 404)
        bucket.put(f"prod/m/{last.name}", last)
        wait_until(lambda: server.predict("m", [[1, 1, 1]]) == [[3, 3, 3]])
        assert server.metric("ortserve_store_failures") == 0
    flags["env"] = QUICK | {"AWS_ENDPOINT_URL": nobody()}
    with serving("s3://models/prod", "--provider", "cpu", "--watch", **flags) as server:
        assert "using the cached copy" in server.log
        assert (server.predict("m", [[1, 1, 1]]), server.metric("ortserve_store_failures")) == ([[3, 3, 3]], 1)
