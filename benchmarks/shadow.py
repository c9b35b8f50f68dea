"""What a shadow of all requests costs the real traffic. One server runs with and without it in turn."""

import json
import tempfile
import threading
import time
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import numpy as np

from benchmarks import contenders
from benchmarks.front import DIGIT
from benchmarks.load import http_request, run_load
from benchmarks.process import running
from benchmarks.workloads import MODELS

_ROUNDS, _SECONDS = 14, 3
# Clients, and each one's mean pause between requests.
_LOADS = {"full load": (32, 0), "one client": (1, 0), "a third of capacity": (8, 0.25)}


def shadow_cost(texts: list[str]) -> None:
    digits = contenders.ROOT / "models/digits"
    code = f"source: {digits}/model.py:build\nweights: {digits}/model.safetensors\ninputs: {{x: {{shape: [64]}}}}"
    requests = [http_request("/predict", json.dumps({"inputs": text}).encode()) for text in texts]
    _measure("DistilBERT", f"source: {MODELS['sentiment'][1]}", requests, list(_LOADS), workers=1)
    for workers in (1, 2):
        _measure(
            f"digits, --workers {workers}", code, [http_request("/predict", DIGIT.encode())], ["full load"], workers
        )


def _measure(name: str, config: str, requests: list[bytes], loads: list[str], workers: int) -> None:
    def configure(share: int) -> None:
        (folder / "model.yaml").write_text(f"{config}\nversions: {{v1: {{}}, v2: {{shadow: {share}}}}}")

    def shadowed_share() -> float:
        return json.load(urlopen(url))["versions"]["v2"]["shadow"]

    def compared() -> int:
        return json.load(urlopen(f"{url}/comparison")).get("v2", {}).get("compared", 0)

    def figures(load: str, share: int) -> list[float]:
        if shadowed_share() != share:
            configure(share)
        while shadowed_share() != share:
            time.sleep(0.1)
        time.sleep(0.5)  # the server frees memory after each reload
        clients, pause_s = _LOADS[load]
        counts = []  # read while the load lasts, since a shadow catches up before and after it
        for seconds in (1, _SECONDS):
            threading.Timer(seconds, lambda: counts.append(compared())).start()
        result = run_load(server.port, requests, clients, _SECONDS, warm_up_s=0.5, pause_s=pause_s)
        pace = (counts[1] - counts[0]) / (_SECONDS - 1)
        return [result.per_second, result.percentile_ms(50), result.percentile_ms(95), pace]

    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "m")).mkdir()
        configure(0)
        command = contenders.ortserve(folder, flags=["--watch", "--workers", workers]).command
        with running(command, requests[0], {"ORTSERVE_WATCH_SECONDS": "0.5"}) as server:
            url = f"http://127.0.0.1:{server.port}/models/m"
            for load in loads:
                rounds = [{share: figures(load, share) for share in ((0, 1), (1, 0))[n % 2]} for n in range(_ROUNDS)]
                without, shadowed = (np.array([each[share] for each in rounds]).T for share in (0, 1))
                rate, p50, p95 = (median(shadowed[row] / without[row]) for row in range(3))
                print(
                    f"{name}, {load}: {median(without[0]):.0f}/s without a shadow. With one: throughput {rate:.3f}, "
                    f"p50 {p50:.2f} and p95 {p95:.2f} times that; {median(shadowed[3]):.1f} inputs compared a second",
                    flush=True,
                )
