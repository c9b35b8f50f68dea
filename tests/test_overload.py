"""Admission, deadlines, vanished clients, health and shutdown. `spin` runs for as long as its input says."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import psutil
import pytest

from tests.support import tiny
from tests.support.server import error_of, raw_post, serving, wait_until

FOR_EVER = 10**12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overload")
    tiny.save_scaler(folder / "quick.onnx")
    tiny.save_spinner(folder / "spin.onnx")
    # Nothing leaves this one's queue before its batch is full.
    tiny.write_model(folder / "held", "source: ../quick.onnx\nbatching: {max_size: 200, max_wait_ms: 60000}")
    return folder


@pytest.fixture(scope="module")
def small(folder, cache):
    env = {"ORTSERVE_MAX_QUEUE_SECONDS": "0.5", "ORTSERVE_MAX_QUEUE_BYTES": "2000000", "ORTSERVE_TIMEOUT_MS": "3000"}
    with serving(folder, "--provider", "cpu", prepared=True, cache=cache, env=env) as running:
        yield running


def wait_until_idle(server, model):
    wait_until(lambda: server.metric("ortserve_queued_bytes", model=model) == 0)
    assert server.metric("ortserve_queued_work_seconds", model=model) == 0


def test_too_much_measured_work_is_refused_at_once_and_other_models_go_on(small):
    for _ in range(8):  # the server learns what a row costs
        small.predict("spin", [[50_000]])
    with small.send(raw_post("spin", [[50_000]] * 1500)):
        wait_until(lambda: small.metric("ortserve_queued_work_seconds", model="spin") > 3)
        refused = small.http.post("/predict/spin", content=b"{ not even read".ljust(2**20 + 1))
        assert "max_queue_seconds" in error_of(refused, 429)
        assert int(refused.headers["Retry-After"]) > 1
        assert small.predict("quick", [[1, 2, 3]]) == [[2, 4, 6]]
    wait_until_idle(small, "spin")
    assert small.metric("ortserve_batch_size_sum", model="spin") < 1000
    assert small.predict("spin", [[3]]) == [[[3]]]


def test_the_queue_is_bounded_in_bytes_and_a_client_that_leaves_costs_no_model_time(small):
    body = b'{"inputs": [[1, 2, 3]]}'.ljust(250_000)
    waiting = [small.send(b"POST /predict/held HTTP/1.1\r\nContent-Length: 250000\r\n\r\n" + body) for _ in range(3)]
    wait_until(lambda: small.metric("ortserve_queue_depth", model="held") == 3)
    assert "max_queue_bytes" in error_of(small.http.post("/predict/held", content=body), 429)
    assert "max_queue_bytes" in error_of(small.http.post("/predict/quick", content=body * 9), 413)
    for connection in waiting:
        connection.close()
    wait_until_idle(small, "held")
    assert small.metric("ortserve_requests_total", model="held", status="499") == 3
    assert small.predict("held", [[1, 2, 3]] * 200) == [[2, 4, 6]] * 200
    assert small.metric("ortserve_batch_size_sum", model="held") == 200


def test_a_client_that_leaves_after_a_large_last_chunk_is_noticed_too(small):
    body, left = b'{"inputs": [[1, 2, 3]]}'.ljust(100_000), small.metric("ortserve_requests_total", status="499")
    with small.send(b"POST /predict/held HTTP/1.1\r\nContent-Length: 100000\r\n\r\n" + body[:10]) as connection:
        time.sleep(0.1)
        connection.sendall(body[10:])
        wait_until(lambda: small.metric("ortserve_queue_depth", model="held"))
    wait_until(lambda: small.metric("ortserve_requests_total", status="499") > left, 20)


def test_a_client_can_shorten_the_deadline_but_not_lengthen_it(small):
    rows_run = small.metric("ortserve_batch_size_sum", model="held")
    assert "(20)" in error_of(small.post("held", [[1, 2, 3]], timeout_ms=20), 504)
    assert "(3000)" in error_of(small.post("held", [[1, 2, 3]], timeout_ms=100_000), 504)
    assert small.metric("ortserve_batch_size_sum", model="held") == rows_run


@pytest.mark.slow
def test_a_stuck_stream_fails_both_health_checks_and_does_not_block_the_exit(folder, cache):
    env = {"ORTSERVE_STUCK_SECONDS": "0.5", "ORTSERVE_MODEL": "spin", "ORTSERVE_PROVIDER": "cpu"}
    with serving(folder, prepared=True, cache=cache, env=env) as stuck:
        assert stuck.http.get("/health/live").status_code == 200
        error_of(stuck.post("spin", [[FOR_EVER]], timeout_ms=700), 504)
        wait_until(lambda: stuck.http.get("/health/live").status_code == 503)
        assert "stuck_seconds" in error_of(stuck.http.get("/health/ready"), 503)
    assert stuck.process.returncode == 0


@pytest.mark.slow
def test_a_dead_stream_fails_liveness(tmp_path, cache):
    code = """
        import sys, torch

        class build(torch.nn.Module):
            def forward(self, x):
                return sys.exit() if (x == 12345).any() else x
    """
    tiny.write_model(tmp_path / "m", "source: model.py\nprovider: torch\ninputs: {x: {shape: [1]}}", model=code)
    with serving(tmp_path, prepared=True, cache=cache) as dying:
        error_of(dying.post("m", [[12345]], timeout_ms=500), 504)
        assert "died" in error_of(dying.http.get("/health/live"), 503)


def answer_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status, response.getheader("connection")


@pytest.mark.slow
def test_sigterm_goes_unready_serves_through_the_pause_and_finishes_accepted_work(folder, cache):
    flags = ["--provider", "cpu", "--drain-seconds", "2"]
    with serving(folder, *flags, prepared=True, cache=cache) as leaving, ThreadPoolExecutor(1) as pool:
        started = time.monotonic()
        leaving.predict("spin", [[100_000]] * 4)
        rows = [[100_000]] * min(int(4 * 4 / (time.monotonic() - started)), 2000)  # about twice the pause
        accepted = pool.submit(leaving.predict, "spin", rows)
        wait_until(lambda: leaving.metric("ortserve_queue_depth", model="spin"))
        leaving.process.send_signal(signal.SIGTERM)
        wait_until(lambda: leaving.http.get("/health/ready").status_code == 503)
        assert leaving.http.get("/health/live").status_code == 200
        assert leaving.predict("quick", [[1, 2, 3]]) == [[2, 4, 6]]
        wait_until(lambda: leaving.http.get("/health/live").headers.get("connection") == "close")
        refused = raw_post("absent", [[1]])
        with leaving.send(refused[:-1]) as connection:  # answered before its end, with no word of closing
            assert answer_on(connection) == (404, None)
            connection.sendall(refused[-1:])
            time.sleep(0.1)
            connection.sendall(raw_post("quick", [[1, 2, 3]]))
            assert answer_on(connection) == (200, "close")
        assert set(psutil.Process(leaving.process.pid).children()) <= set(leaving.workers())
        assert accepted.result() == [[row] for row in rows]
        assert leaving.process.wait(60) == 0
