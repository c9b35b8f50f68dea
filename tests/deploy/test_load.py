"""The locust scenarios, the capacity run, and a rolling restart behind a real proxy."""

import json
import os
import re
import signal
import sys
import time
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from loadtests.traffic import Checker
from ortserve.tasks.image_segmentation import as_mask
from tests.deploy.support import KEY, LOCUST, background, free_port, locust, run, wait_for_200
from tests.support import tiny
from tests.support.server import COMMAND, environment, serving, wait_until
from tests.support.zoo import ROOT

BEARER = {"Authorization": f"Bearer {KEY['ORTSERVE_API_KEY']}"}


@pytest.fixture(scope="module")
def loaded(zoo, cache):
    with serving(zoo, "--model", "bert,resnet,double", "--provider", "cpu", cache=cache, env=KEY) as running:
        yield running


@pytest.mark.parametrize(
    ("flags", "models"),
    [
        ("--traffic text --shape step", {"bert"}),
        ("--traffic image --shape spike", {"resnet"}),
        ("--traffic tensor --rate 50", {"double"}),
        ("--processes 2", {"bert", "resnet", "double"}),
    ],
)
def test_each_scenario_finds_its_models(loaded, tmp_path, flags, models):
    status, summary, counts = locust(tmp_path, loaded.url, *flags.split(), "--max-p99-ms", 5000)
    assert (status, summary["missed"], set(counts)) == (0, [], models)


def test_a_missed_objective_or_a_missing_key_fails_the_run(loaded, tmp_path):
    status, summary, _ = locust(tmp_path, loaded.url, "--max-p99-ms", 0.01)
    assert (status, summary["missed"][0][:6]) == (1, "p99_ms")
    assert locust(tmp_path, loaded.url, env={})[1]["missed"] == ["no prediction was made"]


def test_429_is_counted_apart_from_failures(tmp_path, cache):
    tiny.write_model(
        tmp_path / "m", f"source: {tiny.save_scaler(tmp_path / '.m.onnx')}\nbatching: {{max_wait_ms: 200}}"
    )
    with serving(tmp_path, "--provider", "cpu", cache=cache, env={"ORTSERVE_MAX_QUEUE_BYTES": "40000"}) as small:
        status, summary, counts = locust(tmp_path, small.url, "--max-shed", 1)
    assert (status, summary["errors"], set(counts)) == (0, 0, {"m", "m (429)"})
    assert summary["shed"] > 0


def test_a_skewed_load_reaches_unloaded_models_and_chains(tmp_path, cache):
    for name in "abc":
        tiny.save_scaler(tmp_path / f"models/{name}.onnx")
    code = "async def predict(value, models):\n    return (await models['a'].predict([value]))[0]\n"
    for name, example in {"chain": "EXAMPLE = [1, 2, 3]", "no-example": ""}.items():
        tiny.write_model(tmp_path / "models" / name, "source: chain.py:predict\nuses: [a]", chain=code + example)
    with serving(tmp_path / "models", "--provider", "cpu", "--load", "on-demand", cache=cache, env=KEY) as server:
        wait_until(
            lambda: not any(each["stage"] for each in server.http.get("/models", headers=BEARER).json()["models"])
        )
        status, _, counts = locust(tmp_path, server.url, "--skew", 2, "--max-p99-ms", 5000, "--record", "all.jsonl")
    assert (status, set(counts)) == (0, {"a", "b", "c", "chain"})
    assert counts["a"] > 2 * counts["b"] > 2 * counts["chain"]
    first = json.loads((tmp_path / "all.jsonl").read_text().partition("\n")[0])
    assert (first["status"], json.loads(first["answer"])["model"]) == (200, first["model"])


def test_masks_may_differ_at_their_edges_but_not_in_size_or_every_label():
    def answer(size, *labels):
        segments = [{"label": label, "mask": as_mask(np.random.default_rng().random(size) > 0.5)} for label in labels]
        return checker.problem({"result": "masks"}, 0, {"model": "m", "version": "a", "predictions": [segments]})

    checker = Checker()
    assert [answer((8, 8), "sky"), answer((8, 8), "sky", "bird")] == [None] * 2
    assert all([answer((8, 9), "sky"), answer((8, 8), "road"), answer((8, 8))])


def test_an_answer_that_changes_is_a_failure():
    def answer(vector, version="a"):
        return checker.problem({"result": "vector"}, 0, {"model": "m", "version": version, "predictions": [vector]})

    checker = Checker()
    assert [answer([1, 0]), answer([1.001, 0]), answer([0, 1], "b")] == [None] * 3
    assert "differs" in answer([0, 1])


def test_the_capacity_run_sizes_a_deployment(loaded):
    flags = [
        "--host",
        loaded.url,
        "--wanted-rate",
        5000,
        "--seconds",
        3,
        "--steps",
        2,
        "--model",
        "resnet",
        "--max-p99-ms",
        3000,
    ]
    output = run(sys.executable, ROOT / "loadtests/capacity.py", *flags, env=os.environ | KEY)
    rate, replicas = (float(re.search(pattern, output)[1]) for pattern in (r"holds (\S+) requests", r"need (\d+)"))
    assert replicas * rate * 0.7 >= 5000 * 0.99 > (replicas - 2) * rate * 0.7
    assert re.search(r"cpuPercent: \d+\n  queuedSeconds: [\d.]+", output)


def test_a_rolling_restart_behind_a_proxy_loses_no_request(loaded, zoo, cache, tmp_path):
    ports, front = [free_port(), free_port()], f"127.0.0.1:{free_port()}"
    balancer = {
        "servers": [{"url": f"http://127.0.0.1:{port}"} for port in ports],
        "healthCheck": {"path": "/health/ready", "interval": "300ms", "timeout": "3s"},
    }
    routes = {
        "routers": {"all": {"rule": "PathPrefix(`/`)", "service": "s"}},
        "services": {"s": {"loadBalancer": balancer}},
    }
    (tmp_path / "routes.yaml").write_text(json.dumps({"http": routes}))
    proxy = [
        "traefik",
        f"--entrypoints.web.address={front}",
        "--providers.file.filename=routes.yaml",
        "--global.checknewversion=false",
    ]

    def replica(port):
        flags = ["--model", "bert,double", "--provider", "cpu", "--port", port, "--drain-seconds", 2]
        process = stack.enter_context(background(tmp_path, *COMMAND, "serve", zoo, *flags, env=environment(cache)))
        wait_for_200(f"http://127.0.0.1:{port}/health/ready")
        return process

    def wait_for_traffic(port):  # the proxy does not retry, so it would hide no failure
        wait_until(lambda: re.search(r'status="200".*} [1-9]', httpx.get(f"http://127.0.0.1:{port}/metrics").text))

    with ExitStack() as stack:
        old = [replica(port) for port in ports]
        stack.enter_context(background(tmp_path, *proxy))
        wait_for_200(f"http://{front}/health/ready")
        flags = [
            "--headless",
            "--host",
            f"http://{front}",
            "--users",
            8,
            "--rate",
            100,
            "--max-p99-ms",
            10_000,
            "--summary",
            "out.json",
        ]
        load = stack.enter_context(background(tmp_path, *LOCUST, *flags))
        for process, port in zip(old, ports, strict=True):
            wait_for_traffic(port)
            process.terminate()
            assert process.wait(60) == 0
            replica(port)
            wait_for_traffic(port)
        time.sleep(1)
        load.send_signal(signal.SIGINT)
        assert load.wait(60) == 0
    summary = json.loads((tmp_path / "out.json").read_text())
    assert (summary["errors"], summary["shed"]) == (0, 0)
    assert summary["served"] > 300
