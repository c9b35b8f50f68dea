"""What a request costs outside the model, and what a second worker adds. Both are scenarios."""

import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import contenders
from benchmarks.generated import save_text_model
from benchmarks.load import http_request
from benchmarks.process import Running, running
from benchmarks.wrk import run_wrk

DIGIT = json.dumps({"inputs": [[number % 17 for number in range(64)]]})
_CONNECTIONS, _RUNS, _SECONDS = 128, 7, 3
_HERE = Path(__file__).parent


def request_cost(texts: list[str]) -> None:
    """From CPU time, for one text a request on a tiny BERT. Each run is compared with the empty route's beside it."""
    bodies = [json.dumps({"inputs": text}) for text in texts]
    first = http_request("/predict", bodies[0].encode())
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model, clock = save_text_model("tiny-bert", Path(folder, "tiny-bert"), texts), Path(folder, "clock")
        serve = ["serve", model, "--provider", "cpu", "--workers"]
        empty, one, two = (
            stack.enter_context(running(lambda port, words=words: [sys.executable, *words, port], first))
            for words in (
                [_HERE / "peers/empty.py"],
                ["-m", "ortserve", *serve, 1, "--port"],
                [_HERE / "timed_model.py", clock, *serve, 2, "--port"],
            )
        )

        def outside_the_model(server: Running) -> float:
            return sum(server.process.cpu_times()[:2]) - np.fromfile(clock)[0]

        def microseconds(server: Running, cpu_seconds, connections: int) -> float:
            before = cpu_seconds(server)
            requests = run_wrk(server.port, bodies, connections, _SECONDS).requests
            return (cpu_seconds(server) - before) / requests * 1e6

        meters = {
            "an empty FastAPI route": (empty, event_loop_seconds, _CONNECTIONS),
            "the event loop of one process": (one, event_loop_seconds, _CONNECTIONS),
            "the queue's process behind two workers": (two, outside_the_model, _CONNECTIONS),
            "the same with 1,024 connections, and so fuller batches": (two, outside_the_model, 1024),
        }
        costs = np.array([[microseconds(*each) for each in meters.values()] for _ in range(_RUNS)]).T
    for name, cost in zip(meters, costs, strict=True):
        print(f"{name}: {median(cost):.0f} µs a request, {median(cost / costs[0]):.2f} times the empty route")


def two_workers(texts: list[str]) -> None:
    first, folder = http_request("/predict", DIGIT.encode()), contenders.ROOT / "models/digits"
    with (
        running(contenders.ortserve(folder, flags=["--workers", 1]).command, first) as one,
        running(contenders.ortserve(folder, flags=["--workers", 2]).command, first) as two,
    ):
        for connections in (32, _CONNECTIONS):
            rates = [
                [run_wrk(server.port, [DIGIT], connections, _SECONDS).per_second for server in (one, two)]
                for _ in range(_RUNS)
            ]
            alone, together = np.array(rates).T
            print(f"digits, {connections} connections: {median(alone):.0f}/s with one worker, ", end="")
            print(f"{median(together):.0f}/s with two: {median(together / alone):.2f} times")


def event_loop_seconds(server: Running) -> float:
    main = next(thread for thread in server.process.threads() if thread.id == server.process.pid)
    return main.user_time + main.system_time
