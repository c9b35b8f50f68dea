"""The measures by which tasks judge two runs of a model, or two predictions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortserve.errors import quoted
from ortserve.runtime.agreement import relative_error

_SAME_NUMBER = 1e-3
_SAME_SCORE = 0.05
_ANSWER_KEYS = {"label", "answer", "token_str"}  # next to one of these keys, "score" is only a confidence
SAME = 1.0  # the highest `similarity`
DIFFERENT = -1.0  # the lowest

OutputPairs = Sequence[tuple[NDArray[Any], NDArray[Any]]]  # for each input, our output and the original's


class Agreement(NamedTuple):
    """Each measure has one value for each input. A task leaves out a measure that does not apply to it."""

    same_label: list[bool] | None = None
    cosine: list[float] | None = None


def same_labels(pairs: OutputPairs) -> list[bool]:
    """Whether each input has the same top label; on every token, if each token has one."""
    return [bool(np.isfinite(ours).all()) and np.array_equal(ours.argmax(-1), its.argmax(-1)) for ours, its in pairs]


def cosines(pairs: OutputPairs) -> list[float]:
    return [cosine(*pair) for pair in pairs]


def cosine(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    first = ours.astype(np.float64).ravel()
    second = theirs.astype(np.float64).ravel()
    norms = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / norms) if 0 < norms < np.inf else float(np.array_equal(first, second))


def similarity(first: Any, second: Any) -> float:
    """Compares two predictions of any form. The least similar part decides, and confidence scores are ignored."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        keys = first.keys() - ({"score"} if first.keys() & _ANSWER_KEYS else set())
        return min((similarity(first[key], second[key]) for key in keys), default=SAME)
    if _is_floats(first) and _is_floats(second):
        return _similarity_of_numbers(np.asarray(first, np.float64), np.asarray(second, np.float64))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return SAME if np.array_equal(first, second) else DIFFERENT
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return min(map(similarity, first, second), default=SAME)
    return SAME if first == second else DIFFERENT


def score_similarity(first: float, second: float, is_probability: bool) -> float:
    """Compares the single score of a reranker or regression head. Most documents score near 0, so odds count too."""
    is_probability &= 0 <= first <= 1 and 0 <= second <= 1  # a request may have asked for the logit
    if is_probability and abs(_log_odds(first) - _log_odds(second)) > 1:
        return DIFFERENT
    return SAME if math.isclose(first, second, rel_tol=_SAME_SCORE, abs_tol=_SAME_SCORE) else DIFFERENT


def _log_odds(probability: float) -> float:
    return math.log((probability + 1e-12) / (1 - probability + 1e-12))


def _is_floats(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(each, float | np.floating) for each in value)
    return isinstance(value, float | np.floating) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def _similarity_of_numbers(first: NDArray[Any], second: NDArray[Any]) -> float:
    """The cosine, for vectors of equal norm. Unlike the cosine, it also falls when their norms differ."""
    if first.shape != second.shape:
        return DIFFERENT
    if first.size == 1:
        return SAME if math.isclose(first.item(), second.item(), rel_tol=_SAME_SCORE, abs_tol=1e-6) else DIFFERENT
    longer = max(np.vdot(first, first), np.vdot(second, second))
    return float(1 - np.vdot(first - second, first - second) / (2 * longer)) if longer else SAME


def difference(ours: Any, theirs: Any, place: str = "the prediction") -> str | None:
    """Says where two predictions differ by more than rounding, if they do."""
    if isinstance(ours, np.ndarray):
        error = relative_error(ours, np.asarray(theirs))
        return f"{place} has a relative error of {error:.2g}" if error > _SAME_NUMBER else None
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        pairs = [(ours[key], theirs[key], f"{place}[{key!r}]") for key in ours]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        pairs = [(*pair, f"{place}[{index}]") for index, pair in enumerate(zip(ours, theirs, strict=True))]
    else:
        is_float = isinstance(ours, float | np.floating)
        same = (
            math.isclose(ours, theirs, rel_tol=_SAME_NUMBER, abs_tol=_SAME_NUMBER / 10) if is_float else ours == theirs
        )
        return None if same else f"{place} is {quoted(ours, 200)}, and should be {quoted(theirs, 200)}"
    return next(filter(None, (difference(*pair) for pair in pairs)), None)


def ranking_difference(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> str | None:
    """Entries with nearly equal scores may come in either order, or only one of them may have made the list."""
    if problem := difference([each["score"] for each in ours], [each["score"] for each in theirs], "the score"):
        return problem
    for entry in ours:
        at_the_cut = math.isclose(entry["score"], ours[-1]["score"], rel_tol=_SAME_NUMBER / 10) and len(ours) > 1
        if not at_the_cut and all(difference(entry, other) for other in theirs):
            return f"the prediction has {quoted(entry, 200)}, unlike {quoted(theirs, 300)}"
    return None
