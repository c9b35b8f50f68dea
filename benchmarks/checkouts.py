"""Compares this checkout's speed with another's, in one alternating run: `python -m benchmarks.checkouts ../main`."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import contenders
from benchmarks.front import DIGIT, event_loop_seconds
from benchmarks.generated import save_text_model
from benchmarks.load import http_request
from benchmarks.process import Running, running
from benchmarks.workloads import MODELS, read_texts
from benchmarks.wrk import run_wrk

_SECONDS = 2
_DIGITS = contenders.ROOT / "models/digits"
_SHADOWED = "\nversions: {v1: {}, v2: {shadow: 1}}"

Meter = Callable[[Running], float]


def compare(
    title: str,
    checkouts: Sequence[Path],
    rounds: int,
    words: list,
    bodies: list[str],
    connections: int,
    cpu: Meter | None,
) -> None:
    """Requests a second; or with `cpu`, the microseconds of it for each request."""

    def figure(server: Running) -> float:
        before = cpu(server) if cpu else 0
        answered = run_wrk(server.port, bodies, connections, _SECONDS)
        return (cpu(server) - before) / answered.requests * 1e6 if cpu else answered.per_second

    def command(port: int) -> list:
        return [sys.executable, "-m", "ortserve", "serve", *words, "--port", port]

    first = http_request("/predict", bodies[0].encode())
    with ExitStack() as stack:
        servers = [stack.enter_context(running(command, first, _environment(x))) for x in checkouts]
        figures = np.empty((rounds + 1, 2))
        for number in range(rounds + 1):
            for index in (number % 2, 1 - number % 2):
                servers[1 - index].pause()
                figures[number, index] = figure(servers[index])
                servers[1 - index].resume()
    theirs, ours = figures[1:].T  # the first round warms them up
    unit = " µs" if cpu else "/s"
    print(
        f"{title}: {median(theirs):.0f}{unit} there, {median(ours):.0f}{unit} here: {median(ours / theirs):.2f}",
        flush=True,
    )


def _environment(checkout: Path) -> dict[str, str]:
    return {"PYTHONPATH": str(checkout / "service"), "ORTSERVE_CACHE_DIR": str(checkout / ".bench/cache")}


def loads(folder: Path, texts: list[str]) -> dict[str, tuple[list, list[str], int, Meter | None]]:
    sentences = [json.dumps({"inputs": text}) for text in texts]
    tiny = save_text_model("tiny-bert", folder / "tiny-bert", texts)
    digits = f"source: {_DIGITS}/model.py:build\nweights: {_DIGITS}/model.safetensors\ninputs: {{x: {{shape: [64]}}}}"
    for name, config in (("digits", digits), ("sentiment", f"source: {MODELS['sentiment'][1]}")):
        (folder / name).mkdir()
        (folder / name / "model.yaml").write_text(config + _SHADOWED)
    cpu = ["--provider", "cpu", "--workers"]
    return {
        "request_cost": ([tiny, *cpu, 1], sentences, 128, event_loop_seconds),
        "request_cost_behind_workers": ([tiny, *cpu, 2], sentences, 128, lambda x: sum(x.process.cpu_times()[:2])),
        "digits": ([_DIGITS, *cpu, 1], [DIGIT], 32, None),
        "digits_with_shadow": ([folder / "digits", *cpu, 1], [DIGIT], 32, None),
        "digits_with_shadow_and_workers": ([folder / "digits", *cpu, 2], [DIGIT], 32, None),
        "distilbert_with_shadow": ([folder / "sentiment", *cpu, 1], sentences, 32, None),
        "minilm": (["sentence-transformers/all-MiniLM-L6-v2", *cpu, 1], sentences, 32, None),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout, which runs in this one's environment")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--texts", type=Path, help="a file with one text a line")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        known = loads(Path(scratch), read_texts(options.texts))
        for name in options.only or known:
            compare(name, [options.other.resolve(), contenders.ROOT], options.rounds, *known[name])
