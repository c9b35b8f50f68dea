"""Logits to labels and scores, as transformers' pipelines do it."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from ortserve.config.fields import LOWER, WHOLE
from ortserve.tasks.common.base import Parameters
from ortserve.tasks.common.scoring import sigmoid, softmax
from ortserve.tasks.common.signature import column

Activation = Literal["softmax", "sigmoid", "none"]

RANKING_OUTPUTS = (column("label", size=-1), column("score", "float32", -1))
_FEW_LABELS = 32  # up to this many labels, plain Python is faster than a call to NumPy


class RankingParameters(Parameters):
    top_k: Annotated[int, WHOLE] = Field(5, ge=1, description="How many labels or tokens to return.")


class LabelParameters(RankingParameters):
    function_to_apply: Annotated[Activation, LOWER] | None = Field(
        None, description="Turns logits into scores, in place of the model's own function. `none` gives the logits."
    )


class Labels(BaseModel):
    labels: list[str]
    activation: Activation

    def rank(self, logits: NDArray[Any], parameters: LabelParameters) -> list[dict[str, Any]]:
        activation = parameters.function_to_apply or self.activation
        top_k = parameters.top_k
        if activation == "softmax" and len(logits) <= _FEW_LABELS:
            values = logits.tolist()
            top = max(values)
            powers = [math.exp(value - top) for value in values]
            total = sum(powers)
            order = sorted(range(len(powers)), key=powers.__getitem__, reverse=True)
            return [{"label": self.labels[index], "score": powers[index] / total} for index in order[:top_k]]
        scores = logits.astype(np.float64)
        if activation == "softmax":
            scores = softmax(scores)
        elif activation == "sigmoid":
            scores = sigmoid(scores)
        best = np.argsort(-scores, kind="stable")[:top_k]
        return [{"label": self.labels[index], "score": float(scores[index])} for index in best]
