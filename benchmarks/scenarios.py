"""`make bench-scenarios`: tiny models under wrk, long texts among short ones, large requests, overload, and more."""

import argparse
import json
import math
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import numpy as np

from benchmarks import contenders
from benchmarks.files import scoring_a_file
from benchmarks.flood import run_flood
from benchmarks.front import DIGIT, request_cost, two_workers
from benchmarks.load import http_request, run_load
from benchmarks.process import Running, running
from benchmarks.shadow import shadow_cost
from benchmarks.transports import grpc_and_http
from benchmarks.workloads import MODELS, read_texts
from benchmarks.wrk import run_wrk

_RUNS = 3


def digits(texts: list[str]) -> None:
    """HTTP is the cost here, so the load comes from wrk, which is cheaper than a Python client."""
    folder = contenders.ROOT / "models/digits"
    body = DIGIT
    request = http_request("/predict", body.encode())
    with (
        running(contenders.plain("tensor", folder).command, request) as plain,
        running(contenders.ortserve(folder).command, request) as ours,
    ):
        answers = [_client(server).post("/predict", json=json.loads(body)).json() for server in (plain, ours)]
        np.testing.assert_allclose(*(answer["predictions"] for answer in answers), atol=1e-4)
        rates = [[run_wrk(server.port, [body], 32).per_second for server in (plain, ours)] for _ in range(_RUNS)]
    theirs, mine = map(median, zip(*rates, strict=True))
    print(f"digits: FastAPI + PyTorch {theirs:.0f}/s, ortserve {mine:.0f}/s: {mine / theirs:.1f} times")


def long_texts(texts: list[str]) -> None:
    requests = [_text_request(text) for text in texts]
    mixed = [_text_request("good " * 398) if index % 20 == 10 else each for index, each in enumerate(requests)]
    with _sentiment() as server:
        load = run_load(server.port, mixed, 32, 20)
        metrics = _client(server).get("/metrics").text
    padding, tokens = (float(re.search(rf"_{name}_tokens_total\S+ (\S+)", metrics)[1]) for name in ("padding", "batch"))
    print(f"5% of texts have 400 tokens: {load.per_second:.0f}/s, and {padding / tokens:.1%} of tokens run are padding")
    for kind, is_long in (("short", False), ("long", True)):
        times = [
            1000 * each
            for index, each in zip(load.inputs, load.latencies, strict=True)
            if (index % 20 == 10) == is_long
        ]
        print(f"  {kind}: p50 {median(times):.0f} ms, slowest {max(times):.0f} ms")


def large_requests(texts: list[str]) -> None:
    with _sentiment() as server:
        idle_mb = server.memory_mb()
        for count in (100, 1000):
            body, durations = {"inputs": (texts[:100] * 10)[:count]}, []
            for _ in range(_RUNS):
                started = time.perf_counter()
                assert len(_client(server).post("/predict", json=body).json()["predictions"]) == len(body["inputs"])
                durations.append(time.perf_counter() - started)
            print(f"{count} texts in a request: {median(durations):.2f} s, {server.memory_mb() - idle_mb:+.0f} MB")


def overload(texts: list[str]) -> None:
    requests = [_text_request(text) for text in texts]
    with _sentiment() as server:
        peaks, floods = [], []
        for _ in range(_RUNS):  # in turn, so that a change in the machine's speed meets both
            peaks.append(run_load(server.port, requests, 32, 10).per_second)
            floods.append(run_flood(server, requests, 5 * peaks[-1], 20))
    peak, served = median(peaks), median(flood.per_second for flood in floods)
    print(f"overload: {peak:.0f}/s at the peak, {served:.0f}/s at 5 times that: {served / peak:.0%}")
    for flood in floods:
        memory, probes = flood.memory_mb, np.array(flood.probe_seconds) * 1000
        print(f"  statuses {dict(flood.statuses)}; memory {memory[0]:.0f} to {memory[-1]:.0f} MB; ", end="")
        print(f"health and metrics p50 {median(probes):.0f} ms, slowest {probes.max():.0f} ms")


def overload_of_large_requests(texts: list[str]) -> None:
    """Ninety clients each send 16 texts of about 500 tokens, and try again a second after a refusal."""
    body = {"inputs": [" ".join((texts * 50)[start:][:60])[:2300] for start in range(16)]}

    def ask_until(end: float) -> list[tuple[int, float]]:
        replies = []
        while time.monotonic() < end:
            replies.append((client.post("/predict", json=body).status_code, time.monotonic()))
            time.sleep(replies[-1][0] == 429)
        return replies

    def under(clients: int, seconds: float) -> tuple[float, Counter]:
        started = time.monotonic()
        with ThreadPoolExecutor(clients) as pool:
            replies = [each for own in pool.map(ask_until, [started + seconds] * clients) for each in own]
        answered = [at for status, at in replies if status == 200]
        return len(answered) / (max(answered, default=math.inf) - started), Counter(status for status, _ in replies)

    with _sentiment() as server, _client(server) as client:
        flooded, statuses = under(90, 30)  # first, while the server has no measurement of long texts
        peak, _ = under(2, 20)
    print(
        f"overload of large requests: {peak:.2f}/s at the peak, {flooded:.2f}/s from 90 clients: {flooded / peak:.0%}"
    )
    print(f"  statuses {dict(statuses)}")


def _sentiment():
    return running(contenders.ortserve(MODELS["sentiment"][1]).command, _text_request("a"))


def _text_request(text: str) -> bytes:
    return http_request("/predict", json.dumps({"inputs": text}).encode())


def _client(server: Running) -> httpx.Client:
    return httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=300)


SCENARIOS = {
    each.__name__: each
    for each in (
        digits,
        request_cost,
        two_workers,
        long_texts,
        large_requests,
        overload,
        overload_of_large_requests,
        grpc_and_http,
        scoring_a_file,
        shadow_cost,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--texts", type=Path, help="a file with one text a line")
    options = parser.parse_args()
    for name in options.only:
        SCENARIOS[name](read_texts(options.texts))
