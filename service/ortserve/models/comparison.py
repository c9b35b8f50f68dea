"""How one version's answers compare with those that callers got. It holds figures only, never an input or an answer."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from ortserve.loading.version import Version
from ortserve.models.differences import Difference, differences, gives_vectors
from ortserve.telemetry.metrics import Metrics

_RECENT_REQUESTS = 1000

Outcome = Literal["agreed", "disagreed", "failed"]


class Latency(BaseModel):
    p50: float
    p99: float


class ComparisonReport(BaseModel):
    bundle: str
    against: list[str] = Field(description="The versions that answered the callers.")
    compared: int = Field(description="Inputs, including those on which this version failed.")
    agreement: float | None = Field(description="The share of them that got the same answer.")
    errors: int = Field(description="Inputs that the caller got an answer for, and on which this version failed.")
    last_error: str | None = Field(description="Only its kind, since a message may quote the input.")
    cosine: float | None = Field(description="The mean, for vectors. It is lower if their lengths differ too.")
    latency_ms: Latency | None = Field(description="Of this version, on recent compared requests.")
    served_latency_ms: Latency | None = Field(description="Of the same requests, on the version that answered them.")
    skipped: int = Field(description="Requests that were not compared, for lack of spare capacity.")
    changes: list[str] = Field(description="How its labels, vector size or task differ.")


class Comparison:
    """Its shadow adds to it, on the event loop. Any thread may read it."""

    def __init__(self, name: str, version: Version, against: Sequence[Version], metrics: Metrics) -> None:
        self.id = version.id._replace(version=name)
        self.sides = version.serial, frozenset(each.serial for each in against)
        self.changes: list[Difference] = [*dict.fromkeys(x for old in against for x in differences(old, version))]
        self._bundle = version.manifest.version
        self._against = [each.id.version for each in against]
        self._least_similarity = version.entry.config.accuracy.cosine
        self._has_vectors = gives_vectors(version)
        self._outcomes = Counter[Outcome](agreed=0, disagreed=0, failed=0)
        self._last_error: str | None = None
        self._skipped = 0
        self._similarity = 0.0
        self._seconds = deque[tuple[float, float]](maxlen=_RECENT_REQUESTS)
        self._metrics = metrics
        self._skipped_metric = metrics.shadow_skipped.labels(*self.id)
        for outcome in self._outcomes:
            metrics.shadow_inputs.labels(*self.id, outcome)

    def is_among(self, versions: Iterable[Version]) -> bool:
        """Whether neither side has been replaced."""
        candidate, against = self.sides
        return {candidate, *against} <= {each.serial for each in versions}

    @property
    def compared(self) -> int:
        return self._outcomes.total()

    def agreement(self) -> float:
        outcomes = self._outcomes.copy()
        return outcomes["agreed"] / outcomes.total() if outcomes.total() else math.nan

    def note_answer(self, similarity: float) -> None:
        self._similarity += similarity
        self._count("agreed" if similarity >= self._least_similarity - 1e-6 else "disagreed")  # allows for rounding

    def note_error(self, error: BaseException) -> None:
        self._last_error = type(error).__name__
        self._count("failed")

    def note_request(self, seconds: float, served_seconds: float) -> None:
        self._seconds.append((seconds, served_seconds))
        self._metrics.shadow_seconds.labels(*self.id).observe(seconds)

    def note_skipped(self, requests: int) -> None:
        self._skipped += requests
        self._skipped_metric.inc(requests)

    def report(self) -> ComparisonReport:
        outcomes = self._outcomes.copy()
        seconds = np.array(self._seconds.copy()).reshape(-1, 2)
        compared = outcomes.total()
        answered = compared - outcomes["failed"]
        return ComparisonReport(
            bundle=self._bundle,
            against=self._against,
            compared=compared,
            agreement=outcomes["agreed"] / compared if compared else None,
            errors=outcomes["failed"],
            last_error=self._last_error,
            cosine=self._similarity / answered if answered and self._has_vectors and not self.changes else None,
            latency_ms=_latency(seconds[:, 0]),
            served_latency_ms=_latency(seconds[:, 1]),
            skipped=self._skipped,
            changes=[each.message for each in self.changes],
        )

    def _count(self, outcome: Outcome) -> None:
        self._outcomes[outcome] += 1
        self._metrics.shadow_inputs.labels(*self.id, outcome).inc()


def _latency(seconds: Any) -> Latency | None:
    if not len(seconds):
        return None
    p50, p99 = np.percentile(seconds * 1000, (50, 99)).round(3)
    return Latency(p50=p50, p99=p99)
