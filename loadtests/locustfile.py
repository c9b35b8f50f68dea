"""Loads the models of a running ortserve, checks the answers, and fails if an objective is missed.

See docs/load-testing.md, or `locust -f loadtests/locustfile.py --help`.
"""

import json
import logging
import os
import random
import time
from functools import cache
from itertools import accumulate
from pathlib import Path
from urllib.parse import quote

from gevent.lock import Semaphore
from locust import FastHttpUser, LoadTestShape, events, task
from locust.exception import StopUser
from locust.runners import WorkerRunner
from locust.stats import StatsEntry
from traffic import Checker, bodies_for, kind_of, may_be_of

_SHED = " (429)"
_PREPARING = "examples"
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
    parser.add_argument("--skew", type=float, default=0, help="The nth model is chosen 1/n^SKEW as often as the first")
    parser.add_argument("--shape", choices=list(_SHAPES), default="steady")
    parser.add_argument("--rate", type=float, default=0, help="Requests a second from all --users; 0 is flat out")
    parser.add_argument("--texts", default="", help="A file with one text a line")
    parser.add_argument("--images", default="", help="A folder of photos")
    parser.add_argument("--sounds", default="", help="A folder of recordings")
    parser.add_argument("--max-p99-ms", type=float, default=1000)
    parser.add_argument("--max-errors", type=float, default=0, help="A share of all requests")
    parser.add_argument("--max-shed", type=float, default=0.01, help="The share that may get 429")
    parser.add_argument("--summary", default="", help="Write the outcome to this JSON file")
    parser.add_argument("--record", default="", help="Add each request and its answer to this file, as a line of JSON")


class Shape(LoadTestShape):
    use_common_options = True

    def tick(self):
        options = self.runner.environment.parsed_options
        progress = self.get_run_time() / (options.run_time or 60)
        users = max(round((options.num_users or 1) * _SHAPES[options.shape](progress % 1)), 1)
        return None if progress >= 1 and options.run_time else (users, users)


class Target:
    """A model, and what to send it. Asking for its example loads it, so that waits until it is first chosen."""

    def __init__(self, name):
        self.name, self.view, self.bodies, self._preparing = name, None, None, Semaphore()

    def prepare(self, client, options):
        """Returns whether there is anything to send. A failure is tried again when the model is next chosen."""
        with self._preparing:
            if self.bodies is None:
                path = f"/models/{quote(self.name)}"
                example = client.get(f"{path}/example", name=_PREPARING)
                status = client.get(path, name=_PREPARING)
                if example.status_code == status.status_code == 200:
                    model = status.json()
                    files = options.texts, options.images, options.sounds
                    fits = options.traffic in ("mixed", kind_of(model))
                    bodies = bodies_for(model, example.json()["inputs"], *files) if fits else []
                    self.view, self.bodies = model["view"], list(map(json.dumps, bodies))
        return bool(self.bodies)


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
        listing = self.client.get("/models")
        found = [
            Target(model["name"])
            for model in (listing.json()["models"] if listing.status_code == 200 else [])
            if self.options.model in ("", model["name"]) and may_be_of(model, self.options.traffic)
        ]
        if not found:
            logging.error("no model fits --traffic and --model; GET /models gave status %s", listing.status_code)
        return found

    def wait_time(self):
        """At a --rate, arrivals are random and keep to their schedule however slow the answers are."""
        if not self.options.rate:
            return 0
        self.due += random.expovariate(self.options.rate / (self.options.num_users or 1))
        return max(self.due - time.monotonic(), 0)

    def choose(self):
        while self.models:
            (target,) = random.choices(self.models, cum_weights=zipf(len(self.models), self.options.skew))
            if target.prepare(self.client, self.options) or target.bodies is None:
                return target
            if target in self.models:
                self.models.remove(target)
        logging.error("no model fits --traffic and has an input to send")
        raise StopUser

    @task
    def predict(self):
        if not (target := self.choose()).bodies:
            return
        number, name = random.randrange(len(target.bodies)), target.name
        with self.client.post(
            f"/predict/{quote(name)}", data=target.bodies[number], name=name, catch_response=True
        ) as response:
            if response.status_code == 429:
                response.request_meta["name"] += _SHED
                response.success()
            elif response.status_code == 200 and (
                problem := self.checker.problem(target.view, number, response.json())
            ):
                response.failure(problem)
        if self.options.record:
            record(self.options.record, name, target.bodies[number], response)
        if response.status_code == 429 and not self.options.rate:
            time.sleep(float(response.headers.get("Retry-After", 1)))


@cache
def zipf(count, skew):
    return list(accumulate(rank**-skew for rank in range(1, count + 1)))


def record(file, model, body, response):
    line = {
        "model": model,
        "body": body,
        "started": response.request_meta["start_time"],
        "ms": response.request_meta["response_time"],
        "status": response.status_code,
        "answer": response.text,
    }
    with Path(file).open("ab", buffering=0) as lines:  # in one write, since --processes share the file
        lines.write(f"{json.dumps(line)}\n".encode())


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
    unprepared = stats.get(_PREPARING, "GET").num_failures  # such as a model that could not be loaded
    sent = max(served.num_requests + shed + unprepared, 1)
    figures = {
        "p99_ms": served.get_response_time_percentile(0.99),
        "errors": (served.num_failures + unprepared) / sent,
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
