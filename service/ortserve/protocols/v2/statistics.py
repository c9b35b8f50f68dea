"""Triton's statistics, from the counts behind /metrics."""

from typing import Any

from ortserve.serving.deployment import Deployment
from ortserve.serving.repository import Repository
from ortserve.serving.tallies import BATCH, REQUEST, Tally

_PHASES = ("compute_input", "queue", "compute_infer", "compute_output")  # Triton's names for `Result.phases`


def statistics(repository: Repository, deployment: Deployment) -> dict[str, Any]:
    answered, failed, batches = Tally(), Tally(), {}
    for (kind, *identity, detail), tally in repository.metrics.tallies.by_series.copy().items():
        if tuple(identity) == deployment.id and kind == REQUEST:
            (answered if detail == 200 else failed).add(tally)
        elif tuple(identity) == deployment.id and kind == BATCH:
            batches[detail or 0] = tally
    nothing = _duration(0, 0)
    durations = {name: _duration(answered.count, x) for name, x in zip(_PHASES, answered.phase_seconds, strict=True)}
    return {
        "name": deployment.id.model,
        "version": deployment.entry.version or "1",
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
                "compute_input": _duration(tally.count, 0),  # inputs are encoded before they join a batch
                "compute_infer": _duration(tally.count, tally.seconds),
                "compute_output": _duration(tally.count, 0),
            }
            for size, tally in sorted(batches.items())
        ],
    }


def has_only_numbered_versions(repository: Repository) -> bool:
    """perf_analyzer reads the statistics of a server that advertises them, and crashes on a version such as `v2`."""
    return all(name.isdecimal() for model in repository.models.values() for name in model.entry.config.versions)


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": int(seconds * 1e9)}
