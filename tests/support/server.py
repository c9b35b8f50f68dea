"""Real `ortserve` processes for tests."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.in_process import fill_cache

_LOADING_FLAGS = ("provider", "backend", "precision", "model", "task")
WORKERS = os.environ.get("TEST_WORKERS", "1")  # for every server that a test does not give a number
COMMAND = [sys.executable, "-m", "ortserve"]


def environment(cache, env=None):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("ORTSERVE_")}
    return clean | {"ORTSERVE_CACHE_DIR": str(cache), "ORTSERVE_WORKERS": WORKERS} | (env or {})


def ortserve(*arguments, cache, env=None, cwd=None):
    """Runs a command that is expected to end by itself."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=environment(cache, env), cwd=cwd, capture_output=True, text=True, timeout=400)


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log_file, verify):
        self.process, self._log_file = process, log_file
        self.url = self.wait_for_log(r"listening on (https?://[^\s\"]+)")[1]
        self.http = httpx.Client(
            base_url=self.url, verify=verify, timeout=120, limits=httpx.Limits(max_connections=None)
        )

    @property
    def log(self):
        return Path(self._log_file).read_text()

    @property
    def grpc_address(self):
        return self.wait_for_log(r"gRPC is on ([^\s\"]+)")[1]

    def wait_for_log(self, pattern, timeout_s=600):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_until(found, timeout_s)

    def predict(self, model, inputs, **parameters):
        response = self.post(model, inputs, **parameters)
        assert response.status_code == 200, response.text
        return response.json()["predictions"]

    def post(self, model, inputs, **parameters):
        return self.http.post(f"/predict/{model}", json={"inputs": inputs, "parameters": parameters})

    def status(self, model):
        return self.http.get(f"/models/{model}").json()

    def send(self, data):
        """Raw bytes on a new connection, which the caller closes."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=60)
        connection.sendall(data)
        return connection

    def memory_mb(self):
        return sum(each.memory_info().rss for each in [psutil.Process(self.process.pid), *self.workers()]) / 2**20

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child] if "ortserve.cli.worker" in child.cmdline() else []
        return found

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def serving(*arguments, prepared=False, **options):
    """With `prepared`, the models are first built and tuned in this process, which is quicker than in the server's."""
    if prepared:
        words = list(map(str, arguments))
        flags = {key: words[words.index(f"--{key}") + 1] for key in _LOADING_FLAGS if f"--{key}" in words}
        variables = {
            key: value for key in _LOADING_FLAGS if (value := options.get("env", {}).get(f"ORTSERVE_{key.upper()}"))
        }
        fill_cache(words[0], cache=options["cache"], **variables | flags)
    return running([*COMMAND, "serve", *map(str, arguments), "--port", "0"], **options)


@contextmanager
def running(command, *, cache, env=None, wait=True, verify=True):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, env=environment(cache, env), stdout=log, stderr=log)
        try:
            server = Server(process, log.name, verify)
            if wait:
                server.wait_for_log('Runs on|"serving ')
            with server.http:
                yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def error_of(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def raw_post(model, inputs):
    body = json.dumps({"inputs": inputs}).encode()
    return f"POST /predict/{model} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
