"""What the protocols for embeddings and reranking share."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from ortserve.config.fields import WHOLE
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, TooLargeError
from ortserve.pipeline.call import Result
from ortserve.tasks.common.base import QueryAndDocument
from ortserve.web.protocol import HttpRequest

EXAMPLE_QUERY = "a funny film"
EXAMPLE_TEXTS = ["A comedy that never lets up.", "A tax form."]

Truncate = Annotated[bool | None, Field(description="If false, a text that is too long is refused and not cut.")]
MostChunks = Annotated[
    Annotated[PositiveInt, WHOLE] | None,
    Field(description="A long document is read in up to this many windows, and gets the best one's score."),
]


def vectors_of(
    result: Result, dimensions: int | None, normalises: bool, field: str = "dimensions"
) -> list[NDArray[np.float32]]:
    """Cuts each vector to `dimensions` before normalising it. `field` is the request's name for that, for errors."""
    if (dimensions or 0) > (size := len(result.predictions[0])):
        raise InvalidInputError(f"{field}: the model {result.answered_by.model!r} has only {size}")
    vectors = [np.ascontiguousarray(each[:dimensions], "<f4") for each in result.predictions]
    return [each / (np.linalg.norm(each) or np.float32(1)) for each in vectors] if normalises else vectors


def as_base64(vector: NDArray[np.float32]) -> str:
    return base64.b64encode(vector.tobytes()).decode()


def with_query(
    query: str,
    documents: Sequence[str],
    request: HttpRequest,
    settings: Settings,
    most_chunks: int | None,
    most_tokens: int | None = None,
) -> list[QueryAndDocument]:
    if len(request.body) + len(query) * (len(documents) - 1) > settings.max_body_bytes:
        raise TooLargeError("with the query beside each document, the request is over max_body_bytes; split it")
    return [QueryAndDocument(query, each, most_tokens, most_chunks or 1) for each in documents]


def best_first(scores: Sequence[Any]) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])
