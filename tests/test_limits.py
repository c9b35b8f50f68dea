"""Each limit refuses by name, and what lies just inside it works."""

import gzip
import json
import time
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ortserve.config.server import Settings
from ortserve.errors import TooLargeError
from ortserve.pipeline.memory import MemoryBudget, Reservation
from ortserve.web.json_body import parse_json
from tests.support.pictures import saved
from tests.support.server import error_of, raw_post, serving

LIMITS = {
    "MAX_BODY_BYTES": 5000,
    "MAX_INPUTS": 3,
    "MAX_JSON_DEPTH": 4,
    "MAX_JSON_VALUES": 100,
    "MAX_IMAGE_PIXELS": 400,
    "MAX_TEXT_CHARS": 500,
    "UPLOAD_SECONDS": 1,
}
BODY = b'{"inputs": [[1, 2, 3]]}'


@pytest.fixture(scope="module")
def strict(server, zoo, cache):
    env = {f"ORTSERVE_{name}": str(value) for name, value in LIMITS.items()}
    with serving(zoo, "--model", "bert,resnet,double,echo", cache=cache, env=env) as running:
        yield running


def send(server, body, encoding="identity"):
    return server.http.post("/predict/double", content=body, headers={"Content-Encoding": encoding})


def test_body_bytes_whether_declared_chunked_or_compressed(strict):
    assert send(strict, BODY.ljust(5000)).status_code == 200
    large = BODY.ljust(5001)
    for response in (
        send(strict, large),
        send(strict, iter([large[:9], large[9:]])),
        send(strict, gzip.compress(large), "gzip"),
    ):
        assert "max_body_bytes" in error_of(response, 413)


def test_compressed_bodies(strict):
    for body, encoding in ((gzip.compress(BODY), "GZIP"), (zlib.compress(BODY), "deflate")):
        assert send(strict, body, encoding).json()["predictions"] == [[2, 4, 6]]
    assert "cut short" in error_of(send(strict, gzip.compress(BODY)[:-9], "gzip"), 400)
    assert "Content-Encoding" in error_of(send(strict, BODY, "gzip"), 400)
    assert "gzip or deflate" in error_of(send(strict, BODY, "br"), 415)


def test_a_small_body_that_would_grow_to_gigabytes_is_refused_in_little_memory(server):
    before, packer = server.memory_mb(), zlib.compressobj(1)
    body = b"".join(packer.compress(bytes(2**20)) for _ in range(1024)) + packer.flush()
    assert "max_body_bytes" in error_of(send(server, body, "deflate"), 413)
    assert "max_json_values" in error_of(send(server, b'{"inputs": [' + b"[]," * 20_000_000 + b"[]]}"), 413)
    with open(f"/proc/{server.process.pid}/status") as status:
        peak_kb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak_kb / 1024 < before + 600


def test_inputs_values_depth_characters_and_pixels(strict):
    assert strict.predict("echo", [[1] * 96]) == [[1] * 96]
    assert "max_json_values" in error_of(strict.post("echo", [[1] * 101]), 413)
    assert "max_json_depth" in error_of(strict.post("echo", [[[[1]]]]), 413)
    assert "max_inputs" in error_of(strict.post("echo", [[1]] * 4), 413)
    assert strict.predict("bert", '[{,"\\' * 100)
    assert "inputs[1]: the text has 501 characters" in error_of(strict.post("bert", ["a", "a" * 501]), 413)
    fits, large = (saved(Image.new("RGB", (20, height))) for height in (20, 21))
    assert strict.http.post("/predict/resnet", content=fits).status_code == 200
    assert "max_image_pixels" in error_of(strict.http.post("/predict/resnet", content=large), 413)
    assert "max_inputs" in error_of(strict.http.post("/predict/resnet", files=[("file", ("a", fits))] * 4), 413)


def test_slow_requests_are_cut_off_and_idle_connections_are_not(strict):
    request = raw_post("double", [[1, 2, 3]])
    with strict.send(request[:20]) as in_head, strict.send(request[:-2]) as in_body, strict.send(request) as idle:
        for connection in (in_head, in_body):
            answer = connection.makefile("rb").read()
            assert answer.startswith(b"HTTP/1.1 408")
            assert b"upload_seconds" in answer
        time.sleep(0.3)
        idle.sendall(request.replace(b"Host:", b"Connection: close\r\nHost:"))
        assert idle.makefile("rb").read().count(b"200 OK") == 2


def test_endless_headers_are_cut_off(server):
    with server.send(b"POST /predict HTTP/1.1\r\nX: ") as connection:
        for _ in range(3):
            time.sleep(0.1)
            connection.sendall(b"a" * 30_000)
        assert connection.recv(99).startswith(b"HTTP/1.1 431")


documents = st.recursive(
    st.integers(-9, 9) | st.text('\\"[]{},u😀', max_size=6),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(st.text('"\\,', max_size=2), inner, min_size=1),
    max_leaves=12,
)


def children(value):
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def depth(value):
    return 1 + max(map(depth, children(value))) if children(value) else 0


def count(value):
    return sum(1 + count(child) for child in children(value))


@given(documents, st.integers(1, 4), st.integers(1, 12))
def test_json_is_refused_exactly_when_it_is_past_a_limit(document, most_depth, most_values):
    text, settings = json.dumps(document).encode(), Settings(max_json_depth=most_depth, max_json_values=most_values)
    if depth(document) > most_depth or count(document) > most_values:
        with pytest.raises(TooLargeError):
            parse_json(text, settings, Reservation(MemoryBudget(2**30)))
    else:
        assert parse_json(text, settings, Reservation(MemoryBudget(2**30))) == document


@given(st.lists(st.sampled_from(["\\", "ud83d", "\ud83d", "\ude00"])).map("".join))
def test_half_of_a_surrogate_pair_becomes_the_replacement_character(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(json.dumps(text).encode(), Settings(), Reservation(MemoryBudget(2**30))) == expected
