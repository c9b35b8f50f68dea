import re
import shlex
import subprocess
import urllib.request

import pytest

from tests.support import tiny
from tests.support.server import error_of, serving


def test_the_model_comes_from_the_path_the_body_or_the_default(server):
    answer = server.http.post("/predict", json={"inputs": "good"}).json()
    assert (answer["model"], answer["version"], answer["truncated"]) == ("bert", server.status("bert")["version"], [])
    assert server.http.post("/predict", json={"model": "double", "inputs": [[1, 1, 1]]}).json()["model"] == "double"
    assert "names both" in error_of(server.http.post("/predict/bert", json={"model": "gpt2", "inputs": "a"}), 422)


@pytest.mark.parametrize("path", ["/predict/embedder", "/predictions/embedder"])
def test_top_k_is_refused_where_it_means_nothing(server, path):
    response = server.http.post(f"{path}?top_k=2", content='{"inputs": "good"}')
    assert (response.is_client_error, "top_k" in response.text) == (True, True)


def test_the_warnings_of_the_log_are_shown_without_paths(server):
    messages = [each["message"] for each in server.http.get("/models").json()["warnings"]]
    assert any(each.startswith("headless is optional, and is not served") for each in messages)
    assert "/tmp/" not in "".join(messages)


def test_top_k(server):
    assert server.predict("bert", "good", top_k=1)[0] == server.predict("bert", "good")[0][:1]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "empty"),
        (b'{"inputs": "a"', 400, "not valid JSON"),
        (b"[" * 100_000, 413, "max_json_depth"),
        (b"\x00\x01binary", 415, "takes JSON, not files"),
        (b'["a"]', 422, "JSON object"),
        (b"{}", 422, "inputs: this field is required"),
        (b'{"input": "a"}', 422, "unknown field 'input'"),
        (b'{"inputs": []}', 422, "empty"),
        (b'{"inputs": "a", "model": 3}', 422, "model"),
        (b'{"inputs": "a", "model": "nope"}', 404, "bert"),
        (b'{"inputs": "a", "parameters": {"top_k": 0}}', 422, "parameters.top_k"),
        (b'{"inputs": "a", "parameters": {"topk": 1}}', 422, "parameters.topk"),
        (b'{"inputs": "a", "parameters": 1}', 422, "parameters"),
        (b'{"inputs": [' + b'"a",' * 3000 + b'"a"]}', 413, "2048"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_have_the_status_and_name_the_cause(server, body, status, message):
    assert message in error_of(server.http.post("/predict", content=body), status)


def test_json_saved_by_a_windows_editor(server):
    response = server.http.post("/predict/double", content=b'\xef\xbb\xbf\r\n{"inputs":\r\n[[1, 2, 3]]}\r\n')
    assert response.json()["predictions"] == [[2, 4, 6]]


def test_an_offer_of_http2_is_declined_and_the_body_still_read(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    for _ in range(2):
        response = server.http.post("/predict/double", json={"inputs": [[1, 2, 3]]}, headers=headers)
        assert response.json()["predictions"] == [[2, 4, 6]]


def test_an_early_refusal_reaches_a_client_that_sends_everything_first(server):
    with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
        urllib.request.urlopen(f"{server.url}/predict/absent", bytes(20_000_000))
    refusal.value.close()


def test_unknown_routes_use_the_error_shape(server):
    assert "/docs" in error_of(server.http.get("/nothing"), 404)
    assert "/docs" in error_of(server.http.get("/predict"), 405)
    assert "no model" in error_of(server.http.get("/models/nothing"), 404)


def test_optional_failures_leave_the_server_ready(server):
    assert [server.http.get(f"/health/{kind}").status_code for kind in ("live", "ready")] == [200, 200]
    assert {model["state"] for model in server.http.get("/models").json()["models"]} == {"ready", "failed"}


def test_every_openapi_example_works(server):
    tried = {}
    for path, operations in server.http.get("/openapi.json").json()["paths"].items():
        operation = operations.get("post", {})
        given = {
            each["name"]: each.get("example", each["schema"].get("default")) for each in operation.get("parameters", ())
        }
        query = {name: value for name, value in given.items() if value is not None and f"{{{name}}}" not in path}
        content = operation.get("requestBody", {}).get("content", {})
        for name, example in content.get("application/json", {}).get("examples", {}).items():
            tried[path, name] = server.http.post(path.format(**given), params=query, json=example["value"])
    # TEI's routes at the root say which URL to use instead, since several models fit them here.
    assert not {key: x.text for key, x in tried.items() if not (x.is_success or "use the base URL /hf/" in x.text)}
    for name in ("bert", "embedder", "resnet", "sequence", "hooked", "answerer", "digits"):
        assert {("/predict", name), (f"/predict/{name}", name), (f"/v2/models/{name}/infer", name)} <= tried.keys()
    assert {"/predict/{model}", "/v2/models/{model}/infer", "/v1/embeddings", "/v2/rerank"} <= {
        path for path, _ in tried
    }


def test_the_printed_curl_line_works(server):
    line = server.wait_for_log(r"curl .*")[0]
    assert '"model":"bert"' in subprocess.run(shlex.split(line), capture_output=True, text=True).stdout


def test_metrics_count_each_phase(server):
    names = [f"ortserve_{phase}_seconds_count" for phase in ("encode", "queue", "inference", "request")]
    names.append("ortserve_batch_size_sum")
    before = [server.metric(name, model="double") for name in names]
    refused = server.metric("ortserve_requests_total", model="double", status="422")
    server.predict("double", [[1, 2, 3]])
    assert [server.metric(name, model="double") - 1 for name in names] == before
    server.post("double", [[1]])
    assert server.metric("ortserve_requests_total", model="double", status="422") == refused + 1
    execution = server.status("double")["execution"]
    assert server.metric("ortserve_model_info", model="double", provider=execution["provider"], precision="fp32") == 1


def test_a_clients_text_never_becomes_a_label(server):
    server.post("made-up-name", "a")
    assert "made-up-name" not in server.http.get("/metrics").text


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("guarded")
    tiny.save_scaler(folder / "quick.onnx")
    tiny.write_model(folder / "slow", "source: ../quick.onnx\nbatching: {max_size: 8, max_wait_ms: 30000}")
    env = {"ORTSERVE_PROVIDER": "cpu"}
    with serving(folder, "--api-key", "sesame", prepared=True, cache=cache, env=env) as running:
        running.http.headers["Authorization"] = "Bearer sesame"
        yield running


@pytest.mark.parametrize("header", ["", "Bearer wrong", "sesame", "Basic sesame"])
def test_the_key_guards_models_and_metrics_but_not_health(guarded, header):
    headers = {"Authorization": header}
    for path in ("/models", "/models/quick", "/metrics", "/any/other"):
        assert "Bearer" in error_of(guarded.http.get(path, headers=headers), 401)
    assert "Bearer" in error_of(guarded.http.post("/predict/quick", json={"inputs": [[1, 2, 3]]}, headers=headers), 401)
    for path in ("/health/live", "/health/ready", "/docs", "/openapi.json"):
        assert guarded.http.get(path, headers=headers).status_code == 200
    assert "sesame" not in guarded.log


def test_several_models_without_a_default_need_a_name(guarded):
    assert re.search("quick, slow", error_of(guarded.http.post("/predict", json={"inputs": [[1, 2, 3]]}), 422))


def test_max_wait_holds_a_lone_row_until_its_deadline_but_not_a_full_batch(guarded):
    assert "timeout_ms" in error_of(guarded.post("slow", [[1, 2, 3]], timeout_ms=50), 504)
    assert guarded.predict("slow", [[1, 2, 3]] * 8, timeout_ms=20_000) == [[2, 4, 6]] * 8
    assert guarded.metric("ortserve_batch_size_count", model="slow") == 1
    assert guarded.metric("ortserve_batch_size_sum", model="slow") == 8


@pytest.mark.parametrize(
    "path", ["/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v2/models/quick/infer", "/v2/repository/index"]
)
def test_the_key_guards_every_protocol(guarded, path):
    assert guarded.http.post(path, json={}, headers={"Authorization": ""}).status_code == 401
    assert guarded.http.post(path, json={}).status_code in (200, 400)
