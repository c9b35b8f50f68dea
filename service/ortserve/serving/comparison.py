"""How one version's answers compare with those that callers got. It holds figures only, never an input or an answer."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from ortserve.serving.deployment import Deployment
from ortserve.serving.differences import Difference, differences, gives_vectors
from ortserve.serving.metrics import Metrics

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
    """The shadow's thread adds to it, and any may read it."""

    def __init__(self, name: str, deployment: Deployment, against: Sequence[Deployment], metrics: Metrics) -> None:
        self.id, self.bundle, self._metrics = deployment.id._replace(version=name), deployment.manifest.version, metrics
        self.against = [each.id.version for each in against]
        self.changes: list[Difference] = [*dict.fromkeys(x for old in against for x in differences(old, deployment))]
        self.last_error: str | None = None
        self._least_similarity, self._has_vectors = deployment.entry.config.accuracy.cosine, gives_vectors(deployment)
        self.skipped = self._published = 0  # the request path adds to the first, which is cheaper than a metric
        self._outcomes = Counter[Outcome](agreed=0, disagreed=0, failed=0)
        self._similarity, self._seconds = 0.0, deque[tuple[float, float]](maxlen=_RECENT_REQUESTS)
        for outcome in self._outcomes:
            metrics.shadow_inputs.labels(*self.id, outcome)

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
        self.last_error = type(error).__name__
        self._count("failed")

    def note_request(self, seconds: float, served_seconds: float) -> None:
        self._seconds.append((seconds, served_seconds))
        self._metrics.shadow_seconds.labels(*self.id).observe(seconds)

    def publish_skipped(self) -> None:
        self._metrics.shadow_skipped.labels(*self.id).inc((skipped := self.skipped) - self._published)
        self._published = skipped

    def report(self) -> ComparisonReport:
        outcomes, seconds = self._outcomes.copy(), np.array(self._seconds.copy()).reshape(-1, 2)
        compared, answered = outcomes.total(), outcomes.total() - outcomes["failed"]
        return ComparisonReport(
            bundle=self.bundle,
            against=self.against,
            compared=compared,
            agreement=outcomes["agreed"] / compared if compared else None,
            errors=outcomes["failed"],
            last_error=self.last_error,
            cosine=self._similarity / answered if answered and self._has_vectors and not self.changes else None,
            latency_ms=_latency(seconds[:, 0]),
            served_latency_ms=_latency(seconds[:, 1]),
            skipped=self.skipped,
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
