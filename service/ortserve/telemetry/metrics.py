"""Prometheus metrics of what has happened. Label values come from the config, never from a request.

Gauges of the current state are read at each scrape; see ortserve.models.gauges.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ortserve.batching.batcher import BatchReport
from ortserve.executor.running_ratio import RunningRatio
from ortserve.pipeline.call import Result, VersionId
from ortserve.telemetry.histograms import BATCH, ENCODE, QUEUE, REQUEST, SECONDS, Histograms
from ortserve.telemetry.usage import Usage

_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_KEPT_VERSIONS = 16  # retired versions of a model that keep their series; each reload may retire another
_KEPT_UNLOADED = 64  # unloaded models that keep their series. At some 150 each, a thousand would take seconds to scrape

Family = TypeVar("Family", Counter, Histogram)
Backlog = tuple[Mapping[str, int], Mapping[str, float]]  # the bytes and the seconds of work of each model, in a worker


class _ServerProcesses(ProcessCollector):
    """Adds the workers' memory and CPU time to this process's. That of a worker which has ended stays counted."""

    def __init__(self, registry: CollectorRegistry, workers: Callable[[], Iterable[int]]) -> None:
        self._workers = workers
        self._cpu_s: dict[int, float] = {}
        super().__init__(namespace="ortserve", registry=registry)

    def collect(self) -> Iterator[Metric]:
        resident_bytes = 0
        for pid in self._workers():
            with suppress(psutil.Error):
                worker = psutil.Process(pid)
                self._cpu_s[pid] = sum(worker.cpu_times()[:2])
                resident_bytes += worker.memory_info().rss
        more = {"resident_memory_bytes": resident_bytes, "cpu_seconds": sum(self._cpu_s.values())}
        for metric in super().collect():
            added = more.get(metric.name.removeprefix("ortserve_process_"), 0)
            metric.samples = [sample._replace(value=sample.value + added) for sample in metric.samples]
            yield metric


class _Filtered(Collector):
    def __init__(self, source: Collector, shows: Callable[[Mapping[str, str]], bool]) -> None:
        self._source = source
        self._shows = shows

    def collect(self) -> Iterator[Metric]:
        for metric in self._source.collect():
            metric.samples = [sample for sample in metric.samples if self._shows(sample.labels)]
            yield metric


class Metrics:
    def __init__(self) -> None:
        self.collectors = CollectorRegistry()
        self.histograms = Histograms()
        self.usage = Usage()
        self.workers: dict[int, Backlog] = {}  # by process id; empty if this process takes the requests itself
        self._observing = threading.Lock()
        self._families: list[Counter | Histogram] = []  # those that have a model label
        self._versions: dict[str, dict[str, None]] = {}  # by model, those that have series, oldest first
        self.collectors.register(self.histograms)
        self.collectors.register(self.usage)
        self._unloaded: dict[str, None] = {}  # on-demand models that still have series, oldest first
        _ServerProcesses(self.collectors, lambda: list(self.workers))

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            labels = ["model", "version"]
            return self._by_model(
                Histogram(f"ortserve_{name}", meaning, labels, registry=self.collectors, buckets=buckets)
            )

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return self._by_model(Counter(f"ortserve_{name}", meaning, ["model", *labels], registry=self.collectors))

        self.inference_seconds = histogram("inference_seconds", "Running one batch.")
        self.batch_size = histogram("batch_size", "Rows in a batch.", _ROWS)
        self.tokens = counter(
            "batch_tokens", "Tokens run, padding included; a row that is not text counts as one.", "version"
        )
        self.padding = counter("padding_tokens", "Tokens run that were only padding.", "version")
        self.second_pass_rows = counter("second_pass_rows", "Rows that ran again in FP32.", "version")
        self.worker_deaths = Counter("ortserve_worker_deaths", "Workers that ended unasked.", registry=self.collectors)
        self.device_failures = counter("device_failures", "Times that its device failed on an input known to work.")
        self.reloads = counter("reloads", "Loads after the start, by whether they succeeded or failed.", "outcome")
        self.cold_requests = counter("cold_requests", "Requests that waited for the model to be loaded on demand.")
        self._loads = counter("model_loads", "Loads on demand.")
        self._unloads = counter("model_unloads", "Unloads, for memory or because it was idle.", "reason")
        self._thrashes = counter("model_thrashes", "Loads within a minute of being unloaded for memory.")
        self.shadow_inputs = counter("shadow_inputs", "Inputs that a shadow ran, by outcome.", "version", "outcome")
        self.shadow_skipped = counter("shadow_skipped_requests", "Left out for lack of spare capacity.", "version")
        self.shadow_seconds = histogram("shadow_seconds", "Running one request as a shadow.")

    def render(self, shows: Callable[[Mapping[str, str]], bool] | None = None) -> bytes:
        """`shows` is given the labels of each series, and returns whether to include it."""
        return generate_latest(_Filtered(self.collectors, shows) if shows else self.collectors)

    def note_loaded(self, model: str, is_thrashing: bool) -> None:
        self._unloaded.pop(model, None)
        self._loads.labels(model).inc()
        self._thrashes.labels(model).inc(is_thrashing)

    def note_unloaded(self, model: str, reason: str) -> None:
        self._unloads.labels(model, reason).inc()
        self._unloaded[model] = None
        if len(self._unloaded) > _KEPT_UNLOADED:
            self.forget(next(iter(self._unloaded)))

    def count_request(self, model: str, version: str, status: int, seconds: float, result: Result | None) -> None:
        durations = self.histograms.by_series[REQUEST, model, version, status]
        durations.observe(seconds)
        if result:
            durations.observe_answer(len(result.predictions), result.phase_seconds())

    def count_reload(self, model: str, succeeded: bool) -> None:
        self.reloads.labels(model, "succeeded" if succeeded else "failed").inc()

    def note_served(self, model: str, versions: Collection[str]) -> None:
        """Starts the versions' series at 0, since Prometheus's `rate` misses the first rise of a new series."""
        self.device_failures.labels(model)
        for version in versions:
            for status in (200, 429, 500, 503, 504):
                self.histograms.by_series[REQUEST, model, version, status]
        retired = [each for each in list(self._versions.get(model, ())) if each not in versions]
        for version in retired[:-_KEPT_VERSIONS]:
            self._forget_version(model, version)

    def forget(self, model: str) -> None:
        self.histograms.forget(model)
        self._versions.pop(model, None)
        self._unloaded.pop(model, None)
        for family in self._families:
            family.remove_by_labels({"model": model})

    def encoding_observer(self, identity: VersionId) -> Callable[[float], None]:
        return self.histograms.by_series[ENCODE, *identity, None].observe

    def batch_observer(self, identity: VersionId) -> Callable[[BatchReport], None]:
        versions = self._versions.setdefault(identity.model, {})
        versions.pop(identity.version, None)
        versions[identity.version] = None
        waits = self.histograms.by_series[QUEUE, *identity, None]
        runs = self.inference_seconds.labels(*identity)
        sizes = self.batch_size.labels(*identity)
        tokens = self.tokens.labels(*identity)
        padding = self.padding.labels(*identity)

        def observe(report: BatchReport) -> None:
            with self._observing:
                for wait in report.waits_s:
                    waits.observe(wait)
                self.histograms.by_series[BATCH, *identity, len(report.lengths)].observe(report.run_s)
            runs.observe(report.run_s)
            sizes.observe(len(report.lengths))
            padded = len(report.lengths) * max(report.lengths)
            tokens.inc(padded)
            padding.inc(padded - sum(report.lengths))

        return observe

    def second_pass_observer(self, identity: VersionId, share: RunningRatio) -> Callable[[int, int], None]:
        count = self.second_pass_rows.labels(*identity)

        def observe(again: int, rows: int) -> None:
            count.inc(again)
            share.add(again, rows)

        return observe

    def _by_model(self, family: Family) -> Family:
        self._families.append(family)
        return family

    def _forget_version(self, model: str, version: str) -> None:
        self.histograms.forget(model, version)
        self._versions[model].pop(version, None)
        for family in self._families:
            with suppress(ValueError):  # it has no such label
                family.remove_by_labels({"model": model, "version": version})
