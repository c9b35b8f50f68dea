"""The detection and speech rows of `make bench`. A request takes about a second, so a run is a count and not a time."""

import argparse
import base64
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from statistics import median

import httpx

from benchmarks.contenders import ROOT
from benchmarks.load import http_request
from benchmarks.process import Running, running
from benchmarks.workloads import image_inputs, read_photos
from ortserve.builder.sample_media import babble
from ortserve.tasks.common.audio import as_wav

MODELS = {
    "detection": ("DETR ResNet-50", "object-detection", "facebook/detr-resnet-50"),
    "speech": ("wav2vec2-base", "automatic-speech-recognition", "facebook/wav2vec2-base-960h"),
}
_PYTHON = ROOT / ".venv-vision/bin/python"  # DETR needs timm
_REQUESTS = {1: 6, 4: 24}  # in a run, by the number of clients
_SURE = 0.9  # the peer resizes with torchvision, so doubtful objects may differ


def table(name: str, options: argparse.Namespace) -> str:
    title, task, hub_id = MODELS[name]
    sounds = (as_wav(babble(seconds, 16_000, seed), 16_000) for seed, seconds in enumerate((4, 9, 6, 11, 3, 7)))
    inputs = (
        image_inputs(read_photos(options.images))
        if name == "detection"
        else [base64.b64encode(each).decode() for each in sounds]
    )
    bodies = [json.dumps({"inputs": each}).encode() for each in inputs]
    commands = {"ortserve fp32": ["-m", "ortserve", "serve", hub_id, "--port"]}
    if not options.no_peers:
        commands["FastAPI + transformers"] = [ROOT / "benchmarks/peers/plain_pipeline.py", task, hub_id]
    with ExitStack() as stack:
        servers, rates, answers = {}, {}, {}
        for server, command in commands.items():
            print(f"{name}: starting {server}", flush=True)
            start = running(
                lambda port, command=command: [_PYTHON, *command, port], http_request("/predict", bodies[0])
            )
            servers[server], rates[server] = stack.enter_context(start), {clients: [] for clients in _REQUESTS}
            timed_requests(servers[server], bodies, max(_REQUESTS), max(_REQUESTS))
            servers[server].pause()
        for _ in range(options.runs):
            for server, process in servers.items():
                process.resume()
                for clients, count in _REQUESTS.items():
                    rate, answers[server] = timed_requests(process, bodies, clients, count)
                    rates[server][clients].append(rate)
                process.pause()
        memory = {server: process.memory_mb() for server, process in servers.items()}
    if any(_gist(each) != _gist(answers["ortserve fp32"]) for each in answers.values()):
        sys.exit(f"the servers disagree on {name}: {[_gist(each) for each in answers.values()]}")
    lines = [[title, "1 client", f"{max(_REQUESTS)} clients", "Ratio", "MB"], ["---"] * 5]
    for server, by_clients in rates.items():
        alone, busy = map(median, by_clients.values())
        ratio = "" if options.no_peers else f"{busy / median([*rates.values()][-1][max(_REQUESTS)]):.2f}"
        lines.append([server, f"{alone:.2f}", f"{busy:.2f}", ratio, f"{memory[server]:.0f}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def timed_requests(server: Running, bodies: list[bytes], clients: int, count: int) -> tuple[float, list]:
    """Requests a second, and the predictions."""
    options = {"headers": {"Content-Type": "application/json"}, "timeout": 900}
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", **options) as http,
        ThreadPoolExecutor(clients) as pool,
    ):
        started = time.perf_counter()
        answers = list(pool.map(lambda body: http.post("/predict", content=body), islice(cycle(bodies), count)))
        seconds = time.perf_counter() - started
    return count / seconds, [each.raise_for_status().json()["predictions"][0] for each in answers]


def _gist(predictions: list) -> list:
    return [
        each["text"] if isinstance(each, dict) else {found["label"] for found in each if found["score"] > _SURE}
        for each in predictions
    ]
