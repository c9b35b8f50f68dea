"""Good, bad, oversized and vanishing clients, across reloads and a final SIGTERM. `make soak` runs it for longer."""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx
import pytest

from tests.support import tiny
from tests.support.server import raw_post, serving
from tests.test_image_task import picture, saved

SECONDS = float(os.environ.get("SOAK_SECONDS", 15))
DRAIN_S = 2
BORROWED = ("bert", "resnet", "sequence", "log")


class Clients:
    """Each action asserts the one right outcome for its own input."""

    def __init__(self, server, reference):
        self.server, self.counts, self.factors = server, Counter(), {}
        words = random.Random(0)
        texts = [" ".join(words.choices(tiny.WORDS, k=words.randint(1, 60))) for _ in range(60)]
        self.texts = {text: reference.predict("bert", text)[0][0] for text in texts}
        photos = [saved(picture(seed=seed), "JPEG") for seed in range(8)]
        self.photos = {data: reference.http.post("/predict/resnet", content=data).json() for data in photos}

    def text(self, http, chance):
        texts = chance.choices(list(self.texts), k=chance.randint(1, 20))
        answer = http.post("/predict/bert", json={"inputs": texts}).raise_for_status().json()
        for text, prediction in zip(texts, answer["predictions"], strict=True):
            assert prediction[0] == pytest.approx(self.texts[text], abs=1e-5)

    def photo(self, http, chance):
        data = chance.choice(list(self.photos))
        answer = http.post("/predict/resnet", content=data).raise_for_status().json()
        assert answer["predictions"][0][0] == pytest.approx(self.photos[data]["predictions"][0][0], abs=1e-5)

    def reloaded(self, http, chance):
        number = chance.randint(1, 9999)
        answer = http.post("/predict/scale", json={"inputs": [[1, number, -number]]}).raise_for_status().json()
        factor = self.factors.setdefault(answer["version"], answer["predictions"][0][0])
        assert answer["predictions"] == [[factor, factor * number, -factor * number]]

    def beside_failures(self, http, chance):
        top = chance.randint(1, 9)
        response = http.post("/predict/sequence", json={"inputs": [{"ids": [0, top], "gain": [1, 1, 1]}] * 3})
        assert [row["top"] for row in response.raise_for_status().json()["predictions"]] == [top] * 3

    def bad(self, http, chance):
        model, body, status = chance.choice(
            [
                ("sequence", b'{"inputs": [{"ids": [0, 99], "gain": [1, 1, 1]}]}', 422),
                ("log", b'{"inputs": [[-1]]}', 422),
                ("bert", b'{"inputs": ["good", 7]}', 422),
                ("bert", b'{"inputs": ', 400),
                ("resnet", next(iter(self.photos))[:400], 422),
                ("absent", b'{"inputs": "a"}', 404),
            ]
        )
        assert http.post(f"/predict/{model}", content=body).status_code == status

    def oversized(self, http, chance):
        body = chance.choice([b" " * 2**20 + b"{}", b"[" * 5000, b'{"inputs": [' + b'"a",' * 3000 + b'"a"]}'])
        assert http.post("/predict/bert", content=body).status_code == 413

    def vanishing(self, http, chance):
        request = raw_post("bert", chance.choices(list(self.texts), k=200))
        with self.server.send(request[: chance.choice([20, 200, len(request)])]):
            time.sleep(chance.random() / 50)

    def run(self, seed, done):
        chance = random.Random(seed)
        actions = [self.text, self.photo, self.reloaded, self.beside_failures, self.bad, self.oversized, self.vanishing]
        with httpx.Client(base_url=self.server.url, timeout=30) as http:
            while not done.is_set():
                action = chance.choice(actions)
                action(http, chance)
                self.counts[action.__name__] += 1


def test_no_request_is_wrong_lost_or_hung_and_memory_is_flat(server, cache, tmp_path):
    for name in BORROWED:
        tiny.write_model(tmp_path / name, f"source: {cache}/bundles/{server.status(name)['version']}")
    scaler = tiny.write_model(tmp_path / "scale", "source: m.onnx") / "m.onnx"
    tiny.save_scaler(scaler, 2)
    env = {"ORTSERVE_PROVIDER": "cpu", "ORTSERVE_WATCH_SECONDS": "0.1", "ORTSERVE_MAX_BODY_BYTES": str(2**20)}
    with serving(tmp_path, "--watch", "--drain-seconds", DRAIN_S, prepared=True, cache=cache, env=env) as soaked:
        clients, done, memory = Clients(soaked, server), threading.Event(), []
        with ThreadPoolExecutor(12) as pool:
            running, end, factor = (
                [pool.submit(clients.run, seed, done) for seed in range(12)],
                time.monotonic() + SECONDS,
                2,
            )
            try:
                while (time.monotonic() < end or factor < 4) and not any(client.done() for client in running):
                    assert time.monotonic() < end + 120, "a reload never arrived"
                    if factor in clients.factors.values():
                        tiny.save_scaler(scaler, factor := factor + 1)
                    soaked.http.get("/health/ready").raise_for_status()
                    memory.append(soaked.memory_mb())
                    time.sleep(0.25)
                soaked.process.terminate()
                time.sleep(DRAIN_S / 4)  # as a load balancer would, it sends on for a while
            finally:
                done.set()
            for client in running:
                client.result()
        assert soaked.process.wait(60) == 0
        assert "Traceback" not in soaked.log
    quarter = len(memory) // 4
    early, late = median(memory[quarter : 2 * quarter]), median(memory[-quarter:])
    print(f"\n{clients.counts.total()} requests, none wrong, lost or hung: {dict(clients.counts)}")
    print(f"{len(clients.factors)} versions; {early:.0f} MB in the second quarter, {late:.0f} MB in the last")
    assert sorted(clients.factors.values()) == list(range(2, 2 + len(clients.factors)))
    assert late < early * 1.1
