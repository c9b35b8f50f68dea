"""Cohere's rerank API, on cross-encoders."""

import uuid
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, PositiveInt

from ortserve.api.errors import json_response
from ortserve.api.exchange import Exchange, Front
from ortserve.api.json_body import parse_as, unsupported
from ortserve.errors import InvalidInputError, TooLargeError
from ortserve.serving.model import ServedModel
from ortserve.tasks.labels import sigmoid
from ortserve.tasks.text_classification import QueryAndDocument, TextClassification


class RerankRequest(BaseModel, strict=True, extra="forbid"):
    model: str | None = Field(None, description="Optional when one cross-encoder is served.")
    query: str
    documents: list[Any] = Field(min_length=1, description="Strings, or objects with `text`.", examples=[["A", "B"]])
    top_n: PositiveInt | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: PositiveInt | None = None
    rank_fields: Annotated[list[str] | None, unsupported(["text"], [])] = None
    max_chunks_per_doc: Annotated[int | None, unsupported(1)] = None
    priority: int | None = Field(None, description="Ignored.")


async def rerank(exchange: Exchange) -> Response:
    body, settings = await exchange.body(), exchange.repository.settings
    asked = parse_as(RerankRequest, body, settings)
    if len(asked.documents) > settings.max_inputs:
        raise TooLargeError(f"documents: there are more than max_inputs ({settings.max_inputs}); split the request")
    size = len(body) + len(asked.query) * (len(asked.documents) - 1)
    if size > settings.max_body_bytes:
        raise TooLargeError("with the query beside each document, the request is over max_body_bytes; split it")
    documents = [each if isinstance(each, dict) else {"text": each} for each in asked.documents]
    for index, document in enumerate(documents):
        if not isinstance(document.get("text"), str):
            raise InvalidInputError(f'documents[{index}]: expected a string, or an object with a string "text"')
    pairs = [QueryAndDocument(asked.query, document["text"], asked.max_tokens_per_doc) for document in documents]
    with exchange.choose_among(asked.model, _ranks, "a cross-encoder with one score").use() as model:
        answer = await exchange.predict(model, pairs, size)
    scores = np.array([ranked[0]["score"] for ranked in answer.predictions])
    if model.loaded.bundle.manifest.settings["activation"] == "none":
        scores = sigmoid(scores)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": documents[index]} if asked.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: asked.top_n]
    ]
    warnings = [f"query or document was cut to fit, at: {answer.truncated}"] if answer.truncated else []
    return json_response({"id": str(uuid.uuid4()), "results": results, "meta": {"warnings": warnings}})


def _ranks(model: ServedModel) -> bool:
    return isinstance(model.task, TextClassification) and len(model.task.labels.labels) == 1


def rerank_routes(front: Front) -> APIRouter:
    router = APIRouter(tags=["Cohere"])
    for path in ("/v1/rerank", "/v2/rerank"):
        front.add(router, path, rerank, RerankRequest)
    return router
