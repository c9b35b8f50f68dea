"""The Open Inference Protocol, through tritonclient."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support import tiny
from tests.support.server import running
from tests.support.tiny import TEXTS
from tests.support.triton import ROWS, column
from tests.support.zoo import ROOT


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as connected:
        yield connected


def tensors(binary=True, **arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


def test_health_metadata_config_and_index(client, server):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("double", "1")) == (True,) * 3
    assert not any(map(client.is_model_ready, ("absent", "headless")))
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("double")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert client.get_model_config("bert")["input"][0] == {
        "name": "text",
        "data_type": "TYPE_STRING",
        "dims": [1],
        "optional": False,
    }
    states = {each["name"]: each["state"] for each in client.get_model_repository_index()}
    assert (states["double"], states["headless"]) == ("READY", "UNAVAILABLE")
    with pytest.raises(InferenceServerException, match="--watch"):
        client.load_model("double")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_the_default_call(client, server, compression):
    counted = server.metric("ortserve_requests_total", model="double", status="200")
    result = client.infer("double", tensors(x=ROWS), request_id="7", request_compression_algorithm=compression)
    np.testing.assert_array_equal(result.as_numpy("y"), ROWS * 2)
    assert (result.get_response()["id"], result.get_response()["model_version"]) == (
        "7",
        server.status("double")["version"],
    )
    assert server.metric("ortserve_requests_total", model="double", status="200") == counted + 1


@pytest.mark.parametrize("binary", [True, False])
def test_several_tensors_in_json_and_binary_mixed(client, server, binary):
    ids = np.array([[1, 2, 3, 4], [9, 8, 7, 6]])
    outputs = [triton.InferRequestedOutput("top", binary), triton.InferRequestedOutput("states", not binary)]
    result = client.infer("sequence", tensors(binary, ids=ids) + tensors(gain=ROWS), outputs=outputs)
    native = server.predict(
        "sequence", [{"ids": a, "gain": b} for a, b in zip(ids.tolist(), ROWS.tolist(), strict=True)]
    )
    np.testing.assert_allclose(result.as_numpy("states"), [each["states"] for each in native], atol=1e-6)
    assert (result.as_numpy("top").tolist(), result.as_numpy("last")) == ([4, 9], None)


@pytest.mark.parametrize("binary", [True, False])
def test_texts_are_bytes(client, server, binary):
    result = client.infer("bert", tensors(binary, text=column(*TEXTS)))
    native = server.predict("bert", TEXTS)
    assert result.as_numpy("label").tolist() == [[each["label"].encode() for each in row] for row in native]
    np.testing.assert_allclose(result.as_numpy("score"), [[each["score"] for each in row] for row in native], atol=1e-5)
    vectors = client.infer("embedder", tensors(binary, text=column(*TEXTS).ravel())).as_numpy("embedding")
    np.testing.assert_allclose(vectors, server.predict("embedder", TEXTS), atol=1e-5)


def test_images_questions_entities_and_hooks(client, server):
    Image.new("RGB", (40, 30), "teal").save(file := io.BytesIO(), "PNG")
    best = server.http.post("/predict/resnet", content=file.getvalue()).json()["predictions"][0][0]
    assert (
        client.infer("resnet", tensors(image=column(file.getvalue()))).as_numpy("label")[0, 0].decode() == best["label"]
    )
    answer = client.infer("answerer", tensors(question=column("a"), context=column(" dog")))
    assert [answer.as_numpy(name).item() for name in ("answer", "start", "end")] == [b"dog", 1, 4]
    assert answer.as_numpy("score").item() == pytest.approx(
        server.predict("answerer", {"question": "a", "context": " dog"})[0]["score"]
    )
    entities = client.infer("tagger", tensors(text=column(TEXTS[2]))).as_numpy("entities")
    assert json.loads(entities.item()) == server.predict("tagger", TEXTS[2])[0]
    hooked = client.infer("hooked", tensors(input=column('{"width": 1, "height": 2, "depth": 3}')))
    assert json.loads(hooked.as_numpy("output").item())["girth"] == 12


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ({"z": ROWS}, {}, r"expected the inputs \['x'\]"),
        ({"x": ROWS.astype(np.float64)}, {}, "FP32"),
        ({"x": ROWS.T}, {}, r"must have \[3\]"),
        ({"x": ROWS * np.nan}, {}, "NaN"),
        ({"x": np.zeros((3000, 3), np.float32)}, {}, "max_inputs"),
        ({"x": ROWS}, {"model_version": "2"}, "no version"),
        ({"x": ROWS}, {"sequence_id": 5}, "sequence_id"),
        ({"x": ROWS}, {"outputs": [triton.InferRequestedOutput("z")]}, "no output"),
        ({"x": ROWS}, {"outputs": [triton.InferRequestedOutput("y", class_count=2)]}, "classification"),
    ],
)
def test_errors_reach_the_client_with_their_cause(client, inputs, options, cause):
    with pytest.raises(InferenceServerException, match=cause):
        client.infer("double", tensors(**inputs), **options)


@settings(max_examples=150)
@given(st.sampled_from(["double", "bert"]), st.data())
def test_a_damaged_binary_body_is_never_our_fault(server, model, data):
    inputs = tensors(x=ROWS) if model == "double" else tensors(text=column("good", "bad"))
    body, json_length = triton.InferenceServerClient.generate_request_body(inputs)
    start = data.draw(st.integers(0, len(body)))
    damaged = body[:start] + data.draw(st.binary(max_size=4)) + body[start + data.draw(st.integers(0, 4)) :]
    headers = {"Inference-Header-Content-Length": str(json_length + data.draw(st.sampled_from([0, 0, 0, -1, 1, 999])))}
    response = server.http.post(f"/v2/models/{model}/infer", content=damaged, headers=headers)
    assert response.status_code == 200 or (response.status_code == 400 and isinstance(response.json()["error"], str))


@pytest.mark.parametrize("model", ["digits", "bert"])
def test_perf_analyzer(server, model):
    if not shutil.which("perf_analyzer"):
        pytest.skip("perf_analyzer is not on PATH")
    answered = server.metric("ortserve_requests_total", model=model, status="200")
    command = ["perf_analyzer", "-m", model, "-u", server.url.removeprefix("http://"), "--request-count", "20"]
    command += ["--input-data", "zero"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "Throughput" in result.stdout, result.stderr
    assert server.metric("ortserve_requests_total", model=model, status="200") == answered + 20


def test_the_kserve_runtime_serves_its_storage_under_the_services_name(tmp_path, cache):
    (container,) = yaml.safe_load((ROOT / "deploy/k8s/kserve-runtime.yaml").read_text())["spec"]["containers"]
    tiny.write_model(tiny.save_scaler(tmp_path / "mnt/models/m.onnx").parent, "source: m.onnx\nprovider: cpu")
    line = shlex.join(container["command"] + container["args"]).replace("{{.Name}}", "my-service")
    line = re.sub(r"=\d+", "=0", re.sub("/(mnt|cache)/", rf"{tmp_path}/\1/", line))
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with running(shlex.split(line), cache=cache, env=env) as server:
        assert server.http.get(container["readinessProbe"]["httpGet"]["path"]).status_code == 200
        assert server.http.get("/v2/models/my-service/ready").json() == {"name": "my-service", "ready": True}
