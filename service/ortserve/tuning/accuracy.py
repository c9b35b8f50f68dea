"""The accuracy budget: judges a lower precision in the task's own terms, against the original model."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ortserve.bundle.decoder import START, TOKENS
from ortserve.bundle.folder import Probe, StoredGraph
from ortserve.bundle.manifest import Interface
from ortserve.config.model import AccuracyConfig
from ortserve.errors import ConversionError
from ortserve.runtime.session import Tensors
from ortserve.tasks import task_class
from ortserve.tasks.common.agreement import Agreement, OutputPairs
from ortserve.tasks.common.scoring import Scoring

MIN_HELD_OUT = 200
MIN_HELD_OUT_TOKENS = 1000  # of generated text
_CALIBRATION = range(8, 65)
_NOT_A_SCORE = 1e30  # the error of a score that is not a number. JSON has no infinity
_SAME_SCORE = 0.05  # of the range of a model's scores


class Accuracy(BaseModel):
    inputs: int
    same_label: float | None = None  # the share of inputs
    same_token: float | None = None  # the share of generated tokens
    cosine: float | None = None  # the mean
    max_score_error: float | None = None  # the largest change in any score

    def __str__(self) -> str:
        figures = [] if self.same_label is None else [f"the same label on {self.same_label:.1%}"]
        figures += [] if self.same_token is None else [f"{self.same_token:.1%} the same tokens in the answers"]
        figures += [] if self.cosine is None else [f"mean cosine {self.cosine:.4f}"]
        error = "" if self.max_score_error is None else f", with scores within {self.max_score_error:.2g}"
        return f"{' and '.join(figures)} of {self.inputs} inputs{error}"

    def shortfall(self, budget: AccuracyConfig) -> str | None:
        if not all(share >= budget.same_label for share in (self.same_label, self.same_token) if share is not None):
            return f"outside the accuracy budget: {self}, and accuracy.same_label is {budget.same_label:g}"
        if self.cosine is not None and not self.cosine >= budget.cosine:
            return f"outside the accuracy budget: {self}, and accuracy.cosine is {budget.cosine:g}"
        if budget.max_score_error and (self.max_score_error or 0) > budget.max_score_error:
            return f"outside the accuracy budget: {self}, and accuracy.max_score_error is {budget.max_score_error:g}"
        return None


def missing_samples(graph: StoredGraph, precision: str, needed: int = MIN_HELD_OUT) -> str | None:
    if not graph.manifest.has_evaluation:
        return (
            f"checking the accuracy of {precision} needs the original model's answers, which this converted model "
            "lacks; make it again with `ortserve build`"
        )
    if graph.spec.decoder:
        count = sum(len(_new_tokens(each.outputs, each)) for each in graph.evaluation)
        needs = f"`samples` whose answers have {MIN_HELD_OUT_TOKENS} tokens in all"
        return (
            f"checking the accuracy of {precision} needs {needs}, and they have {count}"
            if count < MIN_HELD_OUT_TOKENS
            else None
        )
    count = len(graph.evaluation)
    return (
        f"checking the accuracy of {precision} needs at least {needed} different `samples`, and there are {count}"
        if count < needed
        else None
    )


def calibration_count(graph: StoredGraph) -> int:
    if problem := missing_samples(graph, "and calibrating int8", MIN_HELD_OUT + _CALIBRATION[0]):
        raise ConversionError(problem)
    return min(len(graph.evaluation) - MIN_HELD_OUT, _CALIBRATION[-1])


class HeldOutAgreement:
    """Compares `results` with the original's answers for the `held_out` inputs. The worst output counts."""

    def __init__(self, interface: Interface, results: Sequence[Tensors], held_out: Sequence[Probe]) -> None:
        scoring = task_class(interface.task).scoring(interface)
        by_output = [
            [(result[name], probe.outputs[name]) for result, probe in zip(results, held_out, strict=True)]
            for name in held_out[0].outputs
        ]
        agreements = [_agreement(interface.task, pairs) for pairs in by_output]
        labels = [each.same_label for each in agreements if each.same_label]
        # These two are for each input.
        self.has_same_labels = np.all([[True] * len(results), *labels], axis=0)
        self.score_errors = np.max([[_score_error(scoring, *pair) for pair in pairs] for pairs in by_output], axis=0)
        self.accuracy = Accuracy(
            inputs=len(held_out),
            same_label=min((each.count(True) / len(each) for each in labels), default=None),
            cosine=min((float(np.mean(each.cosine)) for each in agreements if each.cosine), default=None),
            max_score_error=self.score_errors.max(),
        )
        if interface.graph.decoder:
            self.accuracy = Accuracy(inputs=len(held_out), same_token=_share_of_same_tokens(results, held_out))


def _new_tokens(outputs: Tensors, probe: Probe) -> list[int]:
    return list(outputs[TOKENS][len(probe.inputs[START]) :].tolist())


def _share_of_same_tokens(results: Sequence[Tensors], held_out: Sequence[Probe]) -> float:
    """About one minus the rate of tokens that are changed, added or left out."""
    same = 0
    total = 0
    for result, probe in zip(results, held_out, strict=True):
        ours, theirs = (_new_tokens(outputs, probe) for outputs in (result, probe.outputs))
        same += sum(block.size for block in SequenceMatcher(None, ours, theirs, False).get_matching_blocks())
        total += max(len(ours), len(theirs))
    return same / total


def _agreement(task: str, pairs: OutputPairs) -> Agreement:
    if any(ours.shape != theirs.shape for ours, theirs in pairs) or pairs[0][1].dtype.kind != "f":
        return Agreement(same_label=[np.array_equal(*pair) for pair in pairs])
    if all(theirs.size == 1 for _, theirs in pairs):  # one score has no top label, and its cosine is its sign
        scores, expected = np.array(pairs, np.float64).reshape(-1, 2).T
        return Agreement(same_label=(np.abs(scores - expected) <= _SAME_SCORE * np.ptp(expected)).tolist())
    return task_class(task).agreement(pairs)


def _score_error(scoring: Scoring, ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    if theirs.dtype.kind != "f" or np.array_equal(ours, theirs):
        return 0
    if ours.shape != theirs.shape:
        return _NOT_A_SCORE
    with np.errstate(invalid="ignore"):
        scores = scoring.scores(ours)
        expected = scoring.scores(theirs)
        errors = np.where(scores == expected, 0, np.abs(scores - expected))  # equal infinities are no error
    return float(np.fmin(errors.max(), _NOT_A_SCORE))
