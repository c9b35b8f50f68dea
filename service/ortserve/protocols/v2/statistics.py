"""Triton's statistics, from the counts behind /metrics."""

from typing import Any

from ortserve.loading.version import Version
from ortserve.models.routes import Routes
from ortserve.telemetry.histograms import BATCH, REQUEST, Durations
from ortserve.telemetry.metrics import Metrics

_PHASES = ("compute_input", "queue", "compute_infer", "compute_output")  # Triton's names for `Result.phases`


def statistics(metrics: Metrics, served: Version) -> dict[str, Any]:
    answered = Durations()
    failed = Durations()
    batches = {}
    for (kind, *identity, detail), counted in metrics.histograms.by_series.copy().items():
        if tuple(identity) == served.id and kind == REQUEST:
            (answered if detail == 200 else failed).add(counted)
        elif tuple(identity) == served.id and kind == BATCH:
            batches[detail or 0] = counted
    nothing = _duration(0, 0)
    durations = {name: _duration(answered.count, x) for name, x in zip(_PHASES, answered.phase_seconds, strict=True)}
    return {
        "name": served.id.model,
        "version": served.entry.version or "1",
        "last_inference": int(answered.latest * 1000),
        "inference_count": answered.inputs,
        "execution_count": sum(each.count for each in batches.values()),
        "inference_stats": {
            "success": _duration(answered.count, answered.seconds),
            "fail": _duration(failed.count, failed.seconds),
            **durations,
            "cache_hit": nothing,
            "cache_miss": nothing,
        },
        "batch_stats": [
            {
                "batch_size": size,
                "compute_input": _duration(counted.count, 0),  # inputs are encoded before they join a batch
                "compute_infer": _duration(counted.count, counted.seconds),
                "compute_output": _duration(counted.count, 0),
            }
            for size, counted in sorted(batches.items())
        ],
    }


def has_only_numbered_versions(routes: Routes) -> bool:
    """perf_analyzer reads the statistics of a server that advertises them, and crashes on a version such as `v2`."""
    return all(name.isdecimal() for model in routes.models.values() for name in model.entry.config.versions)


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": int(seconds * 1e9)}
