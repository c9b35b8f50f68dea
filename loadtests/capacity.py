"""Finds the highest rate that one replica holds within a p99, and sizes a deployment from it.

Other arguments, such as --model or --texts, go to locust.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

_HEADROOM = 0.7  # the share of its capacity that a replica should run at, so that it copes while others start
_MOST_USERS = 400


def run_at(rate: float, options: argparse.Namespace, passed_on: list[str]) -> dict:
    """A rate of 0 is as fast as the server answers."""
    users = min(max(math.ceil(3 * rate * options.max_p99_ms / 1000), 16), _MOST_USERS) if rate else 32
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        summary = Path(folder, "summary.json")
        command = [sys.executable, "-m", "locust", "-f", Path(__file__).with_name("locustfile.py"), "--headless"]
        command += ["--host", options.host, "--users", users, "--rate", rate, "--run-time", options.seconds]
        command += ["--max-p99-ms", options.max_p99_ms, "--max-shed", 0, "--summary", summary, *passed_on]
        samples = []
        with subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as locust:
            while locust.poll() is None:
                samples.append(_metrics(options.host))
                time.sleep(0.25)
        outcome = json.loads(summary.read_text()) if summary.exists() else {"served": 0}
        if not (outcome["served"] or rate):
            log.seek(0)
            sys.exit(f"locust made no prediction:\n{log.read()[-2000:]}")
    # Without the time that locust takes to start and to stop.
    busy = [now for now in samples if samples[0]["requests"] < now["requests"] < samples[-1]["requests"]]
    first, *_, last = busy = busy if len(busy) > 1 else samples
    seconds = last["time"] - first["time"]
    outcome["rate"] = outcome["served"] / options.seconds
    outcome["cores"] = (last["cpu"] - first["cpu"]) / seconds
    outcome["queued_s"] = mean(sample["queued"] for sample in busy)
    expected = rate * options.seconds
    # Users that wait for slow answers fall behind their schedule; random arrivals explain only so much of a shortfall.
    outcome["holds"] = not outcome["missed"] and outcome["served"] >= 0.9 * expected - 2 * math.sqrt(expected)
    verdict = (
        ""
        if not rate
        else ": holds"
        if outcome["holds"]
        else f": fails ({', '.join(outcome['missed']) or 'fell behind'})"
    )
    print(
        f"{f'at {rate:.1f}/s' if rate else 'flat out'}: {outcome['rate']:.1f}/s, p99 {outcome['p99_ms']} ms{verdict}",
        flush=True,
    )
    return outcome


def _metrics(host: str) -> dict[str, float]:
    headers = {"Authorization": f"Bearer {os.environ.get('ORTSERVE_API_KEY', '').strip()}"}
    try:
        with urlopen(Request(f"{host}/metrics", headers=headers), timeout=30) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
    except OSError as error:
        sys.exit(f"cannot read {host}/metrics: {error}")
    names = {
        "requests": "ortserve_requests",
        "cpu": "ortserve_process_cpu_seconds",
        "queued": "ortserve_queued_work_seconds",
    }
    return {"time": time.monotonic()} | {
        key: sum(sample.value for family in families if family.name == name for sample in family.samples)
        for key, name in names.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--host", default="http://127.0.0.1:8000", help="one replica, not a Service")
    parser.add_argument("--wanted-rate", type=float, required=True, help="requests a second, at your peak")
    parser.add_argument("--max-p99-ms", type=float, default=1000)
    parser.add_argument("--cpu-request", type=float, default=2, help="the pod's, in cores")
    parser.add_argument("--seconds", type=int, default=20, help="at each rate")
    parser.add_argument("--steps", type=int, default=5, help="each halves the uncertainty")
    options, passed_on = parser.parse_known_args()
    holds, fails = 0.0, 1.1 * run_at(0, options, passed_on)["rate"]
    for _ in range(options.steps):
        rate = (holds + fails) / 2
        holds, fails = (rate, fails) if run_at(rate, options, passed_on)["holds"] else (holds, rate)
    if not holds:
        sys.exit(f"no rate down to {fails:.1f}/s holds a p99 of {options.max_p99_ms:g} ms")
    usual = run_at(_HEADROOM * holds, options, passed_on)
    replicas = math.ceil(options.wanted_rate / (_HEADROOM * holds))
    print(f"\nOne replica holds {holds:.1f} requests a second within a p99 of {options.max_p99_ms:g} ms.")
    print(f"{options.wanted_rate:g} a second need {replicas} replicas, each at {_HEADROOM:.0%} of that:\n")
    print(f"autoscaling:\n  maxReplicas: {max(replicas + 1, 2)}  # one spare")
    # A saturated pod must still be clearly over its target, or the autoscaler never acts.
    print(f"  cpuPercent: {min(max(round(100 * usual['cores'] / options.cpu_request), 1), 80)}")
    print(f"  queuedSeconds: {max(usual['queued_s'], 0.01):.2f}")


if __name__ == "__main__":
    main()
