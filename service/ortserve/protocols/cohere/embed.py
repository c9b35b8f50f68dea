"""POST /v2/embed and /v1/embed."""

import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveInt

from ortserve.config.fields import WHOLE
from ortserve.errors import InvalidInputError
from ortserve.loading.version import Version
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.retrieval import EXAMPLE_TEXTS, as_base64, vectors_of
from ortserve.tasks.common.base import Capability
from ortserve.web.errors import Reply
from ortserve.web.json_body import parse_as, unsupported
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, PinnedVersion

Use = Literal["search_query", "search_document", "classification", "clustering"]
EmbeddingType = Literal["float", "int8", "uint8", "binary", "ubinary", "base64"]

_INPUT_TYPES: dict[Use | None, str] = {"search_query": "query", "search_document": "document"}
_CUT_SIDES = {"START": "left", "END": "right"}


def _levels(vector: NDArray[Any]) -> NDArray[Any]:
    """Quantises a unit vector's values to ±127. A fixed scale keeps dot products comparable between requests."""
    return np.asarray(np.rint(vector * 127))


def _signs(vector: NDArray[Any]) -> NDArray[np.uint8]:
    return np.packbits(vector > 0)


_FORMATS: dict[EmbeddingType, Callable[[NDArray[Any]], Any]] = {
    "float": np.asarray,
    "int8": lambda vector: _levels(vector).astype(np.int8),
    "uint8": lambda vector: (_levels(vector) + 128).astype(np.uint8),
    "binary": lambda vector: _signs(vector).astype(np.int16) - 128,
    "ubinary": _signs,
    "base64": as_base64,
}


class EmbedV1Request(BaseModel, strict=True, extra="forbid"):
    model: str | None = Field(None, description="Optional when one embedding model is served.")
    images: Annotated[list[Any] | None, unsupported([])] = None
    inputs: Annotated[list[Any] | None, unsupported([])] = None
    texts: list[Any] = Field(min_length=1, description="Strings.", examples=[["The quick brown fox."]])
    input_type: Use | None = None
    embedding_types: list[EmbeddingType] | None = Field(None, min_length=1)
    output_dimension: Annotated[PositiveInt, WHOLE] | None = Field(
        None, description="Cuts each vector to this size, before it is scaled to length 1."
    )
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: Annotated[int | None, unsupported()] = None
    prompt_name: str | None = Field(None, description="One of the model's prompts. This field is ortserve's own.")
    version: PinnedVersion = None
    priority: int | None = Field(None, description="Ignored.")


class EmbedTextsRequest(EmbedV1Request):
    input_type: Use


class Embed(Endpoint[EmbedV1Request]):
    """Vectors for queries or documents, as floats, bytes or bits."""

    paths = ("/v2/embed",)
    schema: type[EmbedV1Request] = EmbedTextsRequest

    def read(self, request: HttpRequest) -> tuple[Call, EmbedV1Request]:
        asked = parse_as(self.schema, request.body, self.settings, request.memory)
        version = request.version(asked.version)
        if asked.truncate in _CUT_SIDES:
            self._require_cut_side(asked.truncate, asked.model, version, request)
        parameters = asked.model_dump(include={"prompt_name"}, exclude_none=True)
        parameters |= {"input_type": _INPUT_TYPES.get(asked.input_type), "truncate": asked.truncate != "NONE"}
        return Call(asked.texts, asked.model, version, needs=Capability.EMBED, parameters=parameters), asked

    def write(self, result: Result, asked: EmbedV1Request, dumps: Dumps) -> Reply:
        vectors = vectors_of(result, asked.output_dimension, normalises=True, field="output_dimension")
        head = {"id": str(uuid.uuid4()), "version": result.answered_by.version, "texts": asked.texts}
        warnings = [f"text was cut to fit, at: {result.truncated}"] if result.truncated else []
        meta = {"billed_units": {"input_tokens": result.tokens}, "warnings": warnings}
        return Reply(dumps(head | self.embeddings(vectors, asked) | {"meta": meta}))

    def embeddings(self, vectors: list[NDArray[Any]], asked: EmbedV1Request) -> dict[str, Any]:
        names = asked.embedding_types or ["float"]
        by_type = {name: list(map(write, vectors)) for name, write in _FORMATS.items() if name in names}
        return {"response_type": "embeddings_by_type", "embeddings": by_type}

    def example(self, served: Version, inputs: Any) -> Any:
        fits = Capability.EMBED in served.task.capabilities
        return {"model": served.id.model, "texts": EXAMPLE_TEXTS, "input_type": "search_document"} if fits else None

    def _require_cut_side(self, truncate: str, model: str | None, version: str | None, request: HttpRequest) -> None:
        routes = request.routes()
        served = routes.find_capable(model, Capability.EMBED).choose(version, request.routing_key)
        routes.require_capable(served, Capability.EMBED)
        if (side := served.task.encoder.truncation_side) != _CUT_SIDES[truncate]:
            raise InvalidInputError(f"truncate: this model cuts texts only on the {side}; leave the field out")


class EmbedV1(Embed):
    """As /v2/embed, but `input_type` is optional, and without `embedding_types` the vectors are a plain list."""

    paths = ("/v1/embed",)
    schema = EmbedV1Request

    def embeddings(self, vectors: list[NDArray[Any]], asked: EmbedV1Request) -> dict[str, Any]:
        if asked.embedding_types:
            return super().embeddings(vectors, asked)
        return {"response_type": "embeddings_floats", "embeddings": vectors}
