"""The measures by which tasks judge two runs of a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

OutputPairs = Sequence[tuple[NDArray[Any], NDArray[Any]]]  # for each input, our output and the original's


class Agreement(NamedTuple):
    same_label: float | None = None  # the share of inputs
    cosine: float | None = None  # the mean


def same_labels(pairs: OutputPairs) -> float:
    """The share of inputs that have the same top label; on every token, if each token has one."""
    same = [np.isfinite(ours).all() and np.array_equal(ours.argmax(-1), theirs.argmax(-1)) for ours, theirs in pairs]
    return same.count(True) / len(same)


def mean_cosine(pairs: OutputPairs) -> float:
    return float(np.mean([cosine(*pair) for pair in pairs]))


def cosine(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    first, second = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / norms) if 0 < norms < np.inf else float(np.array_equal(first, second))
