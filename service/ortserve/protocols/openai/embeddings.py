"""POST /v1/embeddings."""

from typing import Annotated, Any, Literal

from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveInt

from ortserve.config.fields import WHOLE
from ortserve.errors import InvalidInputError
from ortserve.loading.version import Version
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.retrieval import EXAMPLE_TEXTS, Truncate, as_base64, vectors_of
from ortserve.tasks.common.base import Capability
from ortserve.tasks.common.sides import InputType
from ortserve.web.errors import Reply
from ortserve.web.json_body import parse_as
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, PinnedVersion


class EmbeddingsRequest(BaseModel, strict=True, extra="forbid"):
    input: Any = Field(description="A string, or a list of strings.", examples=["The quick brown fox."])
    model: str | None = Field(None, description="Optional when one embedding model is served.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[PositiveInt, WHOLE] | None = Field(
        None, description="Cuts each vector to this size, before it is scaled to length 1."
    )
    input_type: InputType | None = Field(None, description="The side of a search. This field is ortserve's own.")
    prompt_name: str | None = Field(None, description="One of the model's prompts. This field is ortserve's own.")
    truncate: Truncate = None
    version: PinnedVersion = None
    user: str | None = Field(None, description="Ignored.")


class Embeddings(Endpoint[EmbeddingsRequest]):
    """Vectors of length 1 for texts, from an embedding model."""

    paths = ("/v1/embeddings",)
    schema = EmbeddingsRequest

    def read(self, request: HttpRequest) -> tuple[Call, EmbeddingsRequest]:
        asked = parse_as(EmbeddingsRequest, request.body, self.settings, request.memory)
        if isinstance(asked.input, list) and asked.input and _is_token_ids(asked.input[0]):
            raise InvalidInputError(
                "input: send text, not token ids, which come from another tokenizer and would give meaningless "
                "vectors. In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        parameters = asked.model_dump(include={"input_type", "prompt_name", "truncate"}, exclude_none=True)
        return Call(
            asked.input, asked.model, request.version(asked.version), needs=Capability.EMBED, parameters=parameters
        ), asked

    def write(self, result: Result, asked: EmbeddingsRequest, dumps: Dumps) -> Reply:
        model, version = result.answered_by
        data = [
            {"object": "embedding", "index": index, "embedding": _written(vector, asked)}
            for index, vector in enumerate(vectors_of(result, asked.dimensions, normalises=True))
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

    def example(self, served: Version, inputs: Any) -> Any:
        fits = Capability.EMBED in served.task.capabilities
        return {"model": served.id.model, "input": [EXAMPLE_TEXTS[0]]} if fits else None


def _is_token_ids(first: Any) -> bool:
    return type(first[0] if isinstance(first, list) and first else first) is int


def _written(vector: NDArray[Any], asked: EmbeddingsRequest) -> Any:
    return as_base64(vector) if asked.encoding_format == "base64" else vector
