"""`python -m benchmarks.many_models`: forty LoRA variants on demand in 1 GB, and what a listed model costs."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from typing import Any
from unittest import mock

import httpx
import numpy as np
import onnx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.contenders import ROOT, WORK
from benchmarks.process import Running, running
from ortserve.child import Children, Progress
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.loading.loader import Loader

_BASE = "sentence-transformers/all-MiniLM-L6-v2"
_VARIANTS = 40
_TOLERANCE = 1e-4  # for each number of a vector
_LISTED = (1, 100, 1000)
_WATCHED_S = 10
_READY = b"GET /health/ready HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
_TEXTS = [
    "Where is my order?",
    "I was charged twice for the same subscription, and would like one of the payments back.",
    "The film was slow to start, but its last hour is as good as anything that I have seen this year.",
    "How do I reset a password when I no longer have the phone that receives the codes?",
]


class _ThisProcess(Children):
    """A child for each conversion would spend most of its time importing PyTorch."""

    def call(self, function: str, arguments: dict[str, Any], progress: Progress, low_priority: bool = False) -> Any:
        # A build changes both for the rest of its process.
        with mock.patch.object(sys, "path", list(sys.path)), mock.patch.object(tempfile, "tempdir", None):
            result = resolve_name(function)(**json.loads(json.dumps(arguments)), progress=progress)
        return json.loads(json.dumps(result))


def make_variants(folder: Path) -> None:
    """Under `folder`: `models`, their bundles in `cache`, and sentence-transformers' own vectors in `references`."""
    (folder / "references").mkdir(parents=True, exist_ok=True)
    loader = Loader(Settings(cache_dir=folder / "cache"), children=_ThisProcess)
    for seed in range(_VARIANTS):
        model = folder / f"models/customer-{seed:02}"
        if (reference := folder / f"references/{model.name}.json").exists():
            continue
        vectors = _save_variant(model, seed)
        (entry,) = Selection([str(model)]).entries()
        loader.bundle(loader.prepare(entry))
        reference.write_text(json.dumps(vectors))
        print(f"{model.name} is converted", file=sys.stderr, flush=True)


def _save_variant(folder: Path, seed: int) -> list[list[float]]:
    import peft
    import torch
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(_BASE, device="cpu")
    torch.manual_seed(seed)
    model.add_adapter(peft.LoraConfig(r=8, lora_alpha=8, target_modules=["query", "value"], init_lora_weights=False))
    model.save(str(folder), create_model_card=False)
    (folder / "model.yaml").write_text("provider: cpu\n")
    return model.encode(_TEXTS).tolist()


def serve_variants(folder: Path, users: int, skew: float, seconds: int) -> None:
    references = {file.stem: np.array(json.loads(file.read_text())) for file in (folder / "references").iterdir()}
    nearest = min(np.abs(a - b).max(axis=1).min() for a, b in combinations(references.values(), 2))
    assert nearest > 100 * _TOLERANCE, "an answer from the wrong variant might pass"
    with _serving(folder / "models", folder / "cache", "--max-model-memory", "1GB") as (server, http):
        _wait_until_prepared(http)
        idle_mb = server.process.memory_info().rss / 2**20
        lines, peak_mb, peak_reported = _under_locust(server, http, users, skew, seconds)
        waits, loads, thrashes = _by_model(http, "cold_requests", "model_loads", "model_thrashes")
        reloads = [_time_ms(http.post, f"/predict/{name}", json={"inputs": _TEXTS[0]}) for name in _unloaded(http)[:9]]
    answered = [line for line in lines if line["status"] == 200]
    errors = [_error(line, references[line["model"]]) for line in answered]
    wrong = sum(not error <= _TOLERANCE for error in errors)
    cold, warm = _cold_and_warm_ms(answered, waits)
    print(f"{len(lines)} requests to {len({line['model'] for line in lines})} models in {seconds} s")
    print(f"Wrong: {wrong}. Failed: {len(lines) - len(answered)}")
    print(f"Largest error: {max(errors):.1e}. The two nearest variants differ by {nearest:.1e}")
    print(f"Hit rate: {1 - waits.total() / len(lines):.1%}")
    print(f"Loads: {loads.total()}, of which {thrashes.total()} within a minute of an unload")
    for name, times in {"Warm": warm, "Cold": cold}.items():
        print(f"{name}: median {median(times):.1f} ms, p99 {np.percentile(times, 99):.0f} ms")
    print(f"A cold request on the idle server: median {median(reloads):.0f} ms, at most {max(reloads):.0f} ms")
    print(f"Process: {idle_mb:.0f} MiB before, {peak_mb:.0f} MiB at its peak")
    print(f"Reported model memory at its peak: {peak_reported / 2**20:.0f} MiB, of {10**9 / 2**20:.0f}")
    if wrong or len(answered) < len(lines):
        sys.exit(f"not every answer was right: {Counter(line['status'] for line in lines)}")


def _under_locust(
    server: Running, http: httpx.Client, users: int, skew: float, seconds: int
) -> tuple[list[dict], float, float]:
    """Each request, and the peaks of the process's memory and of what it reports for its models."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        (texts := Path(scratch, "texts.txt")).write_text("\n".join(_TEXTS))
        record = Path(scratch, "record.jsonl")
        command = [sys.executable, "-m", "locust", "-f", ROOT / "loadtests/locustfile.py", "--headless"]
        command += ["--host", f"http://127.0.0.1:{server.port}", "--users", users, "--run-time", seconds]
        command += ["--skew", skew, "--texts", texts, "--record", record, "--max-p99-ms", "inf", "--stop-timeout", 60]
        resident, reported = [], []
        with subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as locust:
            while locust.poll() is None:
                resident.append(server.process.memory_info().rss / 2**20)
                if len(resident) % 25 == 1:
                    reported.append(http.get("/models").json()["memory"]["CPU"]["used_bytes"])
                time.sleep(0.02)
        if locust.returncode:
            log.seek(0)
            sys.exit(f"locust failed:\n{log.read()[-4000:]}")
        return list(map(json.loads, record.read_text().splitlines())), max(resident), max(reported)


def _error(line: dict, references: np.ndarray) -> float:
    (vector,) = json.loads(line["answer"])["predictions"]
    return np.abs(vector - references[_TEXTS.index(json.loads(line["body"])["inputs"])]).max()


def _cold_and_warm_ms(lines: list[dict], waits: Counter) -> tuple[list[float], list[float]]:
    """An answer does not say whether it waited for a load, so a model's slowest are taken to be those that did."""
    cold, warm = [], []
    for model, count in waits.items():
        times = sorted((line["ms"] for line in lines if line["model"] == model), reverse=True)
        # The first that waited was locust's request for the model's example.
        cold += times[: count - 1]
        warm += times[count - 1 :]
    return cold, warm


def _unloaded(http: httpx.Client) -> list[str]:
    return [model["name"] for model in http.get("/models").json()["models"] if model["state"] == "unloaded"]


def list_tiny_models() -> None:
    columns = ["Models", "Ready, s", "Prepared, s", "More MiB", "/models, ms", "Scrape, ms", "Of a core, watching"]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        graph = '<ir_version: 10, opset_import: ["": 20]> g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }'
        onnx.save(onnx.parser.parse_model(graph), folder / "tiny.onnx")
        rows = []
        for count in (1, *_LISTED):  # the first start converts and tunes, and is left out
            for number in range(count):
                (model := folder / f"models/model-{number:04}").mkdir(parents=True, exist_ok=True)
                (model / "model.yaml").write_text("source: ../../tiny.onnx\n")
            rows.append((count, *_listing_costs(folder)))
    for count, ready_s, prepared_s, memory_mb, list_ms, scrape_ms, share in rows[1:]:
        starts = f"{ready_s:.1f} | {prepared_s:.1f}"
        print(f"| {count} | {starts} | {memory_mb - rows[1][3]:.0f} | {list_ms:.0f} | {scrape_ms:.0f} | {share:.1%} |")


def _listing_costs(folder: Path) -> tuple[float, ...]:
    with _serving(folder / "models", folder / "cache", "--watch") as (server, http):
        prepared_s = server.start_s + _wait_until_prepared(http)
        times = [median(_time_ms(http.get, path) for _ in range(9)) for path in ("/models", "/metrics")]
        share = server.process.cpu_percent(_WATCHED_S) / 100
        return server.start_s, prepared_s, server.memory_mb(), *times, share


@contextmanager
def _serving(models: Path, cache: Path, *flags: str) -> Iterator[tuple[Running, httpx.Client]]:
    command = [sys.executable, "-m", "ortserve", "serve", models, "--load", "on-demand", "--provider", "cpu", *flags]
    with (
        running(lambda port: [*command, "--port", port], _READY, {"ORTSERVE_CACHE_DIR": str(cache)}) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=90) as http,
    ):
        yield server, http


def _wait_until_prepared(http: httpx.Client) -> float:
    started = time.perf_counter()
    while True:
        models = http.get("/models").json()["models"]
        if failed := [model["error"] for model in models if model["error"]]:
            sys.exit(f"{len(failed)} models failed: {failed[0]}")
        if all(model["version"] and not model["stage"] for model in models):
            return time.perf_counter() - started
        time.sleep(1)


def _time_ms(send: Callable[..., httpx.Response], path: str, **options: Any) -> float:
    started = time.perf_counter()
    send(path, **options).raise_for_status()
    return (time.perf_counter() - started) * 1000


def _by_model(http: httpx.Client, *counters: str) -> list[Counter]:
    samples = [each for family in text_string_to_metric_families(http.get("/metrics").text) for each in family.samples]
    return [
        Counter({each.labels["model"]: int(each.value) for each in samples if each.name == f"ortserve_{name}_total"})
        for name in counters
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=WORK / "many", help="keeps the variants between runs; 5 GB")
    parser.add_argument("--only", choices=["variants", "listing"])
    parser.add_argument("--users", type=int, default=4, help="each sends its next request when it has an answer")
    parser.add_argument("--skew", type=float, default=1, help="the exponent of Zipf's law")
    parser.add_argument("--seconds", type=int, default=45)
    options = parser.parse_args()
    if options.only != "listing":
        # In a process of its own, so that PyTorch's memory and threads are gone before anything is measured.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(make_variants, options.folder.resolve()).result()
        serve_variants(options.folder.resolve(), options.users, options.skew, options.seconds)
    if options.only != "variants":
        list_tiny_models()


if __name__ == "__main__":
    main()
