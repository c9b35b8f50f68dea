"""Versions side by side: their config, pinning, the traffic split, and Triton's layout."""

import asyncio
import json
import threading
from collections import Counter

import pytest
import torch
import transformers
import tritonclient.http as triton
import yaml
from hypothesis import given
from hypothesis import strategies as st

import ortserve
from ortserve.config.discovery import Selection
from ortserve.errors import ConfigError, NotReadyError, UnknownModelError
from ortserve.models.routes import ModelState
from tests.support import tiny
from tests.support.fakes import until
from tests.support.in_process import NoChildren
from tests.support.server import error_of, serving
from tests.support.server import ortserve as command
from tests.support.service import answer, factor, fail_for_good, reload, service_for, settled, start_reload

pytestmark = pytest.mark.anyio

TWO = "source: 2.onnx\nversions:\n  v1:\n  v2: {source: 3.onnx, traffic: %s}\n"


@pytest.fixture
def folder(tmp_path):
    for number in (2, 3, 4):
        tiny.save_scaler(tmp_path / f"m/{number}.onnx", number)
    return tiny.write_model(tmp_path / "m", TWO % 0.25)


def entry_of(folder):
    (entry,) = Selection([str(folder)]).entries()
    return entry


def test_top_level_keys_are_each_versions_defaults(folder):
    config = """
        source: 2.onnx
        backend: GPU
        batching: {max_size: 3}
        Versions:
          1:
          new: {Source: 3.onnx, provider: cpu, traffic: 10%}
          small: {precision: int8, shadow: 0.5}
    """
    entry = entry_of(tiny.write_model(folder, config)).with_keys({"tf32": True})
    loads = {name: each.config for name, each in entry.versions().items()}
    assert {name: (x.source, x.backend, x.precision, x.batching.max_size, x.tf32) for name, x in loads.items()} == {
        "1": ("2.onnx", "GPU", None, 3, True),
        "new": ("3.onnx", None, None, 3, True),
        "small": ("2.onnx", "GPU", "int8", 3, True),
    }
    assert entry.config.traffic == {"1": 0.9, "new": 0.1}


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ("{a: {}, b: {traffic: 10}}", "versions.b.traffic: expected a share from 0 to 1, such as 0.1 or 10%"),
        ("{a: {}, b: {shadow: nan}}", "versions.b.shadow: expected a share"),
        ("{a: {}, b: {traffic: 0.6}, c: {traffic: 0.6}}", "adds up to 1.2"),
        ("{a: {traffic: 0.5}, b: {traffic: 0.1}}", "takes what the others leave, which is 0.9"),
        ("{a: {trafic: 1}}", "the nearest valid one is 'traffic'"),
        ("{a: {default: true}}", "unknown key 'default'"),
        ("{../a: {}}", "a version's name"),
        ("[a, b]", "expected a name for each version"),
    ],
)
def test_a_wrong_split_is_explained(folder, versions, message):
    with pytest.raises(ConfigError, match=message):
        entry_of(tiny.write_model(folder, f"source: 2.onnx\nversions: {versions}"))


def test_each_version_needs_a_source(folder):
    with pytest.raises(ConfigError, match=r"versions\.b\.source"):
        entry_of(tiny.write_model(folder, "versions: {a: {source: 2.onnx}, b: {}}"))


def chosen(shares, key):
    return ModelState(None, versions={name: name for name in shares}, traffic=shares).choose(None, key)


@given(st.binary(min_size=1), st.floats(0.01, 0.5), st.floats(0, 0.3))
def test_a_version_that_gains_traffic_keeps_its_keys_in_any_order(key, share, gain):
    before = chosen({"a": 0.9 - share, "b": share, "c": 0.1}, key)
    assert chosen({"c": 0.1, "b": share, "a": 0.9 - share}, key) == before
    assert before != "b" or chosen({"a": 0.9 - share - gain, "b": share + gain, "c": 0.1}, key) == "b"


def test_keys_are_split_as_configured():
    shares = {"a": 0.7, "b": 0.29, "c": 0.01}
    counts = Counter(chosen(shares, b"user-%d" % number) for number in range(20_000))
    assert {name: count / 20_000 for name, count in counts.items()} == pytest.approx(shares, rel=0.15, abs=0.001)


async def test_moving_traffic_loads_nothing_and_fails_no_request(folder, cache):
    async def ask_all_the_time():
        while not done:
            assert await factor(service) in (2, 3)
            await asyncio.sleep(0)

    async with service_for(folder, cache) as service:
        done, served = False, service.routes.all_versions()
        asking = asyncio.create_task(ask_all_the_time())
        for share, factors in ((0.5, {2, 3}), (1, {3}), (0, {2})):
            assert await reload(service, tiny.write_model(folder, TWO % share))
            assert {await factor(service) for _ in range(60)} == factors
            assert len({await factor(service, key=b"ada") for _ in range(20)}) == 1
            assert [await factor(service, version=name) for name in ("v1", "v2")] == [2, 3]
        done = True
        await asking
        assert service.routes.all_versions() == served


async def test_a_rollback_neither_waits_for_another_version_nor_fails_with_it(folder, tmp_path):
    class Held(NoChildren):
        def call(self, function, arguments, *rest):
            assert arguments.get("name") != "4.onnx" or go.wait(30)
            return super().call(function, arguments, *rest)

    go = threading.Event()
    async with service_for(tiny.write_model(folder, TWO % 1), tmp_path / "cache", children=Held) as service:
        (folder / "4.onnx").write_text("junk")
        start_reload(service, tiny.write_model(folder, TWO % 0 + "  v3: {source: 4.onnx}"))
        await until(lambda: service.model.traffic == {"v1": 1})
        with pytest.raises(NotReadyError, match="version v3 of 'm' is not loaded"):
            await factor(service, version="v3")
        go.set()
        await settled(service)
        assert (await factor(service), service.model.error.startswith("version v3: ")) == (2, True)


async def test_a_rollback_needs_no_files_and_a_failed_edit_removes_no_version(folder, cache):
    async with service_for(tiny.write_model(folder, TWO % 1 + "  v3: {source: 4.onnx}"), cache) as service:
        (folder / "2.onnx").unlink()
        assert not await reload(service, tiny.write_model(folder, TWO % 0))
        assert (await factor(service), await factor(service, version="v3")) == (2, 4)


async def test_a_canary_whose_device_has_failed_counts_no_more_once_it_is_rolled_back(folder, cache, monkeypatch):
    async with service_for(folder, cache) as service:
        fail_for_good(service, service.model.versions["v2"], monkeypatch)
        assert service.routes.why_not_ready == "it is dead"
        (folder / "3.onnx").unlink()  # so that it cannot come back
        assert not await reload(service, tiny.write_model(folder, TWO % 0))
        assert (service.routes.why_not_ready, await factor(service)) == (None, 2)


@pytest.mark.slow
async def test_an_edited_version_gains_traffic_only_in_its_new_form(folder, cache):
    async with service_for(tiny.write_model(folder, TWO % 0), cache) as service:
        (folder / "3.onnx").write_text("junk")
        assert not await reload(service, tiny.write_model(folder, TWO % 1))
        assert await factor(service) == 2
        tiny.save_scaler(folder / "3.onnx", 4)
        assert await reload(service, folder)
        assert await factor(service) == 4
        assert await reload(service, tiny.write_model(folder, "versions: {v2: {source: 3.onnx}}"))
        with pytest.raises(UnknownModelError, match="no version 'v1'; it has v2"):
            await factor(service, version="v1")


@pytest.mark.slow
async def test_embeddings_share_traffic_only_if_their_vectors_agree(tmp_path, cache):
    folder = tmp_path / "m"
    tiny.save_text_model(folder / "a", transformers.BertModel, num_hidden_layers=1)
    other = transformers.BertModel.from_pretrained(folder / "a")
    torch.nn.init.normal_(other.embeddings.word_embeddings.weight)
    other.save_pretrained(folder / "b")
    tiny.wordpiece_tokenizer().save_pretrained(folder / "b")

    def config(same, different, more=""):
        versions = f"{{a: {{}}, same: {{tf32: true, traffic: {same}}}, b: {{source: ./b, traffic: {different}}}}}"
        return tiny.write_model(folder, f"source: ./a\ntask: embedding\nversions: {versions}\n{more}")

    async with service_for(config(0.5, 0), cache) as service:
        assert not await reload(service, config(0, 0.1))
        assert "the versions a and b cannot share traffic" in service.model.error
        assert {(await answer(service, "good")).answered_by.version for _ in range(40)} == {"a", "same"}
        assert await reload(service, config(0, 1))
        assert await reload(service, config(0, 0.1, "allow_mixed_vectors: true"))
    async with service_for(config(0, 0.1), cache) as service:
        assert service.routes.fatal_error


def triton_model(folder, config):
    for name in ("1", "2", "10", "011"):
        tiny.save_scaler(folder / name / "model.onnx", int(name) + 1)
    (folder / "12").mkdir()
    if config is not None:
        (folder / "config.pbtxt").write_text(config, "utf-8-sig", newline="\r\n")
    return folder


TRITON_CONFIG = """
name: "m"  # version_policy: { all {} }
platform: "onnxruntime_onnx"
max_batch_size: 8
input [{ name: "x", data_type: TYPE_FP32, dims: [ 3 ] }]
output [{ name: "y" data_type: TYPE_FP32 dims: 3 }]
instance_group  # two copies
[{ count: 2, kind: KIND_CPU }]
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
parameters { key: "intra_op_thread_count" value: { string_value: "0" } }
"""


@pytest.mark.parametrize(
    ("config", "versions"),
    [
        (None, ["10"]),
        (TRITON_CONFIG, ["10"]),
        (TRITON_CONFIG + "version_policy: { all: {}}", ["10", "2", "1"]),
        ("version_policy { latest { num_versions: 2 } }", ["10", "2"]),
        ("version_policy: { specific: { versions: [1, 2, 7]}}", ["2", "1"]),
    ],
)
def test_tritons_version_policy(tmp_path, config, versions):
    triton_model(tmp_path / "m", config)
    for target in (tmp_path, tmp_path / "m"):
        entry = entry_of(target)
        assert (entry.name, list(entry.versions()), entry.config.traffic) == ("m", versions, {versions[0]: 1})
    entry = entry_of(tiny.write_model(tmp_path / "m", "provider: cpu"))
    assert {name: each.config.provider for name, each in entry.versions().items()} == dict.fromkeys(versions, "cpu")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("version_policy: { specific: { versions: 7 }}", "no version that its version_policy selects"),
        ("version_policy { lastest {} }", "must have `latest`"),
        ('default_model_filename: "net.onnx"', r"no file such as 1/net\.onnx"),
        ("version_policy: {", r"config\.pbtxt"),
        ("sequence_batching { oldest {} }", "keeps no state"),
        ('input [{ name: "x" dims: [1] reshape: { shape: [] } }]', "reshape"),
    ],
)
def test_a_triton_config_that_would_be_served_wrongly_is_refused(tmp_path, config, message):
    with pytest.raises(ConfigError, match=message):
        entry_of(triton_model(tmp_path / "m", config))


def test_a_numbered_folder_does_not_turn_a_folder_of_models_into_one_model(tmp_path):
    tiny.write_model(tmp_path / "a", "source: org/model")
    tiny.save_scaler(tmp_path / "2024/model.onnx")
    assert entry_of(tmp_path).name == "a"
    (tmp_path / "a").rename(tmp_path / "7")
    assert entry_of(tmp_path).name == "7"


@pytest.mark.slow
def test_every_reply_log_line_and_metric_names_its_version(folder, cache):
    triton_model(folder.with_name("t"), TRITON_CONFIG + "version_policy: { latest: { num_versions: 2 }}")
    flags = ("--provider", "cpu", "--log-format", "json", "--watch")
    with serving(folder.parent, *flags, prepared=True, cache=cache) as server:
        body, post = {"inputs": [[1, 1, 1]]}, server.http.post
        tensors = {"inputs": [{"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 1, 1]}]}
        for reply in (post("/predict/m?version=v2", json=body), post("/predict/m", json=body | {"version": "v2"})):
            assert (reply.json()["version"], reply.json()["predictions"]) == ("v2", [[3, 3, 3]])
        reply = post("/v2/models/m/versions/v2/infer", json=tensors)
        assert (reply.json()["model_version"], reply.json()["outputs"][0]["data"]) == ("v2", [3, 3, 3])
        refused = post("/predict/m?version=v2", json={"inputs": [[1]]})
        assert (refused.status_code, refused.headers["x-model-version"]) == (422, "v2")
        assert "names both" in error_of(post("/predict/m?version=v2", json=body | {"version": "v1"}), 422)
        assert "it has v1, v2" in error_of(post("/predict/m?version=v3", json=body), 404)
        assert post("/v2/models/m/versions/1/infer", json=tensors).status_code == 404
        assert server.metric("ortserve_requests_total", model="m", version="v2", status="200") == 3
        assert server.metric("ortserve_request_seconds_count", model="m", version="v2") == 4
        lines = [json.loads(line) for line in server.log.splitlines() if '"request_id"' in line]
        assert [line["version"] for line in lines] == ["v2"] * 4 + [""] * 3

        def version_for(key):
            return post("/predict/m", json=body, headers={"X-Routing-Key": key}).json()["version"]

        first = [version_for(f"user {number}") for number in range(40)]
        assert (set(first), [version_for(f"user {number}") for number in range(40)]) == ({"v1", "v2"}, first)
        assert {name: x["traffic"] for name, x in server.status("m")["versions"].items()} == {"v1": 0.75, "v2": 0.25}
        assert server.http.get("/models/m?version=v2").json()["version"] == "v2"

        client = triton.InferenceServerClient(server.url.removeprefix("http://"))
        assert client.get_model_metadata("t")["versions"] == ["10", "2"]
        assert [client.is_model_ready("t", version) for version in ("10", "2", "1")] == [True, True, False]
        assert [row["version"] for row in client.get_model_repository_index()] == ["v1", "v2", "10", "2"]
        assert post("/predict/t", json=body | {"version": 2}).json()["predictions"] == [[3, 3, 3]]
        tiny.save_scaler(folder.with_name("t") / "12/model.onnx", 4)
        server.wait_for_log("t: version 12 is ready")
        assert (server.predict("t", [[1, 1, 1]]), client.is_model_ready("t", "2")) == ([[4, 4, 4]], False)


@pytest.mark.usefixtures("own_cache")
@pytest.mark.slow
def test_build_writes_every_version_and_load_opens_one(folder, cache, tmp_path):
    tiny.write_model(folder, TWO % 0.75 + "provider: cpu\nrollout: {inputs: 5}")
    for _ in range(2):  # the second replaces the first
        assert (result := command("build", folder, "--out", tmp_path / "out", cache=cache)).returncode == 0, result
    assert command("build", folder / "2.onnx", "--out", tmp_path / "built", cache=cache).returncode == 0
    refused = command("build", folder, "--name", "built", "--out", tmp_path, cache=cache)  # a folder of built models
    assert "is not a bundle, so it is left alone" in refused.stderr
    written = yaml.safe_load((tmp_path / "out/m/model.yaml").read_text())
    assert written["versions"]["v2"] == {"source": "./v2", "traffic": 0.75, "provider": "cpu"}
    assert written["rollout"] == {"inputs": 5}
    for keys, expected in (({}, ("v2", [[3, 3, 3]])), ({"version": "v1"}, ("v1", [[2, 2, 2]]))):
        with ortserve.load(tmp_path / "out/m", **keys) as model:
            assert (model.version, model.predict([[1, 1, 1]])) == expected
    with pytest.raises(ConfigError, match="no version 'v9'; it has v1, v2"):
        ortserve.load(folder, version="v9")
