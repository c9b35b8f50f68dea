"""`make bench`: ortserve against a plain FastAPI + PyTorch endpoint, in turn, on the sentiment model."""

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.load import http_request, run_load
from benchmarks.process import running

HUB_ID = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HERE = Path(__file__).parent


def ortserve(provider: str):
    return lambda port: [sys.executable, "-m", "ortserve", "serve", HUB_ID, "--provider", provider, "--port", str(port)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, default=HERE / "texts.txt", help="one text a line")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=15)
    options = parser.parse_args()
    texts = [line for line in options.texts.read_text("utf-8-sig").split("\n") if line.strip()]
    requests = [http_request("/predict", json.dumps({"inputs": text}).encode()) for text in texts]
    servers = {
        "FastAPI + PyTorch": lambda port: [sys.executable, str(HERE / "peers/plain.py"), HUB_ID, str(port)],
        "ortserve, auto": ortserve("auto"),
        "ortserve, cpu": ortserve("cpu"),
    }
    table = Table("Server", "Requests/s", "Ratio", "p50 ms", "p99 ms", "Memory MB", "Warm start s")
    baseline = None
    for name, command in servers.items():
        with running(command, requests[0], {}):
            print(f"{name}: caches are warm", flush=True)
        with running(command, requests[0], {"HF_HUB_OFFLINE": "1"}) as server:
            load = run_load(server.port, requests, options.clients, options.seconds)
            figures = (load.percentile_ms(50), load.percentile_ms(99), server.memory_mb())
        baseline = baseline or load
        for index in load.answers.keys() & baseline.answers.keys():
            ours, theirs = (json.loads(each.answers[index])["predictions"][0][0] for each in (load, baseline))
            if ours["label"] != theirs["label"] or abs(ours["score"] - theirs["score"]) > 1e-4:
                sys.exit(f"{name} answers {ours} for {texts[index]!r}, and PyTorch {theirs}")
        ratio = load.per_second / baseline.per_second
        table.add_row(
            name,
            f"{load.per_second:.1f}",
            f"{ratio:.2f}",
            *(f"{each:.0f}" for each in figures),
            f"{server.start_s:.1f}",
        )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
