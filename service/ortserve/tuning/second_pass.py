"""Judges a lower precision with a second pass, and fits the margin below which a row runs again in FP32.

A lower precision changes labels nearly only where its own decision was a close call.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ortserve.batching.engine import Engine
from ortserve.bundle.folder import Probe
from ortserve.bundle.manifest import Interface
from ortserve.config.model import AccuracyConfig
from ortserve.runtime.session import Tensors
from ortserve.tasks import task_class
from ortserve.tasks.common.scoring import Scoring
from ortserve.tuning.accuracy import Accuracy, HeldOutAgreement
from ortserve.tuning.plan import SecondPass

_FOLDS = 5
_NARROW = 0.75  # of the budget. A few hundred inputs cannot tell a precision that uses more from one that misses it
_SPENT = 0.5  # of the budget, by a threshold on the inputs that it is fitted to. The rest is for those it has not seen


def doubt_rule(interface: Interface, threshold: float) -> Callable[[Tensors], bool]:
    """Whether a row with these outputs runs again."""
    margin = partial(_margin, task_class(interface.task).scoring(interface))
    return lambda outputs: margin(outputs) < threshold


class AccuracyCheck:
    """Checks one engine against the accuracy budget."""

    def __init__(self, engine: Engine, interface: Interface, held_out: Sequence[Probe], budget: AccuracyConfig) -> None:
        self._interface = interface
        self._held_out = held_out
        self._budget = budget
        self._results = [engine.run([probe.inputs], alone=True)[0] for probe in held_out]
        comparison = HeldOutAgreement(interface, self._results, held_out)
        self.accuracy = comparison.accuracy
        self._margins = _Margins(interface, self._results, held_out, comparison)

    @property
    def wants_second_pass(self) -> bool:
        """Whether the engine misses the budget, or meets it so narrowly that it may be luck."""
        if not self._margins.exist:
            return False
        is_narrow = 1 - self._margins.expected_same_label > _NARROW * (1 - self._budget.same_label)
        return is_narrow or bool(self.accuracy.shortfall(self._budget))

    @property
    def share_needing_fp32(self) -> float:
        """The share of rows that must run in FP32. For outputs without margins, that is all or none."""
        if self.wants_second_pass:
            return self.second_pass().expected_share
        return 1 if self.accuracy.shortfall(self._budget) else 0

    def second_pass(self) -> SecondPass:
        threshold = self._margins.thresholds(self._budget).max()
        return SecondPass(threshold=threshold, expected_share=(self._margins.values < threshold).mean())

    def accuracy_with(self, exact: Engine) -> Accuracy:
        """The accuracy with a second pass on `exact`. Each input gets a threshold that was fitted without it."""
        doubtful = self._margins.values < self._margins.thresholds(self._budget)
        results = [
            exact.run([probe.inputs], alone=True)[0] if again else result
            for probe, result, again in zip(self._held_out, self._results, doubtful, strict=True)
        ]
        return HeldOutAgreement(self._interface, results, self._held_out).accuracy


class _Margins:
    """The decision margins of a lower precision's `results` for the `held_out` inputs."""

    def __init__(
        self, interface: Interface, results: Sequence[Tensors], held_out: Sequence[Probe], comparison: HeldOutAgreement
    ) -> None:
        margin = partial(_margin, task_class(interface.task).scoring(interface))
        self.values = np.array([margin(result) for result in results])
        self.exist = bool(np.isfinite(self.values).all())
        self._wrong = ~comparison.has_same_labels
        self._score_errors = comparison.score_errors
        original = np.array([margin(probe.outputs) for probe in held_out])
        # How far rounding moved each margin. Where the label changed, the margin went through zero.
        with np.errstate(invalid="ignore"):
            self._moves = np.where(self._wrong, self.values + original, np.abs(self.values - original))

    @property
    def expected_same_label(self) -> float:
        """The share of labels expected to stay the same without a second pass, on inputs like these."""
        return 1 - float(_chances_of_change(self.values, self._moves).mean())

    def thresholds(self, budget: AccuracyConfig) -> NDArray[np.float64]:
        """For each input, a threshold fitted on the other folds. The server uses the highest."""
        folds = np.arange(len(self.values)) % _FOLDS
        return np.array([self._fitted(np.flatnonzero(folds != fold), budget) for fold in range(_FOLDS)])[folds]

    def _fitted(self, inputs: NDArray[np.intp], budget: AccuracyConfig) -> float:
        """The lowest threshold that keeps the inputs above it inside the budget."""
        inputs = inputs[np.argsort(-self.values[inputs])]  # the clearest first
        margins = self.values[inputs]
        changes = np.maximum(self._wrong[inputs].cumsum(), _chances_of_change(margins, self._moves[inputs]).cumsum())
        too_many = changes > _SPENT * (1 - budget.same_label) * len(inputs)
        too_far = self._score_errors[inputs] > _SPENT * (budget.max_score_error or math.inf)
        doubtful = margins[too_many | too_far]
        return math.nextafter(doubtful[0], math.inf) if doubtful.size else 0


def _margin(scoring: Scoring, outputs: Tensors) -> float:
    """The smallest margin of any output. NaN counts as 0, the closest possible call."""
    margins = [scoring.margin(array) for array in outputs.values() if array.dtype.kind == "f"]
    return 0 if any(map(math.isnan, margins)) else min(margins, default=math.inf)


def _chances_of_change(margins: NDArray[np.float64], moves: NDArray[np.float64]) -> NDArray[np.float64]:
    """The chance that a label with each margin changes, if it moved by any of `moves` in either direction.

    Counting changed labels is too noisy on a few hundred inputs: a model with 1.5% of them often shows under 1%.
    """
    return (1 - np.searchsorted(np.sort(moves), margins, side="right") / len(moves)) / 2
