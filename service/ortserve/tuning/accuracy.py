"""The accuracy budget: judges a lower precision in the task's own terms, against the original model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ortserve.batching.engine import Engine
from ortserve.bundle.folder import Bundle, Probe
from ortserve.config.model import AccuracyConfig
from ortserve.errors import ConversionError

MIN_HELD_OUT = 200
_CALIBRATION = range(8, 65)
_SAME_SCORE = 0.05  # of the range of a model's scores


class Accuracy(BaseModel):
    inputs: int
    same_label: float | None = None  # the share of inputs
    cosine: float | None = None  # the mean

    def __str__(self) -> str:
        figures = [] if self.same_label is None else [f"the same label on {self.same_label:.1%}"]
        figures += [] if self.cosine is None else [f"mean cosine {self.cosine:.4f}"]
        return f"{' and '.join(figures)} of {self.inputs} inputs"

    def shortfall(self, budget: AccuracyConfig) -> str | None:
        if self.same_label is not None and not self.same_label >= budget.same_label:
            return f"outside the accuracy budget: {self}, and accuracy.same_label is {budget.same_label:g}"
        if self.cosine is not None and not self.cosine >= budget.cosine:
            return f"outside the accuracy budget: {self}, and accuracy.cosine is {budget.cosine:g}"
        return None


def missing_samples(bundle: Bundle, precision: str, needed: int = MIN_HELD_OUT) -> str | None:
    count = len(bundle.evaluation)
    return (
        f"judging {precision} needs at least {needed} different `samples`, and there are {count}"
        if count < needed
        else None
    )


def calibration_count(bundle: Bundle) -> int:
    if problem := missing_samples(bundle, "and calibrating int8", MIN_HELD_OUT + _CALIBRATION[0]):
        raise ConversionError(problem)
    return min(len(bundle.evaluation) - MIN_HELD_OUT, _CALIBRATION[-1])


def measure(engine: Engine, held_out: Sequence[Probe]) -> Accuracy:
    """Of several outputs, the worst counts."""
    task = engine.manifest.task
    results = [engine.run([probe.inputs], alone=True)[0] for probe in held_out]
    shares, cosines = [], []
    for name in held_out[0].outputs:
        pairs = [(result[name], probe.outputs[name]) for result, probe in zip(results, held_out, strict=True)]
        if any(ours.shape != theirs.shape for ours, theirs in pairs) or pairs[0][1].dtype.kind != "f":
            shares.append(np.mean([np.array_equal(*pair) for pair in pairs]))
        elif task == "token-classification":
            shares.append(np.mean([np.array_equal(ours.argmax(-1), theirs.argmax(-1)) for ours, theirs in pairs]))
        elif all(theirs.size == 1 for _, theirs in pairs):  # one score has no top label, and its cosine is its sign
            scores, expected = np.array(pairs, np.float64).reshape(-1, 2).T
            shares.append(np.mean(np.abs(scores - expected) <= _SAME_SCORE * np.ptp(expected)))
        else:
            if task != "embedding" and pairs[0][1].ndim == 1:
                shares.append(
                    np.mean([np.isfinite(ours).all() and ours.argmax() == theirs.argmax() for ours, theirs in pairs])
                )
            if task in ("embedding", "tensor"):
                cosines.append(np.mean([_cosine(*pair) for pair in pairs]))
    return Accuracy(inputs=len(held_out), same_label=min(shares, default=None), cosine=min(cosines, default=None))


def _cosine(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    first, second = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / norms) if 0 < norms < np.inf else float(np.array_equal(first, second))
