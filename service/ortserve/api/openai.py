"""OpenAI's embeddings API."""

import base64
import time
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveInt

from ortserve.api.errors import json_response
from ortserve.api.exchange import Exchange, Front
from ortserve.api.json_body import parse_as
from ortserve.errors import InvalidInputError
from ortserve.serving.model import ServedModel
from ortserve.tasks.embedding import Embedding


class EmbeddingsRequest(BaseModel, strict=True, extra="forbid"):
    input: Any = Field(description="A string, or a list of strings.", examples=["The quick brown fox."])
    model: str | None = Field(None, description="Optional when one embedding model is served.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = Field(None, description="Cuts each vector, and scales it to length 1.")
    user: str | None = Field(None, description="Ignored.")


async def embeddings(exchange: Exchange) -> Response:
    body = await exchange.body()
    asked = parse_as(EmbeddingsRequest, body, exchange.repository.settings)
    if isinstance(asked.input, list) and asked.input and _is_token_ids(asked.input[0]):
        raise InvalidInputError(
            "input: send text, not token ids, which come from another tokenizer and would give meaningless vectors. "
            "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
        )
    with exchange.choose_among(asked.model, _embeds, "an embedding model").use() as model:
        size = model.loaded.bundle.manifest.outputs[0].shape[0]
        if (asked.dimensions or 0) > size:
            raise InvalidInputError(f"dimensions: the model {model.name!r} has only {size}")
        answer = await exchange.predict(model, asked.input, len(body))
    data = [
        {"object": "embedding", "index": index, "embedding": _written(vector, asked)}
        for index, vector in enumerate(answer.predictions)
    ]
    tokens = sum(len(each.rows[0]["input_ids"]) for each in answer.encoded)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response(
        {"object": "list", "model": model.name, "data": data, "usage": usage, "truncated": answer.truncated}
    )


def _embeds(model: ServedModel) -> bool:
    return isinstance(model.task, Embedding)


def _is_token_ids(first: Any) -> bool:
    return type(first[0] if isinstance(first, list) and first else first) is int


def _written(vector: NDArray[Any], asked: EmbeddingsRequest) -> Any:
    vector = np.ascontiguousarray(vector[: asked.dimensions], "<f4")
    if asked.dimensions:
        vector = vector / (np.linalg.norm(vector) or np.float32(1))
    return base64.b64encode(vector.tobytes()).decode() if asked.encoding_format == "base64" else vector


def openai_routes(front: Front) -> APIRouter:
    router, started = APIRouter(tags=["OpenAI"]), int(time.time())
    front.add(router, "/v1/embeddings", embeddings, EmbeddingsRequest)

    def entry(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "ortserve"}

    @router.get("/v1/models")
    async def list_openai_models() -> dict[str, Any]:
        return {"object": "list", "data": [entry(name) for name, slot in front.repository.slots.items() if slot.model]}

    @router.get("/v1/models/{model}")
    async def get_openai_model(model: str) -> dict[str, Any]:
        return entry(front.repository.find(model).ready_model().name)

    return router
