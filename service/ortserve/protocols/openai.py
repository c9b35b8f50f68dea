"""OpenAI's embeddings API."""

import base64
import time
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveInt

from ortserve.config.fields import WHOLE
from ortserve.errors import InvalidInputError
from ortserve.serving.calls import Call, Result
from ortserve.serving.service import Service
from ortserve.tasks.common.base import Capability
from ortserve.web.errors import ErrorFormat, Reply
from ortserve.web.json_body import parse_as
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, Protocol, Version

_ERROR_TYPES = {"overloaded": "rate_limit_error"} | dict.fromkeys(
    ("not_ready", "device_failed", "deadline_passed", "internal_error"), "server_error"
)


class EmbeddingsRequest(BaseModel, strict=True, extra="forbid"):
    input: Any = Field(description="A string, or a list of strings.", examples=["The quick brown fox."])
    model: str | None = Field(None, description="Optional when one embedding model is served.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[PositiveInt, WHOLE] | None = Field(
        None, description="Cuts each vector, and scales it to length 1."
    )
    prompt_name: str | None = Field(None, description="One of the model's prompts. This field is ortserve's own.")
    version: Version = None
    user: str | None = Field(None, description="Ignored.")


class Embeddings(Endpoint[EmbeddingsRequest]):
    """Vectors for texts, from an embedding model."""

    paths = ("/v1/embeddings",)
    schema = EmbeddingsRequest

    def read(self, request: HttpRequest) -> tuple[Call, EmbeddingsRequest]:
        asked = parse_as(EmbeddingsRequest, request.body, self.settings, request.memory)
        if isinstance(asked.input, list) and asked.input and _is_token_ids(asked.input[0]):
            raise InvalidInputError(
                "input: send text, not token ids, which come from another tokenizer and would give meaningless "
                "vectors. In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        parameters = asked.model_dump(include={"prompt_name"}, exclude_none=True)
        return Call(
            asked.input, asked.model, request.version(asked.version), needs=Capability.EMBED, parameters=parameters
        ), asked

    def write(self, result: Result, asked: EmbeddingsRequest, dumps: Dumps) -> Reply:
        model, version = result.answered_by
        if (asked.dimensions or 0) > (size := len(result.predictions[0])):
            raise InvalidInputError(f"dimensions: the model {model!r} has only {size}")
        data = [
            {"object": "embedding", "index": index, "embedding": _written(vector, asked)}
            for index, vector in enumerate(result.predictions)
        ]
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
        return Reply(
            dumps(
                {
                    "object": "list",
                    "model": model,
                    "version": version,
                    "data": data,
                    "usage": usage,
                    "truncated": result.truncated,
                }
            )
        )


def _is_token_ids(first: Any) -> bool:
    return type(first[0] if isinstance(first, list) and first else first) is int


def _written(vector: NDArray[Any], asked: EmbeddingsRequest) -> Any:
    vector = np.ascontiguousarray(vector[: asked.dimensions], "<f4")
    if asked.dimensions:
        vector = vector / (np.linalg.norm(vector) or np.float32(1))
    return base64.b64encode(vector.tobytes()).decode() if asked.encoding_format == "base64" else vector


def _error_body(code: str, message: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(code, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def protocol(service: Service) -> Protocol:
    router, started = APIRouter(tags=["OpenAI"]), int(time.time())

    def entry(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "ortserve"}

    @router.get("/v1/models")
    async def list_openai_models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [entry(name) for name, model in service.repository.models.items() if model.deployment],
        }

    @router.get("/v1/models/{model}")
    async def get_openai_model(model: str) -> dict[str, Any]:
        return entry(service.repository.find(model).ready().id.model)

    return Protocol("OpenAI", ErrorFormat(_error_body, 400), [Embeddings(service)], router, prefixes=("/v1",))
