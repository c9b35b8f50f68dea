"""The clients of the soak test. Each action asserts the one right outcome for its own input."""

import json
import random
import socket
import time
from collections import Counter
from contextlib import ExitStack

import httpx
import numpy as np
import orjson
import pytest

from tests.support import tiny
from tests.support.pictures import picture, saved
from tests.support.server import raw_post


class RefusedError(Exception):
    """With a status that `Callers.excuses` allows."""


class Callers:
    ACTIONS = ()

    def __init__(self, server):
        self.server, self.counts = server, Counter()
        self.excuses = lambda status, started: False

    def run(self, seed, done):
        def check(response):
            if self.excuses(response.status_code, started):
                raise RefusedError(response.status_code)

        chance = random.Random(seed)
        with httpx.Client(base_url=self.server.url, timeout=90, event_hooks={"response": [check]}) as http:
            while not done.is_set():
                action, started = self.ACTIONS[(seed := seed + 1) % len(self.ACTIONS)], time.monotonic()
                try:
                    getattr(self, action)(http, chance)
                    self.counts[action] += 1
                except RefusedError as refusal:
                    self.counts[f"refused with {refusal}"] += 1
                    time.sleep(0.1)


class OrdinaryCallers(Callers):
    ACTIONS = ("text", "photo", "reloaded", "beside_failures", "bad", "oversized", "vanishing")

    def __init__(self, server, reference):
        super().__init__(server)
        self.factors = {}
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
        body = chance.choice(
            [b'{"inputs": "%s"}' % (b"a" * 2**20), b"[" * 5000, b'{"inputs": [' + b'"a",' * 3000 + b'"a"]}']
        )
        assert http.post("/predict/bert", content=body).status_code == 413

    def vanishing(self, http, chance):
        request = raw_post("bert", chance.choices(list(self.texts), k=200))
        with self.server.send(request[: chance.choice([20, 200, len(request)])]):
            time.sleep(chance.random() / 50)


class HeavyCallers(Callers):
    """Their bodies are made once and their replies compared as bytes, to leave this process free to time health."""

    ACTIONS = (
        "json_tensor",
        "long_row",
        "contexts",
        "not_reading",
        "json_tensor",
        "half_uploads",
        "long_texts",
        "hook",
    )

    def __init__(self, server, reference):
        super().__init__(server)
        tensor = np.random.default_rng(0).standard_normal((1, 1_900_000), np.float32)
        self.tensor = orjson.dumps(tensor, option=orjson.OPT_SERIALIZE_NUMPY)
        self.tensor_body = b'{"inputs": %s}' % self.tensor
        self.rows = {length: json.dumps({"inputs": [[[1]] * length]}) for length in (2000, 30_000)}
        asked, text = {"question": "is it a dog", "context": "it is a cat " * 8333}, "good film " * 100_000
        self.answer, self.label = reference.predict("answerer", asked)[0], reference.predict("bert", text)[0][0]
        self.questions = {count: json.dumps({"inputs": [asked] * count}) for count in (1, 100)}
        self.texts = json.dumps({"inputs": [text] * 8})

    def json_tensor(self, http, chance):
        assert self.tensor in http.post("/predict/echo", content=self.tensor_body).raise_for_status().content

    def long_row(self, http, chance):
        assert http.post("/predict/attention", content=self.rows[30_000]).status_code == 413
        answer = http.post("/predict/attention", content=self.rows[2000]).raise_for_status().json()
        np.testing.assert_allclose(answer["predictions"], np.ones((1, 2000, 1)), rtol=1e-3)

    def contexts(self, http, chance):
        count = chance.choice(list(self.questions))
        response = http.post("/predict/answerer", content=self.questions[count])
        if count == 1 or response.status_code not in (413, 504):  # whichever limit 100 of them reach first
            expected = self.answer | {"score": pytest.approx(self.answer["score"], rel=1e-3)}
            assert response.raise_for_status().json()["predictions"] == [expected] * count

    def long_texts(self, http, chance):
        answer = http.post("/predict/bert", content=self.texts).raise_for_status().json()
        assert [best for best, *_ in answer["predictions"]] == [pytest.approx(self.label, abs=1e-5)] * 8

    def not_reading(self, http, chance):
        with ExitStack() as clients:
            for connection in [
                clients.enter_context(self.server.send(raw_post("repeat", [[1 / 3]]))) for _ in range(8)
            ]:
                assert connection.recv(12, socket.MSG_PEEK)[-3:] in (b"200", b"429", b"503")
            time.sleep(1)

    def half_uploads(self, http, chance):
        with ExitStack() as clients:
            for _ in range(100):
                head = b"POST /predict/echo HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n"
                clients.enter_context(self.server.send(head + b" " * 900_000))
            time.sleep(1)

    def hook(self, http, chance):
        if self.counts["hook"] < 8:
            assert http.post("/predict/hooked?timeout_ms=100", json={"inputs": "hang"}).status_code == 504
        answer = http.post("/predict/hooked", json={"inputs": [[1, 1, 1]]}).raise_for_status().json()
        assert answer["predictions"] == ["two"]
