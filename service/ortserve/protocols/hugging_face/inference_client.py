"""POST /hf/{model} and POST /. `InferenceClient` does not name its method, so the model and the body decide."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints

from ortserve.config.fields import WHOLE
from ortserve.errors import InvalidInputError
from ortserve.loading.version import Version
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.hugging_face import tei
from ortserve.protocols.hugging_face.choice import TEI_MODELS, chosen_model
from ortserve.protocols.native.body import read_fields
from ortserve.protocols.retrieval import EXAMPLE_QUERY
from ortserve.service import Service
from ortserve.tasks.common.base import Capability, MaskedText, Question, Task
from ortserve.tasks.common.text import require_text
from ortserve.web.errors import Reply
from ortserve.web.json_body import unsupported, validated
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, PinnedVersion, truncated_header

Write = Callable[[Result, Dumps], Reply]
Reshape = Callable[[Any], Any]  # one prediction

_NO_ENTITY = "O"


class TaskRequest(BaseModel, strict=True, extra="forbid"):
    inputs: Any = Field(examples=["A warm, funny film."])
    parameters: dict[str, Any] | None = None
    version: PinnedVersion = None
    options: Any = Field(None, description="Ignored.")


class EntityOptions(BaseModel, strict=True, extra="forbid"):
    aggregation_strategy: str = "first"
    ignore_labels: list[str] = Field([_NO_ENTITY], max_length=1000)
    stride: Annotated[int | None, unsupported()] = None


class AnswerOptions(BaseModel, strict=True, extra="forbid"):
    top_k: Annotated[int, WHOLE] = Field(1, ge=1, le=100)
    align_to_words: Annotated[bool | None, unsupported(True)] = None
    handle_impossible_answer: Annotated[bool | None, unsupported(False)] = None
    doc_stride: Annotated[int | None, unsupported()] = None
    max_answer_len: Annotated[int | None, unsupported()] = None
    max_question_len: Annotated[int | None, unsupported()] = None
    max_seq_len: Annotated[int | None, unsupported()] = None


class MaskOptions(BaseModel, strict=True, extra="allow"):
    targets: list[Annotated[str, StringConstraints(max_length=100)]] = Field([], max_length=1000)


class AnyTask(Endpoint[Write]):
    """The URL for `huggingface_hub.InferenceClient`: JSON with `inputs` and `parameters`, or a file."""

    paths = ("/hf/{model}",)
    unlisted_paths = ("/",)
    schema = TaskRequest
    takes_any_model = True

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._embed = tei.Embed(service)
        self._sparse = tei.EmbedSparse(service)
        self._tokens = tei.EmbedAll(service)
        self._similarity = tei.Similarity(service)
        self._rerank = tei.Rerank(service)
        self._predict = tei.Predict(service)

    def read(self, request: HttpRequest) -> tuple[Call, Write]:
        model = chosen_model(request.routes(), named := request.path_parameters.get("model"), TEI_MODELS)
        fields, has_files = read_fields(request, self.settings)
        task = self.task_of(request, model, version := request.version(fields.get("version")))
        if not has_files and (route := self._tei_route(task, fields, at_root=named is None)):
            call, asked = route.read_for(model, fields, request)
            return call, lambda result, dumps: route.write(result, asked, dumps)
        body = validated(TaskRequest, fields)
        values = task.split(body.inputs)
        parameters = {key: x for key, x in (body.parameters or {}).items() if x is not None}
        if parameters.get("truncation") is True:  # truncation is always on
            del parameters["truncation"]
        if len(values) > self.settings.max_inputs:
            raise InvalidInputError(f"there are {len(values)} inputs, and max_inputs is {self.settings.max_inputs}")
        # Of all the methods, only `text_classification` and those that generate text expect a list for one input.
        ranks_own_labels = Capability.CLASSIFY_TEXT in task.capabilities and "candidate_labels" not in parameters
        if ranks_own_labels:
            parameters = tei.every_label(task) | parameters
        reshape: Reshape = _unchanged
        translations = _FILE_TRANSLATIONS if has_files else _TRANSLATIONS
        if translate := next(filter(None, map(translations.get, task.capabilities)), None):
            values, parameters, reshape = translate(values, parameters)
        call = Call(body.inputs if has_files else values, model, version, has_files=has_files, parameters=parameters)
        as_list = ranks_own_labels or Capability.WRITE_TEXT in task.capabilities or isinstance(body.inputs, list)
        return call, partial(_write, reshape, as_list)

    def write(self, result: Result, asked: Write, dumps: Dumps) -> Reply:
        return asked(result, dumps)

    def example(self, served: Version, inputs: Any) -> Any:
        return {"inputs": EXAMPLE_QUERY if Capability.EMBED in served.task.capabilities else inputs}

    def _tei_route(self, task: Task[Any], fields: dict[str, Any], at_root: bool) -> tei.TeiEndpoint[Any] | None:
        able = task.capabilities
        inputs = fields.get("inputs")
        parameters = fields.get("parameters")
        if isinstance(parameters, dict) and parameters.get("candidate_labels"):
            return None
        if isinstance(inputs, dict) and "source_sentence" in inputs:
            return self._similarity
        if "query" in fields:
            return self._rerank
        if Capability.EMBED in able:
            return self._embed
        if Capability.EMBED_SPARSE in able:
            return self._sparse
        if Capability.EMBED_TOKENS in able:
            return self._tokens
        # The client always sends `parameters`, and TEI's callers never do.
        return self._predict if Capability.CLASSIFY_TEXT in able and at_root and parameters is None else None


def _write(reshape: Reshape, as_list: bool, result: Result, dumps: Dumps) -> Reply:
    answers = list(map(reshape, result.predictions))
    return Reply(dumps(answers if as_list else answers[0]), headers=truncated_header(result))


def _unchanged(prediction: Any) -> Any:
    return prediction


def _entities(values: Any, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any], Reshape]:
    options = validated(EntityOptions, parameters)
    if options.aggregation_strategy != "first":
        raise InvalidInputError('aggregation_strategy: only "first" is supported, which labels whole words')
    if _NO_ENTITY not in options.ignore_labels:
        raise InvalidInputError(f'ignore_labels: include "{_NO_ENTITY}"; the words outside entities are never returned')

    def reshape(entities: list[dict[str, Any]]) -> list[dict[str, Any]]:
        wanted = [each for each in entities if each["label"] not in options.ignore_labels]
        return [{"entity_group" if key == "label" else key: x for key, x in each.items()} for each in wanted]

    return values, {}, reshape


def _questions(values: Any, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any], Reshape]:
    count = validated(AnswerOptions, parameters).top_k
    if count > 1 and all(isinstance(each, dict) and each.keys() == {"question", "context"} for each in values):
        values = [Question(**each, most_answers=count) for each in values]
    return values, {}, _unchanged


def _masks(values: Any, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any], Reshape]:
    options = validated(MaskOptions, parameters)
    return [MaskedText(require_text(each), options.targets) for each in values], options.model_extra or {}, _unchanged


def _speech(values: Any, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any], Reshape]:
    if wanted := parameters.pop("return_timestamps", None):
        parameters["timestamps"] = "segment" if wanted is True else wanted

    def reshape(transcript: dict[str, Any]) -> dict[str, Any]:
        chunks = [{"text": x["text"], "timestamp": [x["start"], x["end"]]} for x in transcript.get("chunks", ())]
        return transcript | ({"chunks": chunks} if wanted else {})

    return values, parameters, reshape


def _generated(values: Any, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any], Reshape]:
    """Gives the text under three keys, since each method of the client reads its own, and none names itself."""
    nested = parameters.pop("generate_parameters", {})
    if not isinstance(nested, dict):
        raise InvalidInputError('generate_parameters: expected an object, such as {"max_new_tokens": 50}')
    keys = ("generated_text", "summary_text", "translation_text")
    return values, parameters | nested, lambda prediction: dict.fromkeys(keys, prediction["text"])


def _segments(values: Any, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any], Reshape]:
    if parameters.pop("subtask", "semantic") != "semantic":
        raise InvalidInputError('subtask: only "semantic" is supported')
    return values, parameters, lambda segments: [each | {"score": None} for each in segments]


_FILE_TRANSLATIONS = {Capability.SEGMENT: _segments, Capability.TRANSCRIBE: _speech, Capability.WRITE_TEXT: _generated}
_TRANSLATIONS = _FILE_TRANSLATIONS | {
    Capability.FIND_ENTITIES: _entities,
    Capability.ANSWER: _questions,
    Capability.FILL_MASK: _masks,
}
