"""Loads every model that a running ortserve has an example for, and checks the answers.

locust -f loadtests/locustfile.py --host http://127.0.0.1:8000
"""

import random

from locust import FastHttpUser, constant, task
from locust.exception import StopUser


class Predictor(FastHttpUser):
    host = "http://127.0.0.1:8000"
    wait_time = constant(0)

    def on_start(self):
        operation = self.client.get("/openapi.json").json()["paths"]["/predict"]["post"]
        examples = operation["requestBody"]["content"]["application/json"]["examples"]
        self.bodies = [example["value"] for example in examples.values()]
        if not self.bodies:
            raise StopUser("the server offers no example: no model is ready, or it needs an API key")

    @task
    def predict(self):
        body = random.choice(self.bodies)
        with self.client.post("/predict", json=body, name=body["model"], catch_response=True) as response:
            if response.status_code == 200 and len(response.json()["predictions"]) != 1:
                response.failure("expected one prediction")
