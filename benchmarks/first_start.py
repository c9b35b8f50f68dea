"""`python -m benchmarks.first_start`: how long a first start takes, and how well it tunes, beside other work or not."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import httpx

from benchmarks import contenders
from benchmarks.load import run_load
from benchmarks.process import Running, running
from benchmarks.workloads import MODELS, read_texts
from ortserve.builder import hub
from ortserve.runtime.cpu import usable_cores

_BESIDE_OTHER_WORK = (False, True, False, True, False)  # for each start
_CLIENTS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["sentiment", "embeddings"], default="embeddings")
    parser.add_argument("--texts", type=Path, help="a file with one text a line")
    parser.add_argument("--runs", type=int, default=9, help="of the load on each server; 0 times only the starts")
    parser.add_argument("--seconds", type=float, default=3, help="for each run")
    options = parser.parse_args()
    task, hub_id = MODELS[options.model]
    snapshot = hub.download_settings(hub_id, "main", False, print)
    hub.download_files(hub_id, snapshot.folder.name, snapshot.weights)
    contender = contenders.ortserve(hub_id)
    requests = [contender.request(task, text) for text in read_texts(options.texts)]
    with ExitStack() as stack:
        servers, lines = [], []
        for is_shared in _BESIDE_OTHER_WORK:
            env = {"ORTSERVE_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory()), "HF_HUB_OFFLINE": "1"}
            with _busy_processes(usable_cores() if is_shared else 0):
                servers.append(server := stack.enter_context(running(contender.command, requests[0], env)))
            lines.append(f"{'Shared' if is_shared else 'Idle'} | {server.start_s:.1f} | {_setup(server, hub_id)}")
            print(lines[-1], flush=True)
            server.pause()
        if options.runs:
            rates = _rates(servers, requests, options.runs, options.seconds)
            print(f"\n| Cores | First answer, s | Setup | Requests a second | Of the best |\n{'| --- ' * 5}|")
            for line, rate in zip(lines, rates, strict=True):
                print(f"| {line} | {rate:.0f} | {rate / max(rates):.1%} |")


@contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _setup(server: Running, hub_id: str) -> str:
    model = httpx.get(f"http://127.0.0.1:{server.port}/models/{hub_id.rpartition('/')[2]}").json()
    noticed = ", provisional" if any(each["busy"] for each in model["tuning"]["candidates"]) else ""
    return f"{model['execution']['provider']}, {model['batching']['max_tokens']} tokens{noticed}"


def _rates(servers: list[Running], requests: list[bytes], runs: int, seconds: float) -> list[float]:
    """On the idle machine, in turns. Each run is scaled by its round's mean, since a shared host's speed drifts."""
    rounds = []
    for _ in range(runs):
        rounds.append(rates := [])
        for server in servers:
            server.resume()
            rates.append(run_load(server.port, requests, _CLIENTS, seconds, warm_up_s=0.5).per_second)
            server.pause()
    usual = median(map(sum, rounds))
    return [median(rates[index] * usual / sum(rates) for rates in rounds) for index in range(len(servers))]


if __name__ == "__main__":
    main()
