"""The Open Inference Protocol over gRPC, through tritonclient, KServe's client and perf_analyzer."""

import json
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import trustme
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from ortserve.errors import MalformedBodyError
from ortserve.protocols.grpc.messages import POOL, SERVICE
from ortserve.protocols.grpc.tensors import split_raw_contents
from tests.support import tiny
from tests.support.foreign import run_client
from tests.support.server import ortserve, serving, wait_until
from tests.support.tiny import TEXTS
from tests.support.triton import ROWS, column, tensors
from tests.support.zoo import ROOT

INFER = "/inference.GRPCInferenceService/ModelInfer"
KEY = {"authorization": "Bearer sesame"}
PAUSING = "import time\n\ndef encode(seconds):\n    time.sleep(seconds)\n    return [1, 2, 3]"


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as connected:
        yield connected


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as connected:
        yield connected


def message(model, name, datatype, shape, raw=None, **contents):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": contents or None}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=raw).SerializeToString()


def test_the_compiled_messages_are_current_and_match_tritons(tmp_path):
    folder = ROOT / "service/ortserve/protocols/grpc"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I", ".", "-o", tmp_path / "new", "inference.proto"]
    subprocess.run(command, cwd=folder, check=True)
    read = descriptor_pb2.FileDescriptorSet.FromString
    assert read((tmp_path / "new").read_bytes()) == read((folder / "inference.binpb").read_bytes()), "run `make protos`"

    def fields(kind):
        return {(x.number, x.name, x.type, x.is_repeated) for x in kind.fields}

    tops = POOL.FindFileByName("inference.proto").message_types_by_name.values()
    for ours in (each for top in tops for each in (top, *top.nested_types)):
        if not ours.name.endswith("oadResponse"):  # those have KServe's fields
            assert fields(ours) <= fields(descriptor_pool.Default().FindMessageTypeByName(ours.full_name))


def test_health_metadata_config_and_index(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("double", "1")) == (True,) * 3
    assert not any(map(client.is_model_ready, ("absent", "headless", "double/config")))
    assert "statistics" in client.get_server_metadata().extensions
    assert [(x.name, x.datatype, x.shape) for x in client.get_model_metadata("double").inputs] == [
        ("x", "FP32", [-1, 3])
    ]
    config = client.get_model_config("bert", as_json=True)["config"]
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (2048, "TYPE_STRING")
    states = {each.name: each.state for each in client.get_model_repository_index().models}
    assert (states["double"], states["headless"]) == ("READY", "UNAVAILABLE")
    with pytest.raises(InferenceServerException, match="--allow-control"):
        client.load_model("double")


def test_tensors_and_texts_equal_the_native_answers(client, server):
    result = client.infer("double", tensors(x=ROWS), request_id="7", compression_algorithm="gzip")
    np.testing.assert_array_equal(result.as_numpy("y"), ROWS * 2)
    response = result.get_response()
    assert (response.id, response.model_version) == ("7", server.status("double")["version"])
    large = np.arange(1_500_000).reshape(3, -1)  # over gRPC's usual limit of 4 MB
    np.testing.assert_array_equal(client.infer("echo", tensors(x=large)).as_numpy("y"), large)

    texts, outputs = [*TEXTS, "good " * 99], [triton.InferRequestedOutput("score")]
    result = client.infer("bert", tensors(text=column(*texts)), outputs=outputs, parameters={"top_k": 2})
    native = server.post("bert", texts, top_k=2).json()
    np.testing.assert_allclose(
        result.as_numpy("score"), [[each["score"] for each in row] for row in native["predictions"]], atol=1e-5
    )
    assert result.as_numpy("label") is None
    assert json.loads(f"[{result.get_response().parameters['truncated'].string_param}]") == native["truncated"]


def test_typed_contents_and_the_request_id(channel, server):
    call = channel.unary_unary(INFER, response_deserializer=service_pb2.ModelInferResponse.FromString)
    request = message("double", "x", "FP32", [2, 3], fp32_contents=ROWS.ravel())
    response, rpc = call.with_call(request, metadata=[("x-request-id", "mine")])
    assert (response.raw_output_contents, dict(rpc.trailing_metadata())["x-request-id"]) == (
        [(ROWS * 2).tobytes()],
        "mine",
    )
    (vector,) = call(message("embedder", "text", "BYTES", [1], bytes_contents=["é".encode()])).raw_output_contents
    np.testing.assert_allclose(np.frombuffer(vector, np.float32), server.predict("embedder", "é")[0], atol=1e-5)


def test_a_call_from_a_web_page_is_refused(channel):
    for method in (INFER, INFER.replace("ModelInfer", "ServerMetadata")):
        call = channel.unary_unary(method).future(b"", metadata=[("origin", "https://other.example")])
        assert call.code() == grpc.StatusCode.PERMISSION_DENIED


def test_statistics_are_the_same_on_both_transports(client, server):
    before = client.get_inference_statistics("double").model_stats[0]
    client.infer("double", tensors(x=ROWS))
    server.predict("double", [[1, 2, 3]])
    server.post("double", [[1]])
    (after,) = client.get_inference_statistics("double", "1").model_stats

    def growth(name):
        return getattr(after.inference_stats, name).count - getattr(before.inference_stats, name).count

    assert [growth(name) for name in ("success", "fail", "queue", "compute_infer")] == [2, 1, 2, 2]
    assert (after.inference_count - before.inference_count, after.execution_count - before.execution_count) == (3, 2)
    assert 0 < after.inference_stats.compute_infer.ns < after.inference_stats.success.ns
    assert abs(after.last_inference / 1000 - time.time()) < 30
    by_rest = {each["name"]: each for each in server.http.get("/v2/models/stats").json()["model_stats"]}
    assert service_pb2.ModelStatistics(**by_rest["double"]) == after
    assert {each.name for each in client.get_inference_statistics().model_stats} == by_rest.keys()


@pytest.mark.parametrize(
    ("model", "inputs", "options", "code", "cause"),
    [
        ("double", {"z": ROWS}, {}, "INVALID_ARGUMENT", "expected the inputs"),
        ("double", {"x": ROWS * np.nan}, {}, "INVALID_ARGUMENT", "NaN"),
        ("double", {"x": np.zeros((3000, 3), np.float32)}, {}, "INVALID_ARGUMENT", "max_inputs"),
        ("double", {"x": ROWS}, {"sequence_id": 5}, "INVALID_ARGUMENT", "sequence_id"),
        ("double", {"x": ROWS}, {"model_version": "2"}, "NOT_FOUND", "no version"),
        ("absent", {"x": ROWS}, {}, "NOT_FOUND", "no model"),
        ("headless", {"x": ROWS}, {}, "UNAVAILABLE", "failed to load"),
    ],
)
def test_errors_have_a_code_and_their_cause(client, model, inputs, options, code, cause):
    with pytest.raises(InferenceServerException, match=f"{code}.*{cause}"):
        client.infer(model, tensors(**inputs), **options)


@settings(max_examples=150)
@given(st.booleans(), st.data())
def test_a_damaged_message_is_never_our_fault(channel, typed, data):
    contents = {"fp32_contents": ROWS.ravel()} if typed else {"raw": [ROWS.tobytes()]}
    whole = message("double", "x", "FP32", [2, 3], **contents)
    start = data.draw(st.integers(0, len(whole)))
    damaged = whole[:start] + data.draw(st.binary(max_size=4)) + whole[start + data.draw(st.integers(0, 4)) :]
    assert channel.unary_unary(INFER).future(damaged).code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")


@given(st.lists(st.binary(max_size=300), max_size=4), st.text())
def test_splitting_off_the_raw_contents_loses_nothing(raws, name):
    whole = service_pb2.ModelInferRequest(model_name=name, raw_input_contents=raws).SerializeToString()
    head, found = split_raw_contents(whole + service_pb2.ModelInferRequest(id="7").SerializeToString())
    assert (service_pb2.ModelInferRequest.FromString(head), found) == (
        service_pb2.ModelInferRequest(model_name=name, id="7"),
        raws,
    )
    if whole:
        with pytest.raises(MalformedBodyError):
            split_raw_contents(whole[:-1])


def test_standard_health_and_reflection(channel):
    health = HealthStub(channel)
    for name in ("", "liveness", SERVICE.full_name):
        assert health.Check(HealthCheckRequest(service=name)).status == HealthCheckResponse.SERVING
    assert health.Check.future(HealthCheckRequest(service="other")).code() == grpc.StatusCode.NOT_FOUND
    database = ProtoReflectionDescriptorDatabase(channel)
    services = {name: descriptor_pool.DescriptorPool(database).FindServiceByName(name) for name in [SERVICE.full_name]}
    assert "grpc.health.v1.Health" in database.get_services()
    assert services[SERVICE.full_name].methods_by_name["ModelInfer"].input_type.name == "ModelInferRequest"


@pytest.mark.parametrize(("model", "transport"), [("digits", "grpc"), ("bert", "grpc"), ("digits", "http")])
def test_perf_analyzer_reports_the_servers_statistics(server, model, transport):
    if not shutil.which("perf_analyzer"):
        pytest.skip("perf_analyzer is not on PATH")
    address = server.grpc_address if transport == "grpc" else server.url.removeprefix("http://")
    command = ["perf_analyzer", "-m", model, "-i", transport, "-u", address, "--request-count", "20"]
    # Unpaced, its first request can be answered before it has read the statistics that it later subtracts.
    command += ["--request-rate-range", "10", "--input-data", "zero"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "Successful request count: 20" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_kserves_clients(server):
    program = """
        import asyncio
        import numpy as np
        from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

        async def main():
            client, rows = InferenceGRPCClient(given["grpc"]), np.float32([[1, 2, 3]])
            typed, raw = InferInput("x", [1, 3], "FP32", [1, 2, 3]), InferInput("x", [1, 3], "FP32")
            raw.set_data_from_numpy(rows)
            answers = [await client.infer(InferRequest("double", [each])) for each in (typed, raw)]
            rest = InferenceRESTClient(RESTConfig(protocol="v2"))
            answers.append(await rest.infer(given["rest"], InferRequest("double", [typed]), "double"))
            labels = await client.infer(InferRequest("bert", [InferInput("text", [1, 1], "BYTES", ["good"])]))
            states = await asyncio.gather(
                client.is_server_live(), client.is_server_ready(), client.is_model_ready("bert")
            )
            best = labels.outputs[0].as_numpy()[0, 0]
            best = best.decode() if isinstance(best, bytes) else best
            return [states, [each.outputs[0].as_numpy().tolist() for each in answers], best]

        answer = asyncio.run(main())
    """
    assert run_client(program, grpc=server.grpc_address, rest=server.url) == [
        [True] * 3,
        [[[2, 4, 6]]] * 3,
        server.predict("bert", "good")[0][0]["label"],
    ]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_tls_the_key_versions_limits_deadlines_and_draining(tmp_path, cache, workers):
    models = tmp_path / "models"
    tiny.save_scaler(models / "m/a.onnx")
    tiny.save_scaler(models / "m/b.onnx", 3)
    tiny.write_model(models / "m", "source: a.onnx\nprovider: cpu\nversions: {v1: {}, v2: {source: b.onnx}}")
    tiny.write_model(models / "pause", "source: ../m/a.onnx\nprovider: cpu", hooks=PAUSING)
    (authority := trustme.CA()).cert_pem.write_to_path(roots := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := str(tmp_path / "both.pem"))
    flags = ("--grpc-port", 0, "--ssl-certfile", pem, "--api-key", "sesame", "--allow-control", "--drain-seconds", 1)
    options = {"prepared": True, "cache": cache, "env": {"ORTSERVE_MAX_BODY_BYTES": "9000"}, "verify": False}
    with (
        serving(models, *flags, "--workers", workers, **options) as server,
        triton.InferenceServerClient(server.grpc_address, ssl=True, root_certificates=roots) as client,
    ):
        server.http.headers.update(KEY)

        def pause(seconds, **more):
            return client.infer("pause", tensors(input=column(str(seconds))), headers=KEY, **more).as_numpy("output")

        wait_until(lambda: server.http.get("/health/ready").is_success)
        assert client.is_server_ready()
        for call in (lambda: client.infer("m", tensors(x=ROWS)), lambda: client.get_model_metadata("m")):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        np.testing.assert_array_equal(client.infer("m", tensors(x=ROWS), "v2", headers=KEY).as_numpy("y"), ROWS * 3)
        counts = client.get_inference_statistics("m", headers=KEY).model_stats
        assert {each.version: each.inference_count for each in counts} == {"v1": 0, "v2": 2}
        assert "statistics" not in client.get_server_metadata(KEY).extensions
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            client.infer("m", tensors(x=np.ones((1000, 3), np.float32)), headers=KEY)
        for limit in ({"timeout": 100_000}, {"client_timeout": 0.3}):
            with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
                pause(0.6, **limit)
        wait_until(lambda: server.metric("ortserve_requests_total", model="pause", status="504") == 2)
        client.unload_model("m", KEY)
        assert not client.is_model_ready("m", headers=KEY)

        second = ortserve("serve", models, "--port", 0, "--grpc-port", server.grpc_address.split(":")[1], cache=cache)
        assert "choose another --grpc-port" in second.stderr

        with ThreadPoolExecutor() as pool:
            in_progress = pool.submit(pause, 2.5)
            wait_until(lambda: server.metric("ortserve_queued_bytes", model="pause"))
            server.process.terminate()
            wait_until(lambda: not client.is_server_ready())
            assert json.loads(pause(0).item()) == [2, 4, 6]  # it serves on while it drains
            assert json.loads(in_progress.result().item()) == [2, 4, 6]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_under_load_a_shutdown_ends_calls_only_in_a_way_that_clients_retry(tmp_path, cache, workers):
    request = message("m", "x", "FP32", [2, 3], [ROWS.tobytes()])

    def call_until_refused(number):
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as own:
            call = own.unary_unary(INFER)
            call(request, wait_for_ready=True)
            while (code := call.future(request).code()) == grpc.StatusCode.OK:
                pass
            return code.name

    flags = ("--provider", "cpu", "--grpc-port", 0, "--workers", workers)
    with (
        ThreadPoolExecutor(32) as pool,
        serving(tiny.save_scaler(tmp_path / "m.onnx"), *flags, prepared=True, cache=cache) as server,
    ):
        address = server.grpc_address
        endings = pool.map(call_until_refused, range(32))
        wait_until(lambda: server.metric("ortserve_requests_total", status="200") > 2000)
        server.process.terminate()
        assert set(endings) == {"UNAVAILABLE"}


def test_a_call_that_never_sends_its_message_is_ended(tmp_path, cache):
    file, released = tiny.save_scaler(tmp_path / "m.onnx"), threading.Event()
    options = {"prepared": True, "cache": cache, "env": {"ORTSERVE_UPLOAD_SECONDS": "0.3"}}
    with serving(file, "--provider", "cpu", "--grpc-port", 0, **options) as server:
        with grpc.insecure_channel(server.grpc_address) as connected:
            call = connected.stream_unary(INFER).future(iter(released.wait, True), wait_for_ready=True)
            assert "upload_seconds" in call.details()
            released.set()
        assert server.metric("ortserve_held_bytes") == 0
