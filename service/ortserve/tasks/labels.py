"""Logits to labels and scores, as transformers' pipelines do it."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel


class Labels(BaseModel):
    labels: list[str]
    activation: Literal["softmax", "sigmoid", "none"]

    def rank(self, logits: NDArray[Any], top_k: int) -> list[dict[str, Any]]:
        scores = logits.astype(np.float64)
        if self.activation == "softmax":
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        elif self.activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        best = np.argsort(-scores, kind="stable")[:top_k]
        return [{"label": self.labels[index], "score": float(scores[index])} for index in best]
