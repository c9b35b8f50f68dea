"""The deployment tools, from PATH. Everything that they start listens on loopback only."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import httpx
import yaml

from tests.support.server import wait_until
from tests.support.zoo import ROOT

LOCUST = [sys.executable, "-m", "locust", "-f", ROOT / "loadtests/locustfile.py"]
KEY = {"ORTSERVE_API_KEY": "sesame"}

CHART = ROOT / "deploy/k8s"
IMAGE = ["--set", "image.repository=localhost/ortserve"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def rendered(values=None, *flags, release="ortserve"):
    command = ["helm", "template", release, CHART, "--namespace", "t", *IMAGE, *flags, "--values", "-"]
    return [each for each in yaml.safe_load_all(run(*command, input=json.dumps(values or {}))) if each]


def the(kind, objects):
    return next(each for each in objects if each["kind"] == kind)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def background(folder, *command, env=None):
    with (folder / f"{str(command[0]).rpartition('/')[2]}.log").open("a") as log:
        # A shell's background job ignores Ctrl-C, and so would everything that it starts.
        hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=env, stdout=log, stderr=log, preexec_fn=hear_ctrl_c
        )
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def wait_for_200(url):
    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(url).status_code == 200

    wait_until(answers, 120)


def locust(folder, url, *flags, env=KEY):
    """Returns the exit status, the summary, and the count of requests under each name."""
    command = [
        *LOCUST,
        "--headless",
        "--host",
        url,
        "--users",
        10,
        "--run-time",
        3,
        "--csv",
        "out",
        "--summary",
        "out.json",
    ]
    result = subprocess.run(
        list(map(str, [*command, *flags])), cwd=folder, env=os.environ | env, capture_output=True, timeout=120
    )
    with (folder / "out_stats.csv").open() as file:
        counts = {row["Name"]: int(row["Request Count"]) for row in csv.DictReader(file) if row["Type"] == "POST"}
    return result.returncode, json.loads((folder / "out.json").read_text()), counts
