import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import pytest
import tritonclient.grpc as triton

from ortserve.telemetry.tracing import open_tracer
from ortserve.telemetry.variables import drop_unknown_propagators
from tests.support import tiny
from tests.support.collector import collecting
from tests.support.server import serving
from tests.support.triton import ROWS, tensors

PARENT = b"\x07" * 8
HOOKS = """
    def encode(text):
        return [1, 2, 3] if text.startswith("secret") else int(text)

    def decode(prediction, text):
        return {"secret": prediction}[text.split()[0]]
"""


def trace_id(number):
    return number.to_bytes(16)


def under(number, sampled=True):
    return {"traceparent": f"00-{trace_id(number).hex()}-{PARENT.hex()}-0{int(sampled)}"}


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    tiny.save_scaler(folder / "m/m.onnx")
    tiny.write_model(folder / "m", "source: m.onnx\nprovider: cpu\nbatching: {max_size: 4, max_wait_ms: 1000}")
    tiny.write_model(folder / "hooked", "source: ../m/m.onnx\nprovider: cpu", hooks=HOOKS)
    return folder


@pytest.mark.parametrize(
    ("protocol", "workers"), [("http/protobuf", 1), pytest.param("grpc", 2, marks=pytest.mark.slow)]
)
def test_each_request_is_a_span_with_its_phases_and_its_batch(models, cache, protocol, workers):
    with collecting() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoints[protocol], "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        env["OTEL_PROPAGATORS"] = "tracecontext,xray"  # the second is not installed
        flags = ("--log-format", "json", "--grpc-port", 0, "--workers", workers)
        with serving(models, *flags, prepared=True, cache=cache, env=env) as server:

            def post(number, model="m", inputs=([1, 2, 3],), sampled=True):
                headers = under(number, sampled)
                return server.http.post(f"/predict/{model}", json={"inputs": inputs}, headers=headers).status_code

            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(post, range(1, 5))) == [200] * 4
            texts = {5: "secret plan", 6: "my secret", 7: "secrets"}
            assert [post(number, "hooked", text) for number, text in texts.items()] == [200, 422, 500]
            assert post(8, "hooked", "secret", sampled=False) == 200
            with triton.InferenceServerClient(server.grpc_address) as client:
                client.infer("m", tensors(x=ROWS.repeat(2, 0)), headers=under(9))
            logged = [json.loads(line) for line in server.log.splitlines()]
        # The last spans leave as the server stops.

    def request(number):
        (span,) = collector.spans(trace_id=trace_id(number), parent_span_id=PARENT)
        return span

    phases = sorted(collector.spans(parent_span_id=request(1).span_id), key=lambda span: span.start_time_unix_nano)
    assert [span.name for span in (request(1), *phases)] == [
        "POST /predict/{model}",
        "encode",
        "queue",
        "inference",
        "decode",
    ]
    assert all(first.end_time_unix_nano == second.start_time_unix_nano for first, second in pairwise(phases))
    assert request(1).start_time_unix_nano < phases[0].start_time_unix_nano
    assert phases[-1].end_time_unix_nano < request(1).end_time_unix_nano
    assert attributes(request(1)).items() >= {"ortserve.model": "m", "http.response.status_code": 200}.items()

    (link,) = {(link.trace_id, link.span_id) for number in range(1, 5) for link in request(number).links}
    (batch,) = collector.spans(trace_id=link[0], span_id=link[1])
    assert (batch.name, attributes(batch)["ortserve.batch.rows"], len(phases[2].links)) == ("batch", 4, 1)
    assert abs(batch.start_time_unix_nano - phases[2].start_time_unix_nano) < 5e7

    assert [request(number).status.code for number in (5, 6, 7)] == [0, 0, 2]
    assert not collector.spans(trace_id=trace_id(8))
    assert len(collector.spans(name="batch")) == 3
    assert request(9).name == "inference.GRPCInferenceService/ModelInfer"
    assert "secret" not in str(collector.received)
    assert {attributes(each.resource)["service.name"] for each in collector.received} == {"ortserve"}
    assert [line["level"] for line in logged if line.get("trace_id") == trace_id(7).hex()] == ["error", "info"]


@pytest.mark.slow
def test_a_collector_that_hangs_costs_no_request_and_does_not_hold_up_the_exit(models, cache):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_MAX_QUEUE_SIZE": "16",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
            "ORTSERVE_LOG_REQUESTS": "true",
        }
        with serving(models, prepared=True, cache=cache, env=env) as server:
            for _ in range(50):
                assert server.http.post("/predict/hooked", json={"inputs": "secret"}, headers=under(1)).is_success
            assert f"trace_id={trace_id(1).hex()}" in server.log
            assert server.log.count("WARNING") < 5
            server.process.terminate()
            assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_SERVICE_NAME": "mine"},
        {"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_TRACES_EXPORTER": "none", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"},
    ],
)
def test_tracing_is_off_unless_an_exporter_is_set(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert open_tracer() is None


@pytest.mark.parametrize(("exporter", "cause"), [("zipkin", "not 'zipkin'"), ("console", "[otel] extra")])
def test_tracing_that_cannot_work_is_a_warning(monkeypatch, exporter, cause):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", exporter)
    monkeypatch.setattr("ortserve.telemetry.tracing.log.warning", lambda text, why: warnings.append(why))
    if exporter == "console":
        monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    warnings = []
    assert open_tracer() is None
    assert cause in warnings[0]


@pytest.mark.parametrize(("names", "kept"), [("TraceContext, xray,", "tracecontext"), ("xray", None), ("none", "none")])
def test_a_propagator_that_is_not_installed_is_left_out(monkeypatch, logged_warnings, names, kept):
    monkeypatch.setenv("OTEL_PROPAGATORS", names)
    drop_unknown_propagators()
    assert os.environ.get("OTEL_PROPAGATORS") == kept
    assert ("not installed: xray" in logged_warnings()) == ("xray" in names)


def test_an_unknown_exporter_does_not_stop_the_others(monkeypatch, logged_warnings):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin,console")
    with closing(open_tracer()) as tracer:
        assert tracer.start("request", {}, {}).is_recording()
    assert "not 'zipkin'" in logged_warnings()
