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

from ortserve.pipeline.call import PHASES

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
REQUEST = "request_seconds"
ENCODE = "encode_seconds"
QUEUE = "queue_seconds"
_ANSWER = "answer_seconds"  # the requests with status 200
BATCH = "batch"  # runs, by their rows; only for Triton's statistics
_MEANINGS = {
    REQUEST: "From a request's arrival to its response.",
    _ANSWER: "The same, without the requests that were refused or failed.",
    ENCODE: "Validating and encoding a request's inputs.",
    QUEUE: "A row's wait for a stream.",
}

# The histogram, the model, its version, and a request's status or a batch's rows.
Series = tuple[str, str, str, int | None]


class Durations:
    """A histogram of durations. Only one thread at a time may change it."""

    def __init__(self) -> None:
        self.clear()

    @property
    def count(self) -> int:
        return sum(self.counts)

    def clear(self) -> None:
        self.counts = [0] * (len(SECONDS) + 1)
        self.seconds = 0.0
        # The remaining fields count only answered requests.
        self.inputs = 0
        self.phase_seconds = [0.0] * len(PHASES)
        self.latest = 0.0  # the time of the latest answer, in seconds since the epoch

    def observe_answer(self, inputs: int, phase_seconds: Sequence[float]) -> None:
        self.inputs += inputs
        self.phase_seconds = list(map(add, self.phase_seconds, phase_seconds))
        self.latest = time.time()

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.seconds += seconds

    def add(self, other: "Durations") -> "Durations":
        self.counts = [own + more for own, more in zip(self.counts, other.counts, strict=True)]
        self.seconds = self.seconds + other.seconds
        self.inputs = self.inputs + other.inputs
        self.phase_seconds = list(map(add, self.phase_seconds, other.phase_seconds))
        self.latest = max(self.latest, other.latest)
        return self


class Histograms(Collector):
    def __init__(self) -> None:
        self.by_series: defaultdict[Series, Durations] = defaultdict(Durations)

    def take(self) -> dict[Series, Durations]:
        """What was counted since the last call, for another process to `merge`."""
        taken = {}
        for series, durations in self.by_series.copy().items():
            if any(durations.counts):
                taken[series] = Durations().add(durations)
                durations.clear()
        return taken

    def merge(self, more: dict[Series, Durations]) -> None:
        for series, durations in more.items():
            self.by_series[series].add(durations)

    def forget(self, model: str, version: str | None = None) -> None:
        for series in self.by_series.copy():
            if series[1] == model and version in (None, series[2]):
                self.by_series.pop(series, None)

    def collect(self) -> Iterator[Metric]:
        meaning = "Prediction requests, by HTTP status."
        requests = CounterMetricFamily("ortserve_requests", meaning, labels=["model", "version", "status"])
        totals: dict[str, defaultdict[tuple[str, str], Durations]] = {
            name: defaultdict(Durations) for name in _MEANINGS
        }
        for (histogram, model, version, status), durations in self.by_series.copy().items():
            if histogram in totals:
                totals[histogram][model, version].add(durations)
            if histogram == REQUEST:
                requests.add_metric([model, version, str(status)], durations.count)
            if histogram == REQUEST and status == 200:
                totals[_ANSWER][model, version].add(durations)
        yield requests
        bounds = [*map(floatToGoString, SECONDS), "+Inf"]
        for name, by_version in totals.items():
            family = HistogramMetricFamily(f"ortserve_{name}", _MEANINGS[name], labels=["model", "version"])
            for labels, durations in by_version.items():
                family.add_metric(
                    labels, list(zip(bounds, accumulate(durations.counts), strict=True)), durations.seconds
                )
            yield family
