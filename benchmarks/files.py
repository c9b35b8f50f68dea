"""`ortserve predict` against the server and sentence-transformers, on one file at FP32. A scenario."""

import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import contenders
from benchmarks.load import http_request, run_load
from benchmarks.process import running
from benchmarks.workloads import MODELS

_ROWS, _RUNS = 2000, 9


def scoring_a_file(texts: list[str]) -> None:
    """No time includes loading the model. Ours includes reading and writing the files, and `encode`'s does not."""
    from sentence_transformers import SentenceTransformer

    rows, hub_id = list(islice(cycle(texts), _ROWS)), MODELS["embeddings"][1]
    library = SentenceTransformer(hub_id, device="cpu")
    requests = [http_request("/predict", json.dumps({"inputs": text}).encode()) for text in rows]
    with tempfile.TemporaryDirectory() as folder, running(contenders.ortserve(hub_id).command, requests[0]) as server:
        (source := Path(folder, "texts.txt")).write_text("\n".join(rows), "utf-8")
        out, rates = Path(folder, "vectors.jsonl"), []
        for _ in range(_RUNS):  # in turn, so that a change in the machine's speed meets them all
            by_server, ours = run_load(server.port, requests, 32, 5).per_second, _predict(hub_id, source, out)
            started, expected = time.perf_counter(), library.encode(rows)
            rates.append((ours, by_server, len(rows) / (time.perf_counter() - started)))
        np.testing.assert_allclose(
            [json.loads(x)["prediction"] for x in out.read_bytes().splitlines()], expected, atol=1e-4
        )
    ours, by_server, by_library = np.array(rates).T
    print(f"ortserve predict: {median(ours):.0f} rows a second")
    for name, theirs in (("the server at 32 clients", by_server), ("SentenceTransformer.encode", by_library)):
        print(f"  {name}: {median(theirs):.0f}; predict is {median(ours / theirs):.2f} times as fast")


def _predict(hub_id: str, source: Path, out: Path) -> float:
    command = [sys.executable, "-m", "ortserve", "predict", hub_id, source, "--out", out, "--overwrite"]
    summary = subprocess.run([*command, "--precision", "fp32"], capture_output=True, text=True, check=True).stderr
    return float(re.search(r"\(([\d,]+) a second", summary)[1].replace(",", ""))
