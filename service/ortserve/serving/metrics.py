"""Prometheus metrics. Label values come from the config, never from a request."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from ortserve.batching.batcher import BatchReport
from ortserve.serving.memory import MemoryBudget

if TYPE_CHECKING:
    from ortserve.serving.deployment import Deployment

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self, memory: MemoryBudget | None = None) -> None:
        self._memory = memory or MemoryBudget(0)
        self._registry = registry = CollectorRegistry()
        self._by_outcome: dict[tuple[str, int], tuple[Counter, Histogram]] = {}
        ProcessCollector(namespace="ortserve", registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"ortserve_{name}", meaning, ["model"], registry=registry, buckets=buckets)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ortserve_{name}", meaning, ["model", *labels], registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"ortserve_{name}", meaning, ["model", *labels], registry=registry)

        self.requests = counter("requests", "Prediction requests, by HTTP status.", "status")
        self.request_seconds = histogram("request_seconds", "From a request's arrival to its response.")
        self.encode_seconds = histogram("encode_seconds", "Validating and encoding a request's inputs.")
        self.queue_seconds = histogram("queue_seconds", "A row's wait for a stream.")
        self.inference_seconds = histogram("inference_seconds", "Running one batch.")
        self.batch_size = histogram("batch_size", "Rows in a batch.", _ROWS)
        self.tokens = counter("batch_tokens", "Tokens run, padding included; a row that is not text counts as one.")
        self.padding = counter("padding_tokens", "Tokens run that were only padding.")
        self.queue_depth = gauge("queue_depth", "Rows waiting for a stream.")
        self.queued_seconds = gauge("queued_work_seconds", "How long the accepted work will take, as measured.")
        self.queued_bytes = gauge("queued_bytes", "Memory that accepted requests hold.")
        held = Gauge("ortserve_held_bytes", "Memory that all requests and unsent replies hold.", registry=registry)
        held.set_function(lambda: self._memory.used_bytes)
        self.device_failures = counter("device_failures", "Times that its device failed on an input known to work.")
        self.reloads = counter("reloads", "Loads after the start, by whether they succeeded or failed.", "outcome")
        self.load_failed = gauge("model_load_failed", "1 while the model's latest load or reload has failed.")
        self.on_fallback = gauge("model_on_fallback", "1 if the model is not on its preferred device.")
        self.ready = gauge("model_ready", "1 once the model is checked and warm.")
        self.info = gauge("model_info", "What runs the model.", "version", "provider", "backend", "precision")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_request(self, model: str, status: int, seconds: float) -> None:
        if not (series := self._by_outcome.get((model, status))):  # `labels` is the slowest part of counting
            series = self.requests.labels(model, status), self.request_seconds.labels(model)
            self._by_outcome[model, status] = series
        count, duration = series
        count.inc()
        duration.observe(seconds)

    def count_reload(self, model: str, succeeded: bool) -> None:
        self.reloads.labels(model, "succeeded" if succeeded else "failed").inc()

    def announce(self, deployment: "Deployment") -> None:
        """Replaces what the gauges held of an earlier version."""
        (name, version), pipeline = deployment.id, deployment.pipeline
        execution = deployment.main.engine.runner.execution
        self.info.remove_by_labels({"model": name})
        self.info.labels(name, version, execution.provider, execution.backend, execution.precision).set(1)
        self.queue_depth.labels(name).set_function(lambda: pipeline.queued_rows)
        self.queued_seconds.labels(name).set_function(lambda: pipeline.admission.queued_seconds)
        self.queued_bytes.labels(name).set_function(lambda: self._memory.by_model.get(name, 0))
        self.on_fallback.labels(name).set(bool(deployment.skipped))
        self.ready.labels(name).set(1)
        self.load_failed.labels(name).set(0)
        self.device_failures.labels(name)
        for status in (200, 429, 500, 503, 504):  # `rate` misses the first rise of a series that starts above 0
            self.requests.labels(name, status)

    def forget(self, model: str) -> None:
        self._by_outcome = {}
        for metric in vars(self).values():
            if isinstance(metric, Counter | Gauge | Histogram):
                metric.remove_by_labels({"model": model})

    def batch_observer(self, model: str) -> Callable[[BatchReport], None]:
        waits, runs, sizes = (
            each.labels(model) for each in (self.queue_seconds, self.inference_seconds, self.batch_size)
        )
        tokens, padding = self.tokens.labels(model), self.padding.labels(model)

        def observe(report: BatchReport) -> None:
            for wait in report.waits_s:
                waits.observe(wait)
            runs.observe(report.run_s)
            sizes.observe(len(report.lengths))
            padded = len(report.lengths) * max(report.lengths)
            tokens.inc(padded)
            padding.inc(padded - sum(report.lengths))

        return observe
