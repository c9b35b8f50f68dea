"""Keys, TLS, logs and response headers."""

import json
import re
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from tests.support import tiny
from tests.support.server import error_of, ortserve, serving


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    folder, authority, client = tmp_path_factory.mktemp("secure"), trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    (folder / "key").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    tiny.save_scaler(folder / "m.onnx")
    config = "source: model.py\noptional: true\ninputs: {x: {shape: [1]}}"
    tiny.write_model(folder / "noisy", config, model="print('chatter')\nraise ValueError('no good')")
    flags = ["--api-key-file", folder / "key", "--ssl-certfile", folder / "tls.pem", "--log-format", "JSON"]
    with serving(folder, *flags, "--provider", "cpu", cache=folder / ".cache", verify=client) as running:
        running.http.headers["Authorization"] = "Bearer sesame"
        yield running


def test_tls_and_a_key_file_as_an_editor_saves_it(secure):
    assert secure.url.startswith("https://")
    assert secure.predict("m", [[1, 2, 3]]) == [[2, 4, 6]]
    error_of(secure.http.get("/models", headers={"Authorization": "Bearer other"}), 401)


def test_every_log_line_is_json_and_requests_have_ids_but_no_inputs(secure):
    secure.http.post("/predict/m", json={"inputs": [["private words"]]}, headers={"X-Request-ID": "trace-1"})
    odd = secure.http.post("/predict/m", json={"inputs": [[1, 2, 3]]}, headers={"X-Request-ID": 'a "b"'})
    made = odd.headers["X-Request-ID"]
    assert re.fullmatch("[0-9a-f]{16}", made)
    secure.wait_for_log(made)
    lines = list(map(json.loads, secure.log.splitlines()))
    requests = {line["request_id"]: (line["model"], line["status"]) for line in lines if "request_id" in line}
    assert (requests["trace-1"], requests[made]) == (("m", 422), ("m", 200))
    assert "chatter" in [line["message"] for line in lines]
    assert not re.search("private words|sesame", secure.log)


def test_errors_show_no_path_and_echo_little(secure):
    assert secure.status("noisy")["error"] == "importing model.py failed: ValueError: no good"
    for body in ({"inputs": [["x" * 9999] * 3]}, {"x" * 9999: 1}, {"inputs": 1, "parameters": {"x" * 9999: 1}}):
        assert len(error_of(secure.http.post("/predict/m", json=body), 422)) < 300
    assert (
        len(error_of(secure.http.post("/predict/m", json={"inputs": 1, "parameters": {"top_k": "x" * 9999}}), 422))
        < 300
    )


def test_server_timing_names_each_phase(server):
    header = server.post("bert", "good").headers["Server-Timing"]
    phases = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", header)}
    assert list(phases) == ["encode", "queue", "inference"]
    assert phases["inference"] > 0


@pytest.mark.parametrize(("flag", "message"), [("--api-key-file", "one key"), ("--ssl-certfile", "in PEM")])
def test_an_empty_key_or_certificate_stops_the_start(tmp_path, cache, flag, message):
    (tmp_path / "empty").write_text("\n")
    result = ortserve("serve", tiny.save_scaler(tmp_path / "m.onnx"), flag, tmp_path / "empty", cache=cache)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, zoo, cache, tmp_path):
    # It also asks for deadlines of a nanosecond.
    (tmp_path / "schemathesis.toml").write_text('[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", 504]')
    with serving(zoo, "--model", "bert,resnet,sequence,embedder", cache=cache) as fuzzed:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{fuzzed.url}/openapi.json", "--seed", "1"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--max-examples", "50"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stdout
        assert fuzzed.metric("ortserve_requests_total", status="422") > 0
