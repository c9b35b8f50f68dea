"""The fast paths, on WebGPU or CUDA. The CPU stands in for CUDA where a test needs a fault, or a second GPU."""

import asyncio
import ctypes
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from ortserve.batching.buckets import BucketedRunner
from ortserve.batching.queue import Limits
from ortserve.child import Children
from ortserve.config.device import DeviceChoice
from ortserve.errors import DeviceFailedError, InvalidInputError, OrtserveError
from ortserve.graph.attention import Kernels
from ortserve.graph.capturing import replace_gather_nd
from ortserve.graph.streamlining import streamline
from ortserve.protocols.native.status import describe
from ortserve.runtime import nvidia
from ortserve.runtime.capture_gate import CaptureGate
from ortserve.runtime.freeing import wait_until_freed
from ortserve.runtime.providers import PROVIDERS, cuda
from ortserve.runtime.providers.base import FastPath, Resources, Target
from ortserve.runtime.replay import ReplayRunner
from ortserve.runtime.session import Session
from ortserve.runtime.staging import StagedRunner
from ortserve.tuning import tuner
from ortserve.tuning.fast_paths import improves
from ortserve.tuning.plan import Candidate, Plan, Setup
from tests.support import tiny
from tests.support.devices import GPU_PROVIDERS, failure, run_on, scores
from tests.support.fakes import until
from tests.support.faulty_device import DEAD, OUT_OF_MEMORY
from tests.support.networks import run
from tests.support.pictures import PHOTOS
from tests.support.service import answer, reload, service_for
from tests.support.simulated_cuda import simulate_cuda

pytestmark = pytest.mark.anyio

TEXT_PATHS = [FastPath.FUSED, FastPath.PACKED, FastPath.ROUNDED, FastPath.STAGED, FastPath.REPLAY]
IMAGE_PATHS = [FastPath.BYTES, FastPath.FIXED, FastPath.STAGED, FastPath.REPLAY]
TEXTS = [*tiny.TEXTS, *("good " * count for count in (6, 29, 31, 100))]


@pytest.fixture
def simulated(server, monkeypatch):
    return simulate_cuda(monkeypatch)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def either_cuda(request, server, monkeypatch):
    if request.param == "simulated":
        simulate_cuda(monkeypatch)


@pytest.fixture
def on_gpu(server, zoo, cache, tmp_path, monkeypatch):
    """Serves one of the zoo's models. Every fast path that passes its checks is kept, however it is timed."""
    monkeypatch.setattr(tuner, "improves", lambda candidate, best: True)

    @asynccontextmanager
    async def serve(name, config="", provider="cuda", **options):
        source = f"source: {cache}/bundles/{server.status(name)['version']}"
        tiny.write_model(tmp_path / "m", f"{source}\nprovider: {provider}\nbatching: {{max_size: 8}}\n{config}")
        async with service_for(tmp_path / "m", tmp_path / "cache", provider=None, **options) as service:
            yield service

    return serve


async def predict(service, inputs):
    ranks = "top_k" in service.model.ready().task.parameters.model_fields
    return (await answer(service, inputs, parameters={"top_k": 9} if ranks else {})).predictions


async def assert_right(service, server, name, inputs, tolerance=1e-4):
    """Alone, in a small batch and in a full one, which take different runners."""
    files = [("file", each) for each in inputs if isinstance(each, bytes)]
    reply = server.http.post(f"/predict/{name}?top_k=9", files=files) if files else server.post(name, inputs, top_k=9)
    expected = scores(reply.json()["predictions"])
    alone = [(await predict(service, [each]))[0] for each in inputs]
    np.testing.assert_allclose(scores(alone), expected, atol=tolerance)
    np.testing.assert_allclose(scores(await predict(service, inputs[:3])), expected[:3], atol=tolerance)
    np.testing.assert_allclose(scores(await predict(service, inputs * 5)), expected * 5, atol=tolerance)


def status(service):
    return describe(service.model)


def verdicts(service):
    return {str(each): each.verdict for each in status(service).tuning.candidates}


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
@pytest.mark.parametrize(
    ("name", "precision", "paths"),
    [
        ("bert", "fp32", TEXT_PATHS),
        ("bert", "fp16", TEXT_PATHS),
        ("resnet", "fp32", IMAGE_PATHS),
        ("resnet", "fp16", IMAGE_PATHS),
    ],
)
@pytest.mark.slow
async def test_every_fast_path_together_gives_the_originals_answers(
    on_gpu, server, monkeypatch, provider, name, precision, paths
):
    """WebGPU is given CUDA's paths too, where it can run them. It replays nothing, but it does bind the buffers."""
    own = PROVIDERS[provider].fast_paths(Target(provider, "GPU"))
    offered = [each for each in FastPath if each in (*own, FastPath.ROUNDED, *IMAGE_PATHS)]
    monkeypatch.setattr(PROVIDERS[provider], "fast_paths", lambda target: offered)
    paths = [path for path in paths if path in offered and (path, precision) != (FastPath.ROUNDED, "fp32")]
    async with on_gpu(name, f"precision: {precision}\naccuracy: {{same_label: 0.9}}", provider) as service:
        if (provider, name) == ("webgpu", "bert"):  # the CPU reads the token ids, from a copy made when they were bound
            assert "another answer" in status(service).tuning.candidates[-1].verdict
            paths.remove(FastPath.REPLAY)
        assert status(service).tuning.setup.fast_paths == paths, verdicts(service)
        assert status(service).execution.nodes[provider]
        inputs, tolerance = TEXTS if name == "bert" else PHOTOS, 1e-4 if precision == "fp32" else 3e-2
        await assert_right(service, server, name, inputs, tolerance)
        served = service.model.main
        (row,) = served.task.encode(inputs[0], served.task.parameters()).rows
        assert next(iter(row.values())).dtype == (np.int64 if name == "bert" else np.uint8)


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
@pytest.mark.parametrize("name", ["bert", "roberta", "embedder"])
def test_the_fused_fp16_graph_has_no_cast_between_its_layers(server, cache, tmp_path, provider, name):
    model = ir.load(cache / "bundles" / server.status(name)["version"] / "model.onnx")
    ids = np.array([[2, 9, 30, 14, 3], [2, 11, 3, 1, 1]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).astype(np.int64), "token_type_ids": ids * 0}
    expected, target = run(model, **inputs), Target(provider, "GPU", "fp16")
    streamline(model, Kernels(), ignores_padding=True)
    PROVIDERS[provider].finish_fusing(model, target)
    PROVIDERS[provider].make_safe(model, target)
    watched = ("MatMul", "MultiHeadAttention", "Softmax", "LayerNormalization", "Gelu")
    kinds = {(node.op_type, node.outputs[0].dtype.name) for node in model.graph if node.op_type in watched}
    assert kinds == {(kind, "FLOAT16") for kind in watched if kind != "Softmax"}
    layers = [node for node in model.graph if node.op_type in watched[1:]]
    for node in layers[:-1]:
        assert "Cast" not in {reader.op_type for reader in node.outputs[0].consumers()}
    np.testing.assert_allclose(run_on(target, model, tmp_path, **inputs), expected, atol=2e-2)
    masks = {node.inputs[5] for node in layers if node.op_type == "MultiHeadAttention"}
    model.graph.outputs[:] = masks
    assert np.isfinite(run(model, **inputs)).all()


@pytest.mark.usefixtures("simulated")
async def test_a_fast_path_that_is_wrong_or_fails_loses(on_gpu, server, monkeypatch):
    def stale(runner, inputs, replay=ReplayRunner.run):
        return vars(runner).setdefault("first", replay(runner, inputs))

    def crashing(model, target):
        raise failure(DEAD)

    monkeypatch.setattr(ReplayRunner, "run", stale)
    monkeypatch.setattr(PROVIDERS["cuda"], "finish_fusing", crashing)
    async with on_gpu("bert") as service:
        assert status(service).tuning.setup.fast_paths == [FastPath.STAGED]
        rejected = [each.verdict for each in status(service).tuning.candidates if each.rejected]
        assert (DEAD in rejected[0], "another answer" in rejected[-1]) == (True, True)
        await assert_right(service, server, "bert", TEXTS)


@pytest.mark.usefixtures("simulated")
async def test_a_fast_path_that_won_and_then_fails_to_open_does_not_stop_the_start(on_gpu, server, monkeypatch):
    async with on_gpu("resnet") as service:
        assert status(service).tuning.setup.fast_paths == IMAGE_PATHS

    def refuse(runner, session, *arguments):
        sessions.append(weakref.ref(session))
        raise OSError("no space left on the device")

    def note_sessions(plan, reason, real=Plan.without_fast_paths):
        still_open.extend(each() for each in sessions)
        return real(plan, reason)

    sessions, still_open = [], []
    monkeypatch.setattr(Plan, "without_fast_paths", note_sessions)
    monkeypatch.setattr(ReplayRunner, "__init__", refuse)
    async with on_gpu("resnet") as service:
        assert status(service).tuning.setup.fast_paths == []
        assert still_open == [None]
        assert not isinstance(service.model.main.executor.main_queue._engine.runner, BucketedRunner)
        await assert_right(service, server, "resnet", PHOTOS)


@pytest.mark.slow
def test_the_trial_of_a_fast_path_is_ended_at_its_time_limit(server, cache, tmp_path):
    folder = cache / "bundles" / server.status("bert")["version"]
    unset = dict.fromkeys(("max_size", "buckets", "source", "like"))
    request = {"folder": str(folder), "graph": "model", "target": {"provider": "cpu"}, "cache_dir": str(tmp_path)}
    request |= unset | {"thorough": True, "tf32": False, "accuracy": {}, "limit_s": 0.2}
    with pytest.raises(OrtserveError, match="passed its time limit"):
        Children(log_output=True).call("ortserve.tuning.trial:trial", {"request": request}, print)


@pytest.mark.usefixtures("simulated")
async def test_streams_that_share_a_buffer_by_mistake_lose(on_gpu, monkeypatch):
    def shared(runner, inputs):
        latest[shape := inputs["x"].shape] = inputs
        time.sleep(0.005)
        return runner._session.run(latest[shape])

    latest = {}
    monkeypatch.setattr(StagedRunner, "run", shared)
    async with on_gpu("double") as service:
        assert "change each other's answers" in verdicts(service)["CUDA on GPU 0, FP32, with page-locked buffers"]


@pytest.mark.usefixtures("simulated")
async def test_a_device_with_little_memory_gets_smaller_batches(on_gpu, monkeypatch):
    def cramped(session, inputs, real_run=Session.run):
        if len(inputs["x"]) > 4:
            raise failure(OUT_OF_MEMORY)
        return real_run(session, inputs)

    monkeypatch.setattr(Session, "run", cramped)
    async with on_gpu("double") as service:
        assert (await doubled(service), status(service).batching.max_size <= 4) == (True, True)


def test_a_graph_to_be_recorded_has_no_gather_nd(tmp_path):
    graph = "g (float[A, B, C] x, int64[N, M, 3] i) => (float[N, M] y) { y = GatherND(x, i) }"
    model, random = ir.load(tiny.save_onnx(tmp_path / "m.onnx", graph)), np.random.default_rng(0)
    inputs = {"x": random.random((2, 3, 4), np.float32), "i": random.integers((-2, -3, -4), (2, 3, 4), (5, 6, 3))}
    expected = run(model, **inputs)
    replace_gather_nd(model)
    assert "GatherND" not in {node.op_type for node in model.graph}
    np.testing.assert_array_equal(run(model, **inputs), expected)


@pytest.mark.parametrize(
    ("rate", "lone_ms", "padding", "kept"),
    [
        (110, 2, True, True),
        (99, 1, True, True),
        (101, 2, True, False),
        (200, 2.5, True, False),
        (80, 1, True, False),
        (200, 1, False, False),
    ],
)
def test_a_fast_path_must_gain_something_and_cost_nothing(rate, lone_ms, padding, kept):
    setup = Setup(target=Target("cuda", "GPU"), streams=1, threads=1, limits=Limits(1, 1))
    plain = Candidate(target=setup.target, setup=setup, rows_per_second=100, lone_ms=2)
    faster = plain.model_copy(update={"rows_per_second": rate, "lone_ms": lone_ms, "padding": padding})
    assert improves(faster, plain) == kept


@pytest.mark.usefixtures("either_cuda")
def test_staged_runners_take_changing_shapes_from_two_streams_and_keep_the_alarms(tmp_path):
    graph = "g (int64[N, L] i) => (float[N, L] y) <float[3] t = {5, 7, 9}> { g = Gather(t, i)  y = Neg(g) }"
    model, target = ir.load(tiny.save_onnx(tmp_path / "m.onnx", graph)), Target("cuda", "GPU")
    PROVIDERS["cuda"].make_safe(model, target)
    ir.save(model, tmp_path / "m.onnx")
    session = Session(tmp_path / "m.onnx", target, Resources(1, fast_paths=frozenset({FastPath.STAGED})))

    def stream(seed):
        runner, random = session.for_stream(), np.random.default_rng(seed)
        inputs = [random.integers(0, 3, random.integers(1, 40, 2)) for _ in range(100)]
        outputs = [runner.run({"i": each})["y"] for each in inputs]
        return all(np.array_equal(y, -5 - 2 * i) for i, y in zip(inputs, outputs, strict=True))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(stream, range(2))) == [True, True]
    with pytest.raises(InvalidInputError):
        session.for_stream().run({"i": np.array([[3]])})


def test_the_cuda_session_gets_the_options_of_its_fast_paths(monkeypatch):
    monkeypatch.setattr(cuda, "_preload_libraries", lambda: None)

    def options(*paths):
        resources = Resources(1, fast_paths=frozenset(paths))
        return PROVIDERS["cuda"].configure(SimpleNamespace(), Target("cuda", "GPU.1"), resources)[0][1]

    assert options() == {"device_id": "1", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "sdpa_kernel": "119"}
    assert options(FastPath.REPLAY, FastPath.FUSED) == options() | {"enable_cuda_graph": "1"}


def test_page_locked_memory_is_freed_with_its_last_view(monkeypatch):
    memory, freed = (ctypes.c_uint8 * 64)(), []

    class Driver:
        def __getattr__(self, name):
            return lambda *arguments: 0

        def cuMemHostAlloc(self, address, size, flags):
            address._obj.value = ctypes.addressof(memory)

        def cuMemFreeHost(self, address):
            freed.append(address.value)

    monkeypatch.setattr(nvidia, "_driver", Driver)
    monkeypatch.setattr(nvidia, "_context", lambda number: None)
    view = nvidia.page_locked_bytes(0, 64)[8:16]
    view[:] = 7
    gc.collect()
    wait_until_freed()
    assert (memory[8], freed) == (7, [])
    del view
    wait_until_freed()
    assert freed == [ctypes.addressof(memory)]


def test_a_capture_waits_for_runs_and_holds_new_ones_back():
    gate, order, capturing, go = CaptureGate(), [], threading.Event(), threading.Event()

    def capture():
        with gate.capturing(), gate:
            capturing.set()
            assert go.wait(30)
            order.append("capture")

    def use():
        with gate:
            order.append("later run")

    with ThreadPoolExecutor(2) as pool:
        with gate:
            pool.submit(capture)
            assert not capturing.wait(0.1)
        assert capturing.wait(30)
        later = pool.submit(use)
        with pytest.raises(TimeoutError):
            later.result(0.1)
        go.set()
    assert order == ["capture", "later run"]


def test_a_capture_gives_up_on_a_run_that_hangs(monkeypatch):
    monkeypatch.setattr("ortserve.runtime.capture_gate._PATIENCE_S", 0.001)
    with (gate := CaptureGate()), pytest.raises(OrtserveError, match="kept the GPU busy"), gate.capturing():
        pass


@pytest.fixture
def devices(simulated, monkeypatch):
    """Counts each device's runs. Those in `dead` fail."""
    state = SimpleNamespace(runs={"GPU.0": 0, "GPU.1": 0}, dead=set())

    def counted(session, inputs, real_run=Session.run):
        if session.target.backend in state.dead:
            raise failure(DEAD)
        if session.target.backend in state.runs:
            state.runs[session.target.backend] += 1
        return real_run(session, inputs)

    monkeypatch.setattr(Session, "run", counted)
    monkeypatch.setattr(simulated, "fast_paths", lambda target: ())
    return state


async def doubled(service, count=300):
    answers = await asyncio.gather(*(predict(service, [[number] * 3]) for number in range(count)))
    return [each[0][0] for each in answers] == list(range(0, 2 * count, 2))


async def test_two_devices_share_a_queue_and_one_that_fails_is_dropped_without_a_failed_request(on_gpu, devices):
    async with on_gpu("double", "backend: gpu.0, gpu.1") as service:
        devices.runs = dict.fromkeys(devices.runs, 0)
        while not all(devices.runs.values()):
            assert await doubled(service)
        assert status(service).execution.backend == "GPU.0,GPU.1"
        devices.dead.add("GPU.0")
        while not status(service).dropped_devices:
            assert await doubled(service)
        assert await doubled(service)
        assert (status(service).execution.backend, service.routes.why_not_ready) == ("GPU.1", None)
        assert DEAD in status(service).dropped_devices["GPU.0"]
        assert b'ortserve_device_failures_total{model="m"} 1' in service.metrics

        devices.dead.add("GPU.1")
        with pytest.raises(DeviceFailedError):
            await predict(service, [[1, 1, 1]])
        devices.dead.remove("GPU.1")
        await until(lambda: not service.routes.why_not_ready)
        assert (await doubled(service), list(status(service).dropped_devices)) == (True, ["GPU.0"])


async def test_a_device_that_fails_its_checks_is_dropped_and_one_that_is_missing_stops_only_a_start(
    on_gpu, devices, simulated, tmp_path
):
    devices.dead.add("GPU.1")
    async with on_gpu("double", "backend: [GPU.0, GPU.1]") as service:
        assert (await doubled(service), list(status(service).dropped_devices)) == (True, ["GPU.1"])
        simulated.backends.remove("GPU.1")
        assert await reload(service, tmp_path / "m")
        assert "no such device" in status(service).dropped_devices["GPU.1"]
    async with on_gpu("double", "backend: GPU.0,GPU.1") as service:
        assert "GPU 1 is not available" in status(service).error


@pytest.mark.gpu
async def test_two_real_gpus_share_a_queue(on_gpu, server):
    if nvidia.gpu_count() < 2:
        pytest.skip("this machine has one GPU")
    async with on_gpu("bert", "backend: GPU.0,GPU.1") as service:
        await assert_right(service, server, "bert", TEXTS)
        assert status(service).execution.backend == "GPU.0,GPU.1"


@pytest.mark.parametrize(
    ("backend", "cause"), [("GPU,GPU.1", "numbered"), ("CPU,GPU.0", "numbered"), ("GPU.1,GPU.1", "twice")]
)
def test_a_list_of_devices_holds_different_numbered_gpus(backend, cause):
    with pytest.raises(ValueError, match=cause):
        DeviceChoice(backend=backend)
