"""Odd keys, stalls, proxies and uploads that stopped halfway, against a scripted bucket."""

import ssl
import subprocess
from pathlib import Path

import pytest

from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.errors import SourceError, StoreError
from ortserve.storage.copy import is_selected
from ortserve.storage.downloads import Downloads
from ortserve.storage.store import Store
from tests.support.s3 import fetched, nobody
from tests.support.scripted_s3 import scripted_bucket

URL = "s3://models/all"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
DAY_S = 86_400


@pytest.fixture
def bucket(monkeypatch):
    """With keys, the library asks no metadata service for any."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-secret")
    monkeypatch.setenv("ORTSERVE_STORE_SECONDS", "0.01")
    with scripted_bucket() as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{running.address}")
        yield running


@pytest.mark.parametrize("bad", ["all//x", "all/b//x", "all/b//", "all/b/deep//x", "all/b/./x"])
def test_a_key_that_is_no_path_hides_no_other(bucket, logged_warnings, bad):
    names = {"0", "a.onnx", "b/0", "b/1/model.onnx", "b/deep/file", "b/model.yaml", "c/model.yaml"}
    for key in (bad, "all-other/a.onnx", *(f"all/{name}" for name in names)):
        bucket.put(key, b"1")
    store = Store(URL)
    assert store.files().keys() == store.files().keys() == names
    assert logged_warnings().count("is left out") == 1
    assert bad in logged_warnings()


def test_a_bad_key_that_cannot_be_passed_is_named(bucket):
    bucket.put("all//x", b"1")
    bucket.put("all/b//y", b"1")
    with pytest.raises(StoreError, match=r"'all/b//y' .* rename or delete it"):
        Store(URL).files()


def test_a_listing_that_times_out_is_tried_again(bucket, monkeypatch):
    monkeypatch.setattr("ortserve.storage.store._LIST_S", 1)
    bucket.put("all/m.onnx", b"graph")
    bucket.stalls = ["head"]
    assert list(Store(URL).files()) == ["m.onnx"]


@pytest.mark.parametrize("part", ["head", "body"])
def test_a_download_that_times_out_is_tried_again(bucket, monkeypatch, tmp_path, part):
    monkeypatch.setattr("ortserve.storage.store._TRANSFER_S", 1)
    bucket.put("all/m.onnx", b"graph")
    file = Store(URL).files()["m.onnx"]
    bucket.stalls = [part]
    assert Store(URL).download(file, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes() == b"graph"


def test_the_proxy_variable_is_followed(bucket, monkeypatch):
    bucket.put("all/m.onnx", b"graph")
    monkeypatch.setenv("AWS_ENDPOINT_URL", nobody())
    monkeypatch.setenv("AWS_PROXY_URL", f"http://{bucket.address}")
    assert list(Store(URL).files()) == ["m.onnx"]


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_certificate_is_trusted_only_when_it_is_named(bucket, monkeypatch, tmp_path, variable):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=s3"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*command.split(), *extensions], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with scripted_bucket(tls) as private:
        private.put("all/m.onnx", b"graph")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{private.address}")
        with pytest.raises(StoreError):
            Store(URL).files()
        monkeypatch.setenv(variable, str(tmp_path / "cert"))
        assert list(Store(URL).files()) == ["m.onnx"]


def upload(bucket, names, content, age_s=0):
    for name in names:
        bucket.put(f"all/{name}", content, age_s)
    return dict.fromkeys(names, content)


@pytest.mark.parametrize(
    ("first", "weights"),
    [
        (SHARDS[0], SHARDS[1]),
        ("tokenizer.json", "model.safetensors"),
        ("config.json", "pytorch_model.bin"),
        ("vocab.txt", "onnx/model.onnx"),
    ],
)
def test_an_upload_that_stopped_long_ago_still_waits_for_its_weights(bucket, tmp_path, first, weights):
    old = upload(bucket, ["config.json", first, weights], b"old", age_s=1300)
    assert fetched(URL, tmp_path) == old
    new = upload(bucket, [first], b"new", age_s=1200)
    assert fetched(URL, tmp_path) == old
    new |= upload(bucket, [weights], b"new")
    assert fetched(URL, tmp_path) == old | new


def test_a_server_without_a_copy_refuses_a_mix_until_the_weights_are_uploaded_again(bucket, tmp_path):
    files = upload(bucket, [SHARDS[1]], b"old", age_s=DAY_S) | upload(bucket, ["config.json", SHARDS[0]], b"new")
    with pytest.raises(SourceError, match=f"is from a later upload than {SHARDS[1]}"):
        fetched(URL, tmp_path)
    upload(bucket, [SHARDS[1]], b"old")
    assert fetched(URL, tmp_path) == files


def test_weights_may_come_alone_and_their_tokenizer_after_them(bucket, tmp_path):
    files = upload(bucket, ["config.json", "tokenizer.json", "model.safetensors"], b"old", age_s=DAY_S)
    assert fetched(URL, tmp_path) == files
    for name in ("model.safetensors", "tokenizer.json"):
        files |= upload(bucket, [name], b"new")
        assert fetched(URL, tmp_path) == files


def test_an_edit_of_model_yaml_waits_for_no_weights(bucket, tmp_path):
    files = upload(bucket, ["model.yaml", "config.json", "model.safetensors"], b"old", age_s=DAY_S)
    assert fetched(URL, tmp_path) == files
    files |= upload(bucket, ["model.yaml"], b"new")
    assert fetched(URL, tmp_path) == files


def test_one_models_unfinished_upload_is_no_problem_of_another(bucket, tmp_path):
    upload(bucket, [SHARDS[1]], b"old", age_s=DAY_S)
    upload(bucket, ["config.json", SHARDS[0]], b"new")
    downloads = Downloads(Settings(cache_dir=tmp_path))
    problems = [downloads.refresh(Selection([URL], only=[name])) for name in ("all", "other")]
    assert list(map(len, problems)) == [1, 0]
    assert [is_selected(Path(name), ["bert"]) for name in ("bert", "bert.onnx", "bert.large")] == [True, True, False]
