"""`--watch`."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnx
import psutil
import pytest

from tests.support import tiny
from tests.support.in_process import fill_cache
from tests.support.server import error_of, serving, wait_until

WATCH = {"ORTSERVE_WATCH_SECONDS": "0.05", "ORTSERVE_PROVIDER": "cpu"}
ROW = [[1, 1, 1]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("watched")


@pytest.fixture(scope="module")
def watching(folder, cache):
    with serving(folder, "--watch", cache=cache, env=WATCH) as running:
        yield running


def wait_for_factor(server, model, factor):
    wait_until(lambda: server.post(model, ROW).json().get("predictions") == [[factor] * 3])


@contextmanager
def steady_requests(server, model):
    """Yields the (version, factor) pairs that answered. Any failure fails the test."""
    seen, done = set(), threading.Event()

    def ask():
        while not done.wait(0.005):
            answer = server.post(model, ROW).raise_for_status().json()
            seen.add((answer["version"], answer["predictions"][0][0]))
            server.http.get("/health/ready").raise_for_status()

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            yield seen
        finally:
            done.set()
        for client in clients:
            client.result()


def test_a_model_is_added_edited_broken_mended_and_removed(watching, folder):
    model = tiny.write_model(folder / "scale", "source: m.onnx")
    tiny.save_scaler(model / "m.onnx", 2)
    wait_for_factor(watching, "scale", 2)
    with steady_requests(watching, "scale") as seen:
        tiny.save_scaler(model / "m.onnx", 3)
        wait_for_factor(watching, "scale", 3)
        for file, content, cause in (
            ("m.onnx", "junk", "not an ONNX model"),
            ("model.yaml", "source: ~x/m.onnx", "m.onnx does not exist"),
        ):
            (model / file).write_text(content)
            wait_until(lambda: cause in (watching.status("scale")["error"] or ""))  # noqa: B023
            assert (watching.status("scale")["state"], watching.predict("scale", ROW)) == ("ready", [[3, 3, 3]])
            assert watching.metric("ortserve_model_load_failed", model="scale") == 1
        tiny.save_scaler(tiny.write_model(model, "source: m.onnx") / "m.onnx", 2)
        wait_for_factor(watching, "scale", 2)
    assert sorted(factor for _, factor in seen) == [2, 3]
    assert len({version for version, _ in seen}) == 2
    tripling = next(version for version, factor in seen if factor == 3)
    watching.wait_for_log(f"(?s)scale: reloading.*scale: version {tripling} is unloaded", 10)
    assert watching.metric("ortserve_reloads_total", model="scale", outcome="failed") >= 2
    assert watching.metric("ortserve_model_load_failed", model="scale") == 0
    assert watching.metric("ortserve_model_info", model="scale") == 1
    shutil.rmtree(model)
    wait_until(lambda: '"scale"' not in watching.http.get("/metrics").text)
    error_of(watching.post("scale", ROW), 404)
    watching.wait_for_log("scale: removed", 10)


def test_a_config_map_that_swaps_its_link(watching, folder):
    def publish(factor):
        tiny.save_scaler(tiny.write_model(folder / f"..{factor}/mapped", "source: m.onnx") / "m.onnx", factor)
        (folder / "..new").symlink_to(f"..{factor}")
        (folder / "..new").replace(folder / "..data")

    publish(2)
    (folder / "mapped").symlink_to("..data/mapped")
    wait_for_factor(watching, "mapped", 2)
    with steady_requests(watching, "mapped"):
        publish(7)
        shutil.rmtree(folder / "..2")
        server = psutil.Process(watching.process.pid)
        wait_until(lambda: any(child.nice() > server.nice() for child in server.children()))
        wait_for_factor(watching, "mapped", 7)


@pytest.mark.slow
def test_a_file_that_only_the_conversion_knows_of_is_watched_too(watching, folder):
    for factor in (2, 3):
        graph = onnx.load(tiny.save_scaler(folder / ".inline.onnx"))
        graph.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(factor), "k"))
        (folder / "split.onnx_data").unlink(missing_ok=True)
        file = folder / ("split.onnx" if factor == 2 else ".other.onnx")
        onnx.save(graph, file, save_as_external_data=True, location="split.onnx_data", size_threshold=0)
        wait_for_factor(watching, "split", factor)


def test_the_default_moves_between_models_in_two_saves(watching, folder):
    def write(name, default):
        tiny.write_model(folder / name, f"source: ../.shared.onnx\ndefault: {default}")

    tiny.save_scaler(folder / ".shared.onnx")
    write("first", True)
    wait_for_factor(watching, "first", 2)
    write("second", True)
    wait_until(lambda: "first has" in str(watching.status("second")["error"]))
    write("first", False)
    wait_until(lambda: watching.http.post("/predict", json={"inputs": ROW}).json().get("model") == "second")


def test_a_waiting_request_is_answered_by_the_version_that_accepted_it(watching, folder):
    model = tiny.write_model(folder / "held", "source: m.onnx\nbatching: {max_size: 2, max_wait_ms: 3000}")
    tiny.save_scaler(model / "m.onnx", 2)
    version = wait_until(lambda: watching.status("held").get("version"))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(watching.post, "held", ROW)
        wait_until(lambda: watching.metric("ortserve_queue_depth", model="held"))
        shutil.rmtree(model)
        wait_until(lambda: watching.http.get("/models/held").status_code == 404)
        assert (waiting.result().json()["version"], waiting.result().json()["predictions"]) == (version, [[2, 2, 2]])


@pytest.mark.slow
def test_memory_and_threads_after_20_reloads_are_those_after_2(tmp_path, cache):
    for factor in (2, 3):
        tiny.save_heavy_scaler(tmp_path / f"{factor}.onnx", factor)
        fill_cache(tmp_path / f"{factor}.onnx", cache=cache, provider="cpu")  # so that a reload finds its plan
    model, usage = tiny.write_model(tmp_path / "heavy", "source: ../2.onnx"), {}
    with serving(model, "--watch", cache=cache, env=WATCH) as server:
        for number in range(1, 21):
            tiny.write_model(model, f"source: ../{2 + number % 2}.onnx")
            wait_until(lambda: server.metric("ortserve_reloads_total") == number)  # noqa: B023
            assert server.predict("heavy", ROW) == [[2 + number % 2] * 3]
            usage[number] = server.memory_mb(), psutil.Process(server.process.pid).num_threads()
    # The allocator now and then holds one freed block of weights for a few reloads; a leak would never come back.
    assert min(usage[number][0] for number in range(14, 21)) < usage[2][0] + 8
    assert usage[20][0] < usage[2][0] + 64
    assert usage[20][1] == usage[2][1]


@pytest.mark.slow
def test_a_load_that_hangs_holds_up_no_other_and_ends_with_its_folder(watching, folder):
    mark = folder / ".hanging"
    hooks = f"import os, time\nprint(os.getpid(), file=open({str(mark)!r}, 'w'), flush=True)\ntime.sleep(10_000)"
    tiny.save_scaler(folder / ".hung.onnx")
    hung = tiny.write_model(folder / "hung", "source: ../.hung.onnx", hooks=hooks)
    child = psutil.Process(int(wait_until(lambda: mark.exists() and mark.read_text())))
    tiny.save_scaler(folder / "beside.onnx", 11)
    wait_for_factor(watching, "beside", 11)
    shutil.rmtree(hung)
    wait_until(lambda: not child.is_running())
    error_of(watching.post("hung", ROW), 404)


def test_a_growing_log_does_not_hold_up_a_reload(watching, folder):
    model = tiny.write_model(tiny.save_scaler(folder / "trained/m.onnx", 2).parent, "source: m.onnx")
    wait_for_factor(watching, "trained", 2)
    tiny.save_scaler(model / "m.onnx", 3)
    with (model / "train.log").open("a", buffering=1) as log:
        wait_until(lambda: log.write("step\n") and watching.predict("trained", ROW) == [[3, 3, 3]])
