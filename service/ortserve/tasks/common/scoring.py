"""How a task reads one output of one row: the scores that users see, and how clear its decision is."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Scoring(NamedTuple):
    scores: Callable[[NDArray[Any]], NDArray[Any]]
    margin: Callable[[NDArray[Any]], float]  # how far the output is from another decision; infinite if it makes none


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    """Over the last axis."""
    powers: NDArray[np.float64] = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    powers /= powers.sum(-1, keepdims=True)
    return powers


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    probabilities: NDArray[np.float64] = np.exp(-np.logaddexp(0, -logits))
    return probabilities


def top_two_gap(values: NDArray[Any]) -> float:
    """The gap between the two largest values on the last axis. If each token has a label, the smallest gap."""
    if not values.ndim or values.shape[-1] < 2:
        return math.inf
    top_two = np.partition(values, -2)[..., -2:]
    return float(np.min(top_two[..., 1] - top_two[..., 0], initial=math.inf))


def _independent_labels_margin(logits: NDArray[Any]) -> float:
    """The margin for sigmoid labels, each of which is also a yes or no. A reranker's lone score decides nothing."""
    return math.inf if logits.size == 1 else min(top_two_gap(logits), float(np.abs(logits).min()))


BY_ACTIVATION = {
    "softmax": Scoring(softmax, top_two_gap),
    "sigmoid": Scoring(sigmoid, _independent_labels_margin),
    "none": Scoring(np.asarray, top_two_gap),
}
VECTOR = Scoring(np.asarray, lambda vector: math.inf)
