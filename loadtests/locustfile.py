"""Loads the models of a running ortserve, checks the answers, and fails if an objective is missed.

See docs/load-testing.md, or `locust -f loadtests/locustfile.py --help`.
"""

import json
import logging
import os
import random
import time
from pathlib import Path
from urllib.parse import quote

from gevent.lock import Semaphore
from locust import FastHttpUser, LoadTestShape, events, task
from locust.exception import StopUser
from locust.runners import WorkerRunner
from locust.stats import StatsEntry
from traffic import Checker, bodies_for, kind_of

_SHED = " (429)"
# The share of --users, by the share of --run-time that has passed.
_SHAPES = {
    "steady": lambda progress: 1,
    "step": lambda progress: (int(progress * 5) + 1) / 5,
    "spike": lambda progress: 1 if 0.4 <= progress < 0.6 else 0.1,
}


@events.init_command_line_parser.add_listener
def add_options(parser):
    parser.add_argument("--traffic", choices=["text", "image", "audio", "tensor", "mixed"], default="mixed")
    parser.add_argument("--model", default="", help="Only this model")
    parser.add_argument("--shape", choices=list(_SHAPES), default="steady")
    parser.add_argument("--rate", type=float, default=0, help="Requests a second from all --users; 0 is flat out")
    parser.add_argument("--texts", default="", help="A file with one text a line")
    parser.add_argument("--images", default="", help="A folder of photos")
    parser.add_argument("--sounds", default="", help="A folder of recordings")
    parser.add_argument("--max-p99-ms", type=float, default=1000)
    parser.add_argument("--max-errors", type=float, default=0, help="A share of all requests")
    parser.add_argument("--max-shed", type=float, default=0.01, help="The share that may get 429")
    parser.add_argument("--summary", default="", help="Write the outcome to this JSON file")


class Shape(LoadTestShape):
    use_common_options = True

    def tick(self):
        options = self.runner.environment.parsed_options
        progress = self.get_run_time() / (options.run_time or 60)
        users = max(round((options.num_users or 1) * _SHAPES[options.shape](progress % 1)), 1)
        return None if progress >= 1 and options.run_time else (users, users)


class Predictor(FastHttpUser):
    host = "http://127.0.0.1:8000"
    network_timeout = 90
    max_retries = 0
    default_headers = {"Authorization": f"Bearer {os.environ.get('ORTSERVE_API_KEY', '').strip()}"}  # noqa: RUF012
    models, discovering, checker = None, Semaphore(), Checker()

    def on_start(self):
        self.options, self.due = self.environment.parsed_options, time.monotonic()
        with self.discovering:
            if Predictor.models is None:
                Predictor.models = self.discover()
        if not self.models:
            raise StopUser
        self.wait()

    def discover(self):
        options, found = self.options, []
        listing = self.client.get("/models")
        for model in listing.json()["models"] if listing.status_code == 200 else []:
            wanted = model["state"] == "ready" and options.model in ("", model["name"])
            if wanted and options.traffic in ("mixed", kind_of(model)):
                example = self.client.get(f"/models/{quote(model['name'])}/example").json()["inputs"]
                if bodies := bodies_for(model, example, options.texts, options.images, options.sounds):
                    found.append((model, list(map(json.dumps, bodies))))
        if not found:
            logging.error("no ready model fits --traffic and --model; GET /models gave status %s", listing.status_code)
        return found

    def wait_time(self):
        """At a --rate, arrivals are random and keep to their schedule however slow the answers are."""
        if not self.options.rate:
            return 0
        self.due += random.expovariate(self.options.rate / (self.options.num_users or 1))
        return max(self.due - time.monotonic(), 0)

    @task
    def predict(self):
        model, bodies = random.choice(self.models)
        number, name = random.randrange(len(bodies)), model["name"]
        with self.client.post(
            f"/predict/{quote(name)}", data=bodies[number], name=name, catch_response=True
        ) as response:
            if response.status_code == 429:
                response.request_meta["name"] += _SHED
                response.success()
            elif response.status_code == 200 and (
                problem := self.checker.problem(model["view"], number, response.json())
            ):
                response.failure(problem)
        if response.status_code == 429 and not self.options.rate:
            time.sleep(float(response.headers.get("Retry-After", 1)))


@events.quitting.add_listener
def judge(environment):
    if isinstance(environment.runner, WorkerRunner):
        return
    options, stats = environment.parsed_options, environment.stats
    served, shed = StatsEntry(stats, "", ""), 0
    for entry in stats.entries.values():
        if entry.name.endswith(_SHED):
            shed += entry.num_requests
        elif entry.method == "POST":
            served.extend(entry)
    sent = max(served.num_requests + shed, 1)
    figures = {
        "p99_ms": served.get_response_time_percentile(0.99),
        "errors": served.num_failures / sent,
        "shed": shed / sent,
    }
    missed = [f"{name} is {value:g}" for name, value in figures.items() if value > getattr(options, f"max_{name}")]
    missed += ["no prediction was made"] * (not served.num_requests) + ["the test itself failed"] * bool(
        environment.runner.exceptions
    )
    summary = figures | {"served": served.num_requests - served.num_failures, "missed": missed}
    logging.log(logging.ERROR if missed else logging.INFO, "objectives %s: %s", "missed" if missed else "met", summary)
    if options.summary:
        Path(options.summary).write_text(json.dumps(summary))
    environment.process_exit_code = int(bool(missed))
