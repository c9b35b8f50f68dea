"""Prometheus metrics. Label values come from the config, never from a request."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from ortserve.batching.batcher import BatchReport
from ortserve.serving.memory import MemoryBudget
from ortserve.serving.running_ratio import RunningRatio
from ortserve.serving.tallies import ENCODE, QUEUE, REQUEST, SECONDS, Series, Tallies, Tally

if TYPE_CHECKING:
    from ortserve.serving.deployment import Deployment

_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class Backlog(NamedTuple):
    """What one worker process holds for each model."""

    size_bytes: dict[str, int]
    seconds: dict[str, float]


class _ServerProcesses(ProcessCollector):
    """Adds the workers' memory and CPU time to this process's. That of a worker which has ended stays counted."""

    def __init__(self, registry: CollectorRegistry, workers: Callable[[], Iterable[int]]) -> None:
        self._workers, self._cpu_s = workers, dict[int, float]()
        super().__init__(namespace="ortserve", registry=registry)

    def collect(self) -> Iterator[Metric]:
        resident_bytes = 0
        for pid in self._workers():
            with suppress(psutil.Error):
                self._cpu_s[pid] = sum((worker := psutil.Process(pid)).cpu_times()[:2])
                resident_bytes += worker.memory_info().rss
        more = {"resident_memory_bytes": resident_bytes, "cpu_seconds": sum(self._cpu_s.values())}
        for metric in super().collect():
            added = more.get(metric.name.removeprefix("ortserve_process_"), 0)
            metric.samples = [sample._replace(value=sample.value + added) for sample in metric.samples]
            yield metric


class Metrics:
    def __init__(self, memory: MemoryBudget | None = None) -> None:
        self._memory = memory or MemoryBudget(0)
        self._registry = registry = CollectorRegistry()
        self._workers: dict[int, Backlog] = {}  # by process id; empty if this process takes the requests itself
        self.tallies, self._observing = Tallies(), threading.Lock()
        registry.register(self.tallies)
        _ServerProcesses(registry, lambda: list(self._workers))

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            return Histogram(f"ortserve_{name}", meaning, ["model"], registry=registry, buckets=buckets)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ortserve_{name}", meaning, ["model", *labels], registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"ortserve_{name}", meaning, ["model", *labels], registry=registry)

        self.inference_seconds = histogram("inference_seconds", "Running one batch.")
        self.batch_size = histogram("batch_size", "Rows in a batch.", _ROWS)
        self.tokens = counter("batch_tokens", "Tokens run, padding included; a row that is not text counts as one.")
        self.padding = counter("padding_tokens", "Tokens run that were only padding.")
        self.second_pass_rows = counter("second_pass_rows", "Rows that ran again in FP32.")
        self.second_pass_share = gauge("second_pass_share", "The share of recent rows that ran again in FP32.")
        self.queue_depth = gauge("queue_depth", "Rows waiting for a stream.")
        self.queued_seconds = gauge("queued_work_seconds", "How long the accepted work will take, as measured.")
        self.queued_bytes = gauge("queued_bytes", "Memory that accepted requests hold.")
        held = Gauge("ortserve_held_bytes", "Memory that all requests and unsent replies hold.", registry=registry)
        held.set_function(lambda: self._memory.used_bytes)
        workers = Gauge("ortserve_workers", "Processes that take requests.", registry=registry)
        workers.set_function(lambda: len(self._workers) or 1)
        self.worker_deaths = Counter("ortserve_worker_deaths", "Workers that ended unasked.", registry=registry)
        self.device_failures = counter("device_failures", "Times that its device failed on an input known to work.")
        self.reloads = counter("reloads", "Loads after the start, by whether they succeeded or failed.", "outcome")
        self.load_failed = gauge("model_load_failed", "1 while the model's latest load or reload has failed.")
        self.on_fallback = gauge("model_on_fallback", "1 if the model is not on its preferred devices.")
        self.ready = gauge("model_ready", "1 once the model is checked and warm.")
        self.info = gauge("model_info", "What runs the model.", "version", "provider", "backend", "precision")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_request(self, model: str, status: int, seconds: float) -> None:
        self.tallies.by_series[REQUEST, model, status].observe(seconds)

    def merge(self, pid: int, tallies: dict[Series, Tally], backlog: Backlog) -> None:
        """A worker's figures."""
        self._workers[pid] = backlog
        self.tallies.merge(tallies)

    def forget_worker(self, pid: int) -> None:
        self._workers.pop(pid, None)

    def count_reload(self, model: str, succeeded: bool) -> None:
        self.reloads.labels(model, "succeeded" if succeeded else "failed").inc()

    def announce(self, deployment: "Deployment") -> None:
        """Replaces what the gauges held of an earlier version."""
        (name, version), pipeline = deployment.id, deployment.pipeline
        execution = deployment.execution
        self.info.remove_by_labels({"model": name})
        self.info.labels(name, version, execution.provider, execution.backend, execution.precision).set(1)
        self.queue_depth.labels(name).set_function(lambda: pipeline.queued_rows)
        self.queued_seconds.labels(name).set_function(lambda: self._queued_seconds(deployment))
        self.queued_bytes.labels(name).set_function(lambda: self._queued_bytes(name))
        self.on_fallback.labels(name).set(bool(deployment.skipped or pipeline.device.dropped))
        self.ready.labels(name).set(1)
        self.second_pass_share.labels(name).set_function(lambda: deployment.second_pass_share.value)
        self.device_failures.labels(name)
        for status in (200, 429, 500, 503, 504):  # `rate` misses the first rise of a series that starts above 0
            self.tallies.by_series[REQUEST, name, status]

    def forget(self, model: str) -> None:
        self.tallies.forget(model)
        for metric in vars(self).values():
            if isinstance(metric, Counter | Gauge | Histogram) and metric is not self.worker_deaths:
                metric.remove_by_labels({"model": model})

    def encoding_observer(self, model: str) -> Callable[[float], None]:
        return self.tallies.by_series[ENCODE, model, None].observe

    def batch_observer(self, model: str) -> Callable[[BatchReport], None]:
        waits = self.tallies.by_series[QUEUE, model, None]
        runs, sizes = self.inference_seconds.labels(model), self.batch_size.labels(model)
        tokens, padding = self.tokens.labels(model), self.padding.labels(model)

        def observe(report: BatchReport) -> None:
            with self._observing:
                for wait in report.waits_s:
                    waits.observe(wait)
            runs.observe(report.run_s)
            sizes.observe(len(report.lengths))
            padded = len(report.lengths) * max(report.lengths)
            tokens.inc(padded)
            padding.inc(padded - sum(report.lengths))

        return observe

    def second_pass_observer(self, model: str, share: RunningRatio) -> Callable[[int, int], None]:
        count = self.second_pass_rows.labels(model)

        def observe(again: int, rows: int) -> None:
            count.inc(again)
            share.add(again, rows)

        return observe

    def _queued_seconds(self, deployment: "Deployment") -> float:
        """The workers' figures include the queue's, and also the inputs that they have yet to encode."""
        of_workers = sum(each.seconds.get(deployment.id.model, 0) for each in self._workers.values())
        return max(deployment.pipeline.admission.queued_seconds, of_workers)

    def _queued_bytes(self, model: str) -> int:
        by_process = [self._memory.by_model, *(each.size_bytes for each in self._workers.values())]
        return sum(each.get(model, 0) for each in by_process)
