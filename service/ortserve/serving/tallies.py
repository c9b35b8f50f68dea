"""The metrics that change for each request or row. These are cheaper than Prometheus's own, and can be merged."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import add

from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ortserve.serving.calls import PHASES

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
REQUEST, ENCODE, QUEUE = "request_seconds", "encode_seconds", "queue_seconds"
_ANSWER = "answer_seconds"  # the requests with status 200
BATCH = "batch"  # runs, by their rows; only for Triton's statistics
_MEANINGS = {
    REQUEST: "From a request's arrival to its response.",
    _ANSWER: "The same, without the requests that were refused or failed.",
    ENCODE: "Validating and encoding a request's inputs.",
    QUEUE: "A row's wait for a stream.",
}

Series = tuple[
    str, str, str, int | None
]  # the histogram, the model, its version, and a request's status or a batch's rows


class Tally:
    """Durations, counted by bucket. Only one thread at a time may change it."""

    def __init__(self) -> None:
        self.clear()

    @property
    def count(self) -> int:
        return sum(self.counts)

    def clear(self) -> None:
        self.counts, self.seconds = [0] * (len(SECONDS) + 1), 0.0
        # Of answered requests: their inputs, their time in each of `PHASES`, and the last one's time since the epoch.
        self.inputs, self.phase_seconds, self.latest = 0, [0.0] * len(PHASES), 0.0

    def observe_answer(self, inputs: int, phase_seconds: Sequence[float]) -> None:
        self.inputs += inputs
        self.phase_seconds, self.latest = list(map(add, self.phase_seconds, phase_seconds)), time.time()

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.seconds += seconds

    def add(self, other: "Tally") -> "Tally":
        self.counts = [own + more for own, more in zip(self.counts, other.counts, strict=True)]
        self.seconds, self.inputs = self.seconds + other.seconds, self.inputs + other.inputs
        self.phase_seconds = list(map(add, self.phase_seconds, other.phase_seconds))
        self.latest = max(self.latest, other.latest)
        return self


class Tallies(Collector):
    def __init__(self) -> None:
        self.by_series: defaultdict[Series, Tally] = defaultdict(Tally)

    def take(self) -> dict[Series, Tally]:
        """What was counted since the last call, for another process to `merge`."""
        taken = {}
        for series, tally in self.by_series.copy().items():
            if any(tally.counts):
                taken[series] = Tally().add(tally)
                tally.clear()
        return taken

    def merge(self, tallies: dict[Series, Tally]) -> None:
        for series, tally in tallies.items():
            self.by_series[series].add(tally)

    def forget(self, model: str, version: str | None = None) -> None:
        for series in self.by_series.copy():
            if series[1] == model and version in (None, series[2]):
                self.by_series.pop(series, None)

    def collect(self) -> Iterator[Metric]:
        meaning = "Prediction requests, by HTTP status."
        requests = CounterMetricFamily("ortserve_requests", meaning, labels=["model", "version", "status"])
        totals: dict[str, defaultdict[tuple[str, str], Tally]] = {name: defaultdict(Tally) for name in _MEANINGS}
        for (histogram, model, version, status), tally in self.by_series.copy().items():
            if histogram in totals:
                totals[histogram][model, version].add(tally)
            if histogram == REQUEST:
                requests.add_metric([model, version, str(status)], tally.count)
            if histogram == REQUEST and status == 200:
                totals[_ANSWER][model, version].add(tally)
        yield requests
        bounds = [*map(floatToGoString, SECONDS), "+Inf"]
        for name, by_version in totals.items():
            family = HistogramMetricFamily(f"ortserve_{name}", _MEANINGS[name], labels=["model", "version"])
            for labels, tally in by_version.items():
                family.add_metric(labels, list(zip(bounds, accumulate(tally.counts), strict=True)), tally.seconds)
            yield family
