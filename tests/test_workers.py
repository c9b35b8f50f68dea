"""`--workers`: several processes that are one server. `TEST_WORKERS=2 make test` runs every other test that way too."""

import asyncio
import errno
import os
import re
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ortserve.config.server import Settings, load_settings
from ortserve.errors import ConfigError
from ortserve.storage.downloads import Downloads
from ortserve.storage.store import Store
from ortserve.workers import count
from ortserve.workers.channel import Channel, packed, unpacked
from tests.support import tiny
from tests.support.pictures import PHOTOS
from tests.support.server import error_of, raw_post, serving, wait_until

ROW = [[1, 2, 3]]
HOOKS = """
    import ctypes, os, time

    def encode(value):
        if value == "crash":
            ctypes.string_at(0)
        time.sleep(value)
        return [1, 1, 1]

    def decode(doubled):
        doubled += 1
        return {"pid": os.getpid(), "sum": doubled.sum()}
"""


@pytest.fixture
def folder(tmp_path):
    tiny.save_scaler(tmp_path / "scale.onnx")
    tiny.save_spinner(tmp_path / "spin.onnx")
    tiny.save_scaler(tmp_path / ".hooked.onnx")
    tiny.write_model(tmp_path / "hooked", "source: ../.hooked.onnx", hooks=HOOKS)
    return tmp_path


def with_workers(folder, cache, *flags, **limits):
    env = {f"ORTSERVE_{key.upper()}": str(value) for key, value in limits.items()}
    return serving(folder, "--provider", "cpu", "--workers", 2, *flags, prepared=True, cache=cache, env=env)


def pid_behind(client):
    return client.post("/predict/hooked", json={"inputs": 0}).json()["predictions"][0]["pid"]


def client_for_each(server, stack):
    """By the worker's process id, a client whose one connection leads to it."""
    clients = {}

    def found_both():
        client = stack.enter_context(httpx.Client(base_url=server.url, timeout=60))
        clients.setdefault(pid_behind(client), client)
        return len(clients) == 2

    wait_until(found_both)
    return clients


def test_workers_give_one_processs_answers_and_share_its_batches_and_metrics(server, zoo, cache):
    models = {
        "bert": tiny.TEXTS,
        "embedder": tiny.TEXTS,
        "answerer": {"question": "the dog", "context": "the cat was good " * 200},
        "sequence": [{"ids": [1, 2, 3], "gain": [1, 0, 2]}],
        "echo": [list(range(100_000))],
        "hooked": {"width": 1, "height": 2, "depth": 3},
    }
    with serving(zoo, "--workers", 2, "--model", ",".join([*models, "resnet", "log"]), cache=cache) as two:
        for model, inputs in models.items():
            ours, theirs = (str(each.predict(model, inputs)) for each in (two, server))
            assert re.sub(r"\.\d+(e-\d+)?", "", ours) == re.sub(r"\.\d+(e-\d+)?", "", theirs)
            numbers = [list(map(float, re.findall(r"-?\d+\.\d+(?:e-\d+)?", each))) for each in (ours, theirs)]
            np.testing.assert_allclose(*numbers, atol=1e-5)
        assert len({each.http.post("/predict/resnet", content=PHOTOS[0]).text for each in (two, server)}) == 1
        assert error_of(two.post("log", [[1], [-1]]), 422) == error_of(server.post("log", [[1], [-1]]), 422)
        assert "the model failed" in error_of(two.post("sequence", [{"ids": [99], "gain": [1, 0, 2]}]), 422)
        assert (
            two.http.get("/docs/files/swagger-ui-bundle.js").content
            == server.http.get("/docs/files/swagger-ui-bundle.js").content
        )
        assert two.http.post("/v2/repository/index", json={"ready": True}).json()[0]["state"] == "READY"

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda text: two.predict("bert", text), tiny.TEXTS * 50))
        assert two.metric("ortserve_requests_total", model="bert", status="200") == 301
        assert two.metric("ortserve_request_seconds_count", model="bert") == 301
        assert two.metric("ortserve_batch_size_sum", model="bert") == 306
        assert two.metric("ortserve_workers") == len(two.workers()) == 2
        for worker in two.workers():
            assert not [each for each in worker.memory_maps() if "onnxruntime" in each.path]


@pytest.mark.slow
def test_limits_and_the_queue_are_shared_and_connections_are_spread(folder, cache):
    tiny.write_model(folder / "pair", "source: ../scale.onnx\nbatching: {max_size: 2, max_wait_ms: 60000}")
    limits = {"max_connections": 24, "max_queue_bytes": 2**22, "max_queue_seconds": 0.2}
    with with_workers(folder, cache, **limits) as server, ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        first, second = client_for_each(server, stack).values()
        # One row alone would wait for a minute.
        pair = pool.map(lambda each: each.post("/predict/pair", json={"inputs": ROW}, timeout=20), (first, second))
        assert [each.status_code for each in pair] == [200, 200]

        def slow_body():
            yield b'{"inputs": [[1, 2, 3]]' + b" " * 3_000_000
            wait_until(lambda: refused)
            yield b"}"

        refused, upload = [], pool.submit(first.post, "/predict/scale", content=slow_body())
        wait_until(lambda: server.metric("ortserve_held_bytes") > 3_000_000)
        refused.append(second.post("/predict/scale", content=b" " * 2_000_000))
        assert "max_queue_bytes" in error_of(refused[0], 429)
        upload.result()

        server.predict("spin", [[100_000]] * 4)
        body = {"inputs": [[100_000]] * 2000, "parameters": {"timeout_ms": 1500}}
        long = pool.submit(first.post, "/predict/spin", json=body)
        wait_until(lambda: server.metric("ortserve_queue_depth", model="spin"))
        assert "max_queue_seconds" in error_of(second.post("/predict/spin", json=body), 429)
        error_of(long.result(), 504)
        assert second.post("/predict/spin", json={"inputs": [[1]] * 20}).status_code == 200
        wait_until(lambda: server.metric("ortserve_queued_work_seconds") + server.metric("ortserve_held_bytes") == 0)

        for _ in range(24):
            stack.enter_context(server.send(b""))
        assert "max_connections" in error_of(httpx.get(f"{server.url}/models"), 429)
        assert min(len(worker.net_connections("tcp")) for worker in server.workers()) >= 8


@pytest.mark.slow
def test_a_worker_that_dies_loses_only_its_own_requests_and_is_replaced(folder):
    cache = folder / ".cache"  # its own, since it damages a bundle
    with with_workers(folder, cache) as server, ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        (_, doomed), (survivor, other) = client_for_each(server, stack).items()
        counted = server.metric("ortserve_requests_total", status="200")
        waiting = pool.submit(other.post, "/predict/hooked", json={"inputs": 1})
        with pytest.raises(httpx.TransportError):
            doomed.post("/predict/hooked", json={"inputs": "crash"})
        assert waiting.result().json()["predictions"] == [{"pid": survivor, "sum": 9}]
        assert other.get("/health/ready").status_code == 200
        server.http = other
        assert server.metric("ortserve_worker_deaths_total") == 1
        assert server.metric("ortserve_requests_total", status="200") == counted + 1

        # The new worker gets the version that is served, whatever has become of its files.
        (cache / "bundles" / server.status("hooked")["version"] / "hooks.py").write_text("raise ValueError")
        wait_until(lambda: len(server.workers()) == 2)
        victim = next(pid for pid in client_for_each(server, stack) if pid != survivor)
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(victim))
        clients = client_for_each(server, stack)
        doomed = next(client for pid, client in clients.items() if pid != survivor)
        lost = pool.submit(doomed.post, "/predict/spin", json={"inputs": [[100_000]] * 2000})
        wait_until(lambda: server.metric("ortserve_queue_depth", model="spin"))
        os.kill(next(pid for pid in clients if pid != survivor), signal.SIGKILL)
        assert isinstance(lost.exception(), httpx.TransportError)
        wait_until(lambda: server.metric("ortserve_queue_depth") + server.metric("ortserve_held_bytes") == 0, 10)


@pytest.mark.slow
def test_a_reload_reaches_every_worker_and_a_drain_finishes_their_requests(folder, cache):
    flags = ["--watch", "--drain-seconds", 1]
    with with_workers(folder, cache, *flags, watch_seconds=0.1) as server, ExitStack() as stack:
        clients = client_for_each(server, stack).values()

        def factors():
            return {each.post("/predict/scale", json={"inputs": ROW}).json()["predictions"][0][0] for each in clients}

        tiny.save_scaler(folder / "scale.onnx", 3)
        wait_until(lambda: factors() == {3})
        pool = stack.enter_context(ThreadPoolExecutor(2))
        accepted = [pool.submit(each.post, "/predict/hooked", json={"inputs": 2}) for each in clients]
        wait_until(lambda: server.metric("ortserve_queued_bytes", model="hooked") > 2 * 16_384)
        workers = server.workers()
        server.process.terminate()
        wait_until(lambda: server.http.get("/health/ready").status_code == 503)
        assert [each.result().status_code for each in accepted] == [200, 200]
        assert (server.process.wait(60), [each.is_running() for each in workers]) == (0, [False, False])
        assert "ERROR" not in server.log


@pytest.mark.slow
def test_a_stop_amid_new_connections_is_quick_and_one_sigint_for_each_process_loses_no_request(folder, cache):
    with with_workers(folder, cache) as server, ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(server.predict, "hooked", 1)
        wait_until(lambda: server.metric("ortserve_queued_bytes", model="hooked"))
        pids = [server.process.pid, *(each.pid for each in server.workers())]
        with suppress(ConnectionError):
            for number in range(1000):
                stack.enter_context(server.send(b""))
                for pid in pids if number == 50 else []:
                    os.kill(pid, signal.SIGINT)
        assert (accepted.result()[0]["sum"], server.process.wait(20)) == (9, 0)


@pytest.mark.slow
def test_a_suspended_worker_neither_fills_the_queue_nor_holds_up_a_forced_exit(folder, cache):
    with with_workers(folder, cache, max_queue_seconds=0.2) as server, ExitStack() as stack:
        (pid, stopped), (_, server.http) = client_for_each(server, stack).items()
        server.predict("spin", [[100_000]] * 4)
        pool = stack.enter_context(ThreadPoolExecutor(1))
        pool.submit(stopped.post, "/predict/spin", json={"inputs": [[100_000]] * 30})
        wait_until(lambda: server.metric("ortserve_queue_depth", model="spin"))
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: server.post("spin", [[1]] * 20).status_code == 200, 20)
        server.process.terminate()
        time.sleep(0.2)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(10)


@pytest.mark.slow
def test_a_new_worker_has_the_certificate_of_the_start(folder, cache):
    authority, client = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "tls.pem")
    flags = ["--provider", "cpu", "--workers", 2, "--ssl-certfile", pem, "--model", "scale"]
    with serving(folder, *flags, prepared=True, cache=cache, verify=client) as server:
        pem.unlink()
        for worker in server.workers():
            worker.kill()
        assert server.predict("scale", ROW) == [[2, 4, 6]]


@pytest.mark.slow
def test_a_model_that_a_worker_cannot_load_is_not_served(folder, cache):
    hooks = "import sys\nassert not sys.argv[0].endswith('worker.py'), 'one copy only'\ndef decode(row): return row"
    tiny.write_model(folder / "picky", "source: ../scale.onnx\noptional: true", hooks=hooks)
    with with_workers(folder, cache) as server:
        assert "one copy only" in server.status("picky")["error"]
        error_of(server.post("picky", ROW), 503)
        assert (server.predict("scale", ROW), server.metric("ortserve_worker_deaths_total")) == ([[2, 4, 6]], 0)


def test_killing_the_server_leaves_no_process_shared_memory_or_port(folder, cache):
    before = set(os.listdir("/dev/shm"))
    with with_workers(folder, cache) as server, server.send(raw_post("hooked", 1000)):
        workers = server.workers()
        workers[0].suspend()  # so that it cannot end by noticing anything
        time.sleep(0.2)
        server.process.kill()
        wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers), 10)
    assert set(os.listdir("/dev/shm")) <= before

    def is_refused():  # a zombie's other threads may hold the port for a moment more
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) == errno.ECONNREFUSED

    wait_until(is_refused, 10)


@pytest.mark.parametrize(("cores", "gib", "workers"), [(2, 64, 1), (7, 64, 1), (16, 64, 4), (16, 4, 1), (96, 512, 8)])
def test_auto_follows_the_machine_and_stays_at_one_beside_hooks(folder, monkeypatch, cores, gib, workers):
    monkeypatch.setattr(count, "usable_cores", lambda: cores)
    monkeypatch.setattr(count, "total_memory", lambda: gib * 2**30)
    entries = Settings().selection([str(folder)]).entries()
    assert workers_for("AUTO", [each for each in entries if each.name != "hooked"]) == workers
    assert (workers_for("auto", entries), workers_for(3, entries)) == (1, 3)


def workers_for(setting, entries, **flags):
    settings = Settings(workers=setting, **flags)
    return count.worker_count(settings, entries, Downloads(settings))


@pytest.mark.parametrize(("hooks_are", "workers"), [("nowhere", 4), ("beside the config", 1), ("in the store", 1)])
def test_auto_finds_the_hooks_of_a_source_in_a_store(tmp_path, monkeypatch, hooks_are, workers):
    monkeypatch.setattr(count, "usable_cores", lambda: 16)
    monkeypatch.setattr(count, "total_memory", lambda: 2**36)
    listed = ["model.onnx", *(["hooks.py"] if hooks_are == "in the store" else [])]
    monkeypatch.setattr(Store, "files", lambda store: dict.fromkeys(listed))
    files = {"hooks": "def decode(row): return row"} if hooks_are == "beside the config" else {}
    folder = tiny.write_model(tmp_path / "m", "source: s3://bucket/m", **files)
    assert workers_for("auto", Settings().selection([str(folder)]).entries(), cache_dir=tmp_path / "cache") == workers


@pytest.mark.slow
def test_a_sample_that_cannot_be_pickled_is_skipped_and_costs_no_caller_anything(tmp_path, cache):
    hooks = "def decode(row): return LOCAL(row[0]) if row[0] < 0 else 'plain'\n"
    hooks += "LOCAL = (lambda: type('Local', (str,), {}))()"
    config = "source: m.onnx\nversions: {v1: {}, v2: {shadow: 1}}"
    folder = tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, config, hooks=hooks)
    with serving(folder, "--provider", "cpu", "--workers", 2, prepared=True, cache=cache) as server:
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda sign: server.predict("m", [[sign, 1, 1]]), [1, -1] * 50))
        assert answers == [["plain"], ["-2.0"]] * 50

        def counts():
            report = server.http.get("/models/m/comparison").json()["v2"]
            return report["compared"], report["skipped"]

        wait_until(lambda: counts() == (50, 50))


@pytest.mark.parametrize("written", ["0", "-1", "two", "1.5", "1000"])
def test_a_wrong_number_of_workers_is_refused(written):
    with pytest.raises(ConfigError, match="--workers: expected auto or a number"):
        load_settings(workers=written)


dtypes = st.sampled_from(["bool", "uint8", "int32", "int64", "float16", "float32", "float64"])
shapes = st.one_of(arrays.array_shapes(min_dims=0, min_side=0), st.just((300, 200)))


@settings(max_examples=40)
@given(st.lists(arrays.arrays(dtypes, shapes), min_size=1, max_size=4))
def test_rows_cross_the_channel_unchanged_writable_and_in_order(sent):
    rows = [{"x": each, "turned": each.T, "words": np.array(["é", ""], object)} for each in sent]

    class Receiver:
        def on_row(self, row):
            received.put_nowait(unpacked(row))

    async def cross():
        channels = [Channel(Receiver(), lambda: None) for _ in range(2)]
        for channel, end in zip(channels, socket.socketpair(), strict=True):
            await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=end)  # noqa: B023
        for row in rows:
            channels[0].send("row", packed(row))
        arrived = [await received.get() for _ in rows]
        for channel in channels:
            channel.close()
        return arrived

    received = asyncio.Queue()
    for row, arrived in zip(rows, asyncio.run(cross()), strict=True):
        for name, array in row.items():
            np.testing.assert_array_equal(arrived[name], array, strict=True)
            assert arrived[name].flags.writeable
