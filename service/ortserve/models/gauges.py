"""The metrics of what is the case now. Each scrape reads them from the routes, so none can be out of date."""

from collections.abc import Callable, Iterator

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ortserve.models.memory import ModelMemory
from ortserve.models.routes import ModelState, Phase, Routes
from ortserve.pipeline.memory import MemoryBudget
from ortserve.telemetry.metrics import Metrics

_OF_MODELS = {
    "model_ready": ("1 once the model is checked and warm, or if a request would load it.",),
    "model_loaded": ("1 while the model is in memory.",),
    "model_memory_bytes": ("Memory that the loaded model takes, as measured.", "device"),
    "model_load_failed": ("1 while the model's latest load or reload has failed.",),
    "model_on_fallback": ("1 if the model is not on its preferred devices.",),
    "model_info": ("What runs the model.", "version", "provider", "backend", "precision"),
    "queue_depth": ("Rows waiting for a stream.",),
    "queued_work_seconds": ("How long the accepted work will take, as measured.",),
    "queued_bytes": ("Memory that accepted requests hold.",),
    "second_pass_share": ("The share of recent rows that ran again in FP32.", "version"),
    "traffic_share": ("The share of unpinned requests that a version is set to get.", "version"),
    "shadow_agreement": ("The share of compared inputs that agreed.", "version"),
    "rollout_stopped": ("1 while the latest edit is refused by the guard.", "reason"),
    "rollout_waiting": ("1 while an edit waits for the guard's live inputs.",),
    "rollout_unchecked": ("1 if the guard had no accepted version to compare with.",),
}


class Gauges(Collector):
    def __init__(
        self,
        routes: Callable[[], Routes],
        memory: MemoryBudget,
        model_memory: ModelMemory,
        metrics: Metrics,
        failing_urls: Callable[[], int],
        has_broken_keys: Callable[[], bool],
    ) -> None:
        self._routes = routes
        self._memory = memory
        self._model_memory = model_memory
        self._has_broken_keys = has_broken_keys
        self._workers = metrics.workers
        self._failing_urls = failing_urls

    def collect(self) -> Iterator[Metric]:
        held_bytes = self._memory.used_bytes
        yield GaugeMetricFamily("ortserve_held_bytes", "Memory that all requests and unsent replies hold.", held_bytes)
        yield GaugeMetricFamily("ortserve_workers", "Processes that take requests.", len(self._workers) or 1)
        yield GaugeMetricFamily("ortserve_store_failures", "URLs that cannot be read now.", self._failing_urls())
        yield GaugeMetricFamily(
            "ortserve_keys_file_broken", "1 while its latest edit is refused.", self._has_broken_keys()
        )
        limits = GaugeMetricFamily("ortserve_model_memory_limit_bytes", "For all loaded models.", labels=["device"])
        for device, limit in self._model_memory.limits.items():
            limits.add_metric([device], limit)
        yield limits
        families = {
            name: GaugeMetricFamily(f"ortserve_{name}", meaning, labels=["model", *labels])
            for name, (meaning, *labels) in _OF_MODELS.items()
        }
        for model in self._routes().models.values():
            for name, labels, value in self._samples(model):
                families[name].add_metric([model.entry.name, *labels], value)
        for name, sizes in self._model_memory.used().items():
            for device, size_bytes in sizes.items():
                families["model_memory_bytes"].add_metric([name, device], size_bytes)
        yield from families.values()

    def _samples(self, model: ModelState) -> Iterator[tuple[str, list[str], float]]:
        name = model.entry.name
        versions = model.versions.values()
        yield "model_ready", [], model.can_answer
        yield "model_loaded", [], bool(versions)
        yield "model_load_failed", [], bool(model.load_error)
        if model.is_on_demand and not versions:
            return
        yield "rollout_stopped", [model.stopped_for or ""], bool(model.stopped_for)
        yield "rollout_waiting", [], model.phase is Phase.COMPARING
        yield "rollout_unchecked", [], model.is_unchecked
        if not versions:
            return
        yield "model_on_fallback", [], any(each.is_on_fallback for each in versions)
        yield "queue_depth", [], sum(each.executor.queued_rows for each in versions)
        # The workers' figures include the queue's, and also the inputs that they have yet to encode.
        own_s = sum(each.pipeline.admission.queued_seconds for each in versions)
        yield "queued_work_seconds", [], max(own_s, sum(seconds.get(name, 0) for _, seconds in self._workers.values()))
        by_process = [self._memory.by_model, *(size_bytes for size_bytes, _ in self._workers.values())]
        yield "queued_bytes", [], sum(each.get(name, 0) for each in by_process)
        for key, version in model.versions.items():
            label = version.id.version
            execution = version.execution
            yield "model_info", [label, execution.provider, execution.backend, execution.precision], 1
            yield "traffic_share", [label], model.traffic.get(key, 0)
            yield "second_pass_share", [label], version.executor.second_pass_share.value
        for label, comparison in model.comparisons.items():
            yield "shadow_agreement", [label], comparison.agreement()
