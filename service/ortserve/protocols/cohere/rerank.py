"""POST /v1/rerank and /v2/rerank."""

import uuid
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt

from ortserve.config.fields import WHOLE
from ortserve.errors import InvalidInputError, TooLargeError
from ortserve.loading.version import Version
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.retrieval import EXAMPLE_QUERY, EXAMPLE_TEXTS, MostChunks, Truncate, best_first, with_query
from ortserve.tasks.common.base import Capability
from ortserve.web.errors import Reply
from ortserve.web.json_body import parse_as, unsupported
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, PinnedVersion


class RerankRequest(BaseModel, strict=True, extra="forbid"):
    model: str | None = Field(None, description="Optional when one reranker is served.")
    query: str
    documents: list[Any] = Field(min_length=1, description="Strings, or objects with `text`.", examples=[["A", "B"]])
    top_n: Annotated[PositiveInt, WHOLE] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[PositiveInt, WHOLE] | None = None
    rank_fields: Annotated[list[str] | None, unsupported(["text"], [])] = None
    max_chunks_per_doc: MostChunks = None
    truncate: Truncate = None
    prompt_name: str | None = Field(None, description="One of the model's prompts. This field is ortserve's own.")
    version: PinnedVersion = None
    priority: int | None = Field(None, description="Ignored.")


class Rerank(Endpoint[RerankRequest]):
    """Orders documents by their relevance to a query, on a cross-encoder or a multi-vector model."""

    paths = ("/v1/rerank", "/v2/rerank")
    schema = RerankRequest

    def read(self, request: HttpRequest) -> tuple[Call, RerankRequest]:
        asked = parse_as(RerankRequest, request.body, self.settings, request.memory)
        settings = self.settings
        if len(asked.documents) > settings.max_inputs:
            raise TooLargeError(f"documents: there are more than max_inputs ({settings.max_inputs}); split the request")
        asked.documents = [each if isinstance(each, dict) else {"text": each} for each in asked.documents]
        for index, document in enumerate(asked.documents):
            if not isinstance(document.get("text"), str):
                raise InvalidInputError(f'documents[{index}]: expected a string, or an object with a string "text"')
        texts = [each["text"] for each in asked.documents]
        pairs = with_query(asked.query, texts, request, settings, asked.max_chunks_per_doc, asked.max_tokens_per_doc)
        version = request.version(asked.version)
        parameters = asked.model_dump(include={"prompt_name", "truncate"}, exclude_none=True)
        return Call(pairs, asked.model, version, needs=Capability.RERANK, parameters=parameters), asked

    def write(self, result: Result, asked: RerankRequest, dumps: Dumps) -> Reply:
        scores = result.predictions
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": asked.documents[index]} if asked.return_documents else {})
            for index in best_first(scores)[: asked.top_n]
        ]
        warnings = [f"query or document was cut to fit, at: {result.truncated}"] if result.truncated else []
        head = {"id": str(uuid.uuid4()), "version": result.answered_by.version}
        return Reply(dumps(head | {"results": results, "meta": {"warnings": warnings}}))

    def example(self, served: Version, inputs: Any) -> Any:
        fits = Capability.RERANK in served.task.capabilities
        return {"model": served.id.model, "query": EXAMPLE_QUERY, "documents": EXAMPLE_TEXTS} if fits else None
