"""The accuracy budget: judges a lower precision in the task's own terms, against the original model."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from ortserve.batching.engine import Engine
from ortserve.bundle.folder import Probe, StoredGraph
from ortserve.config.model import AccuracyConfig
from ortserve.errors import ConversionError
from ortserve.tasks import task_class
from ortserve.tasks.common.agreement import Agreement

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


def missing_samples(graph: StoredGraph, precision: str, needed: int = MIN_HELD_OUT) -> str | None:
    count = len(graph.evaluation)
    return (
        f"judging {precision} needs at least {needed} different `samples`, and there are {count}"
        if count < needed
        else None
    )


def calibration_count(graph: StoredGraph) -> int:
    if problem := missing_samples(graph, "and calibrating int8", MIN_HELD_OUT + _CALIBRATION[0]):
        raise ConversionError(problem)
    return min(len(graph.evaluation) - MIN_HELD_OUT, _CALIBRATION[-1])


def measure(engine: Engine, task: str, held_out: Sequence[Probe]) -> Accuracy:
    """Of several outputs, the worst counts."""
    results = [engine.run([probe.inputs], alone=True)[0] for probe in held_out]
    figures = []
    for name in held_out[0].outputs:
        pairs = [(result[name], probe.outputs[name]) for result, probe in zip(results, held_out, strict=True)]
        if any(ours.shape != theirs.shape for ours, theirs in pairs) or pairs[0][1].dtype.kind != "f":
            figures.append(Agreement(same_label=float(np.mean([np.array_equal(*pair) for pair in pairs]))))
        elif all(theirs.size == 1 for _, theirs in pairs):  # one score has no top label, and its cosine is its sign
            scores, expected = np.array(pairs, np.float64).reshape(-1, 2).T
            close = np.abs(scores - expected) <= _SAME_SCORE * np.ptp(expected)
            figures.append(Agreement(same_label=float(close.mean())))
        else:
            figures.append(task_class(task).agreement(pairs))
    return Accuracy(
        inputs=len(held_out),
        same_label=min((each.same_label for each in figures if each.same_label is not None), default=None),
        cosine=min((each.cosine for each in figures if each.cosine is not None), default=None),
    )
