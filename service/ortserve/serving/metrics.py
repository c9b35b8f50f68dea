"""Prometheus metrics. Label values come from the config, never from a request."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric

from ortserve.batching.batcher import BatchReport
from ortserve.serving.calls import DeploymentId, Result
from ortserve.serving.memory import MemoryBudget
from ortserve.serving.running_ratio import RunningRatio
from ortserve.serving.tallies import BATCH, ENCODE, QUEUE, REQUEST, SECONDS, Series, Tallies, Tally

if TYPE_CHECKING:
    from ortserve.serving.deployment import Deployment
    from ortserve.serving.routing import Routing

_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_KEPT_VERSIONS = 16  # of those that a model no longer serves; each reload may bring a new one

Family = TypeVar("Family", Counter, Gauge, Histogram)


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
        self._families: list[Counter | Gauge | Histogram] = []  # those that have a model label
        self._versions: dict[str, dict[str, None]] = {}  # by model, those that have series, oldest first
        registry.register(self.tallies)
        _ServerProcesses(registry, lambda: list(self._workers))

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            return self._by_model(
                Histogram(f"ortserve_{name}", meaning, ["model", "version"], registry=registry, buckets=buckets)
            )

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return self._by_model(Counter(f"ortserve_{name}", meaning, ["model", *labels], registry=registry))

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return self._by_model(Gauge(f"ortserve_{name}", meaning, ["model", *labels], registry=registry))

        self.inference_seconds = histogram("inference_seconds", "Running one batch.")
        self.batch_size = histogram("batch_size", "Rows in a batch.", _ROWS)
        self.tokens = counter(
            "batch_tokens", "Tokens run, padding included; a row that is not text counts as one.", "version"
        )
        self.padding = counter("padding_tokens", "Tokens run that were only padding.", "version")
        self.second_pass_rows = counter("second_pass_rows", "Rows that ran again in FP32.", "version")
        self.second_pass_share = gauge(
            "second_pass_share", "The share of recent rows that ran again in FP32.", "version"
        )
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
        self.traffic = gauge("traffic_share", "The share of unpinned requests that a version is set to get.", "version")
        self.shadow_inputs = counter("shadow_inputs", "Inputs that a shadow ran, by outcome.", "version", "outcome")
        self.shadow_skipped = counter("shadow_skipped_requests", "Left out for lack of spare capacity.", "version")
        self.shadow_agreement = gauge("shadow_agreement", "The share of compared inputs that agreed.", "version")
        self.shadow_seconds = histogram("shadow_seconds", "Running one request as a shadow.")
        self.rollout_stopped = gauge("rollout_stopped", "1 while the latest edit is refused by the guard.", "reason")
        self.rollout_waiting = gauge("rollout_waiting", "1 while an edit waits for the guard's live inputs.")
        self.rollout_unchecked = gauge("rollout_unchecked", "1 if the guard had no accepted version to compare with.")
        self.store_failures = Gauge("ortserve_store_failures", "URLs that cannot be read now.", registry=registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_request(self, model: str, version: str, status: int, seconds: float, result: Result | None) -> None:
        (tally := self.tallies.by_series[REQUEST, model, version, status]).observe(seconds)
        if result:
            tally.observe_answer(len(result.predictions), result.phase_seconds())

    def merge(self, pid: int, tallies: dict[Series, Tally], backlog: Backlog) -> None:
        """A worker's figures."""
        self._workers[pid] = backlog
        self.tallies.merge(tallies)

    def forget_worker(self, pid: int) -> None:
        self._workers.pop(pid, None)

    def count_reload(self, model: str, succeeded: bool) -> None:
        self.reloads.labels(model, "succeeded" if succeeded else "failed").inc()

    def note_load(self, model: str, failed: bool, stopped_for: str | None = None) -> None:
        self.load_failed.labels(model).set(failed)
        self.rollout_stopped.remove_by_labels({"model": model})
        self.rollout_stopped.labels(model, stopped_for or "").set(bool(stopped_for))

    def announce(self, name: str, routing: "Routing") -> None:
        """Replaces what the gauges held of earlier versions."""
        served = list(routing.deployments.values())
        for gauge in (self.info, self.traffic, self.second_pass_share):
            gauge.remove_by_labels({"model": name})
        for key, deployment in routing.deployments.items():
            execution = deployment.execution
            self.info.labels(*deployment.id, execution.provider, execution.backend, execution.precision).set(1)
            self.traffic.labels(*deployment.id).set(routing.traffic.get(key, 0))
            self.second_pass_share.labels(*deployment.id).set_function(
                partial(getattr, deployment.second_pass_share, "value")
            )
            for status in (200, 429, 500, 503, 504):  # `rate` misses the first rise of a series that starts above 0
                self.tallies.by_series[REQUEST, *deployment.id, status]
        self.queue_depth.labels(name).set_function(lambda: sum(each.pipeline.queued_rows for each in served))
        self.queued_seconds.labels(name).set_function(lambda: self._queued_seconds(name, served))
        self.queued_bytes.labels(name).set_function(lambda: self._queued_bytes(name))
        self.on_fallback.labels(name).set(any(each.is_on_fallback for each in served))
        self.device_failures.labels(name)
        retired = [each for each in list(self._versions.get(name, ())) if each not in routing.by_version]
        for version in retired[:-_KEPT_VERSIONS]:
            self._forget_version(name, version)

    def forget(self, model: str) -> None:
        self.tallies.forget(model)
        self._versions.pop(model, None)
        for family in self._families:
            family.remove_by_labels({"model": model})

    def encoding_observer(self, identity: DeploymentId) -> Callable[[float], None]:
        return self.tallies.by_series[ENCODE, *identity, None].observe

    def batch_observer(self, identity: DeploymentId) -> Callable[[BatchReport], None]:
        (versions := self._versions.setdefault(identity.model, {})).pop(identity.version, None)
        versions[identity.version] = None
        waits = self.tallies.by_series[QUEUE, *identity, None]
        runs, sizes = self.inference_seconds.labels(*identity), self.batch_size.labels(*identity)
        tokens, padding = self.tokens.labels(*identity), self.padding.labels(*identity)

        def observe(report: BatchReport) -> None:
            with self._observing:
                for wait in report.waits_s:
                    waits.observe(wait)
                self.tallies.by_series[BATCH, *identity, len(report.lengths)].observe(report.run_s)
            runs.observe(report.run_s)
            sizes.observe(len(report.lengths))
            padded = len(report.lengths) * max(report.lengths)
            tokens.inc(padded)
            padding.inc(padded - sum(report.lengths))

        return observe

    def second_pass_observer(self, identity: DeploymentId, share: RunningRatio) -> Callable[[int, int], None]:
        count = self.second_pass_rows.labels(*identity)

        def observe(again: int, rows: int) -> None:
            count.inc(again)
            share.add(again, rows)

        return observe

    def _by_model(self, family: Family) -> Family:
        self._families.append(family)
        return family

    def _forget_version(self, model: str, version: str) -> None:
        self.tallies.forget(model, version)
        self._versions[model].pop(version, None)
        for family in self._families:
            with suppress(ValueError):  # it has no such label
                family.remove_by_labels({"model": model, "version": version})

    def _queued_seconds(self, model: str, served: Sequence["Deployment"]) -> float:
        """The workers' figures include the queue's, and also the inputs that they have yet to encode."""
        of_workers = sum(each.seconds.get(model, 0) for each in self._workers.values())
        return max(sum(each.pipeline.admission.queued_seconds for each in served), of_workers)

    def _queued_bytes(self, model: str) -> int:
        by_process = [self._memory.by_model, *(each.size_bytes for each in self._workers.values())]
        return sum(each.get(model, 0) for each in by_process)
