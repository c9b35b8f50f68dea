"""Rolls out a fine-tuned text classifier under load, only by editing model.yaml, and rolls it back again.

Then it edits in a copy of that model whose labels are shuffled, which the guard must stop.
"""

import argparse
import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import yaml

LOCUSTFILE = Path(__file__).parents[2] / "loadtests/locustfile.py"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("current", help="the hub id or folder of the model that serves now")
parser.add_argument("tuned", type=Path, help="the folder of the fine-tuned model")
parser.add_argument("--texts", default="", help="for locust: a file with one text a line")
parser.add_argument("--rate", type=float, default=15, help="requests a second")
parser.add_argument("--inputs", type=int, default=200, help="how many to compare before each decision")
parser.add_argument("--agreement", type=float, default=0.9, help="the least that is good enough")
options = parser.parse_args()
current = str(Path(options.current).resolve()) if Path(options.current).exists() else options.current


def configure(v1=current, **v2):
    versions = {"v1": {"source": v1}} | ({"v2": {"source": str(options.tuned.resolve())} | v2} if v2 else {})
    config = {"versions": versions, "rollout": {"agreement": options.agreement, "inputs": options.inputs}}
    (folder / "model.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def wait_for(path, is_reached):
    """Returns the route's JSON, once `is_reached` accepts that."""
    give_up = time.monotonic() + 900
    while time.monotonic() < give_up and server.poll() is None:
        with suppress(httpx.TransportError, LookupError, TypeError):  # it is not there yet
            if is_reached(answer := client.get(f"/models/sentiment{path}").json()):
                return answer
        time.sleep(0.2)
    sys.exit(f"the server did not get there:\n{(work / 'ortserve.log').read_text()}")


def move_traffic(share):
    configure(traffic=share)
    wait_for("", lambda status: (status["versions"]["v2"]["traffic"], status["versions"]["v2"]["shadow"]) == (share, 0))
    keys = ({"X-Routing-Key": f"user-{number}"} for number in range(100))
    answers = [client.post("/predict", json={"inputs": "A fine film."}, headers=key).json() for key in keys]
    print(f"traffic: {share}. Of 100 users: {dict(sorted(Counter(each['version'] for each in answers).items()))}")


def shuffled_copy():
    copy = shutil.copytree(options.tuned, work / "shuffled")
    config = json.loads((copy / "config.json").read_text())
    first, *others = config.get("id2label", {0: "LABEL_0", 1: "LABEL_1"}).values()  # transformers omits the default
    labels = {"id2label": dict(enumerate([*others, first])), "label2id": None}
    (copy / "config.json").write_text(json.dumps(config | labels))
    return str(copy)


@contextmanager
def background(module, *arguments):
    with (work / f"{module}.log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)  # after SIGTERM, locust writes no summary
        process.wait()


signal.signal(signal.SIGINT, signal.default_int_handler)  # in a shell's background job, the children would ignore it
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
with tempfile.TemporaryDirectory() as scratch, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
    (folder := (work := Path(scratch)) / "sentiment").mkdir()
    configure()
    load = ["-f", LOCUSTFILE, "--headless", "--host", f"http://127.0.0.1:{port}", "--users", 8, "--run-time", "1h"]
    load += ["--rate", options.rate, "--texts", options.texts, "--max-shed", 0, "--summary", work / "summary.json"]
    with background("ortserve", "serve", folder, "--watch", "--port", port) as server:
        wait_for("", lambda status: status["state"] == "ready")
        print(f"v1 serves. The console is at {client.base_url}")
        with background("locust", *load):
            configure(shadow=1)
            report = wait_for("/comparison", lambda compared: compared["v2"]["compared"] >= options.inputs)["v2"]
            print(f"shadow: 1. {json.dumps(report)}")
            if report["agreement"] < options.agreement:
                sys.exit("v2 does not agree well enough, so it gets no traffic")
            for share in (0.1, 1, 0):
                move_traffic(share)
            configure(v1=shuffled_copy(), traffic=0)
            status = wait_for("", lambda status: status["rollout"]["state"] != "shadowing" and not status["stage"])
            print(f"v1 with shuffled labels: {status['error'] or 'it was let through'}")
    summary = json.loads((work / "summary.json").read_text())
print(f"locust: {summary['served']} answers, {summary['errors']:.1%} failed, {summary['shed']:.1%} refused")
sys.exit(bool(summary["errors"] or summary["shed"] or not status["error"]))
