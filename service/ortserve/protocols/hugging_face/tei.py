"""TEI's routes that run a model. As in TEI, unknown fields are ignored."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from ortserve.config.fields import LOWER, WHOLE
from ortserve.errors import InvalidInputError
from ortserve.loading.version import Version
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.hugging_face.choice import chosen_model
from ortserve.protocols.hugging_face.errors import EmptyInputError, WrongModelError
from ortserve.protocols.native.body import read_fields
from ortserve.protocols.retrieval import (
    EXAMPLE_QUERY,
    EXAMPLE_TEXTS,
    MostChunks,
    Truncate,
    best_first,
    vectors_of,
    with_query,
)
from ortserve.tasks.common.base import Capability, Task
from ortserve.tasks.common.sides import InputType
from ortserve.web.errors import Reply
from ortserve.web.json_body import unsupported, validated
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, PinnedVersion, truncated_header


class Options(BaseModel, strict=True):
    truncate: Truncate = None
    truncation_direction: Annotated[Literal["left", "right"], LOWER] | None = None
    prompt_name: str | None = None
    version: PinnedVersion = None


class EmbedSparseRequest(Options):
    inputs: Any = Field(description="A string, or a list of strings.", examples=["The quick brown fox."])
    input_type: InputType | None = Field(None, description="The side of a search. This field is ortserve's own.")


class EmbedRequest(EmbedSparseRequest):
    normalize: bool | None = Field(None, description="Unless it is false, each vector is scaled to length 1.")
    dimensions: Annotated[PositiveInt, WHOLE] | None = None


class EmbedAllRequest(EmbedSparseRequest):
    """`InferenceClient.feature_extraction` may send the two fields that are refused."""

    normalize: Annotated[bool | None, unsupported()] = None
    dimensions: Annotated[int | None, unsupported()] = None


class Sentences(BaseModel, strict=True):
    source_sentence: str
    sentences: list[Any] = Field(min_length=1)


class SimilarityRequest(Options):
    inputs: Sentences


class RerankTextsRequest(Options):
    query: str
    texts: list[Any] = Field(examples=[["A", "B"]])
    raw_scores: bool = False
    return_text: bool = False
    max_chunks_per_doc: MostChunks = None


class ClassifyRequest(Options):
    inputs: Any = Field(description="A string, a pair as two strings, or a list of lists that each hold one or two.")
    raw_scores: bool = False


Body = TypeVar("Body", bound=Options)


class Asked(NamedTuple, Generic[Body]):
    body: Body
    task: Task[Any]


class TeiEndpoint(Endpoint[Asked[Body]]):
    schema: type[Body]
    needs: Capability
    takes_any_model = True
    example_body: ClassVar[dict[str, Any]] = {"inputs": EXAMPLE_TEXTS[0]}

    def read(self, request: HttpRequest) -> tuple[Call, Asked[Body]]:
        model = chosen_model(request.routes(), request.path_parameters.get("model"), [self.needs])
        fields, has_files = read_fields(request, self.settings)
        if has_files:
            raise InvalidInputError("the body must be a JSON object")
        return self.read_for(model, fields, request)

    def read_for(self, model: str, fields: dict[str, Any], request: HttpRequest) -> tuple[Call, Asked[Body]]:
        parameters = fields.get("parameters")  # where some of `InferenceClient`'s methods put the options
        body = validated(self.schema, parameters | fields if isinstance(parameters, dict) else fields)
        task = self.task_of(request, model, version := request.version(body.version))
        if self.needs not in task.capabilities:
            raise WrongModelError(f"the model {model!r} is not {self.needs.value}")
        inputs, more = self.inputs(body, task, request)
        if not inputs:
            raise EmptyInputError("there are no inputs; send at least one")
        if len(inputs) > self.settings.max_inputs:
            raise InvalidInputError(f"there are {len(inputs)} inputs, and max_inputs is {self.settings.max_inputs}")
        parameters = more | body.model_dump(include={"input_type", "prompt_name", "truncate"}, exclude_none=True)
        return Call(inputs, model, version, self.needs, parameters=parameters), Asked(body, task)

    def write(self, result: Result, asked: Asked[Body], dumps: Dumps) -> Reply:
        body = asked.body
        if result.truncated and body.truncation_direction not in (None, side := asked.task.encoder.truncation_side):
            raise InvalidInputError(
                f"inputs[{result.truncated[0]}] is too long, and this model cuts texts only on the {side}"
            )
        return Reply(dumps(self.answer(result, body)), headers=truncated_header(result))

    def example(self, served: Version, inputs: Any) -> Any:
        return self.example_body if self.needs in served.task.capabilities else None

    @abstractmethod
    def inputs(self, body: Body, task: Task[Any], request: HttpRequest) -> tuple[Sequence[Any], dict[str, Any]]:
        """The call's inputs, and any parameters for the task."""

    def answer(self, result: Result, body: Body) -> Any:
        return result.predictions


class Embed(TeiEndpoint[EmbedRequest]):
    """A list with a vector for each text."""

    paths = ("/embed", "/hf/{model}/embed")
    schema = EmbedRequest
    needs = Capability.EMBED

    def inputs(self, body: EmbedRequest, task: Task[Any], request: HttpRequest) -> tuple[list[str], dict[str, Any]]:
        return texts_of(body.inputs), {}

    def answer(self, result: Result, body: EmbedRequest) -> Any:
        return vectors_of(result, body.dimensions, normalises=body.normalize is not False)


class EmbedSparse(TeiEndpoint[EmbedSparseRequest]):
    """For each text, the indices and values that are not zero."""

    paths = ("/embed_sparse", "/hf/{model}/embed_sparse")
    schema = EmbedSparseRequest
    needs = Capability.EMBED_SPARSE

    def inputs(
        self, body: EmbedSparseRequest, task: Task[Any], request: HttpRequest
    ) -> tuple[list[str], dict[str, Any]]:
        return texts_of(body.inputs), {}


class EmbedAll(TeiEndpoint[EmbedAllRequest]):
    """For each text, a list with a vector for each token, from a multi-vector model."""

    paths = ("/embed_all", "/hf/{model}/embed_all")
    schema = EmbedAllRequest
    needs = Capability.EMBED_TOKENS

    def inputs(self, body: EmbedAllRequest, task: Task[Any], request: HttpRequest) -> tuple[list[str], dict[str, Any]]:
        # TEI's clients have only the prompt with which to mark a query.
        return texts_of(body.inputs), {"input_type": "query"} if body.prompt_name == "query" else {}


class Similarity(TeiEndpoint[SimilarityRequest]):
    """The cosine between the source sentence and each of the others."""

    paths = ("/similarity", "/hf/{model}/similarity")
    schema = SimilarityRequest
    needs = Capability.EMBED
    example_body: ClassVar = {"inputs": {"source_sentence": EXAMPLE_QUERY, "sentences": EXAMPLE_TEXTS}}

    def inputs(
        self, body: SimilarityRequest, task: Task[Any], request: HttpRequest
    ) -> tuple[list[str], dict[str, Any]]:
        return texts_of([body.inputs.source_sentence, *body.inputs.sentences]), {}

    def answer(self, result: Result, body: SimilarityRequest) -> Any:
        source, *others = vectors_of(result, None, normalises=True)
        return np.array(others) @ source


class Rerank(TeiEndpoint[RerankTextsRequest]):
    """Orders texts by their relevance to a query, on a cross-encoder or a multi-vector model."""

    paths = ("/rerank", "/hf/{model}/rerank")
    schema = RerankTextsRequest
    needs = Capability.RERANK
    example_body: ClassVar = {"query": EXAMPLE_QUERY, "texts": EXAMPLE_TEXTS}

    def inputs(
        self, body: RerankTextsRequest, task: Task[Any], request: HttpRequest
    ) -> tuple[list[Any], dict[str, Any]]:
        if not all(isinstance(each, str) for each in body.texts):
            raise InvalidInputError("texts: expected a list of strings")
        pairs = with_query(body.query, body.texts, request, self.settings, body.max_chunks_per_doc)
        return pairs, _scores(body.raw_scores and Capability.CLASSIFY_TEXT in task.capabilities)  # MaxSim is raw

    def answer(self, result: Result, body: RerankTextsRequest) -> Any:
        return [
            {"index": index, "score": result.predictions[index]}
            | ({"text": body.texts[index]} if body.return_text else {})
            for index in best_first(result.predictions)
        ]


class Predict(TeiEndpoint[ClassifyRequest]):
    """Every label, best first. Two strings are one pair. The root's /predict is ortserve's own."""

    paths = ("/hf/{model}/predict",)
    schema = ClassifyRequest
    needs = Capability.CLASSIFY_TEXT

    def inputs(self, body: ClassifyRequest, task: Task[Any], request: HttpRequest) -> tuple[list[Any], dict[str, Any]]:
        inputs = list(map(_text_or_pair, body.inputs if _is_batch(body.inputs) else [body.inputs]))
        return inputs, every_label(task) | _scores(body.raw_scores)

    def answer(self, result: Result, body: ClassifyRequest) -> Any:
        return result.predictions if _is_batch(body.inputs) else result.predictions[0]


def texts_of(inputs: Any) -> list[str]:
    texts = inputs if isinstance(inputs, list) else [inputs]
    if not all(isinstance(each, str) for each in texts):
        raise InvalidInputError("inputs: expected a string or a list of strings; token ids are not supported")
    if "" in texts:
        raise EmptyInputError(f"inputs[{texts.index('')}] is empty")
    return texts


def every_label(task: Task[Any]) -> dict[str, Any]:
    return {"top_k": len(task.interface.settings["labels"])}


def _is_batch(inputs: Any) -> bool:
    return isinstance(inputs, list) and (not inputs or isinstance(inputs[0], list))


def _text_or_pair(inputs: Any) -> Any:
    if len(texts := texts_of(inputs)) not in (1, 2):
        raise InvalidInputError('inputs: a list of strings is one text or one pair; write a batch as [["a"], ["b"]]')
    return texts[0] if len(texts) == 1 else {"text": texts[0], "text_pair": texts[1]}


def _scores(raw: bool) -> dict[str, Any]:
    return {"function_to_apply": "none"} if raw else {}
