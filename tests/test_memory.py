"""What a caller can make the server hold. `make soak` measures the whole promise."""

import select
import socket
import time
from contextlib import ExitStack
from http.client import HTTPResponse

import numpy as np
import pytest

import ortserve
from ortserve.batching.engine import Engine
from ortserve.errors import ConfigError, TooLargeError
from ortserve.runtime.providers import CPU
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session
from tests.support import fakes, tiny
from tests.support.server import error_of, raw_post, serving, wait_until

MB = 2**20


def status_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status


@pytest.fixture(scope="module")
def bounded(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("bounded")
    tiny.save_repeater(folder / "repeat.onnx", 1_000_000)
    tiny.save_echo(folder / "echo.onnx")
    tiny.write_model(folder / "held", "source: ../echo.onnx\nbatching: {max_wait_ms: 60000}")
    limits = {"MAX_QUEUE_BYTES": 64 * MB, "UPLOAD_SECONDS": 3, "MAX_CONNECTIONS": 120}
    env = {f"ORTSERVE_{name}": str(value) for name, value in limits.items()}
    with serving(folder, "--provider", "cpu", prepared=True, cache=cache, env=env) as running:
        yield running


@pytest.mark.usefixtures("own_cache")
def test_a_row_that_would_take_too_much_to_run_is_refused_and_one_that_fits_is_not(tmp_path):
    with ortserve.load(tiny.save_attention(tmp_path / "m.onnx"), provider="cpu") as model:
        with pytest.raises(TooLargeError, match=r"inputs\[0\]: .*\[30000, 1\].*max_run_bytes"):
            model.predict(np.ones((1, 30_000, 1), np.float32))
        np.testing.assert_allclose(model.predict(np.ones((1, 4000, 1), np.float32)), 1, rtol=1e-3)
    with ortserve.load(tiny.save_echo(tmp_path / "echo.onnx"), provider="cpu") as model:
        assert np.shape(model.predict(np.ones((1, 3_000_000), np.float32))) == (1, 3_000_000)


@pytest.mark.usefixtures("own_cache")
def test_max_shape_sets_the_limit_by_hand(tmp_path):
    tiny.save_attention(tmp_path / "m.onnx")
    with ortserve.load(
        tiny.write_model(tmp_path, "source: m.onnx\ninputs: {x: {max_shape: [9, 1]}}"), provider="cpu"
    ) as model:
        assert np.shape(model.predict([[[1]] * 9])) == (1, 9, 1)
        with pytest.raises(TooLargeError, match=r"max_shape is \[9, 1\]"):
            model.predict([[[1]] * 10])
    open_ended = tiny.write_model(tmp_path, "source: m.onnx\ninputs: {x: {max_shape: [-1, 1]}}")
    with ortserve.load(open_ended, provider="cpu") as model, pytest.raises(TooLargeError, match="max_run_bytes"):
        model.predict(np.ones((1, 30_000, 1), np.float32))
    with pytest.raises(ConfigError, match="axes of an input's row"):
        ortserve.load(tiny.write_model(tmp_path, "source: m.onnx\ninputs: {x: {max_shape: [9]}}"), provider="cpu")


@pytest.mark.slow
def test_the_windows_of_long_contexts_count(server, zoo, cache):
    asked = {"question": "is it a dog", "context": "it is a cat " * 8000}
    with serving(zoo / "answerer", cache=cache, env={"ORTSERVE_MAX_QUEUE_BYTES": str(32 * MB)}) as small:
        idle = small.memory_mb()
        assert "max_queue_bytes" in error_of(small.post("answerer", [asked] * 100), 413)
        assert small.memory_mb() < idle + 64
        assert small.predict("answerer", asked) == server.predict("answerer", asked)


def test_replies_that_nobody_reads_count_and_are_dropped_in_time(bounded):
    with ExitStack() as clients:
        statuses = []
        for _ in range(12):
            connection = clients.enter_context(bounded.send(raw_post("repeat", [[1 / 3]])))
            statuses.append(connection.recv(12, socket.MSG_PEEK)[-3:])
            assert bounded.metric("ortserve_held_bytes") <= 64 * MB
        assert (statuses[0], b"429" in statuses) == (b"200", True)
        assert bounded.predict("echo", [[1]]) == [[1]]
        wait_until(lambda: bounded.metric("ortserve_held_bytes") == 0, 20)


def test_a_rows_outputs_do_not_hold_on_to_onnx_runtimes_memory(tmp_path):
    engine = Engine(fakes.SPEC, Session(tiny.save_echo(tmp_path / "echo.onnx"), CPU, Resources(1)))
    results = engine.run([{"x": np.full(1, number, np.float32)} for number in (1, 2)])
    assert [(each["y"].tolist(), each["y"].flags.owndata) for each in results] == [([1], True), ([2], True)]


def test_small_unfinished_uploads_count_and_their_memory_is_given_back(bounded):
    with ExitStack() as clients:
        head = b"POST /predict/echo HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n"
        connections = [clients.enter_context(bounded.send(head + b" " * 900_000)) for _ in range(80)]
        wait_until(lambda: 32 * MB < bounded.metric("ortserve_held_bytes") <= 64 * MB, 2)
        assert {status_on(each) for each in select.select(connections, [], [], 2)[0]} == {429}
        full = bounded.memory_mb()
    wait_until(lambda: bounded.metric("ortserve_held_bytes") == 0, 20)
    wait_until(lambda: bounded.memory_mb() < full - 24, 5)


def test_a_connection_over_the_limit_may_only_ask_for_health(bounded):
    with ExitStack() as clients:
        for _ in range(120):
            clients.enter_context(bounded.send(b""))
        # Another worker may not have counted all of its own yet.
        wait_until(lambda: status_on(clients.enter_context(bounded.send(raw_post("echo", [[1]])))) == 429, 2)
        assert status_on(clients.enter_context(bounded.send(b"GET /health/live HTTP/1.1\r\n\r\n"))) == 200
    wait_until(lambda: bounded.post("echo", [[1]]).status_code == 200)


def test_a_large_json_tensor_comes_back_exactly(bounded):
    tensor = np.random.default_rng(0).standard_normal((3, 100_000), np.float32)
    np.testing.assert_array_equal(np.array(bounded.predict("echo", tensor.tolist()), np.float32), tensor)


def test_trailers_and_pipelined_bodies_are_bounded(bounded):
    with bounded.send(
        b"POST /predict/echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"
    ) as connection:
        for _ in range(3):
            time.sleep(0.05)
            connection.sendall(b"a: b\r\n" * 5000)
        assert status_on(connection) == 431
    waiting = b"POST /predict/held HTTP/1.1\r\nContent-Length: 100000\r\n\r\n"
    with bounded.send(raw_post("held", [[1]]) + waiting + b" " * 50_000):
        wait_until(lambda: bounded.metric("ortserve_held_bytes") > 60_000, 2)


@pytest.mark.parametrize(
    ("graph", "fits", "too_large"),
    [
        (
            "g (float[N, L, W] x) => (float[N, L, W] y) "
            "{ t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  y = MatMul(s, x) }",
            (1, 30_000),
            (30_000, 1),
        ),
        (
            "g (float[N, L, 2] x) => (float[N, L, 2] y) { y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x) }",
            (2000, 2),
            (30_000, 2),
        ),
    ],
    ids=["two variable axes", "fused attention"],
)
@pytest.mark.usefixtures("own_cache")
def test_the_estimate_knows_which_axis_is_expensive(tmp_path, graph, fits, too_large):
    with ortserve.load(tiny.save_onnx(tmp_path / "m.onnx", graph, opset=23), provider="cpu") as model:
        assert np.shape(model.predict(np.ones((1, *fits), np.float32))) == (1, *fits)
        with pytest.raises(TooLargeError, match="max_run_bytes"):
            model.predict(np.ones((1, *too_large), np.float32))
