"""Many kinds of client at once, across reloads, evictions, device faults and a SIGTERM. `make soak` runs it longer."""

import math
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median

import pytest

from ortserve.runtime.cpu import usable_cores
from tests.support import faulty_device, tiny
from tests.support.callers import HeavyCallers, OrdinaryCallers
from tests.support.in_process import fill_cache
from tests.support.server import running, wait_until
from tests.support.zoo import MISBEHAVING

SECONDS = float(os.environ.get("SOAK_SECONDS", 12)) / 2  # for each test, and each number of workers
DRAIN_S = 1
BORROWED = ("bert", "resnet", "sequence", "log", "answerer")
QUEUE_MB, RUN_MB = 512, 64
RARE = {f"rare-{number}": 2 + number % 3 for number in range(9)}  # on-demand models, and what each multiplies by
RARE_MB = 32  # how many of them are loaded at a moment varies by about one


def allowance_mb(workers):
    """By docs/operating.md: bodies of 20 MB, the streams of `attention`, and two models that get long texts."""
    return workers * 4 * 20 + usable_cores() * RUN_MB + 2 * 200 * max(usable_cores() // 2, workers)


@pytest.fixture
def models(server, cache, tmp_path):
    folder = tmp_path / "models"
    for name in BORROWED:
        source = f"source: {cache}/bundles/{server.status(name)['version']}"
        # Left to the tests' hasty tuning, a batch would need anything from a few to hundreds of megabytes.
        tiny.write_model(folder / name, f"{source}\nbatching: {{max_size: 8}}")
    tiny.write_model(tiny.save_scaler(folder / "scale/m.onnx", 2).parent, "source: m.onnx")
    return folder


@contextmanager
def soaking(models, cache, provider="cpu", **limits):
    fill_cache(models, cache=cache, provider=provider)
    env = {f"ORTSERVE_{key.upper()}": str(value) for key, value in (limits | {"watch_seconds": 0.1}).items()}
    flags = ["--provider", provider, "--watch", "--drain-seconds", DRAIN_S]
    with running(faulty_device.command(models.parent / "device", models, *flags), cache=cache, env=env) as soaked:
        yield soaked
        soaked.process.terminate()
        assert soaked.process.wait(60) == 0
        assert "Traceback" not in soaked.log


@contextmanager
def calling(*functions):
    """Runs each, given a seed and an event, until the event is set. The result says whether all still run."""
    done = threading.Event()
    with ThreadPoolExecutor(len(functions)) as pool:
        threads = [pool.submit(function, seed, done) for seed, function in enumerate(functions)]
        try:
            yield lambda: not any(thread.done() for thread in threads)
        finally:
            done.set()
        for thread in threads:
            thread.result()


def call_rare_models(server, seed, done):
    chance = random.Random(seed)
    while not done.is_set():
        name, factor = chance.choice(list(RARE.items()))
        assert server.predict(name, [[1, seed, -1]]) == [[factor, factor * seed, -factor]]


@pytest.mark.parametrize(
    ("provider", "workers"),
    [
        ("cpu", 1),
        ("cpu", 2),
        pytest.param("webgpu", 1, marks=pytest.mark.webgpu),
        pytest.param("cuda", 1, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_no_request_is_wrong_lost_or_hung_and_memory_is_flat(server, models, cache, provider, workers):
    for factor in set(RARE.values()):
        tiny.save_heavy_scaler(models.parent / f"{factor}.onnx", factor)
    for name, factor in RARE.items():
        tiny.write_model(models / name, f"source: ../../{factor}.onnx\nload: on-demand")
    # Less than the rare models' weights. What a GPU's driver takes is too hard to foresee for such a limit.
    unloading = {"max_model_memory": "150MB"} if provider == "cpu" else {"idle_seconds": 0.1}
    # These callers would overload a software adapter, which would rightly refuse some of them.
    patience = {"max_queue_seconds": 600, "timeout_ms": 600_000} if provider == "webgpu" else {}
    with soaking(models, cache, provider, workers=workers, **unloading, **patience) as soaked:
        callers, memory, end, factor = OrdinaryCallers(soaked, server), [], time.monotonic() + SECONDS, 2
        with calling(*[callers.run] * 10, *[partial(call_rare_models, soaked)] * 2) as all_running:
            while (time.monotonic() < end or factor < 4) and all_running():
                assert time.monotonic() < end + 120, "a reload never arrived"
                if factor in callers.factors.values():
                    tiny.save_scaler(models / "scale/m.onnx", factor := factor + 1)
                soaked.http.get("/health/ready").raise_for_status()
                memory.append(soaked.memory_mb())
                time.sleep(0.25)
            unloads = soaked.metric("ortserve_model_unloads_total")
            soaked.process.terminate()
            time.sleep(DRAIN_S / 4)  # as a load balancer would, it sends on for a while
        soaked.process.wait(60)
    quarter = len(memory) // 4
    early, late = median(memory[quarter : 2 * quarter]), median(memory[-quarter:])
    print(f"\n{callers.counts.total()} ordinary requests, none wrong, lost or hung: {dict(callers.counts)}")
    print(f"{len(callers.factors)} versions and {unloads:.0f} unloads")
    print(f"{early:.0f} MB in the second quarter, {late:.0f} MB in the last")
    assert unloads
    assert sorted(callers.factors.values()) == list(range(2, 2 + len(callers.factors)))
    assert late < early * 1.1 + RARE_MB


class Faults:
    """In turn, the device runs out of memory on batches, the device dies, and a load hangs."""

    def __init__(self, server, models):
        self.server, self.models, self.rounds, self.recovered = server, models, 0, 0

    def excuses(self, status, started):
        return status == 429 or (status == 503 and started < self.recovered)

    def run(self, seed, done):
        device, hung = self.models.parent / "device", self.models / "hung"
        while not done.wait(min(SECONDS / 6, 10)):
            tiny.write_model(hung, "source: ../scale/m.onnx", hooks="import time\ntime.sleep(10_000)")
            device.write_text("full")
            time.sleep(1)
            self.recovered = math.inf
            device.write_text("dead")
            wait_until(lambda: self.server.http.get("/health/live").status_code == 503)
            device.write_text("")
            time.sleep(1)  # for the runs that saw it dead to report that
            wait_until(lambda: self.server.http.get("/health/ready").status_code == 200)
            self.recovered, self.rounds = time.monotonic(), self.rounds + 1
            shutil.rmtree(hung)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_heavy_callers_and_faults_keep_memory_within_the_promise(server, models, cache, workers):
    tiny.save_echo(models / "echo.onnx")
    tiny.save_attention(models / "attention.onnx")
    tiny.save_repeater(models / "repeat.onnx", 1_750_000)
    tiny.write_model(models / "hooked", "source: ../.hooked.onnx", hooks=MISBEHAVING)
    tiny.save_scaler(models / ".hooked.onnx")
    limits = {"max_queue_bytes": QUEUE_MB * 2**20, "max_run_bytes": RUN_MB * 2**20, "stuck_seconds": 10**6}
    with soaking(models, cache, timeout_ms=min(max(SECONDS, 15), 60) * 1000, workers=workers, **limits) as soaked:
        ordinary, heavy, faults = OrdinaryCallers(soaked, server), HeavyCallers(soaked, server), Faults(soaked, models)
        ordinary.excuses = heavy.excuses = faults.excuses
        idle, peak, health_s, end = soaked.memory_mb(), 0, [], time.monotonic() + SECONDS
        with calling(*[heavy.run] * 8, *[ordinary.run] * 2, faults.run) as all_running:
            while (time.monotonic() < end or not faults.rounds) and all_running():
                started = time.monotonic()
                health = soaked.http.get("/health/live")
                health_s.append(time.monotonic() - started)
                assert health.status_code == 200 or started < faults.recovered
                peak = max(peak, soaked.memory_mb())
                time.sleep(0.02)
        wait_until(lambda: soaked.metric("ortserve_held_bytes") == 0)
    promise = idle + QUEUE_MB + (allowance := allowance_mb(workers))
    print(f"\n{faults.rounds} rounds of faults; no request wrong, lost or hung: {dict(heavy.counts + ordinary.counts)}")
    print(f"peak memory {peak:.0f} MB; the promise is {idle:.0f} idle + {QUEUE_MB} + {allowance} = {promise:.0f} MB")
    print(f"slowest of {len(health_s)} health answers: {max(health_s):.3f} s")
    assert peak <= promise
